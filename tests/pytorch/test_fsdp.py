"""FullyShardedDataParallel's keywords mean what they do in FSDP1 and FairScale."""

import copy
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as distributed
import torch.distributed.fsdp as fsdp1
from harness.torch_ranks import assert_close, gradients, mean_gradients, on_ranks
from harness.toys import WIDTH, Block, Toy, expected_gradients, loss_of
from shardline import InputError
from shardline.torch import CPUOffload, MixedPrecision, ShardingStrategy, full_state_dict
from shardline.torch import FullyShardedDataParallel as FSDP
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointWrapper,
    apply_activation_checkpointing,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import wrap
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import DTensor

BLOCKS = wrap.ModuleWrapPolicy({Block})
BF16 = torch.bfloat16


def assert_trains_as(model, expected):
    for _ in range(2):  # the second follows the order that the first has taught
        model.zero_grad()
        loss_of(model).backward()
        found = {
            n.replace("_checkpoint_wrapped_module.", ""): g for n, g in gradients(model).items()
        }
        assert_close(found, expected)


def heads_of(model):
    return [name for name, each in model.named_modules() if each._parameters.unit]


def held_after_forward(model):
    loss = loss_of(model)
    units = [each._parameters.unit for each in model.modules() if each._parameters.unit]
    held = [unit.slots[0].whole is not None for unit in units]
    loss.backward()
    return held


