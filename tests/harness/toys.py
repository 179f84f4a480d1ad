"""A small model with what makes sharding hard: odd sizes, ties, a scalar and an unused weight."""

import torch
import torch.distributed as distributed
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from harness.torch_ranks import mean_gradients

VOCABULARY, WIDTH, LAYERS = 23, 10, 4


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 3 * width + 1)
        self.down = nn.Linear(3 * width + 1, width, bias=False)
        self.gate = nn.Parameter(torch.rand(1, width))  # so some ranks' shards are empty

    def forward(self, hidden):
        return hidden + self.gate * self.down(functional.gelu(self.up(self.norm(hidden))))


class Toy(nn.Module):
    def __init__(self, reentrant=None, width=WIDTH, layers=LAYERS, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.reentrant = reentrant
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        self.scale = nn.Parameter(torch.tensor(0.3))
        self.unused = nn.Parameter(torch.ones(3))
        self.register_buffer("shift", torch.rand(width))

    def forward(self, rows, route=None):
        hidden = self.embed(rows) + self.shift.to(self.scale.dtype)
        for index in range(len(self.blocks)) if route is None else route:
            if self.reentrant is None:
                hidden = self.blocks[index](hidden)
            else:
                hidden = checkpoint(self.blocks[index], hidden, use_reentrant=self.reentrant)
        return self.head(hidden) * self.scale


def rows_for(rank, step=0):
    return torch.randint(
        VOCABULARY, (2, 6), generator=torch.Generator().manual_seed(99 * step + rank)
    )


def loss_of(model, rank=None, step=0, **keywords):
    rows = rows_for(distributed.get_rank() if rank is None else rank, step)
    logits = model(rows[:, :-1], **keywords)
    return functional.cross_entropy(
        logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32)),
        rows[:, 1:].flatten().to(logits.device),
    )


def plain_backward(model, rank):
    loss_of(model, rank).backward()


def expected_gradients(model):
    return mean_gradients(model, plain_backward)
