"""Reads, loads and changes whole weights outside a pass."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardline._errors import StateError
from shardline.torch._links import CPU, finish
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
    return gather_state(model, nn.Module.state_dict(model, keep_vars=True), rank0_only, CPU)


def gather_state(
    model: nn.Module, state: dict[str, Any], rank0_only: bool, device: torch.device
) -> dict[str, Any]:
    """Replaces the tensors of a state dict that was made with `keep_vars` by whole copies."""
    parts = sharded_parts(model)
    runtime = parts[0].runtime
    check_ready(model)
    if not all(part.is_whole for part in parts):
        runtime.wait(Stop.FULL_STATE)
    keeps = not rank0_only or runtime.ranks.rank == 0
    slots = {id(slot.parameter): slot for slot in slots_of(parts)}
    copies: dict[int, Tensor | None] = {}  # tied names share one
    for name, value in list(state.items()):
        if isinstance(value, Tensor):
            if id(value) not in copies:
                if isinstance(value, DTensor):
                    whole = gather_like(runtime, slots[id(value)], value)
                else:
                    whole = value.detach().clone()
                copies[id(value)] = whole.to(device) if keeps else None
            state[name] = copies[id(value)]
    return state if keeps else {}


@contextlib.contextmanager
def gathered(module: nn.Module, *, write_back: bool = True) -> Iterator[None]:
    """Inside, the module's parameters are whole, and calling it involves no other rank.

    All ranks must enter. With `write_back`, each keeps its shard of what it has changed.
    """
    parts = sharded_parts(module)
    check_ready(module)
    with gathered_parts(parts, write_back):
        yield


@contextlib.contextmanager
def gathered_parts(
    parts: list[Parameters],
    write_back: bool,
    rank0_only: bool = False,
    device: torch.device | None = None,
    with_gradients: bool = False,
) -> Iterator[None]:
    parts = [part for part in parts if not part.is_whole]
    if not parts:
        yield
        return
    runtime = parts[0].runtime
    runtime.wait(Stop.FULL_STATE)
    keeps = not rank0_only or runtime.ranks.rank == 0
    shards, wholes = {}, {}
    for slot in [slot for slot in slots_of(parts) if slot.set_aside is None]:
        shard = slot.parameter
        whole = nn.Parameter(gather_like(runtime, slot, shard).to(device), shard.requires_grad)
        if whole.requires_grad:
            whole.register_hook(refuse_gradient)
        if with_gradients and shard.grad is not None:
            whole.grad = gather_like(runtime, slot, shard.grad).to(device)
        if keeps:
            shards[slot], wholes[slot] = shard, whole
    try:
        for slot, whole in wholes.items():
            slot.parameter, slot.set_aside = whole, shards[slot]
        for part in parts:
            part.is_whole = keeps
        yield
        for slot, shard in shards.items() if write_back else ():
            whole = wholes[slot]
            with torch.no_grad():
                shard.copy_(slot.cut(whole, shard.dtype))
            shard.requires_grad_(whole.requires_grad)
            if with_gradients:
                shard.grad = None if whole.grad is None else slot.cut(whole.grad, shard.dtype)
    finally:
        for part in parts:
            part.is_whole = False
        for slot, shard in shards.items():
            slot.parameter, slot.set_aside = shard, None


@torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
def refuse_gradient(_: Tensor) -> None:
    raise StateError("a backward pass has reached a gathered copy of a weight; run it outside")


def cut_state(parameters: Parameters, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Lets `load_state_dict` take whole tensors, and fill a model that is on the meta device."""
    module = parameters.module()
    assert module is not None
    for name, slot in parameters.slots.items():
        value, parameter = state.get(prefix + name), slot.parameter
        if not isinstance(value, Tensor) or value.shape != slot.shape or parameters.is_whole:
            continue  # PyTorch says what is wrong
        value = state[prefix + name] = slot.own_shard(value, parameter.dtype, "the state dict")
        if parameter.is_meta and not value.is_meta:
            empty = slot.cut(torch.zeros((), device="cpu").expand(slot.shape), parameter.dtype)
            torch.utils.swap_tensors(parameter, nn.Parameter(empty, parameter.requires_grad))
    for name, buffer in module._buffers.items():
        if buffer is not None and buffer.is_meta and prefix + name in state:
            module._buffers[name] = torch.empty_like(buffer, device=parameters.device)
