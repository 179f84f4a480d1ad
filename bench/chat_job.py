"""A real job: LoRA on packed chats, from SmolLM2's published weights, and its trainers."""

import json
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from gpu_examples import draw_lengths
from turns import BENCH, BUILD, Trainer, Workload, shardline

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS_A_STEP = 8
RANK = 16
QUESTION_WORDS, ANSWER_WORDS = 50, 110  # on average
WORDS = ("the", "a", "of", "to", "in", "river", "market", "winter", "letter", "quiet", "opens")


@dataclass(frozen=True)
class ChatJob(Workload):
    """Adapters on every linear layer. Both trainers take the same chats in each step."""

    data: Path
    has_full_rows = False

    def command(self, verb: str) -> list[str]:
        options = ["--lora-targets=all-linear", "--shuffle=off", "--save-every=0", "--merge=off"]
        return [str(BUILD / "shardline"), verb, *self.flags(), *options]


def draw_turn(dice: random.Random, sizes: Iterator[int], role: str, words: int) -> dict[str, str]:
    """`sizes` are percentages of the average number of words."""
    text = " ".join(dice.choices(WORDS, k=words * next(sizes) // 100 + 1))
    return {"role": role, "content": text.capitalize() + "."}


def write_chats(path: Path, count: int) -> Path:
    """Every second chat has two exchanges. Only the assistant's turns are targets."""
    dice = random.Random(0)
    sizes = iter(draw_lengths(4 * count, 100, 250))
    exchange = [("user", QUESTION_WORDS), ("assistant", ANSWER_WORDS)]
    chats = (
        [draw_turn(dice, sizes, *each) for each in exchange * (1 + number % 2)]
        for number in range(count)
    )
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return path


def chat_job(base: Workload, scratch: Path) -> ChatJob:
    job = replace(
        base, model=Path(MODEL), batch_size=CHATS_A_STEP, lora_rank=RANK, recompute="none"
    )
    chats = write_chats(scratch / "chats.jsonl", job.steps * CHATS_A_STEP)
    return ChatJob(**vars(job), data=chats)


def native(job: Workload, out: Path) -> list[list[str]]:
    helper = ["env", f"SHARDLINE_PYTHON={sys.executable}", f"PYTHONPATH={BENCH.parent / 'python'}"]
    return [[*helper, *command] for command in shardline(job, out)]


def peft(job: Workload, out: Path) -> list[list[str]]:
    return [
        [sys.executable, str(BENCH / "peft_job.py"), *job.on_one_rank().flags(), f"--out={out}"]
    ]


def recomputing(trainer: Trainer) -> Trainer:
    return lambda job, out: trainer(replace(job, recompute="non-reentrant"), out)


# Gradient checkpointing is TRL's default.
CHAT_TRAINERS: dict[str, Trainer] = {
    "Shardline": native,
    "Shardline, recomputing": recomputing(native),
    "PEFT": peft,
    "PEFT, recomputing": recomputing(peft),
}
