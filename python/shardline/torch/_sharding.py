"""Turns a model's parameters into shards, and groups them into units."""

import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from shardline._errors import InputError
from shardline.torch._control import generating, no_sync
from shardline.torch._guards import guard_dtensors, refuse_original
from shardline.torch._links import CPU
from shardline.torch._modules import SHARD_LAST, Parameters, is_sharded
from shardline.torch._overflow import synchronize_overflows
from shardline.torch._random import draw_as_if_whole
from shardline.torch._ranks import Layout, local_gpu, start_distributed
from shardline.torch._runtime import Runtime, runtime_for
from shardline.torch._scheduler import Policy, Stop
from shardline.torch._state import cut_state
from shardline.torch._transformers_models import NoDataParallel, parameters_as_read, saving
from shardline.torch._unit import Slot, Unit


@dataclass(frozen=True)
class Settings:
    """How to shard, as `shard` and `FullyShardedDataParallel` both describe it."""

    policy: Policy = field(default_factory=Policy)
    shard_group: int | None = None  # None means all ranks
    precision: torch.dtype | None = None  # of gathered weights
    reduce_precision: torch.dtype | None = None  # None means fp32
    convert_unit_inputs: bool = True  # to `precision`; the root's inputs are always converted
    offload: bool = False


@dataclass(frozen=True)
class Place:
    """One name of a parameter."""

    module: nn.Module
    attribute: str
    name: str
    path: tuple[nn.Module, ...]  # from the model down to `module`


def choose_device(model: nn.Module, device: Any, offload: bool) -> torch.device:
    """The device that computes. An offloaded or meta model defaults to a GPU, if there is one."""
    if device is not None:
        chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    else:
        devices = {each.device for each in model.parameters()}
        gpus = {each for each in devices if each.type not in ("cpu", "meta")}
        if len(gpus) > 1:
            raise InputError(f"the model is spread over {sorted(map(str, gpus))}; a rank has one")
        moves = (offload or devices == {torch.device("meta")}) and torch.cuda.is_available()
        chosen = gpus.pop() if gpus else torch.device("cuda" if moves else "cpu")
    if chosen.type not in ("cpu", "cuda"):
        raise InputError(f"the device must be a CPU or a CUDA GPU, not {chosen}")
    if chosen.type == "cpu":
        return CPU
    chosen = chosen if chosen.index is not None else local_gpu()
    torch.cuda.set_device(chosen)
    return chosen


def walk(path: tuple[nn.Module, ...], prefix: str = "") -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Every way from the model to a module. A shared module has several."""
    yield prefix, path
    for name, child in path[-1]._modules.items():
        if child is not None and child not in path:
            yield from walk((*path, child), f"{prefix}{name}.")


def find_places(model: nn.Module, ignored: Collection[Tensor]) -> dict[Tensor, list[Place]]:
    """The parameters that are not sharded yet."""
    places: dict[Tensor, list[Place]] = {}
    left_out = set(ignored)
    for prefix, path in walk((model,)):
        module = path[-1]
        if is_sharded(module):
            continue
        if isinstance(module, torch.jit.ScriptModule) and any(True for _ in module.parameters()):
            raise InputError(
                f"{prefix[:-1] or 'the model'} is TorchScript, which cannot be sharded"
            )
        for attribute, parameter in module._parameters.items():
            if parameter is None or parameter in left_out:
                continue
            name = prefix + attribute
            if type(parameter) is not nn.Parameter:
                raise InputError(f"{name} is a {type(parameter).__name__}, which cannot be sharded")
            if parameter.is_complex() or parameter.layout != torch.strided:
                raise InputError(f"{name} is complex or sparse, and cannot be sharded")
            if parameter.numel():
                places.setdefault(parameter, []).append(Place(module, attribute, name, path))
    return places


def check_alike(runtime: Runtime, facts: dict[str, Any]) -> None:
    first, *others = runtime.ranks.collect(facts)
    for rank, other in enumerate(others, 1):
        if list(first.items()) != list(other.items()):
            name = next((n for n in first | other if first.get(n) != other.get(n)), "their order")
            raise InputError(
                f"all ranks must shard the same model alike, but {name} is {first.get(name)} "
                f"on rank 0 and {other.get(name)} on rank {rank}"
            )


def from_first_rank(runtime: Runtime, tensor: Tensor, device: torch.device, known: bool) -> Tensor:
    """As under DistributedDataParallel, all ranks start from rank 0's values."""
    ranks = runtime.ranks
    if not known:
        return tensor.detach().to("meta")
    if ranks.size == 1 or tensor.layout != torch.strided:
        return tensor.detach()
    group, device = (ranks.group, device) if ranks.serves(device) else (ranks.control, CPU)
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    if ranks.rank == 0:
        copy.copy_(tensor.detach())
    with ranks.explaining_failures():
        distributed.broadcast(copy.view(-1).view(torch.uint8), ranks.members[0], group)
    return copy


