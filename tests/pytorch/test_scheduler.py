"""The scheduler on simulated ranks. Every collective blocks, which is the worst case for deadlock.

A model is a tree of units. A call is (unit, how it is checkpointed, the calls inside it).
"""

import functools
import operator
import random
from collections import Counter

import pytest
from shardline.torch._scheduler import (
    Agree,
    Disagreement,
    Gather,
    Message,
    Policy,
    Reduce,
    Release,
    Scheduler,
    Stop,
)

PROGRAMS = 10_000
CHECKPOINTS = (None, None, "reentrant", "non-reentrant")


class Rank:
    """Runs passes as the runtime would, and checks each action against what the rank holds."""

    def __init__(self, number, policies, frozen):
        self.number, self.frozen = number, frozen
        self.scheduler = Scheduler()
        self.scheduler.policies = policies
        self.version = 0  # of the weights
        self.held = {}  # each gathered unit's version
        self.terms = Counter()  # added, and not yet reduced
        self.added = self.reduced = self.most_held = self.most_unreduced = 0

    def apply(self, action):
        if isinstance(action, Release):
            del self.held[action.unit]
        elif isinstance(action, Gather) and action.keep:
            self.held[action.unit] = self.version
            self.most_held = max(self.most_held, len(self.held))
        elif isinstance(action, Reduce) and action.contribute:
            assert action.unit not in self.scheduler.unsynced
            assert self.terms[action.unit] > 0
            self.reduced += self.terms.pop(action.unit)

    def read(self, unit):
        if not self.scheduler.is_reading(unit):
            yield from self.scheduler.read(unit)
        assert self.held[unit] == self.version

    def run_forward(self, call):
        yield from self.read(call[0])
        for inner in call[2]:
            yield from self.run_forward(inner)

    def run_backward(self, call, replayed=False):
        unit, checkpoint, calls = call
        if checkpoint:
            yield from self.run_forward(call)
        replayed = replayed or bool(checkpoint)
        for inner in [*reversed(calls), None]:
            if not replayed:  # a saved handle; what a replay saves, it holds itself
                yield from self.read(unit)
            if inner:
                yield from self.run_backward(inner, replayed)
        if unit not in self.frozen:
            self.terms[unit] += 1
            self.added += 1
            self.most_unreduced = max(self.most_unreduced, len(self.terms))
            yield from self.scheduler.add_gradient(unit)

    def forward(self, call, differentiable):
        yield from self.scheduler.begin_forward(call[0], differentiable)
        yield from self.run_forward(call)
        yield from self.scheduler.end()

    def generate(self, calls):
        self.scheduler.generating = True
        for call in calls:
            yield from self.forward(call, False)
        self.scheduler.generating = False
        yield from self.scheduler.forget(set(self.scheduler.trusted))
        yield from self.scheduler.wait(Stop.GENERATE)

    def micro_batch(self, calls, syncs):
        scheduler = self.scheduler
        scheduler.unsynced = set() if syncs else set(range(len(scheduler.policies)))
        for call in calls:
            yield from self.forward(call, True)
        yield from scheduler.begin_backward()
        for call in reversed(calls):
            yield from self.run_backward(call)
        yield from scheduler.end()
        assert not (syncs and self.terms)

    def step(self, replies, micro_batches):
        if replies:
            yield from self.generate(replies)
        for calls, syncs in micro_batches:
            yield from self.micro_batch(calls, syncs)
        yield from self.scheduler.forget(range(len(self.scheduler.policies)))
        yield from self.scheduler.wait(Stop.OPTIMIZER_STEP)
        assert not self.held and self.added == self.reduced
        self.version += 1


def run_together(ranks, programs):
    """Returns how many collectives there were of each type."""
    counts, answer = Counter(), None
    while True:
        waiting = []
        for rank, program in zip(ranks, programs, strict=True):
            try:
                action = program.send(answer)
                while isinstance(action, Release):
                    rank.apply(action)
                    action = next(program)
            except StopIteration:
                continue
            rank.apply(action)
            waiting.append(action)
        if not waiting:
            return counts
        assert len(waiting) == len(ranks), "a rank waits for one that has finished"
        first, answer = waiting[0], None
        assert all(type(each) is type(first) for each in waiting)
        counts[type(first)] += 1
        assert counts.total() < 5000, "ranks go round in circles"
        if isinstance(first, Agree):
            assert all(each.widths == first.widths for each in waiting)
            fields = zip(*(each.message for each in waiting), strict=True)
            answer = Message(*(functools.reduce(operator.or_, field) for field in fields))
            assert not any(map(operator.rshift, answer, first.widths))
        else:
            assert all(each.unit == first.unit for each in waiting)


def random_policies(draw):
    flips = [draw.random() < 0.7 for _ in range(5)]
    flips[2] = not flips[2]
    parents = [None] + [draw.choice([0, draw.randrange(n)]) for n in range(1, draw.randint(1, 6))]
    return [Policy(parent, *flips) for parent in parents]


