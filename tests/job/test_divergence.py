"""Weights whose loss is not finite, or far above the first step's, replace nothing."""

import json

import numpy as np
import pytest
import shardline as library
from harness import programs
from harness.checkpoints import rewrite_manifest
from harness.files import contents
from harness.programs import shardline
from harness.runs import IDS, checkpoint, saved_steps, tiny_job


@pytest.fixture
def job(tmp_path):
    return tiny_job(tmp_path) | {"out": tmp_path / "run", "schedule": "constant", "warmup_steps": 0}


@pytest.fixture
def trainer(job, built_library):
    with library.Trainer(job["model"], seq_len=8, batch_size=2, dropout=0) as trainer:
        yield trainer


@pytest.mark.parametrize(
    "options",
    [
        {"lr": 5e5},
        {"lr": 5e5, "ranks": 2, "eval_data": "random", "eval_rows": 4},
        {"lr": 5e5, "steps": 1},  # no step's loss shows it
        {"lr": 1e30, "steps": 1},
        {"lr": 3, "save_every": 0},
    ],
)
def test_a_diverged_run_fails_and_replaces_nothing(job, options):
    shardline("train", **job, save_every=5)
    good = [contents(job["out"] / name) for name in ("model", "checkpoints")]
    result = shardline("train", **job | {"save_every": 1} | options, overwrite=True, status=1)
    assert "diverged" in result.stderr
    assert [contents(job["out"] / name) for name in ("model", "checkpoints")] == good


@pytest.mark.parametrize("first_steps", [0, 60])
def test_a_llama_that_overflows_into_guessing_has_diverged(
    model_folder, token_file, job, first_steps
):
    """Its loss is no higher than that of its first step."""
    job |= {"model": model_folder("llama") / "config.json", "data": token_file(2001, 20)}
    job |= {"tokenizer": None, "steps": first_steps + 8, "save_every": 2, "keep": 1, "lr": 0.01}
    shardline("train", **job, stop_after=first_steps)
    assert "diverged" in shardline("train", **job | {"lr": 5e5}, resume="auto", status=1).stderr
    assert saved_steps(job["out"]) == [first_steps]


def test_a_resumed_run_on_harder_rows_than_its_first_is_healthy(job, train, tmp_path):
    np.save(tmp_path / "easy.npy", np.full(33, 7))
    rows = [np.full(32, 7), np.random.default_rng(0).integers(0, 257, 32 * 10 + 1)]
    np.save(tmp_path / "all.npy", np.concatenate(rows))
    options = {"seq_len": 8, "batch_size": 4, "shuffle": "off"}
    base = train(**options, model=job["model"], data=tmp_path / "easy.npy", steps=50, lr=0.01)
    tuned = train(**options, model=base.model, data=tmp_path / "all.npy", steps=10, stop_after=2)
    shardline("train", out=tuned.folder, resume="auto", save_every=4, keep=9)
    assert tuned.metrics[-1]["loss"] > 10 * tuned.metrics[0]["loss"]
    assert saved_steps(tuned.folder) == [2, 4, 8, 10]


def test_a_checkpoint_without_a_verdict_is_not_taken_for_healthy(job):
    """As release 0.1.0 wrote them."""
    out = job["out"]
    shardline("train", **job, keep=1, stop_after=3)
    shardline("train", out=out, resume="auto", lr=100, stop_after=6)
    rewrite_manifest(checkpoint(out, 6), first_loss=None, diverged=None)
    for options in ({"stop_after": 6}, {"status": 1}):
        result = shardline("train", out=out, resume="auto", lr=1e-4, **options)
    assert "step-6" not in result.stderr
    assert saved_steps(out) == [3, 6]


