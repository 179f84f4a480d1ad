"""Times several runs of Shardline under the same conditions, on a machine whose speed drifts.

All the runs exist at once, but only one is awake at a time, for a fraction of a second. Each is
charged the time that it was awake.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from turns import WARM_UP_STEPS, Peak, Timing, Workload, measure_peak, shardline

SLICES_A_STEP = 50
ROUNDS_BETWEEN_PEAKS = 10
POLL_SECONDS = 0.005


def family_of(pid: int) -> list[int]:
    """The process and its descendants, parents first."""
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(word) for path in lists for word in path.read_text().split()]
    return [pid, *(each for child in children for each in family_of(child))]


class SlicedRun:
    def __init__(self, workload: Workload, out: Path) -> None:
        self.workload = workload
        self.metrics = out / "metrics.jsonl"
        self.log = out.with_suffix(".log")
        with self.log.open("w") as log:
            self.process = subprocess.Popen(shardline(workload, out)[0], stdout=log, stderr=log)
        self.family: list[int] = []
        self.slice_seconds = self.awake_seconds = 0.0

    def steps_done(self) -> int:
        if self.process.poll():
            sys.exit(f"{self.process.args!r} failed:\n{self.log.read_text()}")
        return self.metrics.read_text().count("\n") if self.metrics.exists() else 0

    def send(self, number: signal.Signals) -> None:
        for pid in self.family:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def warm_up(self) -> None:
        """Its length sets that of the slices, so that all runs end at about the same time."""
        start = time.perf_counter()
        while self.steps_done() < WARM_UP_STEPS["cpu"]:
            time.sleep(POLL_SECONDS)
        self.family = family_of(self.process.pid)
        self.send(signal.SIGSTOP)
        self.slice_seconds = (time.perf_counter() - start) / SLICES_A_STEP

    def is_done(self) -> bool:
        return self.steps_done() == self.workload.steps

    def take_slice(self) -> None:
        start = time.perf_counter()
        self.send(signal.SIGCONT)
        while time.perf_counter() < start + self.slice_seconds and not self.is_done():
            time.sleep(POLL_SECONDS)
        self.send(signal.SIGSTOP)
        self.awake_seconds += time.perf_counter() - start

    def finish(self) -> Timing:
        self.send(signal.SIGCONT)
        _, status, usage = os.wait4(self.process.pid, 0)
        self.process.returncode = os.waitstatus_to_exitcode(status)
        steps = self.steps_done() - WARM_UP_STEPS["cpu"]
        tokens = steps * self.workload.batch_size * self.workload.seq_len
        return Timing((tokens / self.awake_seconds,), usage.ru_maxrss * 1024)

    def close(self) -> None:
        if self.process.returncode is None:
            self.send(signal.SIGCONT)
            self.process.kill()  # its ranks follow it
            self.process.wait()


def time_in_slices(workloads: list[Workload], scratch: Path) -> tuple[list[Timing], Peak]:
    with tempfile.TemporaryDirectory(dir=scratch) as folder, ExitStack() as stack:
        runs: list[SlicedRun] = []
        for number, workload in enumerate(workloads):
            runs.append(SlicedRun(workload, Path(folder, str(number))))
            stack.callback(runs[-1].close)
            runs[-1].warm_up()
        peak, rounds = measure_peak(workloads[0].precision), 0
        while unfinished := [run for run in runs if not run.is_done()]:
            for run in unfinished:
                run.take_slice()
            rounds += 1
            if rounds % ROUNDS_BETWEEN_PEAKS == 0:
                peak = peak.best_of(measure_peak(workloads[0].precision))
        return [run.finish() for run in runs], peak
