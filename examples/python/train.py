"""Fine-tunes a model on the lines of a text file, fed by a PyTorch DataLoader.

mpirun -n 2 --bind-to none python train.py --model gpt2 --data lines.txt --out run
torchrun --nproc-per-node 2 train.py --model gpt2 --data lines.txt --out run

A stop signal to any rank saves, and exits with status 75. The same command then goes on, with any
number of ranks. Send mpirun SIGUSR1, which it passes on: at Ctrl-C or SIGTERM it kills its ranks.
torchrun passes those two on, and allows 30 seconds for the save.
"""

import argparse
import contextlib
import math
import os
import select
import signal
import sys
from pathlib import Path
from typing import Any

import shardline
import torch
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", required=True)
parser.add_argument("--data", type=Path, required=True)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--batch-size", type=int, default=8, help="lines a step, over all ranks")
parser.add_argument("--seq-len", type=int, default=64)
parser.add_argument("--lr", type=float, default=5e-5)
parser.add_argument("--optimizer", default="adamw")
parser.add_argument("--save-every", type=int, default=100)
arguments = parser.parse_args()

STOPPED = 75
NAMES = "HUP INT QUIT TERM USR1 USR2 XCPU ALRM VTALRM PROF IO PWR STKFLT"
STOP_SIGNALS = [number for number in signal.Signals if number.name[3:] in NAMES.split()]
received: list[int] = []


def on_stop_signals(handler: Any) -> None:
    for number in [*STOP_SIGNALS, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1)]:
        if signal.getsignal(number) not in (signal.SIG_IGN, None):  # nohup's, or a profiler's
            signal.signal(number, handler)


def log(line: str) -> None:
    """Drops the line if the reader has gone or stalled."""
    with contextlib.suppress(OSError):
        if select.select([], [sys.stdout], [], 0)[1]:
            os.write(sys.stdout.fileno(), f"{line}\n".encode())


on_stop_signals(lambda *_: os._exit(STOPPED))  # there is nothing to save yet

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
text = arguments.data.read_text(encoding="utf-8")
lines = [line + tokenizer.eos_token for line in text.splitlines() if line.strip()]

with shardline.Trainer(
    model=arguments.model,
    sharding="full",
    batch_size=arguments.batch_size,
    seq_len=arguments.seq_len,
    optimizer=arguments.optimizer,
) as trainer:

    def collate(batch: list[str]) -> Any:
        """This rank's part of a step. Unlike DistributedSampler, it repeats no line."""
        rows = math.ceil(len(batch) / trainer.ranks)
        own = batch[trainer.rank * rows : (trainer.rank + 1) * rows]
        if not own:
            return {"input_ids": []}
        return tokenizer(
            own,
            padding=True,
            truncation=True,
            max_length=arguments.seq_len,
            return_token_type_ids=False,
            return_tensors="pt",
        )

    order = torch.Generator().manual_seed(0)  # the same on all ranks
    loader = DataLoader(
        lines, arguments.batch_size, shuffle=True, generator=order, collate_fn=collate
    )

    checkpoint = arguments.out / "checkpoint"
    if checkpoint.exists():
        trainer.resume(checkpoint)
    on_stop_signals(lambda number, _: received.append(number))
    stopped = False
    try:
        for index, batch in enumerate(loader):
            if index < trainer.steps:
                continue  # taken before the checkpoint
            if received:
                stopped = True
                break
            step = trainer.step(**batch, lr=arguments.lr * (1 - index / len(loader)))
            if trainer.rank == 0:
                log(f"step {index + 1} loss {step.loss:.7f} grad_norm {step.grad_norm:.7f}")
            if trainer.steps % arguments.save_every == 0:
                trainer.save(checkpoint)
    except shardline.StateError:
        stopped = True  # this rank's step has met the save of one that is stopping
    finally:
        try:
            trainer.save(checkpoint)
        except shardline.StateError:  # this save has met the others' step, and now they know
            trainer.save(checkpoint)
    if not stopped:
        trainer.export(arguments.out / "model")

# Python gives signals their defaults back as it shuts down, which takes a while.
on_stop_signals(signal.SIG_IGN)
sys.exit(STOPPED if stopped else 0)
