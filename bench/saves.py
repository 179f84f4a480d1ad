"""Times what a checkpoint costs a run of GPT-2 124M, when it is written in the background and not.

    ./run --version && python bench/saves.py [--rounds N] [--ranks N] [--out FOLDER]

The two kinds of run take turns, and differ only in a --memory-limit that has no room for the copy.
The pause is the time between steps. The whole cost adds what the steps lose while a thread writes,
as it shares the cores with them: it is the time from one save to the next, less as many steps as
fast as those just before a save. Both include the removal of an old checkpoint.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from turns import BUILD

EVERY = 6  # steps, which must outlast a write
UNDISTURBED = 2  # of them, before each save
SAVES = 5  # of which the first has nothing to remove, and the last has no step after it
JOB = ["--model", "gpt2", "--from-scratch", "--data", "random", "--seq-len", "256"]
JOB += ["--batch-size", "2", "--micro-batch", "1", "--keep", "1", "--log-every", "1"]
JOB += ["--save-every", str(EVERY), "--steps", str(EVERY * SAVES + 1)]


def time_saves(options: list[str], out: Path) -> list[tuple[float, float]]:
    """Each save's pause and whole cost. A step's line is printed after any save has begun."""
    command = [str(BUILD / "shardline"), "train", *options, "--out", str(out)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        ends = [time.monotonic() for line in process.stdout if line.startswith("step")]
    if process.returncode != 0:
        raise SystemExit(process.returncode)
    lines = (out / "metrics.jsonl").read_text().splitlines()
    steps: list[float] = [json.loads(line)["step_seconds"] for line in lines]
    costs = []
    for first in range(2 * EVERY - 1, EVERY * SAVES - 1, EVERY):  # the step that the save follows
        last = first + EVERY - 1
        seconds = ends[last] - ends[first - 1]
        around = (
            steps[first + 1 - UNDISTURBED : first + 1] + steps[last + 2 - UNDISTURBED : last + 2]
        )
        costs.append(
            (seconds - sum(steps[first : last + 1]), seconds - EVERY * statistics.mean(around))
        )
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--ranks", default="1")
    parser.add_argument("--threads", default="auto")
    parser.add_argument("--out", help="a folder on the disk to measure, with 5 GB free")
    arguments = parser.parse_args()
    job = [*JOB, "--ranks", arguments.ranks, "--threads", arguments.threads]
    plan = json.loads(subprocess.check_output([BUILD / "shardline", "plan", *job, "--json"]))
    tight = plan["memory_bytes"] - plan["checkpoint_copy_bytes"] // 2
    kinds = {"Training waits": [*job, "--memory-limit", str(tight)], "In the background": job}
    costs: dict[str, list[tuple[float, float]]] = {kind: [] for kind in kinds}
    for _ in range(arguments.rounds):
        for kind, options in kinds.items():
            with tempfile.TemporaryDirectory(dir=arguments.out) as folder:
                costs[kind] += time_saves(options, Path(folder, "run"))
    print("| A save | Pause: median (range) | Whole cost: median (range) |\n|---|---|---|")
    for kind, measured in costs.items():
        cells = [
            f"{statistics.median(each):.2f} s ({min(each):.2f} to {max(each):.2f})"
            for each in zip(*measured, strict=True)
        ]
        print(f"| {kind} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
