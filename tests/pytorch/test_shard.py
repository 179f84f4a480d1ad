"""`shard` against unsharded PyTorch: its keywords, alone and drawn together."""

import contextlib
import copy
import gc
import random
import weakref
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as distributed
from harness.torch_ranks import assert_close, gradients, mean_gradients, on_ranks, whole
from harness.toys import LAYERS, Block, Toy, expected_gradients, loss_of
from shardline import InputError
from shardline.torch import _ranks, _shared_memory, _unit, full_state_dict, shard
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

FP64 = 1e-12  # sums in another order, whose rounding three steps carry on
WRAPS = [None, "root", "size:300", "blocks.*.up", (Block, nn.Linear), nn.Embedding]


def random_keywords(draw, ranks):
    sharding = draw.choice(["full", "full", "gradients", "optimizer", "none"])
    groups = [size for size in range(1, ranks + 1) if ranks % size == 0]
    return {
        "sharding": sharding,
        "wrap": draw.choice(WRAPS),
        "shard_group": None if sharding == "none" else draw.choice([None, *groups]),
        "reshard_after_forward": draw.choice([None, False, sharding == "full"]),
        "recompute": draw.choice([False, True, "reentrant", "selective"]),
        "offload": draw.random() < 0.2,
    }


def train_random_case(seed):
    """Three SGD steps with momentum and decay, which would show a gradient that should be None."""
    draw, ranks, own = random.Random(seed), distributed.get_world_size(), distributed.get_rank()
    reference = Toy(draw.choice([None, True, False])).double()
    for name, parameter in reference.named_parameters():
        parameter.requires_grad_(name == "embed.weight" or draw.random() < 0.7)
    keywords = random_keywords(draw, ranks)
    model = shard(copy.deepcopy(reference), **keywords)
    optimizers = [
        torch.optim.SGD(each.parameters(), 0.05, momentum=0.5, weight_decay=0.1)
        for each in (model, reference)
    ]
    diverges, micro_batches, syncs = draw.random() < 0.6, draw.randint(1, 2), draw.random() < 0.5

    def backward(model, rank, step):
        for index in range(micro_batches):
            route = None
            if diverges:
                pick = random.Random(f"{seed} {rank} {step} {index}")
                route = pick.choices(range(LAYERS), k=pick.randint(0, LAYERS))
            holds = hasattr(model, "no_sync") and not syncs and index < micro_batches - 1
            with model.no_sync() if holds else contextlib.nullcontext():
                loss_of(model, rank, 2 * step + index, route=route).backward()

    for step in range(3):
        expected = mean_gradients(reference, lambda twin, rank: backward(twin, rank, step))  # noqa: B023
        backward(model, own, step)
        try:
            assert_close(gradients(model), expected, FP64)
        except AssertionError as fault:
            raise AssertionError(f"seed {seed}, step {step}, {keywords}") from fault
        for name, parameter in reference.named_parameters():
            parameter.grad = expected[name]
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(full_state_dict(model), reference.state_dict(), FP64)


def train_random_cases(seeds, shared_memory):
    if shared_memory:
        _shared_memory.ROW_BYTES = 512  # so that tensors span rounds
    else:
        _ranks.connect_host = lambda *_: None  # as if on several hosts
    for seed in seeds:
        train_random_case(seed)


@pytest.mark.parametrize(
    ("ranks", "shared_memory"), [(1, True), (2, True), (3, True), (3, False), (4, True), (4, False)]
)
def test_random_options_and_routes_train_as_pytorch_does(ranks, shared_memory):
    first = 100 * ranks + 50 * shared_memory
    on_ranks(ranks, train_random_cases, range(first, first + 12), shared_memory)


def bits_under_each_schedule():
    def bits(reentrant=None, history=(), **keywords):
        model = shard(Toy(reentrant), **keywords)
        for route in (*history, None):
            model.zero_grad()
            loss_of(model, route=route).backward()
        return gradients(model)

    first = bits()
    for others in (
        bits(history=[None]),
        bits(history=[[3, 1], [2, 2, 0]]),
        bits(True, wrap="root"),
        bits(False, wrap=nn.Linear, reshard_after_forward=True),
        bits(sharding="optimizer", recompute="selective"),
    ):
        assert_close(others, first, 0)


def test_the_schedule_and_its_history_change_no_bit():
    on_ranks(3, bits_under_each_schedule)