def shard_units(
    model: nn.Module,
    heads: Collection[nn.Module],
    settings: Settings,
    device: torch.device,
    group: Any = None,
    ignored: Collection[Tensor] = (),
) -> None:
    """Makes a unit of each of `heads`, and one of the rest. Parts may be sharded already."""
    if is_sharded(model):
        raise InputError(f"this {type(model).__name__} is sharded already")
    places = find_places(model, ignored)
    start_distributed(device)
    group = distributed.group.WORLD if group is None else group
    if not isinstance(group, distributed.ProcessGroup):
        raise InputError(f"process_group must be a group that this rank is in, not {group!r}")
    ranks = distributed.get_world_size(group)
    columns = settings.shard_group or ranks
    if ranks % columns:
        raise InputError(f"shard_group={columns} does not divide the {ranks} ranks")

    runtime = runtime_for(group)
    synchronize_overflows()
    guard_dtensors()
    draw_as_if_whole()
    new = {m: name for name, m in model.named_modules() if not is_sharded(m)}
    if any(each._parameters.runtime is not runtime for each in model.modules() if each not in new):
        raise InputError("a part of this model is sharded over another process group")
    for module, name in new.items():  # PEFT takes a shard's size for the layer's
        if (base := module._modules.get("base_layer")) is not None and base not in new:
            raise InputError(f"{name} got its adapter after shard; {SHARD_LAST}")
    heads = {model, *heads}
    left_out = {None, *ignored}
    buffers = {(m, key): b for m in new for key, b in m._buffers.items() if b not in left_out}
    facts: dict[str, Any] = {
        found[0].name: (tuple(each.shape), each.dtype, len(found)) for each, found in places.items()
    }
    facts |= {f"{new[m]}.{key}": (tuple(b.shape), b.dtype) for (m, key), b in buffers.items()}
    facts["the list of units"] = [name for module, name in new.items() if module in heads]
    facts["the choice of options"] = repr(settings), device.type
    runtime.wait(Stop.BARRIER)
    check_alike(runtime, facts)
    layout = runtime.ranks.layout(columns, device, settings.offload and device.type != "cpu")

    for module in new:
        vars(module)["_parameters"] = Parameters(module, runtime, device)
    make_units(runtime, model, [each for each in new if each in heads], settings, layout)
    flags = [not each.is_meta for each in (*places, *buffers.values())]
    known = iter(runtime.ranks.collect(flags)[0])
    while places:  # each whole parameter is freed as soon as its shard is made
        original = next(iter(places))
        values = from_first_rank(runtime, original, device, next(known))
        add_slot(runtime, original, values, places.pop(original), settings)
    for (module, key), buffer in buffers.items():
        values = from_first_rank(runtime, buffer, device, next(known))
        if values.is_meta or buffer.is_meta:
            module._buffers[key] = values if values.is_meta else values.to(device)
        else:  # it may be shared
            buffer.data = values.to(device)
    for module in new:
        take_over(module, is_root=module is model)


