"""Steps in where PyTorch would silently do the wrong thing to a sharded parameter."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardline._errors import InputError
from shardline.torch._runtime import runtimes
from shardline.torch._unit import Slot

HANDLERS = DTensor._op_dispatcher._custom_op_handlers
PLAIN_DATA: Any = torch._C.TensorBase.data
COUNTERS = ("step", "mu_product", "eta", "mu")  # PyTorch's optimizers keep these as plain scalars


def set_data(parameter: DTensor, value: Tensor) -> None:
    """PyTorch's setter changes a DTensor's wrapper, and leaves its shard as it was."""
    slots = (slot for runtime in runtimes.values() for slot in runtime.slots)
    slot = next((slot for slot in slots if slot.parameter is parameter), None)
    if slot is None:
        PLAIN_DATA.__set__(parameter, value)
        return
    if value.shape != slot.shape:
        raise InputError(f"{slot.name} is sharded, and cannot change its shape")
    shard = slot.own_shard(value.detach(), value.dtype, "the new data")
    if shard.placements != parameter.placements:
        shard = shard.redistribute(placements=parameter.placements)
    PLAIN_DATA.__set__(parameter, shard)
    parameter._local_tensor, parameter._spec = shard._local_tensor, shard._spec


def zero_all(op: Any, args: tuple[Any, ...], _: Any) -> None:
    """Counts as a change, as `zero_` does, so that `no_sync` sees every kind of `zero_grad`."""
    op([getattr(each, "_local_tensor", each) for each in args[0]])
    torch.autograd.graph.increment_version(args[0])


def guard_dtensors() -> None:
    DTensor.data = property(PLAIN_DATA.__get__, set_data)
    HANDLERS[torch.ops.aten._foreach_zero_.default] = zero_all


def refuse_original(slot: Slot, original: Any) -> None:
    """Refuses gradients for a parameter that a shard has replaced. The script may still hold it."""

    def refuse(_: Tensor) -> None:
        raise InputError(
            f"a reference to {name} from before shard has got a gradient, which the model would "
            "never see; read the weight from its module, inside the forward pass"
        )

    name, original._replaced_by = slot.name, slot
    if original.requires_grad:
        original.register_hook(torch.utils.hooks.unserializable_hook(refuse))


def fit_state(slot: Slot, state: dict[str, Any]) -> None:
    """Cuts whole tensors to this rank's shard, and refuses another's. An optimizer loads either."""
    for key, value in state.items():
        if isinstance(value, Tensor) and value.shape == slot.shape and key not in COUNTERS:
            state[key] = slot.own_shard(value, value.dtype, "the optimizer's state")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def before_step(optimizer: Any, *_: Any) -> None:
    stepped = {id(each): each for group in optimizer.param_groups for each in group["params"]}
    for parameter in stepped.values():
        if slot := getattr(parameter, "_replaced_by", None):
            raise InputError(
                f"the optimizer holds {slot.name} as it was before shard, and would not train the "
                "model; make the optimizer after shard"
            )
    for runtime in runtimes.values():
        if slots := [slot for slot in runtime.slots if id(slot.parameter) in stepped]:
            runtime.before_step(slots)
        for slot in slots:
            parameter = slot.parameter
            fit_state(slot, optimizer.state.get(parameter, {}))
            if parameter.grad is not None:  # foreach ops on DTensors do not count as a change
                torch.autograd.graph.increment_version(parameter)


register_optimizer_step_pre_hook(before_step)
