"""Whole weights, outside a pass: reading, loading and changing them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardline.torch._links import finish
from shardline.torch._modules import Parameters, check_ready, sharded_parts
from shardline.torch._runtime import Runtime
from shardline.torch._scheduler import Stop
from shardline.torch._unit import Slot


def gather_like(runtime: Runtime, slot: Slot, sharded: DTensor) -> Tensor:
    """A whole copy of a tensor that is sharded as the slot's parameter is."""
    with runtime.acting():
        shard = sharded._local_tensor.detach().reshape(-1)
        link = slot.unit.layout.link
        (flat,) = finish(link.gather([shard], [slot.chunk], shard.dtype))
        whole = flat[: slot.shape.numel()].view(slot.shape)
        return whole.clone() if flat is shard or len(flat) > whole.numel() else whole


def slots_of(parts: list[Parameters]) -> list[Slot]:
    return list(dict.fromkeys(slot for part in parts for slot in part.slots.values()))


def full_state_dict(model: nn.Module, *, rank0_only: bool = False) -> dict[str, Any]:
    """The state dict that the model would have unsharded, on the CPU. All ranks must call it.

    With `rank0_only`, the other ranks get an empty dict, and never hold more than one whole tensor.
    """
    parts = sharded_parts(model)
    runtime = parts[0].runtime
    check_ready(model)
    runtime.wait(Stop.FULL_STATE)
    keeps = not rank0_only or runtime.ranks.rank == 0
    slots = {id(slot.parameter): slot for slot in slots_of(parts)}
    copies: dict[int, Tensor | None] = {}  # tied names share one
    state: dict[str, Any] = nn.Module.state_dict(model, keep_vars=True)
    for name, value in list(state.items()):
        if isinstance(value, Tensor):
            if id(value) not in copies:
                if isinstance(value, DTensor):
                    whole = gather_like(runtime, slots[id(value)], value)
                else:
                    whole = value.detach().clone()
                copies[id(value)] = whole.cpu() if keeps else None
            state[name] = copies[id(value)]
    return state if keeps else {}


@contextlib.contextmanager
def gathered(module: nn.Module, *, write_back: bool = True) -> Iterator[None]:
    """Inside, the module's parameters are whole, and calling it involves no other rank.

    All ranks must enter. With `write_back`, each keeps its shard of what it has changed.
    """
    parts = [part for part in sharded_parts(module) if not part.is_whole]
    if not parts:
        yield
        return
    runtime = parts[0].runtime
    check_ready(module)
    runtime.wait(Stop.FULL_STATE)
    shards = {slot: slot.parameter for slot in slots_of(parts) if slot.set_aside is None}
    wholes = {
        slot: nn.Parameter(gather_like(runtime, slot, shard), requires_grad=False)
        for slot, shard in shards.items()
    }
    try:
        for slot, whole in wholes.items():
            slot.parameter, slot.set_aside = whole, shards[slot]
        for part in parts:
            part.is_whole = True
        yield
        if write_back:
            with torch.no_grad():
                for slot, shard in shards.items():
                    shard.copy_(slot.cut(wholes[slot], shard.dtype))
    finally:
        for part in parts:
            part.is_whole = False
        for slot, shard in shards.items():
            slot.parameter, slot.set_aside = shard, None


def cut_state(parameters: Parameters, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Lets `load_state_dict` take whole tensors, and fill a model that is on the meta device."""
    module = parameters.module()
    assert module is not None
    for name, slot in parameters.slots.items():
        value, parameter = state.get(prefix + name), slot.parameter
        if not isinstance(value, Tensor) or value.shape != slot.shape or parameters.is_whole:
            continue  # PyTorch says what is wrong
        if not isinstance(value, DTensor):
            value = state[prefix + name] = slot.cut(value, parameter.dtype)
        if parameter.is_meta and not value.is_meta:
            empty = slot.cut(torch.zeros((), device="cpu").expand(slot.shape), parameter.dtype)
            torch.utils.swap_tensors(parameter, nn.Parameter(empty, parameter.requires_grad))
    for name, buffer in module._buffers.items():
        if buffer is not None and buffer.is_meta and prefix + name in state:
            module._buffers[name] = torch.empty_like(buffer, device=parameters.device)
