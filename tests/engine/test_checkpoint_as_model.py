"""eval and generate read a checkpoint as they do the model that is exported from it."""

import json
import shutil

import pytest
from harness import programs
from harness.files import contents, flip_a_bit
from harness.runs import checkpoint, tiny_job


def stopped_run(folder, **options):
    job = tiny_job(folder) | {"lr": 0.01, "ranks": 2} | options
    programs.train(folder / "run", **job, stop_after=7)
    saved = checkpoint(folder / "run", 7)
    programs.shardline("export", checkpoint=saved, out=folder / "model")
    job["model"].unlink()
    return saved, folder / "model", {"data": job["data"], "seq_len": 8}


def generate(model, **options):
    result = programs.shardline("generate", model=model, prompt="abc", json=True, **options)
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    "layout", [{}, {"ranks": 3}, {"ranks": 2, "sharding": "none", "precision": "bf16"}]
)
def test_a_checkpoint_gives_its_models_loss_and_text(shared, layout):
    saved, model, data = shared(stopped_run)
    before = contents(saved.parent)
    assert programs.evaluate(model=saved, **data, **layout) == programs.evaluate(
        model=model, **data, **layout
    )
    sampling = {"temperature": 1, "max_new_tokens": 20} | layout
    assert generate(saved, **sampling) == generate(model, **sampling)
    assert contents(saved.parent) == before


def test_a_lora_checkpoint_is_evaluated_with_its_adapters(tmp_path, train):
    job = tiny_job(tmp_path) | {"lr": 0.01}
    job |= {"model": train(**job).model, "lora_rank": 2, "lora_alpha": 16, "eval_data": job["data"]}
    run = train(**job)
    loss = programs.evaluate(model=checkpoint(run.folder, 10), data=job["data"], seq_len=8)["loss"]
    # Only the micro-batches differ, and with them the order of sums.
    assert loss == pytest.approx(run.metrics[-1]["eval_loss"], rel=1e-6)
    assert loss != pytest.approx(run.metrics[0]["initial_eval_loss"], rel=1e-3)
    refusal = programs.shardline(
        "eval",
        model=checkpoint(run.folder, 10),
        adapter=run.folder / "adapter",
        data=job["data"],
        status=2,
    )
    assert "--adapter cannot be added to the checkpoint" in refusal.stderr


def test_a_damaged_or_reshaped_checkpoint_is_refused(shared, tmp_path):
    saved, _, data = shared(stopped_run)
    refusal = programs.shardline("eval", model=saved, **data, set="n_layer=1", status=2)
    assert "is of another model" in refusal.stderr
    copy = shutil.copytree(saved, tmp_path / "copy")
    flip_a_bit(copy / "shard-00001.safetensors")
    assert "shard-00001" in programs.shardline("eval", model=copy, **data, status=2).stderr