def make_units(
    runtime: Runtime, model: nn.Module, heads: list[nn.Module], settings: Settings, layout: Layout
) -> None:
    policy, policies = settings.policy, runtime.scheduler.policies
    if not (layout.link.overlaps or layout.offloads):
        policy = replace(policy, prefetch_forward=False, prefetch_backward=False)
    for head in heads:
        parameters = head._parameters
        parameters.unit = Unit(len(runtime.units), layout, settings.reduce_precision)
        runtime.units.append(parameters.unit)
        policies.append(replace(policy))
        if head is model or settings.convert_unit_inputs:
            parameters.input_dtype = settings.precision
    model._parameters.moves_inputs = layout.device.type != "cpu"
    for _, path in walk((model,)):
        indexes = [m._parameters.unit.index for m in path if m._parameters.unit]
        if path[-1]._parameters.unit and len(set(indexes)) > 1:
            inner = policies[indexes[-1]]
            if inner.parent is None and not runtime.scheduler.encloses(indexes[-1], indexes[-2]):
                inner.parent = indexes[-2]


def add_slot(
    runtime: Runtime, original: Any, values: Tensor, places: list[Place], settings: Settings
) -> None:
    """A tied parameter belongs to the innermost unit that holds all of its names."""
    common = [m for m in places[0].path if all(m in place.path for place in places)]
    head = next(module for module in reversed(common) if module._parameters.unit)
    slot: Any = getattr(original, "_replaced_by", None)  # tied to a part that is sharded already
    parameter = slot and slot.parameter
    if parameter is None:
        unit = head._parameters.unit
        converted = not isinstance(places[0].module, _BatchNorm)  # it must match its statistics
        slot = Slot(unit, places[0].name, original, settings.precision if converted else None)
        slot.bit = 1 << len(runtime.slots)
        runtime.slots.append(slot)
        unit.slots.append(slot)
        parameter = nn.Parameter(slot.cut(values, original.dtype), original.requires_grad)
        vars(parameter).update(vars(original))
        for hook in (original._backward_hooks or {}).values():
            parameter.register_hook(hook)
        for hook in (original._post_accumulate_grad_hooks or {}).values():
            parameter.register_post_accumulate_grad_hook(hook)
        refuse_original(slot, original)

    binders = [head]
    for place in places:
        if place.attribute not in place.module._parameters.slots:
            place.module._parameters.slots[place.attribute] = slot
            slot.owners.append((weakref.ref(place.module), place.attribute))
        for module in reversed(place.path):
            binders.append(module)
            if module._parameters.unit:
                break
    for module in dict.fromkeys(binders):
        module._parameters.binds.setdefault(slot.unit, []).append(slot)
    slot.parameter = parameter


def take_over(module: nn.Module, is_root: bool) -> None:
    parameters, own = module._parameters, vars(module)  # wrappers pass setattr on
    if parameters.slots:
        module._register_load_state_dict_pre_hook(partial(cut_state, parameters))
    if parameters.binds or parameters.unit or module._modules:
        own["_call_impl"] = parameters.call
        if module._compiled_call_impl:
            own["_compiled_call_impl"] = partial(
                parameters.call_through, module._compiled_call_impl
            )
    if callable(getattr(type(module), "generate", None)):
        own["generate"] = generating(parameters, module.generate)
    if callable(getattr(type(module), "save_pretrained", None)):
        own["save_pretrained"] = saving(module, module.save_pretrained)
    if isinstance(getattr(type(module), "dtype", None), property):
        own["parameters"] = partial(parameters_as_read, module)
    if is_root:
        own["_ddp_params_and_buffers_to_ignore"] = NoDataParallel()
    if is_root and not hasattr(module, "no_sync"):
        own["no_sync"] = partial(no_sync, module)
