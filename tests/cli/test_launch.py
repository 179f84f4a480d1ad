"""Starting ranks, joining other launchers' jobs, and leaving no process behind."""

import contextlib
import fcntl
import json
import os
import pty
import signal
import struct
import subprocess
import termios

import pytest
from harness import programs
from harness.jobs import MPIEXEC_ALLOWANCES, hear_signals, is_running, state_and_parent, wait_until
from harness.programs import BUILD, SHARDLINE

PROBE = BUILD / "tests" / "launch_probe"
PATIENCE = 60  # seconds; only a hang comes near it

ALLOCATION = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOBID": "7",
    "SLURM_NTASKS": "4",
    "SLURM_PROCID": "0",
    "SLURM_NODELIST": "localhost",
}
SRUN = ALLOCATION | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4"}


def run(*command, **variables):
    return programs.run(command, status=None, env=variables, timeout=PATIENCE)


def mpirun(ranks, *command):
    return run("mpiexec", "-n", ranks, *command, **MPIEXEC_ALLOWANCES)


def places(result):
    assert result.returncode == 0, result.stderr
    return sorted(
        (json.loads(line) for line in result.stdout.splitlines()), key=lambda p: p["rank"]
    )


def sizes(result):
    return [place["size"] for place in places(result)]


class Job:
    """A command with two running ranks."""

    def __init__(self, command):
        self.command = command
        ranks = [json.loads(command.stdout.readline()) for _ in range(2)]
        self.ranks = [rank["pid"] for rank in ranks]
        self.numbers = [rank["rank"] for rank in ranks]
        self.mpiexec = ranks[0]["parent"]
        while (above := state_and_parent(self.mpiexec)[1]) != command.pid:
            assert above, "the ranks have ended"
            self.mpiexec = above  # MPICH puts a proxy in between

    def finish(self):
        """Waits for the command and all that it started, and returns its status and errors."""
        errors = self.command.communicate(timeout=PATIENCE)[1]
        processes = [*self.ranks, self.mpiexec]
        wait_until(lambda: not any(map(is_running, processes)), "a process was left behind")
        return self.command.returncode, errors


@contextlib.contextmanager
def running(action):
    with subprocess.Popen(
        [PROBE, "2", action],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=hear_signals,
    ) as command:
        try:
            yield Job(command)
        finally:
            command.kill()


@pytest.mark.parametrize("ranks", [0, 1])
def test_one_rank_starts_neither_a_launcher_nor_mpi(ranks):
    [place] = places(run(PROBE, ranks, "exit"))
    assert (place["size"], place["mpi"], place["parent"]) == (1, 0, os.getpid())


@pytest.mark.parametrize("ranks", [2, 5])
def test_ranks_start_quietly_and_unbound(ranks):
    result = run(PROBE, ranks, "exit")
    cores = len(os.sched_getaffinity(0))
    assert [
        (place["rank"], place["local_rank"], place["size"], place["local_size"], place["cores"])
        for place in places(result)
    ] == [(rank, rank, ranks, ranks, cores) for rank in range(ranks)]
    assert result.stderr == ""


@pytest.mark.parametrize("status", [1, 2, 75])
def test_the_exit_status_is_passed_on_without_a_banner(status):
    result = run(PROBE, 2, "exit", status)
    assert (result.returncode, result.stderr) == (status, "failed\n")


def test_one_rank_can_end_the_job():
    result = run(PROBE, 3, "abort", 2)
    assert result.returncode == 2
    assert "-----" not in result.stderr


def test_ranks_see_the_terminal_and_its_width():
    ours, theirs = pty.openpty()
    with open(ours, "rb"), open(theirs, "wb"):
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 93, 0, 0))
        result = subprocess.run(
            [PROBE, "2", "exit"], stdout=subprocess.PIPE, stderr=theirs, timeout=PATIENCE
        )
    assert [place["columns"] for place in places(result)] == [93, 93]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_command_ends_every_process(number):
    with running("wait") as job:
        os.killpg(job.command.pid, number)  # as a terminal does
        assert job.finish() == (-number, "")


def test_ranks_that_catch_a_signal_get_time_to_finish():
    with running("stop") as job:
        job.command.terminate()
        assert job.finish() == (75, "")


def test_a_killed_rank_ends_the_job_and_is_reported():
    with running("wait") as job:
        os.kill(job.ranks[1], signal.SIGKILL)
        status, errors = job.finish()
    assert status == 1
    assert f"rank {job.numbers[1]} was killed" in errors


