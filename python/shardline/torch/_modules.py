"""Gives each module of a sharded model a dict of parameters, and a wrapper around its call.

Reading a weight inside a pass gathers it, and that alone makes every result right. As a shortcut,
calling a module reads all of its weights at once, and binds them as plain attributes until it
returns. So a block is one node in autograd's graph, and torch.compile finds ordinary tensors in it.
"""

import operator
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._dynamo.eval_frame import skip_code
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from shardline._errors import InputError, StateError
from shardline.torch._autograd import attach, divert_gradient, read, saving_handles, watch
from shardline.torch._runtime import Runtime, in_autograd
from shardline.torch._unit import Slot, Unit

SHARD_LAST = "change the model first, and call shard last"


class Parameters(dict[str, Any]):
    """A module's `_parameters`. Iterating over it always gives the shards."""

    def __init__(self, module: nn.Module, runtime: Runtime, device: torch.device) -> None:
        super().__init__(module._parameters)
        self.module, self.runtime, self.device = weakref.ref(module), runtime, device
        self.entry = next(runtime.entries)
        self.slots: dict[str, Slot] = {}
        self.binds: dict[Unit, list[Slot]] = {}  # bound when the module is called
        self.unit: Unit | None = None  # the unit that this module heads, if any
        self.moves_inputs = False
        self.input_dtype: torch.dtype | None = None
        self.is_whole = False  # inside `gathered`

    def __getitem__(self, name: str) -> Any:
        if name in self.slots:
            return self.look_up(name)
        return dict.__getitem__(self, name)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def look_up(self, name: str) -> Any:
        runtime, slot = self.runtime, self.slots[name]
        if self.is_whole or not (runtime.thread.depth or (runtime.in_pass and in_autograd())):
            return dict.__getitem__(self, name)
        return read(runtime, [slot])[0] if slot.bound is None else slot.bound

    def __setitem__(self, name: str, value: Any) -> None:
        slot = self.slots.get(name)
        if slot is None and (value is None or self.get(name) is not None):
            dict.__setitem__(self, name, value)
        elif slot is None:
            raise InputError(f"a sharded module cannot be given a parameter {name}; {SHARD_LAST}")
        elif (
            isinstance(value, DTensor)
            and value.shape == slot.shape
            and value.device_mesh == slot.unit.layout.mesh
            and value.placements == getattr(slot.parameter, "placements", None)
            and not any(each.parameter is value for each in self.runtime.slots if each is not slot)
        ):
            slot.parameter = value
        else:
            raise InputError(f"{slot.name} is sharded, and cannot be replaced; {SHARD_LAST}")

    def __delitem__(self, name: str) -> None:
        if name in self.slots:
            raise InputError(f"{self.slots[name].name} is sharded, and must stay; {SHARD_LAST}")
        dict.__delitem__(self, name)

    def __reduce_ex__(self, _: Any) -> NoReturn:
        raise InputError(
            "a sharded model cannot be copied or pickled; copy it before shard, "
            "and save its full_state_dict"
        )

    def call(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        return self.call_through(type(module)._call_impl.__get__(module), *args, **kwargs)

    def call_through(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for `_call_impl`. In compiled code, only a unit of its own breaks the graph."""
        if (torch.compiler.is_dynamo_compiling() and self.unit is None) or self.is_covered():
            return call(*args, **kwargs)
        visit = Visit(self)
        try:
            args, kwargs = visit.enter(args, kwargs)
            output = call(*args, **kwargs)
        except BaseException as error:
            visit.leave(None, error)
            raise
        return visit.leave(output, None)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def is_covered(self) -> bool:
        """Whether an enclosing module's call has already bound all of this module's weights."""
        if self.unit or not self.runtime.thread.depth:
            return self.is_whole and not self.unit
        return all(slot.bound is not None for slots in self.binds.values() for slot in slots)

    def convert(self, argument: Any) -> Any:
        """A list or dict with nothing to convert is not copied, since the module may fill it."""
        if isinstance(argument, Tensor):
            dtype = self.input_dtype if argument.is_floating_point() else None
            return argument.to(self.device if self.moves_inputs else None, dtype)
        leaves, structure = pytree.tree_flatten(argument)
        converted = [self.convert(each) if isinstance(each, Tensor) else each for each in leaves]
        changed = any(map(operator.is_not, leaves, converted))
        return pytree.tree_unflatten(converted, structure) if changed else argument


class Visit:
    """One call of a module."""

    def __init__(self, parameters: Parameters) -> None:
        self.parameters, self.runtime = parameters, parameters.runtime
        self.begins_pass = False
        self.exits = ExitStack()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def enter(self, args: Any, kwargs: Any) -> Any:
        parameters, runtime = self.parameters, self.runtime
        if parameters.is_whole:
            return args, kwargs
        if not runtime.thread.depth:
            if in_autograd():  # a replay
                runtime.join_backward()
            else:
                self.begin_pass()
        runtime.thread.depth += 1
        self.exits.callback(setattr, runtime.thread, "depth", runtime.thread.depth - 1)
        for slots in parameters.binds.values():
            # A module may have been dropped since, as an adapter is once it is merged.
            if unbound := [s for s in slots if s.bound is None and s.parameter is not None]:
                self.exits.enter_context(bound(runtime, unbound))
        if parameters.moves_inputs or parameters.input_dtype:
            args = tuple(map(parameters.convert, args))
            kwargs = {name: parameters.convert(value) for name, value in kwargs.items()}
        return args, kwargs

    def begin_pass(self) -> None:
        module, differentiable = self.parameters.module(), torch.is_grad_enabled()
        assert module is not None
        if differentiable or not self.runtime.scheduler.generating:
            check_ready(module)
        self.runtime.begin_forward(self.parameters.entry, differentiable)
        self.begins_pass = True
        if differentiable:
            self.exits.enter_context(saving_handles(self.runtime))
            for slot in self.runtime.slots:
                if not slot.shape:
                    divert_gradient(self.runtime, slot)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def leave(self, output: Any, error: BaseException | None) -> Any:
        runtime = self.runtime
        if error and not isinstance(error, Exception):  # such as Ctrl-C, which must not wait
            runtime.fail(error)
        try:
            self.exits.close()
        finally:
            if self.begins_pass:
                differentiable = watch(runtime, output)
                elsewhere = runtime.end_forward(differentiable)
                if elsewhere and not differentiable and torch.is_grad_enabled():
                    output = attach(runtime, output)
        return output


# torch.compile of a block skips these, and compiles the block's own forward.
for function in (Parameters.call, Parameters.call_through, Visit.__init__):
    skip_code(function.__code__)


@contextmanager
def bound(runtime: Runtime, slots: list[Slot]) -> Iterator[None]:
    weights = read(runtime, slots)
    versions = [weight._version for weight in weights]
    places = [slot.modules() for slot in slots]
    for slot, weight, owners in zip(slots, weights, places, strict=True):
        slot.bound = weight
        for module, name in owners:
            module.__dict__[name] = weight
    try:
        yield
    finally:
        for slot, owners in zip(slots, places, strict=True):
            slot.bound = None
            for module, name in owners:
                module.__dict__.pop(name, None)
    for slot, weight, version in zip(slots, weights, versions, strict=True):
        if weight._version != version:
            raise StateError(
                f"the forward pass changed {slot.name} in place, but had only a gathered copy; "
                "change weights between passes"
            )


def is_sharded(module: nn.Module) -> bool:
    return isinstance(module._parameters, Parameters)


def own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    tensors = (*module._parameters.items(), *module._buffers.items())
    return [(name, tensor) for name, tensor in tensors if tensor is not None]


def check_ready(root: nn.Module) -> None:
    """Refuses a model that would silently train wrongly."""
    stack = [("", root)]
    while stack:
        prefix, module = stack.pop()
        sharded = is_sharded(module)
        for name, tensor in own_tensors(module):
            if tensor.is_meta:
                raise StateError(f"{prefix}{name} is still on the meta device; load or set it")
            if not sharded and isinstance(tensor, nn.Parameter) and tensor.requires_grad:
                raise InputError(
                    f"{prefix}{name} was added after shard, so its gradient would not be averaged; "
                    + SHARD_LAST
                )
        for slot in module._parameters.slots.values() if sharded else ():
            place, home = slot.parameter._local_tensor.device, slot.unit.layout.mesh.device_type
            if place.type != home:
                raise StateError(f"{slot.name} was moved to {place} after shard; give shard device")
        stack += [(f"{prefix}{name}.", m) for name, m in module._modules.items() if m is not None]


def sharded_parts(model: nn.Module) -> list[Parameters]:
    found = {id(each._parameters): each._parameters for each in model.modules()}
    parts = [each for each in found.values() if isinstance(each, Parameters)]
    if not parts:
        raise InputError(f"this {type(model).__name__} is not sharded; call shard first")
    return parts


def runtime_of(model: nn.Module) -> Runtime:
    return sharded_parts(model)[0].runtime
