"""DPO's references are computed once, for the pairs that a run needs, and survive it."""

import shutil
import signal

import numpy as np
import pytest
from harness import preferences, programs, runs
from harness.checkpoints import read_manifest
from harness.files import contents
from harness.preferences import pairs, write_rows
from safetensors.numpy import load_file


def known(out, step):
    """How many margins a checkpoint has."""
    folder = runs.checkpoint(out, step)
    assert read_manifest(folder)["version"] == 3
    sets = load_file(folder / "references.safetensors").values()
    return sum(int((each < np.finfo(np.float32).max).sum()) for each in sets)


@pytest.fixture
def job(shared, tmp_path):
    return {
        "model": shutil.copytree(shared(preferences.make_model), tmp_path / "base"),
        "data": write_rows(tmp_path / "pairs.jsonl", pairs(count=30)),
        "objective": "dpo",
        "batch_size": 4,
        "schedule": "constant",
        "lr": 1e-3,
    }


def test_a_run_goes_on_without_its_starting_model(job, train):
    whole, parts = train(**job, epochs=2), train(**job, epochs=2, stop_after=1)
    assert known(parts.folder, 1) == 30
    shutil.rmtree(job["model"])
    programs.train(parts.folder, resume="auto")
    assert runs.outcome(parts.folder) == runs.outcome(whole.folder)
    programs.shardline("export", checkpoint=runs.checkpoint(parts.folder, 16), out=job["model"])
    assert contents(job["model"]).keys() == contents(parts.model).keys()


@pytest.mark.parametrize("start", ["model", "scratch", "adapter"])
def test_a_longer_run_scores_its_new_pairs_with_the_starting_model(job, train, start):
    if start == "scratch":
        job |= {"from_scratch": True, "ranks": 2, "precision": "bf16"}
    if start == "adapter":
        job |= {"adapter": train(**job, steps=2, lora_rank=2).folder / "adapter"}
    whole, parts = train(**job, steps=6), train(**job, steps=2)
    assert known(parts.folder, 2) == 8
    programs.train(parts.folder, **job, resume="auto", steps=6)
    assert known(parts.folder, 6) == 24
    assert runs.outcome(parts.folder) == runs.outcome(whole.folder)


def test_a_new_phase_has_the_same_reference(job, train, tmp_path):
    other = write_rows(tmp_path / "other.jsonl", pairs(seed=1, count=4))
    run = train(**job, steps=2, eval_data=other)
    programs.train(run.folder, resume="auto", new_phase=True, data=other, steps=3)
    assert run.metrics[2]["loss"] == pytest.approx(run.metrics[1]["eval_loss"], abs=1e-6)
    assert abs(run.metrics[2]["loss"] - np.log(2)) > 1e-3


@pytest.mark.parametrize("fate", ["gone", "changed"])
def test_new_pairs_are_refused_without_the_starting_model(job, train, fate):
    run = train(**job, steps=2)
    before = contents(run.folder)
    moved = job["model"].rename(job["model"].with_name("moved"))
    if fate == "changed":
        shutil.copytree(run.model, job["model"])
    done = programs.shardline("train", out=run.folder, resume="auto", steps=3, status=2)
    assert "DPO needs the model that the run started from, for 4 pairs" in done.stderr
    assert contents(run.folder) == before
    assert len(programs.train(run.folder, resume="auto", steps=3, model=moved).metrics) == 3


def test_a_damaged_file_of_references_is_passed_over(job, train):
    whole, run = train(**job), train(**job, save_every=2, stop_after=4)
    path = runs.checkpoint(run.folder, 4) / "references.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    done = programs.shardline("train", out=run.folder, resume="auto")
    assert "Passing over a damaged checkpoint" in done.stdout
    assert runs.outcome(run.folder) == runs.outcome(whole.folder)


def stop_while_scoring(options):
    with runs.training(**options) as process:
        runs.read_until(process, "Scoring")
        process.send_signal(signal.SIGTERM)
        status, output = runs.finish(process)
    assert status == 75, output
    assert "Stopped after step 0" in output
    return known(options["out"], 0)


def test_each_stop_before_the_first_step_keeps_what_was_scored(job, train, out):
    count = 12000
    write_rows(job["data"], pairs(count=count))
    job |= {"threads": 1, "resume": "auto"}
    first = stop_while_scoring(job | {"out": out})
    assert 0 < first < stop_while_scoring(job | {"out": out}) < count
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step-0"]
    programs.train(out, **job, stop_after=2)
    whole = train(**job, stop_after=2)
    for name in ("references.safetensors", "shard-00000.safetensors"):
        found, wanted = (runs.checkpoint(each, 2) / name for each in (out, whole.folder))
        assert found.read_bytes() == wanted.read_bytes()
