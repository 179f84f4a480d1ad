"""Ctrl-C, SIGTERM and SIGUSR1 save a run at a step that all ranks agree on."""

import os
import signal
import subprocess

import pytest
from harness import programs
from harness.runs import finish, rank_processes, read_until, saved_steps, tiny_job, training


@pytest.fixture
def job(tmp_path):
    """It never ends by itself, and its first steps do not depend on its length."""
    return tiny_job(tmp_path) | {"steps": 10**9, "schedule": "constant", "out": tmp_path / "run"}


@pytest.mark.parametrize(
    ("number", "ranks", "receiver"),
    [(signal.SIGINT, 1, None), (signal.SIGTERM, 2, None), (signal.SIGUSR1, 2, 1)],
)
def test_a_signal_saves_and_the_run_goes_on_from_there(job, tmp_path, number, ranks, receiver):
    with training(**job, ranks=ranks, save_every=0) as process:
        read_until(process, "step")
        os.kill(process.pid if receiver is None else rank_processes(process)[receiver], number)
        status, output = finish(process)
    assert status == 75, output
    [step] = saved_steps(job["out"])
    assert f"Stopped after step {step} " in output

    options = job | {"ranks": ranks, "stop_after": step + 2}
    resumed = programs.train(**options, resume="auto")
    whole = programs.train(**options | {"out": tmp_path / "whole"})
    assert resumed.column("loss") == whole.column("loss")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_before_the_first_step_ends_the_run_at_once(job, ranks):
    with training(**job, ranks=ranks, eval_data="random", eval_rows=10**9) as process:
        read_until(process, "Data")
        process.terminate()
        assert finish(process)[0] == 75
    assert saved_steps(job["out"]) == []


def test_a_job_killed_at_any_moment_resumes(job, tmp_path):
    """It spends most of its time saving, so that is where the kill lands."""
    options = job | {"ranks": 2, "save_every": 1, "keep": 1, "resume": "auto"}
    with training(**options) as process:
        for _ in range(3):
            read_until(process, "Saved")
        os.kill(rank_processes(process)[1], signal.SIGKILL)
        assert finish(process)[0] == 1
    options["stop_after"] = saved_steps(job["out"])[-1] + 2
    resumed = programs.train(**options)
    whole = programs.train(**options | {"out": tmp_path / "whole"})
    assert resumed.column("loss") == whole.column("loss")
    assert os.listdir(job["out"] / "checkpoints") == [f"step-{options['stop_after']}"]


def test_a_second_interrupt_does_not_wait_for_the_step(job, tmp_path):
    """A resumed run is not evaluated first, and the evaluation in its second has no end."""
    programs.train(**job, stop_after=0)
    endless = {"eval_data": "random", "eval_rows": 10**9, "eval_every": 2}
    with training(**job, **endless, resume="auto") as process:
        read_until(process, "step")
        process.send_signal(signal.SIGINT)
        read_until(process, "Saving after this step")
        for _ in range(1000):  # one that follows at once counts as the first one's echo
            process.send_signal(signal.SIGINT)
            try:
                process.wait(0.05)
                break
            except subprocess.TimeoutExpired:
                continue
        assert process.poll() == -signal.SIGINT
    assert saved_steps(job["out"]) == [0]
