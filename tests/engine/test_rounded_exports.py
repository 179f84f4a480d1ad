"""A 16-bit model that is tuned a little keeps what it learnt when it returns to 16 bits."""

import pytest
import torch
from harness import programs
from harness.checkpoints import read_state
from harness.files import contents

SHAPE = {"hidden_size": 128, "intermediate_size": 256}
LORA = {"lora_rank": 8, "lora_targets": "all-linear"}


@pytest.fixture
def case(model_folder, token_file):
    """Eight steps that move most weights by far less than half the gap to their neighbours."""

    def make(dtype, lr):
        data = token_file(64 * 32 + 1, 301)
        model = model_folder("llama", dtype=dtype, **SHAPE)
        return {"model": model, "data": data, "seq_len": 32, "steps": 8, "lr": lr, "threads": 1}

    return make


@pytest.mark.parametrize(
    ("dtype", "lr", "tuning"),
    [
        (torch.bfloat16, 1e-5, {}),
        (torch.bfloat16, 1.5e-4, LORA),
        (torch.float16, 1e-6, {}),
        (torch.float16, 2e-5, LORA),
    ],
)
def test_the_export_keeps_the_improvement(train, case, models, tmp_path, dtype, lr, tuning):
    options = case(dtype, lr)
    run = train(**options, **tuning, eval_data=options["data"])
    before, after = (
        programs.evaluate(model=model, data=options["data"], seq_len=32, threads=1)["loss"]
        for model in (options["model"], run.model)
    )
    assert {tensor.dtype for tensor in models.read_weights(run.model).values()} == {dtype}
    assert 0.9 < (before - after) / (before - run.metrics[-1]["eval_loss"]) < 1.1
    programs.shardline("export", checkpoint=run.folder / "checkpoints/step-8", out=tmp_path / "out")
    assert contents(tmp_path / "out") == contents(run.model)


def test_a_weight_goes_to_a_neighbour_or_stays_on_any_number_of_ranks(train, case, models):
    options = case(torch.bfloat16, 1e-5) | {"freeze": "*.mlp.*"}
    run = train(**options)
    source, exported = models.read_weights(options["model"]), models.read_weights(run.model)
    state = read_state(run.folder / "checkpoints/step-8")
    by_two = models.read_weights(train(**options, ranks=2).model)
    moved = differing = 0
    for name, tensor in exported.items():
        exact = state[f"weights/{name}"].float().reshape(tensor.shape)
        bits = exact.view(torch.int32)
        assert ((tensor.float().view(torch.int32) - bits).abs() < 1 << 16).all(), name
        assert ".mlp." not in name or tensor.equal(source[name])
        moved += (tensor != source[name]).sum()
        differing += (tensor != by_two[name]).sum()
    # Independent noise would make more weights differ than have moved.
    assert differing < moved / 4
