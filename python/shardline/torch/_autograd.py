"""How gathered weights enter autograd's graph without being kept alive by it."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from shardline._errors import StateError
from shardline.torch._runtime import Runtime, storage_of
from shardline.torch._unit import Slot

# Makes a result need a gradient. It never gets one itself.
ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


class Read(torch.autograd.Function):  # type: ignore[misc]
    """Gives whole weights of one unit, and adds their gradients into that unit's."""

    @staticmethod
    def forward(context: Any, runtime: Runtime, slots: list[Slot], *_: Tensor) -> Any:
        context.runtime, context.slots = runtime, slots
        context.set_materialize_grads(False)
        return tuple(runtime.whole(slot).detach() for slot in slots)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        terms = []
        for slot, gradient, (node, _) in zip(
            context.slots, gradients, context.next_functions, strict=True
        ):
            if gradient is not None and is_wanted(node):
                for hook in (getattr(slot.parameter, "_backward_hooks", None) or {}).values():
                    changed = hook(gradient)
                    gradient = gradient if changed is None else changed
                terms.append((slot, gradient))
        if terms:
            context.runtime.add_gradients(context.slots[0].unit, terms)
        return (None,) * (2 + len(gradients))


def is_wanted(node: Any) -> bool:
    """False if the `inputs` of `backward` leave the parameter out."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:
        raise StateError(
            "torch.autograd.grad cannot give a sharded parameter's gradient; "
            "call backward, and read its .grad"
        ) from None


def read(runtime: Runtime, slots: list[Slot]) -> list[Tensor]:
    """Whole weights of one unit. They can be differentiated wherever the caller enables that."""
    parameters = [slot.parameter for slot in slots]
    trained = [slot for slot, each in zip(slots, parameters, strict=True) if each.requires_grad]
    wholes = {}
    if trained and not torch.is_inference_mode_enabled():
        # Autograd would call a parameter's hooks with no gradient, so we call them instead.
        inputs = [
            ANCHOR if each._backward_hooks or each._post_accumulate_grad_hooks else each
            for each in parameters
            if each.requires_grad
        ]
        with torch.enable_grad():
            wholes = dict(zip(trained, Read.apply(runtime, trained, *inputs), strict=True))
    return [wholes[slot] if slot in wholes else runtime.whole(slot).detach() for slot in slots]


def divert_gradient(runtime: Runtime, slot: Slot) -> None:
    """Averages the gradient of a scalar parameter that is used outside a pass, as in a loss."""

    def divert(gradients: tuple[Any, ...]) -> tuple[None]:
        if gradients[0] is not None:
            runtime.add_gradients(slot.unit, [(slot, gradients[0].full_tensor().to(device))])
        return (None,)

    device = slot.unit.layout.device
    if getattr(slot.parameter, "requires_grad", False):
        node = torch.autograd.graph.get_gradient_edge(slot.parameter).node
        if node is not slot.accumulator:
            slot.accumulator = node
            node.register_prehook(divert)


class SavedWeight(NamedTuple):
    """Stands for a view of a gathered weight."""

    slot: Slot
    parameter: Tensor
    version: int
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


def check_version(tensor: Tensor, version: int, what: str) -> None:
    """Autograd leaves this check out wherever there are hooks for saved tensors."""
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: {what} is at version {tensor._version}; expected version {version}"
        )


def saving_handles(runtime: Runtime) -> contextlib.AbstractContextManager[Any]:
    """Inside, autograd saves a handle in place of a weight, which gathers again when it is used.

    A checkpoint counts what is saved, so hooks that are already there are left in charge.
    """
    autograd = torch._C._autograd
    if not autograd._saved_tensors_hooks_is_enabled():
        return contextlib.nullcontext()
    if autograd._top_saved_tensors_default_hooks(True):
        return contextlib.nullcontext()

    def pack(tensor: Tensor) -> Any:
        if type(tensor) is Tensor and torch._C._has_storage(tensor):
            slot = runtime.gathered.get(storage_of(tensor))
            if slot and slot.whole is not None and slot.whole.dtype == tensor.dtype:
                offset = tensor.storage_offset() - slot.whole.storage_offset()
                view = tensor.size(), tensor.stride(), offset
                return SavedWeight(slot, slot.parameter, slot.parameter._version, *view)
        return tensor.detach(), tensor._version  # an output would otherwise keep its own node alive

    def unpack(saved: Any) -> Tensor:
        if not isinstance(saved, SavedWeight):
            tensor, version = saved
            check_version(tensor, version, "a saved tensor")
            return tensor
        check_version(saved.parameter, saved.version, saved.slot.name)
        runtime.join_backward()
        whole = runtime.whole(saved.slot)
        return whole.as_strided(saved.size, saved.stride, whole.storage_offset() + saved.offset)

    hooks: contextlib.AbstractContextManager[Any]
    hooks = torch.autograd.graph.saved_tensors_hooks(pack, unpack)
    return hooks


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(each)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, f.name, None) for f in dataclasses.fields(value)])


def watch(runtime: Runtime, output: Any) -> bool:
    """Hooks the outputs, to see the outermost backward pass begin. Returns whether one can.

    A read's node would not do, since it may first run in a reentrant checkpoint's inner pass.
    """
    computed = [tensor for tensor in tensors_in(output) if tensor.grad_fn]
    for tensor in computed:
        tensor.register_hook(
            torch.utils.hooks.unserializable_hook(lambda _: runtime.join_backward())
        )
    return bool(computed)


def attach(runtime: Runtime, output: Any) -> Any:
    """For a rank that ran nothing: outputs whose backward pass serves the other ranks."""

    def attached(tensor: Tensor) -> Tensor:
        return tensor + ANCHOR.sum().to(tensor) if tensor.is_floating_point() else tensor

    output = pytree.tree_map_only(Tensor, attached, output)
    watch(runtime, output)
    return output