def test_ranks_do_not_outlive_a_killed_mpiexec(monkeypatch, tmp_path):
    for variable in ("TMPDIR", "OMPI_MCA_btl_vader_backing_directory"):
        monkeypatch.setenv(variable, str(tmp_path))  # it gets no chance to remove its files
    with running("wait") as job:
        os.kill(job.mpiexec, signal.SIGKILL)
        assert job.finish()[0] == 1


@pytest.mark.parametrize("ranks", [0, 2])
def test_under_mpirun_it_joins_the_job(ranks):
    assert sizes(mpirun(2, PROBE, ranks, "exit")) == [2, 2]


@pytest.mark.parametrize(("started", "asked"), [(2, 1), (1, 2)])
def test_under_mpirun_another_rank_count_is_refused_once(started, asked):
    result = mpirun(started, PROBE, asked, "exit")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.count(f"--ranks is {asked}, but mpirun started {started}") == 1


def test_a_refusal_is_printed_though_the_first_rank_starts_last():
    late = '[ "${OMPI_COMM_WORLD_RANK:-$PMI_RANK}" != 0 ] || sleep 1.5; exec "$@"'
    result = mpirun(2, "sh", "-c", late, "sh", SHARDLINE, "train", "--nonsense")
    assert result.returncode == 2
    assert result.stderr.count("unknown option --nonsense") == 1


@contextlib.contextmanager
def slurm_task(has_terminal):
    """The variables of a step's first task, which was started from a terminal in any case."""
    ours, theirs = pty.openpty()
    stdin = theirs if has_terminal else subprocess.DEVNULL
    with (
        open(ours, "rb"),
        open(theirs, "wb"),
        subprocess.Popen(["sleep", "600"], stdin=stdin, start_new_session=True) as task,
    ):
        try:
            yield SRUN | {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(task.pid)}
        finally:
            task.kill()


@pytest.mark.parametrize(
    "shell", [ALLOCATION, SRUN | {"SLURM_STEP_ID": "4294967290"}], ids=["sbatch", "salloc"]
)
def test_a_shell_in_a_slurm_allocation_is_not_a_job(shell):
    assert sizes(run(PROBE, 0, "exit", **shell)) == [1]
    assert sizes(run(PROBE, 2, "exit", **shell)) == [2, 2]


def test_the_shell_of_srun_pty_is_not_a_job():
    with slurm_task(has_terminal=True) as shell:
        assert sizes(run(PROBE, 0, "exit", **shell)) == [1]
        assert sizes(run(PROBE, 2, "exit", **shell)) == [2, 2]


def test_srun_from_an_interactive_shell_starts_one_job():
    """mpiexec stands in for srun's PMI server, and sh gives its ranks the variables of tasks."""
    as_tasks = """
        export SLURM_PROCID=${OMPI_COMM_WORLD_RANK-$PMI_RANK} SLURM_STEP_NUM_TASKS=2
        exec env -u OMPI_COMM_WORLD_SIZE -u MPI_LOCALNRANKS "$@"
    """
    with slurm_task(has_terminal=False) as task:
        refused = run(PROBE, 0, "exit", **task)
        names = ("SLURM_STEP_ID", "SLURM_PTY_PORT", "SLURM_TASK_PID")
        step = ["env", *(f"{name}={task[name]}" for name in names)]
        assert sizes(mpirun(2, *step, "sh", "-c", as_tasks, "sh", PROBE, 0, "exit")) == [2, 2]
    assert refused.returncode == 2 and "srun --mpi=pmix" in refused.stderr


def test_srun_tasks_that_mpi_cannot_connect_are_refused():
    first, second = (run(PROBE, 0, "exit", **SRUN | {"SLURM_PROCID": task}) for task in "01")
    assert (first.returncode, second.returncode, second.stderr) == (2, 2, "")
    assert "srun --mpi=pmix" in first.stderr


def test_a_single_srun_task_needs_no_mpi_and_may_start_ranks():
    task = SRUN | {"SLURM_STEP_NUM_TASKS": "1"}
    assert sizes(run(PROBE, 0, "exit", **task)) == [1]
    assert sizes(run(PROBE, 2, "exit", **task)) == [2, 2]


@pytest.mark.parametrize("worker", ["0", "3"])
def test_several_torchrun_workers_are_refused(worker):
    result = run(PROBE, 0, "exit", WORLD_SIZE="4", RANK=worker, TORCHELASTIC_RUN_ID="none")
    assert result.returncode == 2
    assert "--ranks 4" in result.stderr


def test_one_torchrun_worker_may_start_ranks():
    result = run(PROBE, 2, "exit", WORLD_SIZE="1", RANK="0", TORCHELASTIC_RUN_ID="none")
    assert sizes(result) == [2, 2]
