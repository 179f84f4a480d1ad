"""Shards any PyTorch model over the ranks that torchrun starts.

model = shard(model)
optimizer = torch.optim.AdamW(model.parameters())
"""

from shardline.torch._control import barrier, no_sync
from shardline.torch._shard import shard
from shardline.torch._state import full_state_dict, gathered

__all__ = ["barrier", "full_state_dict", "gathered", "no_sync", "shard"]
