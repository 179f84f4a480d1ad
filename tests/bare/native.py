"""Trains with shardline.Trainer on two ranks. An argument names a package to use beside it."""

import sys

import shardline


def multiply_with_torch():
    import torch

    torch.set_num_threads(2)
    assert (torch.ones(300, 300) @ torch.ones(300, 300)).sum() == 300**3


options = {"lr": 0.003, "seq_len": 64, "threads": 2}
if "mpi4py" in sys.argv:
    from mpi4py import MPI

    options["comm"] = MPI.COMM_WORLD.Dup()
if "torch-first" in sys.argv:
    multiply_with_torch()

with shardline.Trainer("config.json", **options) as trainer:
    rows = [list(range(trainer.rank, trainer.rank + 64))]
    losses = [trainer.step(rows).loss for _ in range(10)]
    if "torch-last" in sys.argv:
        multiply_with_torch()
    losses += [trainer.step(rows).loss for _ in range(10)]
    assert trainer.ranks == 2 and losses[-1] < losses[0] / 2, (trainer.ranks, losses)
    print(f"rank {trainer.rank} of 2: loss {losses[0]:.4f} to {losses[-1]:.4f}")
