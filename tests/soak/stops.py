"""Stops runs by random signals, to random processes, at random times. See tests/soak/run.

A run's draws depend only on the seed and its number. Where a signal lands also depends on timing.
"""

import contextlib
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from harness import programs, python_jobs, runs
from harness.files import contents
from harness.jobs import STOP_SIGNALS, background, catches, descendants, state_and_parent

STEPS, SAVE_EVERY, EVAL_EVERY = 9, 2, 3
MOST_STOPS = 6  # of one run
HANG_SECONDS = 60
# With these, oneDNN moves its stack to the heap: on AVX2 always, and on AVX-512 with one rank.
BATCH = {"batch_size": 10, "seq_len": 256}


class Layout(NamedTuple):
    program: str
    ranks: int
    precision: str
    kernels: str  # "baseline" multiplies with oneDNN on any x86 processor

    def __str__(self):
        return f"{self.program}, {self.ranks} rank(s), {self.precision}, {self.kernels} kernels"


class Stop(NamedTuple):
    number: signal.Signals
    receiver: str
    moment: str
    delay: float

    def __str__(self):
        return f"{self.number.name} to {self.receiver}, {self.delay:.3f} s into {self.moment}"


def draw_layout(dice):
    return Layout(
        dice.choice(["command", "command", "Python"]),
        dice.choice([1, 2]),
        dice.choice(["fp32", "bf16"]),
        dice.choice(["default", "baseline"]),
    )


def draw_stop(dice, layout):
    common = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1]
    number = dice.choice(dice.choice([common, STOP_SIGNALS]))
    if layout.ranks == 1:
        receiver = dice.choice(["the command", "the group"])
    elif layout.program == "command":
        receiver = dice.choice(["the command", "the group", "mpiexec", "a rank", "all"])
    else:  # mpirun kills its ranks at any stop signal but the one that it passes on
        receiver = dice.choice(["the command", "a rank", "all ranks"])
        number = signal.SIGUSR1 if receiver == "the command" else number
    moments = {"the start": 4, "a step": 8, "a save": 4, "the export": 1}
    moments["an evaluation"] = 3 if layout.program == "command" else 0
    [moment] = dice.choices(list(moments), list(moments.values()))
    longest = {"the start": 0.3 * layout.ranks, "a step": 0.15, "an evaluation": 0.1}
    return Stop(number, receiver, moment, dice.uniform(0, longest.get(moment, 0.05)))


def start(layout, out):
    """Starts the run in `out`, or resumes it."""
    options = BATCH | {"model": str(out.parent / "wide.json"), "precision": layout.precision}
    options |= {"threads": 2 // layout.ranks}
    env = {"SHARDLINE_CPU_KERNELS": layout.kernels.removeprefix("default")}
    if layout.program == "command":
        options |= {"data": out.parent / "text.txt", "tokenizer": "bytes", "steps": STEPS}
        options |= {"eval_data": "random", "eval_rows": 20, "eval_every": EVAL_EVERY}
        options |= {"save_every": SAVE_EVERY, "ranks": layout.ranks, "resume": "auto", "out": out}
        return background([programs.SHARDLINE, "train", *programs.flags(options)], out, env)
    env |= python_jobs.ENVIRONMENT | {"OMP_WAIT_POLICY": "passive"}
    env["SOAK_SIGNALS"] = " ".join(str(number.value) for number in STOP_SIGNALS)
    loop = [sys.executable, Path(__file__).with_name("loop.py"), out, STEPS, SAVE_EVERY]
    return background([*python_jobs.launcher(layout.ranks), *loop, json.dumps(options)], out, env)


def wait_for(job, condition):
    """Or for the job's end."""
    deadline = time.monotonic() + HANG_SECONDS
    while job.command.poll() is None and not condition():
        assert time.monotonic() < deadline, "it hangs before the signal"
        time.sleep(0.002)


def wait_for_moment(job, layout, stop, done):
    """Before its handlers are in place, no program can answer a signal."""
    if layout.program == "command":
        wait_for(job, lambda: catches(job.command.pid, stop.number))
    else:
        wait_for(job, lambda: job.log.read_text().count("listening") == layout.ranks)
    if stop.moment == "a step":
        wait_for(job, lambda: job.steps() > done)
    elif stop.moment == "a save":
        wait_for(job, lambda: job.steps() >= done + SAVE_EVERY - done % SAVE_EVERY)
    elif stop.moment == "the export":
        wait_for(job, lambda: job.steps() == STEPS)
    elif stop.moment == "an evaluation":  # nothing shows its start, but it follows a step
        wait_for(job, lambda: job.steps() > done)
        wait_for(job, lambda: (job.steps() + 1) % EVAL_EVERY == 0 or job.steps() == STEPS)
        time.sleep(0.1)
    time.sleep(stop.delay)


def find_receivers(job, stop, dice):
    """One that has not started yet, or has ended, gives way to the command."""
    processes = job.processes = descendants(job.command.pid)
    parents = {process: state_and_parent(process)[1] for process in processes}
    ranks = [process for process in processes[1:] if process not in parents.values()]
    mpiexec = processes[1:2]
    choices = {"all": processes, "all ranks": ranks, "mpiexec": mpiexec}
    choices |= {"a rank": dice.sample(ranks, len(ranks))[:1], "the group": [-job.command.pid]}
    return choices.get(stop.receiver) or [job.command.pid]


def finish(job):
    try:
        job.command.wait(HANG_SECONDS)
    except subprocess.TimeoutExpired:
        raise AssertionError(f"it hangs:\n{job.log.read_text()}") from None
    return job.finish()


def saved_step(out):
    manifests = [
        *out.glob("checkpoints/step-*/manifest.json"),
        *out.glob("checkpoint/manifest.json"),
    ]
    return max((json.loads(path.read_text())["steps"] for path in manifests), default=0)


def stop_once(layout, out, stop, dice):
    """Returns the status: 75, or 0 if the run ended first."""
    done = saved_step(out)
    with start(layout, out) as job:
        wait_for_moment(job, layout, stop, done)
        seen = job.steps()
        for process in find_receivers(job, stop, dice) if job.command.poll() is None else []:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, stop.number)
        status, errors = finish(job)
    assert status in (0, 75), f"status {status}:\n{errors}"
    saved = saved_step(out)
    assert saved == job.steps() >= seen, f"step {saved} is saved, of {max(job.steps(), seen)}"
    assert status == 75 or saved == STEPS, f"status 0 at step {saved}"
    return status


