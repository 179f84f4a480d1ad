"""GRPO: teaches a model to name the larger of two numbers, from rewards alone.

python grpo.py --model HuggingFaceTB/SmolLM2-135M-Instruct --out tuned

Each step samples a group of replies to each question, and favours those that beat their group.
Change `question` and `reward` for a task of your own. It also runs under mpirun or torchrun, where
each rank asks its own questions and rank 0 reports on its own.
"""

import argparse
import functools
import random
import re
import time

import shardline
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", required=True)
parser.add_argument("--out", required=True)
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--questions", type=int, default=8, help="a step, over all ranks")
parser.add_argument("--group", type=int, default=8, help="replies to each question")
parser.add_argument("--updates", type=int, default=1, help="on each step's replies")
parser.add_argument("--lr", type=float, default=2e-5)
parser.add_argument("--precision")
arguments = parser.parse_args()
if arguments.group < 2:
    parser.error("--group must be at least 2, since replies are compared")

REPLY_TOKENS, LONGEST_ROW, CLIP = 3, 64, 0.2
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
Problem = tuple[int, int]
PROBLEMS = [(a, b) for a in range(10, 100) for b in range(10, 100) if a != b]
random.Random(0).shuffle(PROBLEMS)
HELD_OUT, TRAINED = PROBLEMS[:200], PROBLEMS[200:]


def question(problem: Problem) -> list[int]:
    return list(tokenizer.encode(f"Which is larger, {problem[0]} or {problem[1]}? Answer: "))


def reward(problem: Problem, reply: shardline.Reply) -> float:
    found = re.search(r"\d+", str(tokenizer.decode(reply.tokens)))
    return float(found is not None and found[0] == str(max(problem)))


def sample(
    trainer: shardline.Trainer, problems: list[Problem]
) -> tuple[list[shardline.Reply], torch.Tensor]:
    """From the model's own softmax, whatever its generation_config.json asks for."""
    plain = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    replies = trainer.generate(list(map(question, problems)), REPLY_TOKENS, **plain)
    return replies, torch.tensor(list(map(reward, problems, replies)))


def padded(rows: list[list[int]] | list[list[float]]) -> torch.Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)


def clipped_loss(
    logprobs: torch.Tensor, sampled: torch.Tensor, advantages: torch.Tensor, shares: torch.Tensor
) -> torch.Tensor:
    ratio = (logprobs - sampled).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return -(gain * shares).sum()


def train_on(trainer: shardline.Trainer, problems: list[Problem]) -> float:
    problems = [problem for problem in problems for _ in range(arguments.group)]
    replies, rewards = sample(trainer, problems)
    groups = rewards.view(-1, arguments.group)
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
    rows = list(zip(map(question, problems), replies, strict=True))
    ids = padded([prompt + reply.tokens for prompt, reply in rows])
    mask = padded([[1] * (len(prompt) + len(reply.tokens)) for prompt, reply in rows])
    in_reply = padded([[0] * len(prompt) + [1] * len(reply.tokens) for prompt, reply in rows])
    loss = functools.partial(
        clipped_loss,
        sampled=padded([[0.0] * len(prompt) + reply.logprobs for prompt, reply in rows]),
        advantages=advantages.view(-1, 1),
        shares=in_reply / in_reply.sum(1, keepdim=True) / (len(rows) * trainer.ranks),
    )
    for _ in range(arguments.updates):
        trainer.step(ids, ids.masked_fill(in_reply == 0, -100), mask, loss=loss)
    return float(rewards.mean())


def report(trainer: shardline.Trainer, text: str) -> None:
    if trainer.rank == 0:
        print(f"{time.monotonic() - start:5.0f} s  {text}", flush=True)


start = time.monotonic()
options = {"lr": arguments.lr, "precision": arguments.precision, "seq_len": LONGEST_ROW}
rows_a_step = arguments.questions * arguments.group
with shardline.Trainer(arguments.model, batch_size=rows_a_step, dropout=0, **options) as trainer:
    if arguments.questions % trainer.ranks:
        parser.error("--questions must be a multiple of the ranks")
    dice = random.Random(trainer.rank)
    report(trainer, f"held-out reward before: {sample(trainer, HELD_OUT)[1].mean():.3f}")
    for step in range(1, arguments.steps + 1):
        mean = train_on(trainer, dice.sample(TRAINED, arguments.questions // trainer.ranks))
        report(trainer, f"step {step}: reward {mean:.3f}")
    report(trainer, f"held-out reward after: {sample(trainer, HELD_OUT)[1].mean():.3f}")
    trainer.export(arguments.out)
