"""Optimizer states as FSDP1 stores them, by parameter name, and its clipping of gradients."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import _CHECKPOINT_PREFIX
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from shardline._errors import InputError
from shardline.torch._guards import COUNTERS
from shardline.torch._links import CPU
from shardline.torch._modules import runtime_of, sharded_parts
from shardline.torch._scheduler import Stop
from shardline.torch._sharding import from_first_rank
from shardline.torch._state import gather_like, slots_of
from shardline.torch._unit import Slot


def names_of(model: nn.Module) -> dict[Tensor, str]:
    return {each: name.replace(_CHECKPOINT_PREFIX, "") for name, each in model.named_parameters()}


def slots_by_name(model: nn.Module) -> dict[str, Slot]:
    names = names_of(model)
    return {names[slot.parameter]: slot for slot in slots_of(sharded_parts(model))}


def groups_of(model: nn.Module, optimizer: Any) -> list[list[str]]:
    names = names_of(model)
    if any(each not in names for group in optimizer.param_groups for each in group["params"]):
        raise InputError("the optimizer has a parameter that is not this model's")
    return [[names[each] for each in group["params"]] for group in optimizer.param_groups]


def by_name(state: dict[str, Any], groups: list[list[str]]) -> dict[str, Any]:
    """Keys an optimizer's own state dict, which numbers the parameters, by their names."""
    saved = state["param_groups"]
    if [len(group["params"]) for group in saved] != list(map(len, groups)):
        raise InputError("this optimizer state was saved for other groups of parameters")
    pairs = list(zip(saved, groups, strict=True))
    names = {n: name for old, new in pairs for n, name in zip(old["params"], new, strict=True)}
    return state | {
        "state": {names[number]: dict(values) for number, values in state["state"].items()},
        "param_groups": [old | {"params": new} for old, new in pairs],
    }


def gather_optimizer_state(
    model: nn.Module, state: dict[str, Any], rank0_only: bool, to_cpu: bool
) -> dict[str, Any]:
    runtime, slots = runtime_of(model), slots_by_name(model)
    runtime.wait(Stop.FULL_STATE)
    keeps = not rank0_only or runtime.ranks.rank == 0
    for name, values in state["state"].items():
        for key, value in values.items():
            if isinstance(value, DTensor):
                slot = slots[name]
                alike = value.shape == slot.shape and value.placements == slot.parameter.placements
                value = gather_like(runtime, slot, value) if alike else value.full_tensor()
            if isinstance(value, Tensor) and keeps:
                values[key] = value.to("cpu" if to_cpu else value.device, copy=True)
    return state if keeps else {}


def cut_optimizer_state(
    model: nn.Module, optimizer: Any, state: Any, rank0_only: bool
) -> dict[str, Any]:
    """What `optimizer.load_state_dict` takes. With `rank0_only`, the others' `state` is unread."""
    runtime, slots = runtime_of(model), slots_by_name(model)
    sends = runtime.ranks.rank == 0
    if rank0_only:  # first all but the tensors, so that those can go one at a time
        runtime.wait(Stop.FULL_STATE)
        outline = pytree.tree_map_only(Tensor, lambda each: each.to("meta"), state)
        outline = runtime.ranks.collect(outline if sends else None)[0]
        state = state if sends else outline
    if not isinstance(state, dict) or not {"state", "param_groups"} <= state.keys():
        raise InputError("an optimizer's state is a dict with 'state' and 'param_groups'")

    saved = [key for group in state["param_groups"] for key in group["params"]]
    numbered = all(isinstance(key, int) for key in saved)
    if optimizer is not None:
        groups = groups_of(model, optimizer)
    elif len(state["param_groups"]) == 1:
        wanted = set(saved)
        groups = [[name for name in names_of(model).values() if numbered or name in wanted]]
    else:
        raise InputError("this optimizer state has several groups of parameters; give optim")
    if numbered:
        state = by_name(state, groups)
    if [set(group["params"]) for group in state["param_groups"]] != list(map(set, groups)):
        raise InputError("this optimizer state was saved for other groups of parameters")

    def cut(name: str, key: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or isinstance(value, DTensor):
            return value
        slot = slots.get(name)
        if rank0_only:
            value = from_first_rank(runtime, value, CPU, known=True)
        if slot is None or (not value.ndim and (slot.shape or key in COUNTERS)):
            return value.clone()
        if value.shape != slot.shape:
            raise InputError(
                f"the optimizer's {key} of {name} has the shape {tuple(value.shape)}, "
                f"but only a scalar or {tuple(slot.shape)} can be sharded"
            )
        return slot.cut(value, value.dtype)

    numbers = {name: number for number, name in enumerate(sum(groups, []))}
    return {
        **state,
        "state": {
            numbers[name]: {key: cut(name, key, value) for key, value in values.items()}
            for name, values in state["state"].items()
        },
        "param_groups": [
            {key: value for key, value in old.items() if key != "param_names"}
            | {"params": [numbers[name] for name in new]}
            for old, new in zip(state["param_groups"], groups, strict=True)
        ],
    }


@torch.no_grad()  # type: ignore[untyped-decorator]
def clip_gradients(model: nn.Module, max_norm: float, order: float) -> Tensor:
    """Returns a plain tensor. Units may differ in their sharding, and some parameters have none."""
    part = sharded_parts(model)[0]
    ranks, device = part.runtime.ranks, part.device
    part.runtime.wait(Stop.BARRIER)
    gradients, norms, unsharded_norms = [], [torch.zeros((), device=device)], []
    for gradient in (each.grad for each in model.parameters() if each.grad is not None):
        sharded = isinstance(gradient, DTensor)
        gradients.append(local := gradient.to_local() if sharded else gradient)
        if local.numel():
            wide = torch.promote_types(local.dtype, torch.float32)
            norm = torch.linalg.vector_norm(local, order, dtype=wide).to(device, torch.float32)
            if sharded:
                copies = ranks.size / gradient._spec.num_shards
                norms.append(norm / copies ** (1 / order))
            else:
                unsharded_norms.append(norm)
    by_rank = torch.zeros(ranks.size, device=device)
    by_rank[ranks.rank] = torch.linalg.vector_norm(torch.stack(norms), order)
    ranks.all_reduce(by_rank)
    total = torch.linalg.vector_norm(torch.stack([*by_rank, *unsharded_norms]), order)
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for place in {each.device for each in gradients}:
        torch._foreach_mul_([each for each in gradients if each.device == place], factor.to(place))
    return total
