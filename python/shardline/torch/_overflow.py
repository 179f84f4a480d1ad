"""Makes a GradScaler on every rank see an overflow on any.

DTensor's own handler looks at the first gradient's placement alone. If that one is replicated, as a
scalar's is, the ranks would disagree on whether to step.
"""

from typing import Any

import torch
import torch.distributed as distributed
from torch.distributed.tensor import DTensor

from shardline.torch._guards import HANDLERS
from shardline.torch._runtime import runtimes

UNSCALE = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
pytorchs_unscale = HANDLERS[UNSCALE]


def unscale(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    gradients, found_inf, *rest = args
    meshes = {each.device_mesh for each in gradients if isinstance(each, DTensor)}
    owners = [runtime.ranks for runtime in runtimes.values() if meshes & runtime.ranks.meshes()]
    if meshes.difference(*(ranks.meshes() for ranks in owners)):
        pytorchs_unscale(op, args, kwargs)
        return
    if any(layout.offloads for ranks in owners for layout in ranks.layouts.values()):
        torch.cuda.current_stream().synchronize()  # the scaler does not wait for its copies
    op([getattr(each, "_local_tensor", each) for each in gradients], found_inf, *rest, **kwargs)
    for ranks in owners:
        ranks.all_reduce(found_inf, distributed.ReduceOp.MAX)


def synchronize_overflows() -> None:
    HANDLERS[UNSCALE] = unscale
