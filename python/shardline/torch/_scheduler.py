"""Decides when a rank gathers, reduces and releases. It knows nothing of tensors.

Each event is a generator of actions, which the caller carries out in order. Two things are kept
apart. What a rank *wishes* follows from its own events alone. What it *runs* is one sequence of
collectives that all ranks have agreed on, in which it serves the others' wishes as well.

Ranks agree at the start and the end of a pass. In between they follow, without messages, the order
that the last pass of that kind had. A rank that wishes for something else serves that order to its
end, and from there on all agree before each collective.
"""

import enum
import itertools
from collections import Counter, deque
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

KIND_BITS = 64
KIND_MASK = 2**KIND_BITS - 1
# A step's first MOST_TURNS passes of a kind each have their own order. Turn 0 is the latest pass.
MOST_TURNS = 64


class Stop(enum.IntFlag):
    """Where a rank waits for the others. Once all wait, those at the earliest stop go on."""

    FORWARD = 1
    GENERATE = 2
    BACKWARD = 4
    # From here on, all ranks must be at the same one.
    OPTIMIZER_STEP = 8
    BARRIER = 16
    FULL_STATE = 32


LOCAL_STOPS = Stop.FORWARD | Stop.GENERATE | Stop.BACKWARD


class Message(NamedTuple):
    """Sets of bits. Every rank is answered with their union over all ranks."""

    gathers: int = 0  # by unit
    reductions: int = 0
    used: int = 0  # by place in the order just served: the collectives that this rank wished for
    stops: int = 0
    kind: int = 0  # of the pass that begins; with its complement, it shows if ranks differ
    not_kind: int = 0


class Gather(NamedTuple):
    unit: int
    keep: bool  # else this rank only supplies its shard


class Reduce(NamedTuple):
    unit: int
    contribute: bool  # else this rank supplies zeros, and keeps what it has for later


class Release(NamedTuple):
    unit: int


class Agree(NamedTuple):
    """The caller sends the answer back into the generator."""

    message: Message
    widths: Message  # in bits; the same on all ranks


Actions = Generator[Gather | Reduce | Release | Agree, Any, None]


class Collective(NamedTuple):
    gathers: bool
    unit: int


@dataclass
class Policy:
    """How one unit is treated."""

    parent: int | None = None
    reshard: bool = True  # released once the forward pass has moved on
    linger: bool = True  # if the forward pass ends in it, kept for the backward pass
    reduce_last: bool = False  # its gradient stays whole until the backward pass ends
    prefetch_forward: bool = True
    prefetch_backward: bool = True


class Disagreement(Exception):
    """Ranks wait at stops that none of them can pass."""

    def __init__(self, stops: Stop) -> None:
        self.stops = stops


def members(bits: int) -> list[int]:
    return [place for place in range(bits.bit_length()) if bits >> place & 1]