def mixed_precision(dtype):
    """The reference is the same model cast to that type, so only the last sums can differ."""
    reference = Toy().to(dtype)

    def backward(twin, rank):
        loss_of(twin, rank).backward()
        twin.float()

    expected = mean_gradients(reference, backward)
    for keywords, tolerance in (
        ({}, 2e-6),
        ({"recompute": True, "wrap": "root"}, 2e-6),
        ({"reduce_precision": dtype}, 2 * torch.finfo(dtype).eps),  # two sums, each rounded
    ):
        model = shard(Toy(), precision=dtype, **keywords)
        loss_of(model).backward()
        assert {each.dtype for each in model.parameters()} == {torch.float32}
        assert_close(gradients(model), expected, tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_mixed_precision_computes_in_16_bits_and_keeps_fp32_shards(dtype):
    on_ranks(3, mixed_precision, dtype)


class Notes(nn.Linear):
    def forward(self, hidden, notes):
        notes.setdefault(id(self), hidden.dtype)
        return super().forward(hidden)


class TakesNotes(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Notes(2, 2) for _ in range(2))

    def forward(self, batch, notes):
        return self.blocks[1](self.blocks[0](batch["inputs"], notes), notes=notes)


def notes_taken():
    notes = {}
    model = shard(TakesNotes(), precision="bf16", recompute="reentrant")
    model({"inputs": torch.ones(2)}, notes).sum().backward()
    assert all(each.grad is not None for each in model.parameters())
    return list(notes.values())


def test_a_block_can_fill_a_dict_that_it_is_given():
    assert on_ranks(1, notes_taken) == [[torch.bfloat16] * 2]


def other_types():
    model = Toy().double()
    expected = expected_gradients(model)
    loss_of(shard(model)).backward()
    assert_close(gradients(model), expected, 1e-14)

    torch.manual_seed(0)
    normed = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Conv1d(4, 2, 3))
    output = shard(normed, precision="bf16")(torch.rand(2, 2, 9))
    output.sum().backward()
    assert output.dtype == torch.bfloat16 and normed[1].running_mean.dtype == torch.float32


def test_fp64_is_reduced_in_fp64_and_batch_norm_stays_fp32():
    on_ranks(2, other_types)


class Odd(nn.Module):
    """Reads weights in the ways that a wrapper round each module's call would miss."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.blocks[2].up.weight = self.blocks[0].up.weight
        self.extra = nn.ParameterList([torch.rand(10), torch.rand(10)])
        self.attention = nn.MultiheadAttention(10, 2)
        self.recurrent = nn.LSTM(10, 10)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(10, 10))
        self.table = nn.Embedding(5, 10, sparse=True)

    def forward(self, hidden):
        early = self.blocks[1].gate  # still in use long after its unit has been released
        hidden = self.blocks[0](hidden + self.extra[1] + self.table(torch.tensor(3)))
        hidden = checkpoint(lambda x: self.blocks[1].forward(x) * early, hidden, use_reentrant=True)
        hidden = checkpoint(
            lambda x: checkpoint(self.blocks[2], x * self.extra[0], use_reentrant=True),
            hidden,
            use_reentrant=True,
        )
        hidden = hidden @ self.blocks[0].down.weight[:, 2:12]
        hidden = self.attention(hidden, hidden, hidden)[0]
        return {"inside": [self.normed(self.recurrent(hidden)[0])]}


def odd_reads(wrap):
    def backward(model, rank):
        inputs = torch.rand(3, 10, generator=torch.Generator().manual_seed(rank))
        model(inputs)["inside"][0].square().sum().backward()

    expected, model = mean_gradients(Odd(), backward), shard(Odd(), wrap=wrap)
    for _ in range(3):
        model.zero_grad()
        backward(model, distributed.get_rank())
        assert_close(gradients(model), expected, 1e-5)  # three sums in another order


@pytest.mark.parametrize("wrap", [None, "root", "size:1"])
def test_weights_can_be_read_from_anywhere(wrap):
    on_ranks(2, odd_reads, wrap)


def collectives_beside_fsdp2(reentrant, reshard):
    def count(model, gather, reduce):
        for _ in range(3):
            gather.reset_mock(), reduce.reset_mock()
            loss_of(model).backward()
        return gather.call_count, reduce.call_count

    def spy(owner, name):
        return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))

    def toy():
        model = Toy(reentrant)
        model.scale = nn.Parameter(torch.ones(1))  # FSDP2 takes no scalars
        return model

    with spy(_unit.Unit, "start_gather") as gather, spy(_unit.Unit, "reduce") as reduce:
        ours = count(shard(toy(), reshard_after_forward=reshard), gather, reduce)
    rival, mesh = toy(), init_device_mesh("cpu", (2,))
    for module in (*rival.blocks, rival):
        fully_shard(module, mesh=mesh, reshard_after_forward=reshard)
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group as group

    with spy(group, "foreach_all_gather") as gather, spy(group, "foreach_reduce") as reduce:
        return ours, count(rival, gather, reduce)


def all_collectives_beside_fsdp2():
    cases = [(reentrant, on) for reentrant in (None, True, False) for on in (None, True, False)]
    return [collectives_beside_fsdp2(*case) for case in cases]


def test_a_steady_step_has_no_more_collectives_than_fsdp2s():
    for ours, theirs in on_ranks(2, all_collectives_beside_fsdp2)[0]:
        assert LAYERS < ours[0] <= theirs[0] and LAYERS < ours[1] <= theirs[1]


def most_alive(keywords):
    """How many blocks' whole weights, and whole gradients, are ever in memory at once."""
    model = shard(Toy(layers=8), **keywords)
    weights, terms, most = [], [], Counter()

    def look(*_):
        for name, storages in (("weights", weights), ("terms", terms)):
            most[name] = max(most[name], len({id(each()) for each in storages if each()}))

    def watch(layer, _):
        weights.append(weakref.ref(layer.weight.untyped_storage()))
        layer.weight.register_hook(keep)
        look()

    def keep(gradient):
        terms.append(weakref.ref(gradient.untyped_storage()))
        look()

    for block in model.blocks:
        block.up.register_forward_pre_hook(watch)
    gc.disable()  # nothing may depend on the collector
    for _ in range(2):
        loss_of(model).backward()
        assert not any(each() for each in weights + terms)
    shards = [each.to_local() for each in model.parameters()]
    owner = weakref.ref(shards[-1].untyped_storage())
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in shards)
    del model, block, shards
    gc.collect()
    assert owner() is None
    return most["weights"], most["terms"]


