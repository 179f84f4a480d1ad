"""Makes a sharded model work with transformers, PEFT and Accelerate, without importing them."""

import functools
import sys
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, NoReturn

import torch.distributed as distributed
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardline._errors import InputError, RunError, StateError
from shardline.torch._control import barrier
from shardline.torch._modules import check_ready, runtime_of
from shardline.torch._runtime import Runtime, runtimes
from shardline.torch._scheduler import Stop

USE_SHARDED = "in place of transformers' Trainer, use shardline.torch.transformers.sharded(Trainer)"


class NoDataParallel:
    """Stands for the names that DistributedDataParallel is to ignore, which it reads first."""

    def __iter__(self) -> NoReturn:
        raise InputError(
            "a sharded model averages its own gradients, and cannot go into "
            f"DistributedDataParallel; {USE_SHARDED}"
        )


def check_accelerate() -> None:
    """Unless Accelerate sees all ranks, each takes all the data and writes the same files."""
    accelerate = sys.modules.get("accelerate.state")
    seen = accelerate and accelerate.AcceleratorState._shared_state.get("num_processes")
    if seen and distributed.is_initialized() and seen != distributed.get_world_size():
        raise InputError(
            f"Accelerate sees {seen} of the {distributed.get_world_size()} ranks; without GPUs, "
            f"pass use_cpu=True, and {USE_SHARDED}"
        )


register_optimizer_step_pre_hook(lambda *_: check_accelerate() if runtimes else None)


def parameters_as_read(model: nn.Module, recurse: bool = True) -> Iterator[Any]:
    """A model's `dtype` and `device` are its first parameter's, so a pass must see it gathered."""
    inside = model._parameters.runtime.thread.depth
    for name, parameter in model.named_parameters(recurse=recurse):
        yield attrgetter(name)(model) if inside else parameter


def on_first_rank(model: nn.Module, write: Callable[[], Any]) -> None:
    """Runs `write` on rank 0. All ranks return when it is done, or raise if it has failed."""
    ranks = runtime_of(model).ranks
    failure = None
    if ranks.rank == 0:
        try:
            write()
        except Exception as error:
            failure = error
    barrier(model)
    cause = ranks.collect(failure and repr(failure))[0]
    if cause:
        raise failure or RunError(f"rank 0 could not save: {cause}")


def whole_on_first_rank(runtime: Runtime, value: Any) -> Any:
    """A shard becomes a whole tensor on rank 0's CPU, and None elsewhere."""
    if not isinstance(value, DTensor):
        return value
    whole = value.detach().full_tensor()
    return whole.cpu() if runtime.ranks.rank == 0 else None


def left_out_of_adapters(model: Any) -> set[str]:
    """Names the base model's frozen matrices. PEFT may save its embeddings and biases."""
    adapters = getattr(model, "peft_config", None)
    if not adapters or not hasattr(model, "get_input_embeddings"):
        return set()
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    embeddings = {each for layer in layers if layer is not None for each in layer.parameters()}
    return {
        name
        for name, each in model.named_parameters(remove_duplicate=False)
        if each.ndim > 1
        and not (each.requires_grad or each in embeddings)
        and not any(word in name for word in ("bias", *adapters))
    }


def state_to_save(model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """On rank 0, all that `save_pretrained` writes is whole. All ranks must call it."""
    runtime = runtime_of(model)
    check_ready(model)
    try:
        runtime.wait(Stop.FULL_STATE)
    except (RunError, StateError) as error:
        raise type(error)(f"all ranks must call save_pretrained or save_model: {error}") from error
    parameters = dict(model.named_parameters(remove_duplicate=False))
    left_out = left_out_of_adapters(model)
    wholes: dict[Any, Any] = {}  # tied names share one
    for name, value in state.items():
        if (key := parameters.get(name, name)) not in wholes and name not in left_out:
            wholes[key] = whole_on_first_rank(runtime, value)
    return {name: wholes.get(parameters.get(name, name), each) for name, each in state.items()}


def saving(model: nn.Module, save: Callable[..., Any]) -> Callable[..., Any]:
    """Rank 0 writes whole weights. If they are whole already, it needs no other rank."""

    @functools.wraps(save)
    def wrapper(*args: Any, state_dict: dict[str, Any] | None = None, **kwargs: Any) -> None:
        state = model.state_dict() if state_dict is None else state_dict
        written = state.keys() - left_out_of_adapters(model)
        if any(isinstance(state[name], DTensor) for name in written):
            state = state_to_save(model, state)
            on_first_rank(model, lambda: save(*args, state_dict=state, **kwargs))
        elif state:  # `full_state_dict` may have given it to rank 0 only
            save(*args, state_dict=state, **kwargs)

    return wrapper
