"""`barrier`, `no_sync` and the wrapper of `generate`, which control how the ranks keep in step."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from shardline.torch._modules import Parameters, runtime_of, sharded_parts
from shardline.torch._runtime import in_autograd
from shardline.torch._scheduler import Stop


def barrier(model: nn.Module) -> None:
    """Waits until all ranks have called it, and meanwhile serves those that still run the model."""
    runtime_of(model).wait(Stop.BARRIER)


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Keeps gradients whole and on this rank, until a backward pass outside reduces them."""
    parts = sharded_parts(model)
    unsynced = parts[0].runtime.scheduler.unsynced
    units = {slot.unit.index for part in parts for slot in part.slots.values()} - unsynced
    unsynced |= units
    try:
        yield
    finally:
        unsynced -= units


def generating(parameters: Parameters, generate: Callable[..., Any]) -> Callable[..., Any]:
    """A rank whose replies are complete serves those whose replies are longer."""

    @functools.wraps(generate)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        runtime = parameters.runtime
        scheduler = runtime.scheduler
        if parameters.is_whole or scheduler.generating or runtime.thread.depth or in_autograd():
            return generate(*args, **kwargs)
        scheduler.generating = True
        try:
            result = generate(*args, **kwargs)
        finally:
            scheduler.generating = False
            if not runtime.failure:
                runtime.run(scheduler.forget(set(scheduler.trusted)))
        runtime.wait(Stop.GENERATE)
        return result

    return wrapper