def memory_of_each_mode():
    return [
        most_alive(keywords)
        for keywords in (
            {},
            {"recompute": True},
            {"recompute": "reentrant"},
            {"sharding": "gradients"},
            {"sharding": "optimizer"},
        )
    ]


def test_only_what_a_mode_keeps_is_whole_at_any_time():
    assert on_ranks(2, memory_of_each_mode)[0] == [(1, 1), (1, 1), (1, 1), (8, 1), (8, 8)]


def seeded_differently(keywords):
    model = shard(Toy(seed=distributed.get_rank()), **keywords)
    assert_close(full_state_dict(model), Toy(seed=0).state_dict(), 0)
    assert all(isinstance(each, DTensor) for each in model.parameters())
    assert model.head.weight is model.embed.weight
    return whole(model.embed.weight).shape, len(model.embed.weight.to_local())


@pytest.mark.parametrize(
    ("keywords", "rows"), [({}, [6, 6, 6, 5]), ({"shard_group": 2}, [12, 11, 12, 11])]
)
def test_all_ranks_start_from_rank_0s_weights(keywords, rows):
    assert on_ranks(4, seeded_differently, keywords) == [((23, 10), each) for each in rows]


def two_jobs():
    own = distributed.get_rank()
    groups = [distributed.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    for shard_group in (None, 1):
        model = shard(Toy(seed=own), process_group=groups[own % 2], shard_group=shard_group)
        reference = Toy(seed=own % 2)
        (sum(loss_of(reference, rank) for rank in (own % 2, own % 2 + 2)) / 2).backward()
        loss_of(model).backward()
        assert_close(gradients(model), gradients(reference))


def test_process_groups_train_apart():
    on_ranks(4, two_jobs)


def parts_first():
    model = Toy(True)
    expected = expected_gradients(model)
    for part in (*model.blocks, model.embed, model):
        shard(part)
    assert model.head.weight is model.embed.weight
    loss_of(model).backward()
    assert_close(gradients(model), expected)


def test_parts_can_be_sharded_before_the_whole():
    on_ranks(2, parts_first)


def refusals():
    for keywords, message in (
        ({"sharding": "zero"}, "sharding must be one of 'full'"),
        ({"precision": 16}, "precision must be one of"),
        ({"recompute": "yes"}, "recompute must be one of"),
        ({"offload": "optimizer"}, "offload must be one of"),
        ({"shard_group": 3}, "does not divide the 2 ranks"),
        ({"shard_group": 0}, "must be a number of ranks"),
        ({"sharding": "none", "shard_group": 2}, "has no meaning"),
        ({"sharding": "gradients", "reshard_after_forward": True}, "needs sharding='full'"),
        ({"wrap": "layers.*"}, "matches no module"),
        ({"wrap": "size:many"}, "needs a number"),
        ({"wrap": 3}, "wrap takes"),
        ({"process_group": "world"}, "must be a group"),
        ({"sharding": ["full", "none"][distributed.get_rank()]}, "the choice of options"),
    ):
        model = Toy()
        with pytest.raises(InputError, match=message):
            shard(model, **keywords)
        assert_close(model.state_dict(), Toy().state_dict(), 0)
    with pytest.raises(InputError, match=r"embed.weight is .*10.* on rank 0 and .*11.* on rank 1"):
        shard(nn.ModuleDict({"embed": nn.Embedding(4, 10 + distributed.get_rank())}))
    with pytest.raises(InputError, match="no repeated blocks"):
        shard(nn.Linear(2, 2), recompute=True)
    with pytest.raises(InputError, match="UninitializedParameter"):
        shard(nn.LazyLinear(2))
    with pytest.raises(InputError, match="0 is TorchScript"):
        shard(nn.Sequential(torch.jit.script(nn.Linear(2, 2))))
    with pytest.raises(InputError, match="sharded already"):
        shard(shard(Toy()))


def test_bad_keywords_are_refused_before_anything_changes():
    on_ranks(2, refusals)
