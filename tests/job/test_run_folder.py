"""The run's folder: which checkpoints stay, what is checked first, and who may write there."""

import os
import resource
import shutil
import socket

import pytest
from harness import programs
from harness.files import contents
from harness.jobs import MPIEXEC_ALLOWANCES
from harness.programs import SHARDLINE, flags, shardline
from harness.runs import (
    checkpoint,
    finish,
    rank_processes,
    read_until,
    saved_steps,
    tiny_job,
    training,
)


@pytest.fixture
def job(tmp_path):
    return tiny_job(tmp_path) | {"out": tmp_path / "run"}


def test_the_newest_checkpoints_stay(job):
    shardline("train", **job, save_every=3, keep=3)
    assert saved_steps(job["out"]) == [6, 9, 10]


def test_overwrite_removes_checkpoints_but_only_when_the_run_starts(job):
    out = job["out"]
    shardline("train", **job, save_every=5)
    (checkpoint(out, 5) / "notes.txt").write_text("mine")
    before = contents(out)
    for mistake in (
        {"data": "missing.txt"},
        {"model": checkpoint(out, 5), "from_scratch": True},
        {"resume": checkpoint(out, 5)},
    ):
        shardline("train", **job | mistake, overwrite=True, status=2)
    assert contents(out) == before
    shardline("train", **job, overwrite=True, stop_after=2)
    assert "Resuming after step 2" in shardline("train", **job, resume="auto").stdout
    assert b"mine" in contents(out).values()


def test_overwrite_spares_a_checkpoint_that_was_set_aside_on_another_disk(job):
    """There it could only be renamed, and its folder of metrics may have been deleted since."""
    shardline("train", **job, save_every=5)
    spared = checkpoint(job["out"], 10).rename(job["out"] / "checkpoints/step-10.set-aside-1")
    before = contents(spared)
    shardline("train", **job, overwrite=True)
    assert contents(spared) == before != {}


def test_an_earlier_model_that_was_the_input_outlives_a_resumed_run(job):
    model = job["out"] / "model"
    shardline("train", **job)
    original = contents(model)
    shardline("train", **job | {"model": model}, overwrite=True, stop_after=2)
    shardline("train", **job | {"model": model}, resume="auto")
    assert contents(job["out"] / "set-aside-1" / "model") == original != contents(model)


def test_a_run_that_keeps_skipping_replaces_no_good_checkpoint(job):
    options = job | {"steps": 30, "precision": "bf16", "save_every": 1, "keep": 1}
    shardline("train", **options, stop_after=5)
    good = contents(checkpoint(job["out"], 5))
    assert "diverged" in shardline("train", **options, resume="auto", lr=1e30, status=1).stderr
    assert saved_steps(job["out"]) == [5, 6]
    assert contents(checkpoint(job["out"], 5)) == good


def test_two_jobs_cannot_share_a_folder_and_the_lock_dies_with_its_job(job):
    with training(**job | {"steps": 10**9}) as first:
        read_until(first, "step")
        refusal = shardline("train", **job, resume="auto", status=2).stderr
        assert f"in use by another job (process {first.pid} " in refusal
    shardline("train", **job, resume="auto")


def test_too_little_room_is_found_before_the_first_step(job):
    free = shutil.disk_usage(job["out"].parent).free
    count = min(free // 10**5, 2**31 - 1)  # a checkpoint takes 0.4 MB
    result = shardline("train", **job | {"steps": count}, save_every=1, keep=count, status=2)
    assert "of free space" in result.stderr
    assert not job["out"].exists()


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_a_read_only_folder_is_found_before_the_first_step(job):
    (job["out"] / "checkpoints").mkdir(0o555, parents=True)
    assert "cannot write in" in shardline("train", **job, status=2).stderr


def test_a_folder_that_ranks_do_not_share_is_refused(job, tmp_path):
    for rank in "01":
        (tmp_path / rank / "run").mkdir(parents=True)
    script = 'cd "$0/${OMPI_COMM_WORLD_RANK:-$PMI_RANK}"; exec "$@"'
    command = ["sh", "-c", script, tmp_path, SHARDLINE, "train", *flags(job | {"out": "run"})]
    result = programs.run(["mpiexec", "-n", 2, *command], env=MPIEXEC_ALLOWANCES, status=2)
    assert f"not the same folder for rank 1 on {socket.gethostname()}" in result.stderr


def test_a_full_disk_on_one_rank_stops_all_and_spares_the_older_checkpoint(job):
    shardline("train", **job | {"steps": 10**9}, stop_after=2)
    good = contents(job["out"] / "checkpoints")
    with training(**job | {"steps": 10**9}, resume="auto", ranks=2, keep=1) as process:
        read_until(process, "step")
        resource.prlimit(rank_processes(process)[1], resource.RLIMIT_FSIZE, (4096, 4096))
        process.terminate()
        status, output = finish(process)
    assert status == 1
    assert "File too large" in output
    assert str(job["out"] / "checkpoints") in output
    assert contents(job["out"] / "checkpoints") == good


def test_the_model_is_exported_even_if_the_last_checkpoint_does_not_fit(job):
    limit = f"--fsize={200_000}"  # between the model's size and a checkpoint's
    result = programs.run(["prlimit", limit, SHARDLINE, "train", *flags(job)], status=1)
    assert "File too large" in result.stderr
    assert saved_steps(job["out"]) == []
    assert (job["out"] / "model" / "model.safetensors").exists()
