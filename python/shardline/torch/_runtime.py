"""Tells the scheduler what happens on this rank, and carries out its actions."""

import atexit
import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from shardline._errors import RunError, StateError
from shardline.torch._links import Transfer, finish
from shardline.torch._ranks import Ranks
from shardline.torch._scheduler import (
    Actions,
    Agree,
    Disagreement,
    Gather,
    Message,
    Reduce,
    Release,
    Scheduler,
    Stop,
)
from shardline.torch._unit import Slot, Unit

CALLS = {
    Stop.OPTIMIZER_STEP: "optimizer.step",
    Stop.BARRIER: "barrier",
    Stop.FULL_STATE: "a call that gathers the whole state",
}


class Thread(threading.local):
    depth = 0  # of calls into sharded modules


def in_autograd() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


class Runtime:
    """All models of a process group share a runtime, so their collectives have one order."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.scheduler = Scheduler()
        self.units: list[Unit] = []
        self.slots: list[Slot] = []
        self.entries = itertools.count()  # numbers the modules that a pass can start from
        self.thread = Thread()
        self.in_pass = False
        self.ending: Callable[[], Any] = lambda: None  # autograd drops it if its pass fails
        self.failure: str | None = None  # after which the ranks are out of step for good
        self.gathered: dict[int, Slot] = {}  # by storage
        self.reductions: list[Transfer[None]] = []  # under way
        # Sent with each message. The first three are sets of slots.
        self.trainable = 0
        self.contributed = 0  # by this rank, since its last message
        self.with_gradient = 0  # on any rank, and not yet published
        self.backward_failed = False
        self.outputs_need_gradients = False

    # Events.

    def begin_forward(self, entry: int, differentiable: bool) -> None:
        self.settle()
        scheduler = self.scheduler
        self.run(scheduler.forget([i for i in scheduler.trusted if self.units[i].is_out_of_date()]))
        self.outputs_need_gradients = False
        self.run(scheduler.begin_forward(entry, differentiable))
        self.in_pass = True

    def end_forward(self, needs_gradients: bool) -> bool:
        """Returns whether any rank's outputs need gradients."""
        self.in_pass = False
        self.outputs_need_gradients = needs_gradients
        if not self.failure:
            self.run(self.scheduler.end())
            if self.scheduler.reduces:
                self.publish()
        return self.outputs_need_gradients

    def join_backward(self, *_: Any) -> None:
        """Begins a backward pass that ends with autograd's present one, unless one has begun."""
        if self.in_pass and not (self.scheduler.backward and self.ending() is None):
            return
        self.settle()
        for slot in self.held_back():
            slot.follow_zero_grad(in_place_too=True)
        ending = functools.partial(self.end_backward)
        torch.autograd.Variable._execution_engine.queue_callback(ending)
        self.ending = weakref.ref(ending)
        self.run(self.scheduler.begin_backward())
        self.in_pass = True

    def end_backward(self) -> None:
        self.in_pass = False
        self.run(self.scheduler.end())
        self.publish()

    def settle(self) -> None:
        """Ends a backward pass that an exception has cut short, and drops its gradients."""
        if not self.in_pass:
            return
        self.in_pass = False
        self.scheduler.pending.clear()
        for slot in self.slots:
            slot.term = None
        self.backward_failed = True
        self.run(self.scheduler.end())
        self.with_gradient = 0
        self.backward_failed = False
        self.publish()

    def whole(self, slot: Slot) -> Tensor:
        unit = slot.unit
        if not self.scheduler.is_reading(unit.index):
            self.run(self.scheduler.read(unit.index))
        if unit.arriving:
            with self.acting():
                unit.finish_gather()
            self.gathered |= {storage_of(each.whole): each for each in unit.slots}
        assert slot.whole is not None
        return slot.whole

    def add_gradients(self, unit: Unit, terms: list[tuple[Slot, Tensor]]) -> None:
        self.join_backward()
        for slot, gradient in terms:
            slot.add_term(gradient)
        terms.clear()
        self.run(self.scheduler.add_gradient(unit.index))

    def wait(self, stop: Stop) -> None:
        """Serves the other ranks until they are here too. The weights may then change."""
        if self.thread.depth or (self.in_pass and in_autograd()):
            raise StateError(f"{CALLS[stop]} cannot be inside a forward or backward pass")
        self.settle()
        for slot in self.held_back():  # before a step, a change in place is more likely clipping
            slot.follow_zero_grad(in_place_too=stop != Stop.OPTIMIZER_STEP)
        self.run(self.scheduler.forget(range(len(self.units))))
        self.run(self.scheduler.wait(stop))
        if stop != Stop.GENERATE:
            self.publish()

    def before_step(self, slots: list[Slot]) -> None:
        self.wait(Stop.OPTIMIZER_STEP)
        for slot in slots:
            if slot.term is not None:
                raise StateError(
                    f"the gradient of {slot.name} is still only on this rank; "
                    "run a step's last backward pass outside no_sync"
                )

    def held_back(self) -> list[Slot]:
        """The slots with a gradient that `no_sync` has kept on this rank."""
        units = (self.units[unit] for unit in self.scheduler.pending)
        return [slot for unit in units for slot in unit.slots if slot.term is not None]

    # Actions.

    @contextlib.contextmanager
    def acting(self) -> Iterator[None]:
        """Runs actions outside the script's autograd and dispatch modes, such as a checkpoint's."""
        if self.failure:
            raise StateError(f"the ranks are out of step since {self.failure}")
        try:
            with (
                self.ranks.explaining_failures(),
                torch.inference_mode(False),
                torch.no_grad(),
                torch._C._DisableTorchDispatch(),
            ):
                yield
        except BaseException as error:
            self.fail(error)
            raise

    def fail(self, error: BaseException) -> None:
        """Records that an action was cut short. A lone rank can instead start afresh."""
        if self.ranks.size > 1:
            self.failure = self.failure or f"an earlier {error!r}"
            return
        self.scheduler.reset()
        self.reductions, self.gathered = [], {}
        for unit in self.units:
            unit.arriving = []
            unit.release()

    def run(self, actions: Actions) -> None:
        with self.acting():
            answer = None
            while True:
                try:
                    action = actions.send(answer)
                except StopIteration:
                    return
                except Disagreement as fault:
                    calls = " and ".join(CALLS[stop] for stop in CALLS if stop & fault.stops)
                    raise StateError(f"ranks are at different calls: {calls}") from None
                answer = None
                match action:
                    case Gather(unit, keep):
                        if keep:
                            self.release(self.units[unit])
                        self.units[unit].start_gather(keep)
                    case Reduce(unit, contribute):
                        self.reduce(self.units[unit], contribute)
                    case Release(unit):
                        self.release(self.units[unit])
                    case Agree(message, widths):
                        answer = self.agree(message, widths)

    def release(self, unit: Unit) -> None:
        for slot in unit.slots:
            if slot.whole is not None:
                self.gathered.pop(storage_of(slot.whole), None)
        unit.release()

    def reduce(self, unit: Unit, contribute: bool) -> None:
        slots = [slot for slot in unit.slots if self.trainable & slot.bit]
        if contribute:
            for slot in unit.slots:
                if not self.trainable & slot.bit:  # frozen since the forward pass
                    slot.term = None
                self.contributed |= slot.bit if slot.term is not None else 0
        if slots:
            # A rank that only serves may yet call zero_grad before its own backward pass.
            into_grad = self.in_pass and self.scheduler.backward
            self.reductions.append(unit.reduce(slots, contribute, into_grad))
        # Each moves on by one stage, so all ranks start their collectives in the same order.
        self.reductions = [each for each in self.reductions if next(each, True) is None]

    def agree(self, message: Message, widths: Message) -> Message:
        while self.reductions:
            finish(self.reductions.pop(0))
        trainable = sum(s.bit for s in self.slots if getattr(s.parameter, "requires_grad", False))
        failed_here, count = self.backward_failed, len(self.slots)
        *answer, self.trainable, contributed, failed, outputs = self.ranks.union(
            [*message, trainable, self.contributed, failed_here, self.outputs_need_gradients],
            [*widths, count, count, 1, 1],
        )
        self.contributed = 0
        self.with_gradient |= contributed
        self.outputs_need_gradients = bool(outputs)
        if failed and not failed_here:
            raise RunError("another rank's backward pass has failed, so this one's is incomplete")
        return Message(*answer)

    def publish(self) -> None:
        """As without sharding, a parameter that no rank has used gets no gradient."""
        published = []
        for slot in self.slots:
            parameter = slot.parameter
            if self.with_gradient & slot.bit and getattr(parameter, "requires_grad", False):
                slot.publish()
                published.append(parameter)
            slot.reduced = None
        self.with_gradient = 0
        for slot in self.held_back():
            slot.watch_grad()
        for parameter in published:
            for hook in list((parameter._post_accumulate_grad_hooks or {}).values()):
                hook(parameter)


def storage_of(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


runtimes: dict[Any, Runtime] = {}
atexit.register(runtimes.clear)  # process groups must go before the interpreter does


def runtime_for(group: Any) -> Runtime:
    for destroyed in runtimes.keys() - torch.distributed.distributed_c10d._world.pg_map.keys():
        del runtimes[destroyed]
    if group not in runtimes:
        runtimes[group] = Runtime(Ranks(group))
    return runtimes[group]
