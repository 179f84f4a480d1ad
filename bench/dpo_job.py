"""A real job: DPO on chats, from SmolLM2's published weights, and its trainers."""

import json
import random
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from chat_job import ANSWER_WORDS, MODEL, QUESTION_WORDS, draw_turn, native, recomputing
from gpu_examples import draw_lengths
from turns import BENCH, BUILD, Trainer, Workload

PAIRS_A_STEP = 8  # the default of both


@dataclass(frozen=True)
class DpoJob(Workload):
    """Both trainers take the same pairs in each step, once each."""

    data: Path
    has_full_rows = False
    unit = "pairs"

    def command(self, verb: str) -> list[str]:
        options = ["--objective=dpo", "--shuffle=off", "--save-every=0"]
        if self.lora_rank:
            options += ["--lora-targets=all-linear", "--merge=off"]
        flags = [flag for flag in self.flags() if not flag.startswith("--seq-len")]
        return [str(BUILD / "shardline"), verb, *flags, *options]


def dpo_job(base: Workload, scratch: Path) -> DpoJob:
    job = replace(base, model=Path(MODEL), batch_size=PAIRS_A_STEP, recompute="none")
    count = job.steps * PAIRS_A_STEP
    dice, sizes = random.Random(0), iter(draw_lengths(3 * count, 100, 250))
    turns = {"prompt": ("user", QUESTION_WORDS)}
    turns |= dict.fromkeys(("chosen", "rejected"), ("assistant", ANSWER_WORDS))
    with (scratch / "pairs.jsonl").open("w") as file:
        for _ in range(count):
            pair = {field: [draw_turn(dice, sizes, *turn)] for field, turn in turns.items()}
            print(json.dumps(pair), file=file)
    return DpoJob(**vars(job), data=scratch / "pairs.jsonl")


def shardline(job: Workload, out: Path) -> list[list[str]]:
    timer = [sys.executable, "-S", str(BENCH / "dpo_native.py"), str(out), str(job.batch_size)]
    return [[*timer, *command] for command in native(job, out)]


def trl(job: Workload, out: Path) -> list[list[str]]:
    return [[sys.executable, str(BENCH / "dpo_trl.py"), *job.on_one_rank().flags(), f"--out={out}"]]


# Gradient checkpointing is TRL's default.
DPO_TRAINERS: dict[str, Trainer] = {
    "Shardline": shardline,
    "Shardline, recomputing": recomputing(shardline),
    "TRL": trl,
    "TRL, recomputing": recomputing(trl),
}
