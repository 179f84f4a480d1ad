"""Examples of varied lengths for gpu-check's packed runs, and what it reads from such a run."""

import json
import random
from collections import Counter
from pathlib import Path

from by_op import COMPUTE_STREAM, steps_of


def draw_lengths(count: int, mean: int, longest: int) -> list[int]:
    """Log-normal, as those of chats roughly are."""
    dice = random.Random(0)
    lengths = (round(mean * dice.lognormvariate(-0.18, 0.6)) for _ in range(count))
    return [min(max(length, 2), longest) for length in lengths]


def write_examples(path: Path, lengths: list[int], prompts: bool) -> Path:
    """Each example keeps to a few of the first 257 ids, so attention has something to learn.

    With `prompts`, its first half has no targets.
    """
    dice = random.Random(0)
    rows = [{"input_ids": dice.choices(dice.sample(range(257), 8), k=size)} for size in lengths]
    for row, size in zip(rows, lengths, strict=True):
        if prompts:
            row["labels"] = [-100] * (size // 2) + row["input_ids"][size // 2 :]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def describe_ops(trace: Path, skipped_steps: int) -> str:
    """A table of the compute stream's time in a step. Tracing lengthens every op a little."""
    steps = steps_of(trace)[skipped_steps:]
    events = [event for step in steps for event in step if event["tid"] == COMPUTE_STREAM]
    counts = Counter(event["args"]["op"] for event in events)
    microseconds = dict.fromkeys(counts, 0.0)
    for event in events:
        microseconds[event["args"]["op"]] += event["dur"]
    total = sum(microseconds.values())
    lines = [f"{'':14}{'':26}{'launches':>9}{'ms':>9}{'share':>8}"]
    for op, time in sorted(microseconds.items(), key=lambda item: -item[1]):
        count, milliseconds = counts[op] / len(steps), time / len(steps) / 1000
        lines.append(f"{'':14}{op:26}{count:9.0f}{milliseconds:9.1f}{time / total:8.1%}")
    return "\n".join(lines)