def check_strategies():
    expected, rank = expected_gradients(Toy()), distributed.get_rank()
    mesh = init_device_mesh("cpu", (2, 2))
    pair = mesh.get_group(1), mesh.get_group(0)
    for strategy, keywords, shards, reshards in (
        (ShardingStrategy.FULL_SHARD, {"device_mesh": init_device_mesh("cpu", (4,))}, 4, True),
        (ShardingStrategy.SHARD_GRAD_OP, {"backward_prefetch": None}, 4, False),
        (ShardingStrategy.NO_SHARD, {}, 1, False),
        (ShardingStrategy.HYBRID_SHARD, {"device_mesh": mesh}, 2, True),
        (ShardingStrategy._HYBRID_SHARD_ZERO2, {"process_group": pair}, 2, False),
    ):
        model = FSDP(Toy(), sharding_strategy=strategy, auto_wrap_policy=BLOCKS, **keywords)
        assert len(model.embed.weight.to_local()) in (24 // shards, 24 // shards - 1)
        assert held_after_forward(model)[:2] == [True, not reshards]
        assert_trains_as(model, expected)
        norm = nn.utils.get_total_norm([each for each in expected.values() if each is not None])
        torch.testing.assert_close(model.clip_grad_norm_(1e9), norm)

    hybrid = partial(FSDP, Toy(), sharding_strategy=ShardingStrategy.HYBRID_SHARD)
    with pytest.raises(InputError, match="consecutive ranks"):
        hybrid(process_group=pair[::-1])
    with pytest.raises(InputError, match="a pair"):
        hybrid(process_group=pair[0])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_WORLD_SIZE", "2")
        model = hybrid()
    assert (model.rank, model.world_size) == (rank % 2, 2)

    halves = mean_gradients(Toy(), lambda twin, r: loss_of(twin, rank // 2 * 2 + r % 2).backward())
    assert_trains_as(FSDP(Toy(), pair[0]), halves)


def test_each_strategy_shards_as_it_says_and_gives_unsharded_gradients():
    on_ranks(4, check_strategies)


def check_policies():
    expected = expected_gradients(Toy())
    assert heads_of(FSDP(Toy())) == [""]
    for policy in (
        BLOCKS,
        partial(wrap.transformer_auto_wrap_policy, transformer_layer_cls={Block}),
        partial(wrap.size_based_auto_wrap_policy, min_num_params=320),
        partial(wrap.size_based_auto_wrap_policy, min_num_params=200),  # parts the tie
        wrap.CustomPolicy(lambda module: isinstance(module, nn.LayerNorm)),
    ):
        plain = Toy()
        plain.scale.data = plain.scale.data[None]  # FSDP1 takes no scalar
        plain.head.weight = copy.deepcopy(plain.head.weight)  # nor a tie between units
        theirs = fsdp1.FullyShardedDataParallel(plain, auto_wrap_policy=policy, device_id="cpu")
        wrapped = [n for n, m in theirs.named_modules() if type(m) is type(theirs)]
        model = FSDP(Toy(), auto_wrap_policy=policy)
        assert heads_of(model) == [name.replace("_fsdp_wrapped_module.", "") for name in wrapped]
        assert model.head.weight is model.embed.weight
        assert_trains_as(model, expected)
    assert_trains_as(FSDP(Toy(), auto_wrap_policy=wrap.always_wrap_policy), expected)

    unsharded = {"sharding_strategy": ShardingStrategy.NO_SHARD}
    policy = wrap.CustomPolicy(lambda module: isinstance(module, Block) and unsharded)
    model = FSDP(Toy(), auto_wrap_policy=policy, cpu_offload=CPUOffload(True))
    assert len(model.blocks[0].norm.weight.to_local()) == WIDTH
    assert len(model.unused.to_local()) < 3
    assert_trains_as(model, expected)


def check_fairscale():
    expected = expected_gradients(Toy())
    for keywords, held in (
        ({}, [True, False]),
        ({"disable_reshard_on_root": False, "flatten_parameters": False}, [False, False]),
        ({"disable_reshard_on_root": False, "reshard_after_forward": False}, [True, True]),
    ):
        with wrap.enable_wrap(wrapper_cls=FSDP, **keywords):
            inner = Toy()
            inner.blocks = nn.ModuleList(map(wrap.wrap, inner.blocks))
            model = wrap.wrap(inner)
        assert held_after_forward(model)[:2] == held
        assert_trains_as(model, expected)

    assert repr(model).startswith("FullyShardedDataParallel[Toy]")
    assert model.module is inner and type(model.blocks[0].module) is Block
    assert FSDP.fsdp_modules(model) == [model, *model.blocks]
    assert FSDP.fsdp_modules(model, root_only=True) == [model]
    assert not model.eval().training and not model.blocks[0].module.training
    model.train().reentrant = True
    assert inner.reentrant and inner.training
    assert_trains_as(model, expected)

    model.reentrant = None
    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, Block))
    assert all(type(block) is CheckpointWrapper for block in inner.blocks)
    assert_trains_as(model, expected)
    model.load_state_dict(Toy(seed=1).state_dict())
    for state in (model.state_dict(), full_state_dict(model)):
        torch.testing.assert_close(state, Toy(seed=1).state_dict(), rtol=0, atol=0)


def check_ignored():
    rank, expected, alone = distributed.get_rank(), expected_gradients(Toy()), Toy()
    loss_of(alone).backward()
    expected |= {n: g for n, g in gradients(alone).items() if n.startswith("blocks.1.up")}
    for keyword in ("ignored_modules", "ignored_states"):
        inner = Toy()
        up = inner.blocks[1].up
        given = [up] if keyword == "ignored_modules" else up.parameters()
        if keyword == "ignored_modules":
            up.register_buffer("own", torch.zeros(rank + 1))
        model = FSDP(inner, auto_wrap_policy=BLOCKS, **{keyword: given})
        assert type(up.weight) is nn.Parameter and type(inner.blocks[0].up.weight) is DTensor
        assert_trains_as(model, expected)
        norm = nn.utils.get_total_norm([each for each in expected.values() if each is not None])
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        scaler.scale(norm)
        scaler.unscale_(torch.optim.SGD(model.parameters()))
        torch.testing.assert_close(model.clip_grad_norm_(0.01), norm / 4)


def test_policies_nested_wrappers_and_ignored_modules():
    on_ranks(2, run_all, check_policies, check_fairscale, check_ignored)


def run_all(*checks):
    for check in checks:
        check()


class Probe(nn.Linear):
    """Notes the dtypes of its input, its weight and its buffer."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("shift", torch.ones(4))

    def forward(self, rows):
        self.seen = rows.dtype, self.weight.dtype, self.shift.dtype
        return super().forward(rows.to(self.weight.dtype)).float()


def check_precision():
    def seen(wrapper, **keywords):
        probes = Probe(), Probe()
        model = wrapper(nn.Sequential(*probes), **keywords)
        model(torch.ones(2, 4)).sum().backward()
        assert {each.grad.dtype for each in model.parameters()} == {torch.float32}
        assert {each.dtype for each in model.state_dict().values()} == {torch.float32}
        return [each.seen for each in probes]

    for precision in (
        MixedPrecision(BF16),
        MixedPrecision(BF16, buffer_dtype=BF16, cast_forward_inputs=True),
        MixedPrecision(BF16, cast_root_forward_inputs=False),
        MixedPrecision(reduce_dtype=BF16),
        MixedPrecision(BF16, _module_classes_to_ignore=[Probe]),
    ):
        keywords = {"mixed_precision": precision, "device_id": torch.device("cpu")}
        keywords["auto_wrap_policy"] = wrap.ModuleWrapPolicy({Probe})
        assert seen(FSDP, **keywords) == seen(fsdp1.FullyShardedDataParallel, **keywords)
    half, single = torch.float16, torch.float32
    assert seen(FSDP, mixed_precision=True) == [(half, half, half), (single, half, half)]
    keywords = {"mixed_precision": True, "compute_dtype": BF16, "buffer_dtype": single}
    assert seen(FSDP, **keywords)[0] == (BF16, BF16, single)

    for policy in (None, BLOCKS):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
        model = FSDP(model, auto_wrap_policy=policy, mixed_precision=MixedPrecision(*[BF16] * 3))
        assert model(torch.rand(3, 4)).dtype == BF16 and model[1].running_mean.dtype == single

    for keywords, expected in (
        ({"mixed_precision": MixedPrecision(BF16)}, 0.5),
        ({"mixed_precision": MixedPrecision(BF16, single)}, 0.5 + 2**-13),
        ({"mixed_precision": True}, 0.5),
        ({"mixed_precision": True, "fp32_reduce_scatter": True}, 0.5 + 2**-13),
    ):
        model = FSDP(nn.Linear(1, 2, bias=False), **keywords)
        model(torch.tensor([2.0 ** (-12 * distributed.get_rank())])).sum().backward()
        assert gradients(model)["weight"].tolist() == [[expected]] * 2


def check_meta():
    def on_meta():
        with torch.device("meta"):
            return Toy()

    made, most = weakref.WeakSet(), []

    def initialize(module):
        module.to_empty(device="cpu", recurse=False)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            nn.init.constant_(tensor, 0.5)
        made.update(module.parameters(recurse=False))
        most.append(len(made))

    model = FSDP(on_meta(), auto_wrap_policy=BLOCKS, param_init_fn=initialize)
    assert max(most) == len(list(Block().parameters()))  # whole at once
    assert all((each == 0.5).all() for each in model.state_dict().values())
    assert model.head.weight is model.embed.weight

    inner = Toy() if distributed.get_rank() == 0 else on_meta()
    policy = partial(wrap.size_based_auto_wrap_policy, min_num_params=200)
    model = FSDP(inner, auto_wrap_policy=policy, param_init_fn=initialize, sync_module_states=True)
    assert_trains_as(model, expected_gradients(Toy()))

    inner = on_meta()  # the tie crosses wrappers that are nested by hand
    inner.embed = FSDP(inner.embed, param_init_fn=initialize)
    model = FSDP(inner, param_init_fn=initialize, ignored_states=[inner.unused])
    assert model.head.weight is model.embed.weight and type(model.unused) is nn.Parameter

    assert (FSDP(nn.LayerNorm(5, device="meta")).state_dict()["weight"] == 1).all()
    with pytest.raises(InputError, match="give param_init_fn"):
        FSDP(on_meta())


def test_mixed_precision_and_the_meta_device():
    on_ranks(2, run_all, check_precision, check_meta)


def check_clipping_and_no_sync():
    def twice(twin, rank):
        for step in range(2):
            loss_of(twin, rank, step).backward()

    model = FSDP(Toy(), auto_wrap_policy=BLOCKS)
    for order in (2, 1, "inf"):
        model.zero_grad()
        with model.no_sync():
            loss_of(model).backward()
        assert model.scale.grad.item() == 0
        loss_of(model, step=1).backward()
        plain = Toy()
        for name, gradient in mean_gradients(plain, twice).items():
            plain.get_parameter(name).grad = gradient
        expected = nn.utils.clip_grad_norm_(plain.parameters(), 0.01, order)
        found = model.clip_grad_norm_(0.01, order)
        assert type(found) is torch.Tensor and expected > 0.01
        torch.testing.assert_close(found, expected)
        assert_close(gradients(model), gradients(plain))


def check_scalers():
    def overflow(gradient):
        """In one element of the last rank's term, which is in the first rank's shard."""
        gradient = gradient.clone()
        gradient[0, 0] = torch.inf if distributed.get_rank() == 2 else 0
        return gradient

    for kind in (ShardedGradScaler, torch.amp.GradScaler):
        model, scaler = FSDP(Toy(), auto_wrap_policy=BLOCKS), kind("cpu", init_scale=1024.0)
        assert next(model.parameters()) is model.scale  # which every rank has whole
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        before = model.state_dict()
        for overflows in (True, False):
            hook = model.blocks[1].up.weight.register_hook(overflow if overflows else lambda g: g)
            optimizer.zero_grad()
            scaler.scale(loss_of(model)).backward()
            scaler.step(optimizer)
            scaler.update()
            hook.remove()
            assert scaler.get_scale() == 512
            assert overflows == all(map(torch.equal, before.values(), model.state_dict().values()))
        assert_close(gradients(model), expected_gradients(Toy()))


def test_clipping_no_sync_and_an_overflow_on_one_rank():
    on_ranks(3, run_all, check_clipping_and_no_sync, check_scalers)


def check_compiled():
    graphs = []
    model = FSDP(Toy(), auto_wrap_policy=BLOCKS, use_orig_params=True)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    loss_of(compiled).backward()
    assert graphs
    assert_close(gradients(model), expected_gradients(Toy()))


def test_the_wrapper_can_be_compiled():
    on_ranks(2, check_compiled)


def check_refusals():
    model = Toy()
    for name, keywords in {
        "no_such_keyword": {"no_such_keyword": 1},
        "no_broadcast_optim_state": {"no_broadcast_optim_state": True},
        "keep_low_precision_grads": {"mixed_precision": MixedPrecision(BF16, BF16, BF16, True)},
        "move_grads_to_cpu": {"move_params_to_cpu": True, "move_grads_to_cpu": False},
        "sharding_strategy": {"sharding_strategy": "FULL_SHARD"},
        "mixed_precision": {"mixed_precision": "bf16"},
        "compute_dtype": {"mixed_precision": MixedPrecision(), "compute_dtype": BF16},
        "cpu_offload": {"cpu_offload": "yes"},
        "auto_wrap_policy": {"auto_wrap_policy": {Block}},
        "device_id": {"auto_wrap_policy": wrap.CustomPolicy(lambda _: {"device_id": 0})},
        "ignored_states": {"ignored_states": ["head"]},
        "process_group": {"process_group": (distributed.group.WORLD,) * 2},
        "contradicts": {
            "sharding_strategy": ShardingStrategy.FULL_SHARD,
            "reshard_after_forward": False,
        },
    }.items():
        with pytest.raises(InputError, match=name):
            FSDP(model, **{"auto_wrap_policy": BLOCKS} | keywords)
    assert all(type(each) is nn.Parameter for each in model.parameters())
    with pytest.raises(InputError, match="register_comm_hook"):
        FSDP(model).register_comm_hook(None, print)
    with pytest.raises(InputError, match="sharded already"):
        FSDP(model)


def test_what_is_not_built_is_refused_by_name():
    on_ranks(1, check_refusals)