def run_to_end(layout, out):
    """Returns all that stopping must not change."""
    with start(layout, out) as job:
        status, errors = finish(job)
    assert status == 0, f"status {status} without a signal:\n{errors}"
    records, model = runs.outcome(out)
    last = runs.checkpoint(out, STEPS) if layout.program == "command" else out / "checkpoint"
    return {
        "metrics": records,
        "eval losses": [record.get("eval_loss") for record in programs.Run(out).metrics],
        "model": model,
        "last checkpoint": contents(last, "shard-*"),
    }


class Soak:
    def __init__(self, folder, seed):
        self.folder, self.seed = folder, seed
        self.unbroken = {}  # by layout
        self.stops = 0
        self.counts = Counter()
        (folder / "wide.json").write_text(json.dumps(runs.WIDE_CONFIG))
        (folder / "text.txt").write_text("".join(random.Random(0).choices("abcdefgh ", k=12_000)))

    def check_run(self, number, most_stops, history):
        dice = random.Random(f"{self.seed} {number}")
        layout, out = draw_layout(dice), self.folder / f"run-{number}"
        stops = [draw_stop(dice, layout) for _ in range(MOST_STOPS)]
        history.append(layout)
        for stop in stops[:most_stops]:
            history.append(stop)
            self.stops += 1
            status = stop_once(layout, out, stop, dice)
            self.counts.update([f"status {status}", f"in {stop.moment}", f"to {stop.receiver}"])
            self.counts.update([f"{layout.program} on {layout.ranks}"])
            if status == 0:
                break
        if layout not in self.unbroken:
            whole = self.folder / f"unbroken-{number}"
            self.unbroken[layout] = run_to_end(layout, whole)
            shutil.rmtree(whole)
        for part, result in run_to_end(layout, out).items():
            assert result and result == self.unbroken[layout][part], f"not the same {part}"
        shutil.rmtree(out)


def main(stops=200, seed=1, first_run=1):
    folder = Path(tempfile.mkdtemp(prefix="shardline-soak-"))
    soak, failures = Soak(folder, seed), 0
    for number in itertools.count(first_run):
        history = []
        try:
            soak.check_run(number, stops - soak.stops, history)
            print(f"run {number}: {history[0]}: {len(history) - 1} stops, same bits", flush=True)
        except AssertionError as failure:
            failures += 1
            print(f"run {number} FAILED: {history[0]}", *history[1:], failure, sep="\n  ")
            print(f"  Its files are in {folder}/run-{number}")
            print(f"  To repeat it: tests/soak/run {len(history) - 1} {seed} {number}", flush=True)
        if soak.stops >= stops:
            break
    print("; ".join(f"{name}: {count}" for name, count in sorted(soak.counts.items())))
    print(f"{soak.stops} stops in {number - first_run + 1} runs, seed {seed}: {failures} failed")
    if not failures:
        shutil.rmtree(folder)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
