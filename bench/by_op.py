"""Where a step's time goes, from rank 0's trace, beside the least that each op could take."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from turns import WARM_UP_STEPS, Trainer, Workload, measure_peak, take_turn

COMPUTE_STREAM = 0


@dataclass
class Total:
    seconds: float = 0
    compute_floor: float = 0
    memory_floor: float = 0

    @property
    def floor(self) -> float:
        return max(self.compute_floor, self.memory_floor)


def steps_of(trace: Path) -> list[list[Any]]:
    events = [event for event in json.loads(trace.read_text()) if event["ph"] == "X"]
    steps: list[list[Any]] = []
    updating = True
    for event in sorted((e for e in events if e["pid"] == 0), key=lambda event: event["ts"]):
        if updating and event["cat"] != "update":
            steps.append([])
        updating = event["cat"] == "update"
        steps[-1].append(event)
    return steps


def print_totals(totals: dict[str, Total], step_seconds: float) -> None:
    for name, total in sorted(totals.items(), key=lambda item: -item[1].seconds):
        if total.seconds < step_seconds / 2000:
            continue
        line = f"{name:26}{total.seconds * 1e3:9.0f}{total.seconds / step_seconds:13.1%}"
        if total.floor:
            bound = "compute" if total.compute_floor > total.memory_floor else "memory"
            line += f"{total.floor * 1e3:10.0f}{total.floor / total.seconds:14.0%}  {bound}"
        print(line)


def time_by_op(trainer: Trainer, workload: Workload, scratch: Path) -> None:
    trace = scratch / "trace.json"

    def traced(workload: Workload, out: Path) -> list[list[str]]:
        return [[*command, f"--trace={trace}"] for command in trainer(workload, out)]

    peak = measure_peak(workload.precision)
    take_turn(traced, workload, scratch)
    peak = peak.best_of(measure_peak(workload.precision))
    steps = steps_of(trace)[WARM_UP_STEPS["cpu"] :]
    computing: dict[str, Total] = defaultdict(Total)
    beside: dict[str, Total] = defaultdict(Total)
    step_seconds = 0.0
    for step in steps:
        end = max(event["ts"] + event["dur"] for event in step)
        step_seconds += (end - step[0]["ts"]) / 1e6 / len(steps)
        for event in step:
            work = event["args"]
            total = (computing if event["tid"] == COMPUTE_STREAM else beside)[work["op"]]
            total.seconds += event["dur"] / 1e6 / len(steps)
            if not workload.has_full_rows:
                continue  # a trace counts the work of full rows
            total.compute_floor += work["flops"] * workload.ranks / peak.flops / len(steps)
            total.memory_floor += work["bytes"] * workload.ranks / peak.bytes / len(steps)
    computing["waiting"] = Total(step_seconds - sum(each.seconds for each in computing.values()))
    print(f"\n{peak}\nA step takes {step_seconds * 1e3:.0f} ms\n")
    print(f"{'':26}{'ms':>9}{'of the step':>13}{'floor ms':>10}{'floor / time':>14}  bound by")
    print_totals(computing, step_seconds)
    if beside:
        print("\nBeside those and on the same cores, with any wait for other ranks:")
        print_totals(beside, step_seconds)