class Scheduler:
    def __init__(self) -> None:
        self.policies: list[Policy] = []
        self.unsynced: set[int] = set()  # their gradients stay on this rank for now
        self.generating = False  # weights cannot change between forward passes
        self.backward = False
        self.differentiable = False  # a backward pass may follow this forward pass
        self.pending: set[int] = set()  # with a gradient that is not yet reduced
        self.visited_at: dict[int, int] = {}  # by the forward pass
        self.clock = itertools.count()
        self.reset()

    def reset(self) -> None:
        """Holds no weights, and knows no order."""
        self.held: set[int] = set()  # gathered, though perhaps out of date
        self.usable: set[int] = set()  # of those, the ones that this pass may read
        self.trusted: set[int] = set()  # of those, the ones that the next forward pass may read
        self.reduces = False  # true in a forward pass only if a backward pass runs inside it
        self.active: list[int] = []  # visited, and not yet left behind
        self.forward_kinds: deque[int] = deque(maxlen=8)  # since the last backward pass
        self.ahead: tuple[int, int] | None = None  # a prefetched unit, and its place in the order
        self.queue: deque[tuple[int, Collective]] = deque()  # what is left of the order
        self.used = 0

        # The same on all ranks.
        self.orders: dict[tuple[int, int], list[Collective]] = {}  # by kind and turn
        self.turns: Counter[int] = Counter()  # passes of each kind since the optimizer's step
        self.kind: int | None = None
        self.order: list[Collective] = []
        self.trace: list[Collective] = []  # what any rank has wished for in this pass

    def begin_forward(self, entry: int, differentiable: bool) -> Actions:
        """`entry` tells apart the modules that a pass can start from."""
        self.backward = self.reduces = False
        self.differentiable = differentiable
        self.usable = set(self.trusted)
        kind = hash((entry, differentiable, bool(self.trusted)))
        if differentiable:
            self.forward_kinds.append(kind)
        yield from self._begin(kind)

    def begin_backward(self) -> Actions:
        self.backward = self.reduces = True
        self.usable = set(self.held)
        kind = hash((tuple(self.forward_kinds), bool(self.unsynced)))
        self.forward_kinds.clear()
        yield from self._begin(kind)

    def is_reading(self, unit: int) -> bool:
        """Whether `read` would do nothing."""
        return self.active[-1:] == [unit] and unit in self.usable

    def read(self, unit: int) -> Actions:
        yield from self._visit(unit, reads=True)

    def add_gradient(self, unit: int) -> Actions:
        self.pending.add(unit)
        self.reduces = True
        yield from self._visit(unit, reads=False)

    def end(self) -> Actions:
        """Ends a pass, and serves until the other ranks have ended theirs."""
        left, self.active = self.active, []
        for unit in left:
            lingers = self.policies[unit].linger and not self.backward
            yield from self._leave(unit, lingers)
        yield from self._reduce(self.pending)
        yield from self.wait(Stop.BACKWARD if self.backward else Stop.FORWARD)

    def forget(self, units: Iterable[int]) -> Actions:
        """Between passes: these units' weights may have changed."""
        for unit in sorted(self.held.intersection(units)):
            yield from self._release(unit)

    def wait(self, stop: Stop) -> Actions:
        while True:
            answer = yield from self._agree(Message(stops=stop))
            if answer.gathers or answer.reductions or answer.kind or answer.not_kind:
                continue
            if not answer.stops & LOCAL_STOPS and answer.stops != stop:
                raise Disagreement(Stop(answer.stops))
            if stop == answer.stops & -answer.stops:
                return

    # What this rank wishes.

    def _visit(self, unit: int, reads: bool) -> Actions:
        if not self.backward or unit not in self.visited_at:
            self.visited_at[unit] = next(self.clock)
        left = [other for other in self.active if self._is_left_behind(other, unit)]
        self.active = [other for other in self.active if other != unit and other not in left]
        self.active.append(unit)
        for other in left:
            yield from self._leave(other, lingers=False)
        if reads and unit not in self.usable:
            yield from self._obtain(Collective(True, unit))
        if not self.ahead and self.queue and self._is_prefetched(self.queue[0][1]):
            yield from self._pass_over()
        yield from self._reduce(other for other in left if not self.policies[other].reduce_last)

    def _is_left_behind(self, other: int, unit: int) -> bool:
        """A replay runs forward, and the backward pass then comes back through what it read."""
        if self.encloses(other, unit) or self.encloses(unit, other):
            return False
        return not self.backward or self.visited_at[other] > self.visited_at[unit]

    def encloses(self, outer: int, unit: int | None) -> bool:
        while unit is not None and unit != outer:
            unit = self.policies[unit].parent
        return unit is not None

    def _leave(self, unit: int, lingers: bool) -> Actions:
        if unit not in self.usable:
            return
        stays = lingers or not self.policies[unit].reshard
        if stays and (unit in self.unsynced if self.backward else self.generating):
            self.trusted.add(unit)
        elif stays and self.differentiable and not self.backward:
            self.trusted.discard(unit)
        elif self.ahead and self.ahead[0] == unit:
            self.usable.remove(unit)
        else:
            yield from self._release(unit)

    def _release(self, unit: int) -> Actions:
        for units in (self.held, self.usable, self.trusted):
            units.discard(unit)
        yield Release(unit)

    def _reduce(self, units: Iterable[int]) -> Actions:
        due = self.pending.intersection(units if self.reduces else ()) - self.unsynced
        for unit in sorted(due, key=self.visited_at.__getitem__, reverse=True):
            yield from self._obtain(Collective(False, unit))
            self.pending.remove(unit)

    # What all ranks run.

    def _begin(self, kind: int) -> Actions:
        kind = kind << 1 | self.backward  # ranks that only serve must know the direction too
        yield from self._agree(Message(kind=kind & KIND_MASK, not_kind=~kind & KIND_MASK))

    def _obtain(self, wish: Collective) -> Actions:
        if wish.gathers and self.ahead and self.ahead[0] == wish.unit:
            self.used |= 1 << self.ahead[1]
            self.ahead = None
        elif any(collective == wish for _, collective in self.queue):
            if wish.gathers:
                yield from self._drop_prefetched()
            while self.queue[0][1] != wish:
                yield from self._pass_over(keep=not wish.gathers)
            self.used |= 1 << self.queue.popleft()[0]
            yield self._action(wish, own=True)
        elif wish.gathers:
            yield from self._agree(Message(gathers=1 << wish.unit))
        else:
            yield from self._agree(Message(reductions=1 << wish.unit))
        if wish.gathers:
            self.usable.add(wish.unit)

    def _pass_over(self, keep: bool = True) -> Actions:
        """Runs the order's next collective, which this rank has not wished for yet."""
        place, collective = self.queue.popleft()
        keep &= collective.gathers
        if keep:
            yield from self._drop_prefetched()
            self.ahead = collective.unit, place
        yield self._action(collective, own=keep and collective.unit not in self.usable)

    def _drop_prefetched(self) -> Actions:
        ahead, self.ahead = self.ahead, None
        if ahead and ahead[0] not in self.usable:
            yield from self._release(ahead[0])

    def _action(self, collective: Collective, own: bool) -> Gather | Reduce:
        if not collective.gathers:
            return Reduce(collective.unit, own)
        if own:
            self.held.add(collective.unit)
        return Gather(collective.unit, own)

    def _agree(self, message: Message) -> Generator[Any, Any, Message]:
        yield from self._drop_prefetched()
        while self.queue:
            yield from self._pass_over(keep=False)
        units = len(self.policies)
        widths = Message(units, units, len(self.order), len(Stop), KIND_BITS, KIND_BITS)
        answer: Message = yield Agree(message._replace(used=self.used), widths)

        self.trace += [self.order[place] for place in members(answer.used)]
        self.order, self.used = [], 0
        if not answer.gathers and not answer.reductions:
            self._turn_to(answer.kind if answer.kind ^ answer.not_kind == KIND_MASK else None)
        if answer == Message(stops=Stop.OPTIMIZER_STEP):
            self.turns.clear()
        for gathers, wished, own in (
            (True, answer.gathers, message.gathers),
            (False, answer.reductions, message.reductions),
        ):
            for unit in members(wished):
                self.trace.append(Collective(gathers, unit))
                yield self._action(self.trace[-1], own=bool(own >> unit & 1))
        return answer

    def _turn_to(self, kind: int | None) -> None:
        """Learns the order of the pass that has ended, and takes up that of the next."""
        if self.kind is not None:
            turn = min(self.turns[self.kind], MOST_TURNS)
            self.orders[self.kind, 0] = self.orders[self.kind, turn] = self.trace
        self.kind, self.trace = kind, []
        if kind is not None:
            self.turns[kind] += 1
            latest = self.orders.get((kind, 0), [])
            self.order = self.orders.get((kind, self.turns[kind]), latest)
        self.queue = self._with_prefetching(self.order)

    def _with_prefetching(self, order: list[Collective]) -> deque[tuple[int, Collective]]:
        """Moves each gather up to where the one before it was wished for."""
        queue: deque[tuple[int, Collective]] = deque()
        previous = 0
        for place, collective in enumerate(order):
            early = self._is_prefetched(collective)
            queue.insert(previous if early else len(queue), (place, collective))
            if collective.gathers:
                previous = len(queue)
        return queue

    def _is_prefetched(self, collective: Collective) -> bool:
        policy = self.policies[collective.unit]
        backward = self.kind is not None and self.kind & 1
        return collective.gathers and (
            policy.prefetch_backward if backward else policy.prefetch_forward
        )
