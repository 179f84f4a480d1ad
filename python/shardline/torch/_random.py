"""Gives a shard its own rows of the random numbers that the whole tensor would get.

On CPUs, DTensor draws for the shard alone, so ranks with one seed would all get the same rows.
"""

from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from shardline.torch._guards import HANDLERS
from shardline.torch._runtime import runtimes

aten = torch.ops.aten
RANDOM_OPS = (
    aten.normal_.default,
    aten.uniform_.default,
    aten.log_normal_.default,
    aten.exponential_.default,
    aten.geometric_.default,
    aten.cauchy_.default,
    aten.bernoulli_.float,
    aten.bernoulli.default,
    aten.rand_like.default,
    aten.randn_like.default,
    aten.randint_like.default,
    aten.randint_like.low_dtype,
)


def draw(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensor, *rest = args
    mesh, placements, shard = tensor.device_mesh, tensor.placements, tensor._local_tensor
    ours = any(mesh in runtime.ranks.meshes() for runtime in runtimes.values())
    if not ours or any(each.is_partial() for each in placements):
        del HANDLERS[op]  # PyTorch's default handler can be reached only by removing ours
        try:
            return op(*args, **kwargs)
        finally:
            HANDLERS[op] = draw
    sizes, starts = compute_local_shape_and_global_offset(tensor.shape, mesh, placements)
    own = tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
    whole = shard.new_zeros(tensor.shape)
    whole[own] = shard  # bernoulli reads it
    drawn = op(whole, *rest, **kwargs)[own]
    if op._schema.is_mutable:
        shard.copy_(drawn)
        return tensor
    return DTensor.from_local(
        drawn.clone(), mesh, placements, shape=tensor.shape, stride=whole.stride()
    )


def draw_as_if_whole() -> None:
    HANDLERS.update(dict.fromkeys(RANDOM_OPS, draw))
