"""A job in the background, for tests that do something to its processes."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

from harness.programs import SHARDLINE, TIMEOUT_SECONDS

MPIEXEC_ALLOWANCES = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}

STOP_NAMES = "HUP INT QUIT TERM USR1 USR2 ALRM XCPU VTALRM PROF IO PWR STKFLT RTMIN RTMAX"
STOP_SIGNALS = [signal.Signals[f"SIG{name}"] for name in STOP_NAMES.split()]


def has_open_mpi():
    return "Open" in subprocess.run(["mpirun", "--version"], capture_output=True, text=True).stdout


def state_and_parent(process):
    """("Z", 0) for a process that has gone."""
    try:
        state, parent = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[:2]
    except OSError:
        return "Z", 0
    return state, int(parent)


def is_running(process):
    return state_and_parent(process)[0] != "Z"


def descendants(root):
    processes = [int(path.name) for path in Path("/proc").iterdir() if path.name.isdigit()]
    parents = {process: state_and_parent(process)[1] for process in processes}
    found = [root]
    for ancestor in found:
        found += [process for process, parent in parents.items() if parent == ancestor]
    return found


def rank_of(process):
    """None unless it is a shardline process that a launcher started."""
    if Path(f"/proc/{process}/exe").resolve() != SHARDLINE:
        return None
    for entry in Path(f"/proc/{process}/environ").read_bytes().split(b"\0"):
        name, _, value = entry.partition(b"=")
        if name in (b"OMPI_COMM_WORLD_RANK", b"PMI_RANK"):
            return int(value)
    return None


def catches(process, number):
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.partition("SigCgt:")[2].split()[0], 16) >> (number - 1) & 1


@contextlib.contextmanager
def ends(pair):
    """The two ends of a pipe or a terminal, as files."""
    with open(pair[0], "rb", buffering=0) as ours, open(pair[1], "wb", buffering=0) as theirs:
        yield ours, theirs


def read_to(stream, text):
    seen = b""
    while text not in seen:
        piece = stream.read(2**16)
        assert piece, seen
        seen += piece
    return seen


def hear_signals():
    """For a new process: nohup and a shell's background jobs start deaf to these."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)


def wait_until(condition, complaint):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, complaint
        time.sleep(0.02)


class Job:
    def __init__(self, command, out, log):
        self.command, self.metrics, self.log = command, out / "metrics.jsonl", log
        self.processes = []
        self.ranks = {}  # process ids, by rank

    def steps(self):
        return self.metrics.read_text().count("\n") if self.metrics.exists() else 0

    def reach(self, step):
        self.reach_state(lambda: self.steps() >= step)

    def reach_state(self, condition):
        """Waits for it, and then finds the job's processes."""
        wait_until(lambda: condition() or self.command.poll() is not None, "no progress")
        assert self.command.poll() is None, self.log.read_text()
        self.processes = descendants(self.command.pid)
        self.ranks = {rank_of(process): process for process in self.processes}
        self.ranks.pop(None, None)

    def finish(self):
        """Waits for the command and all that it started, and returns its status and errors."""
        status = self.command.wait(TIMEOUT_SECONDS)
        wait_until(lambda: not any(map(is_running, self.processes)), "a process was left behind")
        self.processes = []
        return status, self.log.read_text()


@contextlib.contextmanager
def background(words, out, env=None, **streams):
    """Starts a command that trains into `out`. Whatever is left of it at the end is killed.

    `streams` are Popen's stdin, stdout and stderr.
    """
    log = out.with_suffix(".errors")
    with log.open("w") as errors:
        command = subprocess.Popen(
            [str(word) for word in words],
            **{"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": errors}
            | streams,
            env=os.environ | MPIEXEC_ALLOWANCES | (env or {}),
            start_new_session=True,
            preexec_fn=hear_signals,
        )
    job = Job(command, out, log)
    try:
        yield job
    finally:
        left = descendants(command.pid) if command.poll() is None else []
        for process in filter(is_running, {*left, *job.processes}):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        command.wait()