def test_the_last_healthy_checkpoint_stays_however_the_run_goes_on(job, tmp_path):
    out = job["out"]
    shardline("train", **job, save_every=1, keep=1, stop_after=3)
    healthy = contents(checkpoint(out, 3))
    for last in (5, 7):
        shardline("train", out=out, resume="auto", lr=5e5, stop_after=last)
    for _ in range(2):
        assert "diverged" in shardline("train", out=out, resume="auto", status=1).stderr
    assert contents(checkpoint(out, 3)) == healthy
    assert not (out / "model").exists()

    shardline("export", checkpoint=checkpoint(out, 3), out=tmp_path / "model")
    model = contents(tmp_path / "model")
    refused = {"checkpoint": checkpoint(out, 7), "out": tmp_path / "model", "overwrite": True}
    assert "diverged" in shardline("export", **refused, status=1).stderr
    assert contents(tmp_path / "model") == model


def test_the_failure_names_the_checkpoint_to_go_back_to(job):
    out = job["out"]
    shardline("train", **job, save_every=1, stop_after=3)
    message = shardline("train", out=out, resume="auto", lr=5e5, status=1).stderr
    assert f"--resume {checkpoint(out, 3)}" in message
    shardline("train", out=out, resume=checkpoint(out, 3))


def test_diverged_weights_are_not_exported_by_running_again(job):
    options = job | {"lr": 5e5, "steps": 1, "save_every": 1, "resume": "auto"}
    for _ in range(2):
        assert "diverged" in shardline("train", **options, status=1).stderr


def test_a_spike_that_recovers_is_no_failure(job):
    out = job["out"]
    shardline("train", **job | {"steps": 80}, lr=0.01, save_every=1, keep=1, stop_after=5)
    shardline("train", out=out, resume="auto", lr=2, stop_after=6)
    assert saved_steps(out) == [5, 6]
    shardline("train", out=out, resume="auto", lr=0.05)
    losses = programs.Run(out).column("loss")
    assert max(losses) > 2 * losses[0] > 2 * losses[-1]
    assert saved_steps(out) == [80]


def test_overfitting_and_forgetting_are_no_failure(job, tmp_path):
    """The first rows are never seen again, and are also the eval data."""
    np.save(tmp_path / "first.npy", np.full(33, 7))
    np.save(tmp_path / "all.npy", np.concatenate([np.full(32, 7), np.full(32 * 150 + 1, 9)]))
    job |= {"data": tmp_path / "all.npy", "eval_data": tmp_path / "first.npy", "steps": 150}
    run = programs.train(**job, shuffle="off", lr=0.05)
    assert run.metrics[-1]["eval_loss"] > 2 * run.metrics[0]["loss"]


@pytest.mark.parametrize(("lr", "later_steps"), [(5e5, 0), (5e5, 3), (1e30, 3)])
def test_a_diverged_trainer_replaces_nothing(trainer, tmp_path, lr, later_steps):
    trainer.step(IDS, lr=0.01)
    trainer.save(tmp_path / "good/checkpoint")
    trainer.export(tmp_path / "good/model")
    good = contents(tmp_path / "good")
    for _ in range(1 + later_steps):
        trainer.step(IDS, lr=lr)
    with pytest.raises(library.RunError, match="diverged"):
        trainer.save(tmp_path / "good/checkpoint")
    with pytest.raises(library.RunError, match="diverged"):
        trainer.export(tmp_path / "good/model")
    assert contents(tmp_path / "good") == good

    trainer.save(tmp_path / "bad")
    assert json.loads((tmp_path / "bad/manifest.json").read_text())["diverged"]
    trainer.resume(tmp_path / "good/checkpoint")
    trainer.step(IDS, lr=0.01)
    trainer.export(tmp_path / "good/model")


def test_the_verdict_leaves_the_gradient_as_it_was(trainer, tmp_path):
    trainer.step(IDS, lr=0.01)
    gradient = trainer.gradient("transformer.wte.weight")
    trainer.save(tmp_path / "checkpoint")
    assert np.array_equal(trainer.gradient("transformer.wte.weight"), gradient)
    assert gradient.any()
