"""`shard`: checks its keywords, and translates them into `Settings`."""

from typing import Any, TypeVar

import torch
from torch import nn

from shardline._errors import InputError
from shardline.torch import _recompute
from shardline.torch._blocks import choose_units
from shardline.torch._scheduler import Policy
from shardline.torch._sharding import Settings, choose_device, shard_units

Model = TypeVar("Model", bound=nn.Module)
T = TypeVar("T")

SHARDINGS = {name: name for name in ("full", "gradients", "optimizer", "none")}
RECOMPUTATIONS: dict[Any, str] = {False: "none", True: "non-reentrant", None: "none"}
RECOMPUTATIONS |= {name: name for name in ("none", "non-reentrant", "reentrant", "selective")}
DTYPES: dict[Any, Any] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPES |= {dtype: dtype for dtype in (None, *DTYPES.values())}
SWITCH: dict[Any, bool] = {True: True, False: False}


def choice(keyword: str, value: Any, choices: dict[Any, T]) -> T:
    try:
        return choices[value]
    except (KeyError, TypeError):
        known = ", ".join(map(repr, choices))
        raise InputError(f"{keyword} must be one of {known}, not {value!r}") from None


def shard(
    model: Model,
    *,
    wrap: Any = None,
    sharding: str = "full",
    shard_group: int | None = None,
    reshard_after_forward: bool | None = None,
    recompute: bool | str | None = False,
    precision: str | torch.dtype | None = None,
    reduce_precision: str | torch.dtype | None = None,
    offload: bool = False,
    device: torch.device | str | int | None = None,
    process_group: Any = None,
) -> Model:
    """Shards the model in place over the ranks, and returns it. All ranks must call it.

    Its parameters keep their names and become DTensors, so make the optimizer afterwards.
    Gradients are averaged over the ranks. docs/pytorch.md describes the keywords.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"shard takes a torch.nn.Module, not {type(model).__name__}")
    sharding = choice("sharding", sharding, SHARDINGS)
    reshard = choice("reshard_after_forward", reshard_after_forward, {None: None, **SWITCH})
    if reshard and sharding != "full":
        raise InputError(f"reshard_after_forward=True needs sharding='full', not {sharding!r}")
    if shard_group is not None and (type(shard_group) is not int or shard_group < 1):
        raise InputError(f"shard_group must be a number of ranks, not {shard_group!r}")
    if sharding == "none" and shard_group not in (None, 1):
        raise InputError(f"shard_group={shard_group} has no meaning with sharding='none'")
    settings = Settings(
        Policy(
            reshard=sharding == "full" and reshard is not False,
            linger=not reshard,
            reduce_last=sharding == "optimizer",
        ),
        shard_group=1 if sharding == "none" else shard_group,
        precision=choice("precision", precision, DTYPES),
        reduce_precision=choice("reduce_precision", reduce_precision, DTYPES),
        # transformers' models keep some of their blocks' inputs in fp32, such as rotary tables.
        convert_unit_inputs=not hasattr(model, "_no_split_modules"),
        offload=choice("offload", offload, SWITCH),
    )
    mode = choice("recompute", recompute, RECOMPUTATIONS)
    regions = _recompute.plan_recomputation(model, mode)
    heads = choose_units(model, wrap)
    shard_units(model, heads, settings, choose_device(model, device, offload), process_group)
    _recompute.recompute(*regions, mode)
    return model
