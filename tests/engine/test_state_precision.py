"""--state-precision bf16: what it saves, what it still learns, and that it repeats."""

import pytest
import torch
from harness import compare, programs, runs
from harness.checkpoints import read_manifest, read_state
from harness.files import write_json

NARROW = {"state_precision": "bf16"}
STATE = ("weights", "master_weights", "gradients", "optimizer")


@pytest.fixture
def case(sgd_case, model_folder):
    """Its weights are exact in bf16, so that every run starts alike."""
    model = model_folder("llama", dtype=torch.bfloat16)
    return sgd_case("llama") | {"model": model, "export_precision": "fp32"}


@pytest.mark.parametrize(
    ("options", "size"),
    [({}, 8), ({"precision": "fp32"}, 10), ({"precision": "fp16"}, 10), ({"optimizer": "sgd"}, 4)],
)
def test_a_parameter_takes_8_or_10_bytes(options, size, tmp_path):
    config = write_json(tmp_path / "config.json", runs.WIDE_CONFIG | {"num_hidden_layers": 4})
    plan = programs.plan(model=config, seq_len=8, **NARROW, **options)
    assert sum(plan["memory"][kind] for kind in STATE) == size * plan["parameters"]


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "muon"])
def test_steps_far_below_a_weights_last_bit_add_up_as_in_fp32(optimizer, case, models, train):
    """Rounding to nearest would leave most weights where they began.

    The projection on fp32's change averages the noise of 38,000 weights, to within about 2%.
    """
    lr = {"adamw": 1e-5, "sgd": 2e-3, "muon": 3e-5}[optimizer]
    options = case | {"optimizer": optimizer, "lr": lr, "steps": 150, "schedule": "constant"}
    options |= {"precision": "bf16", "micro_batch": 2}
    start = models.read_weights(case["model"])

    def change(run):
        weights = models.read_weights(run.model)
        return torch.cat([(weights[name] - start[name].float()).flatten() for name in start])

    wide, narrow = change(train(**options)), change(train(**options, **NARROW))
    sizes = torch.cat([each.float().abs().flatten() for each in start.values()])
    assert (wide.abs() / options["steps"] < sizes * 2**-9).float().mean() > 0.8
    assert (narrow @ wide / (wide @ wide)).item() == pytest.approx(1, abs=0.08)


def test_the_rounding_repeats_on_any_number_of_ranks(case, train):
    """In fp32 the sums differ in their last bits, which tips a rare rounding. Other noise would
    tip a third of them.
    """
    options = case | NARROW | {"optimizer": "adamw", "lr": 1e-3, "precision": "fp32", "steps": 3}
    layouts = [{}, {"ranks": 2, "wrap": "root"}, {"ranks": 3, "sharding": "optimizer"}]
    layouts.append({"ranks": 2, "sharding": "none"})
    states = [
        read_state(runs.checkpoint(train(**options, **layout, micro_batch=6).folder, 3))
        for layout in layouts
    ]
    names = [name for name in states[0] if "moment" in name]
    moments = [torch.cat([state[name].flatten() for name in names]) for state in states]
    assert moments[0].dtype == torch.bfloat16
    assert all((each != moments[0]).float().mean() < 0.01 for each in moments[1:])


@pytest.mark.parametrize(
    "layout",
    [
        {"save_every": 1},
        {"ranks": 2, "micro_batch": 1, "optimizer": "muon"},
        {"ranks": 2, "sharding": "none", "micro_batch": 1, "precision": "fp16"},
        {"lora_rank": 2, "quantize": "nf4", "precision": "fp32"},
    ],
)
def test_it_resumes_to_the_bit_under_another_schedule(layout, train, out, tmp_path):
    options = runs.wide_job(tmp_path) | NARROW | {"steps": 6} | layout
    unbroken = train(**options)
    programs.train(out, **options, stop_after=3)
    assert read_manifest(runs.checkpoint(out, 3))["version"] == 4
    assert read_state(runs.checkpoint(out, 3))
    programs.train(out, resume="auto", offload="all", recompute="reentrant", paranoid=True)
    assert runs.outcome(out) == runs.outcome(unbroken.folder)


def test_a_checkpoint_from_the_background_is_the_same(train, out, tmp_path):
    options = runs.wide_job(tmp_path) | NARROW | {"steps": 4, "precision": "fp32"}
    saved = read_state(runs.checkpoint(train(**options, save_every=2).folder, 2))
    programs.train(out, **options, stop_after=2)
    stopped = read_state(runs.checkpoint(out, 2))
    assert all(torch.equal(saved[name], stopped[name]) for name in stopped)


@pytest.mark.parametrize(("first", "second"), [("fp32", "bf16"), ("bf16", "fp32")])
def test_it_may_change_on_resuming_and_that_is_stated(first, second, case, train, out):
    options = case | {"optimizer": "adamw", "lr": 1e-3, "precision": "fp32"}
    programs.train(out, **options, state_precision=first, stop_after=2)
    resumed = programs.shardline("train", out=out, resume="auto", state_precision=second)
    assert "--state-precision" in resumed.stdout
    # Moments within 2^-8 give steps within 2^-8, of a loss that falls by hundredths.
    expected = train(**options).column("loss")
    assert programs.Run(out).column("loss") == pytest.approx(
        expected, abs=50 * compare.LOSS_TOLERANCE
    )