def random_call(draw, policies, unit, chaos, replayed=False):
    """With chaos, modules are skipped, repeated, reordered and called from anywhere, and a
    checkpoint inside another may hold several units, which its own replay gathers again."""
    children = [each for each, policy in enumerate(policies) if policy.parent == unit]
    plain = unit == 0 or (replayed and children and not chaos)
    checkpoint = None if plain else draw.choice(CHECKPOINTS)
    calls = [
        random_call(draw, policies, each, chaos, replayed or bool(checkpoint))
        for each in children
        if draw.random() >= chaos
    ]
    if draw.random() < chaos:
        calls.append((draw.randrange(len(policies)), draw.choice(CHECKPOINTS), []))
        draw.shuffle(calls)
    return unit, checkpoint, calls


def random_step(draw, policies, chaos):
    def calls(count):
        return [random_call(draw, policies, 0, chaos) for _ in range(count)]

    count = draw.choice([0, 1, 1, 1, 2] if chaos else [1, 1, 2])
    forwards = [1, 1, 2] if chaos else [1]
    micro_batches = [
        (calls(draw.choice(forwards)), index == count - 1 or draw.random() < 0.5)
        for index in range(count)
    ]
    return calls(draw.choice([0, 0, 0, 1, 2] if chaos else [0])), micro_batches


def new_ranks(draw, count, policies):
    frozen = {unit for unit in range(len(policies)) if draw.random() < 0.15}
    return [Rank(number, policies, frozen) for number in range(count)]


@pytest.mark.parametrize("part", range(4))
def test_diverging_ranks_run_one_order_and_reduce_every_term_once(part):
    seen = Counter()
    for seed in range(part, PROGRAMS, 4):
        draw = random.Random(seed)
        policies = random_policies(draw)
        ranks = new_ranks(draw, seed // 4 % 8 + 1, policies)
        usual, strays = random_step(draw, policies, 0.1), draw.choice([0.1, 0.5, 1])
        try:
            for _ in range(3):
                steps = [
                    random_step(draw, policies, 0.3) if draw.random() < strays else usual
                    for _ in ranks
                ]
                programs = [rank.step(*step) for rank, step in zip(ranks, steps, strict=True)]
                seen += run_together(ranks, programs)
        except AssertionError as fault:
            raise AssertionError(f"seed {seed}") from fault
    assert min(seen[Gather], seen[Reduce], seen[Agree]) > PROGRAMS


def fsdp2_counts(policies, frozen, micro_batches):
    """It gathers a unit for each pass, unless it is not resharded, and reduces it once."""
    gathers = sum(
        1 + (each.reshard and (n > 0 or not each.linger)) for n, each in enumerate(policies)
    )
    synced = sum(syncs for _, syncs in micro_batches)
    return gathers * len(micro_batches), (len(policies) - len(frozen)) * synced


def test_a_steady_step_needs_no_more_than_fsdp2_and_no_message_inside_a_pass():
    for seed in range(1000):
        draw = random.Random(seed)
        policies = random_policies(draw)
        ranks = new_ranks(draw, draw.randint(1, 3), policies)
        before, steady = random_step(draw, policies, 0.3), random_step(draw, policies, 0)
        for step in (before, steady, steady, steady):
            counts = run_together(ranks, [rank.step(*step) for rank in ranks])
        gathers, reductions = fsdp2_counts(policies, ranks[0].frozen, steady[1])
        assert counts[Gather] <= gathers and counts[Reduce] <= reductions, seed
        assert counts[Agree] == 4 * len(steady[1]) + 1, seed


@pytest.mark.parametrize("checkpoint", CHECKPOINTS[1:])
@pytest.mark.parametrize("prefetch", [False, True])
def test_a_long_model_holds_the_root_a_block_and_the_next(checkpoint, prefetch):
    policies = [
        Policy(parent, prefetch_forward=prefetch, prefetch_backward=prefetch)
        for parent in [None] + [0] * 20
    ]
    call = (0, None, [(unit, checkpoint, []) for unit in range(1, 21)])
    rank = Rank(0, policies, frozen={3, 4, 5})
    for _ in range(3):
        run_together([rank], [rank.step([], [([call], True)])])
    assert (rank.most_held, rank.most_unreduced) == (2 + prefetch, 2)


def test_ranks_that_always_differ_in_the_same_way_soon_need_no_more_messages():
    policies = [Policy(parent) for parent in (None, 0, 0, 0, 0)]
    routes = [[1, 2, 3, 4], [2, 4], []]
    ranks = [Rank(number, policies, set()) for number in range(3)]
    calls = [(0, None, [(unit, "reentrant", []) for unit in route]) for route in routes]
    for _ in range(4):
        programs = [rank.step([], [([calls[rank.number]], True)]) for rank in ranks]
        counts = run_together(ranks, programs)
    assert counts[Agree] == 5


def test_ranks_at_different_calls_are_told_so():
    ranks = [Rank(number, [Policy()], set()) for number in range(2)]
    stops = [Stop.OPTIMIZER_STEP, Stop.BARRIER]
    with pytest.raises(Disagreement):
        run_together(ranks, [rank.scheduler.wait(stops[rank.number]) for rank in ranks])
