"""Trains with shardline.torch on two ranks, and follows the losses of an unsharded copy."""

import copy
from pathlib import Path

import torch
import torch.distributed as dist
from shardline.torch import shard
from torch import nn
from torch.nn.functional import mse_loss

dist.init_process_group("gloo")
rank = dist.get_rank()
assert dist.get_world_size() == 2

torch.manual_seed(0)
whole = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(3)))
model = shard(copy.deepcopy(whole))
inputs = torch.randn(2, 8, 16)  # by rank
targets = inputs.tanh() / 2
optimizers = [torch.optim.SGD(each.parameters(), lr=1.0) for each in (model, whole)]

losses = []
for _ in range(20):
    loss = mse_loss(model(inputs[rank]), targets[rank])
    outputs = whole(inputs)
    torch.testing.assert_close(loss, mse_loss(outputs[rank], targets[rank]))
    loss.backward()
    mse_loss(outputs, targets).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    losses.append(loss.item())

assert losses[-1] < losses[0] * 0.8, losses
loaded = Path("/proc/self/maps").read_text()
assert "libmpi" not in loaded and "libshardline.so" not in loaded
print(f"rank {rank} of 2: loss {losses[0]:.4f} to {losses[-1]:.4f}, as unsharded")
dist.destroy_process_group()
