"""Fine-tunes a model on the lines of a text file, fed by a PyTorch DataLoader.

mpirun -n 2 --bind-to none python train.py --model gpt2 --data lines.txt --out run

To save and stop, send mpirun SIGUSR1, or press Ctrl-C if there is no mpirun. The same command then
goes on, with any number of ranks.
"""

import argparse
import math
import signal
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

# mpirun passes this signal on, whereas Ctrl-C makes it kill the ranks.
signal.signal(signal.SIGUSR1, signal.default_int_handler)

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
        share = math.ceil(len(batch) / trainer.ranks)
        own = batch[trainer.rank * share : (trainer.rank + 1) * share]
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
    try:
        for index, batch in enumerate(loader):
            if index < trainer.steps:
                continue  # taken before the checkpoint
            step = trainer.step(**batch, lr=arguments.lr * (1 - index / len(loader)))
            if trainer.rank == 0:
                print(f"step {index + 1} loss {step.loss:.7f} grad_norm {step.grad_norm:.7f}")
            if trainer.steps % arguments.save_every == 0:
                trainer.save(checkpoint)
    finally:
        trainer.save(checkpoint)  # after a signal too
    trainer.export(arguments.out / "model")
