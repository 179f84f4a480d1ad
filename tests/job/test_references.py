"""DPO's references are computed once, for the pairs that a run needs, and survive it."""

import re
import shutil

import numpy as np
import pytest
from harness import faults, preferences, programs, runs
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


def test_a_phase_with_another_rope_scores_every_pair_again(job, train):
    short, long = train(**job, steps=2), train(**job, steps=7, stop_after=2)
    for run in (short, long):
        programs.train(run.folder, resume="auto", new_phase=True, set="rope_theta=5", steps=5)
    assert short.column("loss") == long.column("loss")


def test_eval_losses_under_another_beta_do_not_end_a_run(job, train):
    job |= {"eval_data": job["data"], "eval_every": 1, "patience": 2, "keep_best": True}
    run = train(**job, steps=3)
    done = programs.shardline("train", out=run.folder, resume="auto", steps=7, dpo_beta=0.001)
    assert "The loss's beta has changed" in done.stdout
    assert len(run.metrics) == 7


def kill_while_scoring(out, **options):
    """Kills it once it has kept its first scores. Gives how many pairs it set out to score."""
    rehearsal = out.with_name("rehearsal")
    if out.exists():
        shutil.copytree(out, rehearsal)
    arguments = ["train", *programs.flags(options), "--out"]
    events = faults.operations([*arguments, rehearsal], rehearsal)
    shutil.rmtree(rehearsal)
    kept = events.index("rename /.shardline-scores.safetensors") + 1
    done = faults.strike([*arguments, out], out, kept + 1, "kill")
    return int(re.search(r"Scoring (\d+)", done.stdout)[1])


@pytest.mark.parametrize("trained", [0, 2])
def test_a_kill_loses_few_scores_and_another_run_takes_none(job, out, tmp_path, trained):
    job |= {"threads": 1, "stop_after": 4}
    if trained:
        faults.train_unharmed(out, **job, steps=trained)
        job |= {"resume": "auto", "epochs": 1}
    wanted = 30 - 4 * trained
    assert kill_while_scoring(out, **job | {"lr": 1}) == wanted
    assert kill_while_scoring(out, **job) == wanted
    assert kill_while_scoring(out, **job) == wanted - 4
    faults.train_unharmed(out, **job)
    assert not list(out.glob(".*"))
    whole = faults.train_unharmed(tmp_path / "whole", **job)
    for name in ("references.safetensors", "shard-00000.safetensors"):
        found, unbroken = (runs.checkpoint(each, 4) / name for each in (out, whole))
        assert found.read_bytes() == unbroken.read_bytes()
