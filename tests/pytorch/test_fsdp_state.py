"""FullyShardedDataParallel's whole weights and saved states, which FSDP1's can be swapped for."""

import copy
import io

import pytest
import torch
import torch.distributed as distributed
import torch.distributed.checkpoint as checkpoint
import torch.distributed.fsdp as fsdp1
from harness.torch_ranks import assert_close, assert_equal, gradients, on_ranks
from harness.toys import Block, Toy, loss_of, rows_for
from shardline import InputError, StateError
from shardline.torch import (
    FullOptimStateDictConfig,
    FullStateDictConfig,
    OptimStateKeyType,
    StateDictType,
    full_state_dict,
)
from shardline.torch import FullyShardedDataParallel as FSDP
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor

BLOCKS = ModuleWrapPolicy({Block})
FULL = StateDictType.FULL_STATE_DICT


def wrapped(seed=0):
    return FSDP(Toy(seed=seed), auto_wrap_policy=BLOCKS)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


def whole_names(model):
    return [name for name, each in model.named_parameters() if not isinstance(each, DTensor)]


def check_state_dicts(folder):
    model, expected, rank = wrapped(), Toy().state_dict(), distributed.get_rank()
    assert list(model.state_dict()) == list(expected)
    assert_equal(model.state_dict(), expected)
    with FSDP.state_dict_type(model, FULL, FullStateDictConfig(True, rank0_only=True)):
        assert_equal(model.state_dict(), {} if rank else expected)
    assert_equal(model.state_dict(), expected)
    assert len(FSDP(Toy(), state_dict_on_rank_0_only=True).state_dict()) == len(expected) * (
        not rank
    )

    other, local = wrapped(seed=1), through_a_file(model.local_state_dict())
    assert len(local["embed.weight"]) == (8, 8, 7)[rank]
    other.load_local_state_dict(local)
    assert_equal(other.state_dict(), expected)
    with pytest.raises(InputError, match="not that of this rank's shard"):
        other.load_local_state_dict(expected)

    other = wrapped(seed=1)
    for each in (model, other):
        FSDP.set_state_dict_type(each, StateDictType.SHARDED_STATE_DICT)
    checkpoint.save(model.state_dict(), checkpoint_id=folder)
    state = other.state_dict()
    assert isinstance(state["embed.weight"], DTensor)
    checkpoint.load(state, checkpoint_id=folder)
    other.load_state_dict(state)
    assert_equal(full_state_dict(other), expected)
    with pytest.raises(InputError, match="takes a ShardedStateDictConfig"):
        FSDP.set_state_dict_type(other, StateDictType.SHARDED_STATE_DICT, FullStateDictConfig())

    parent = nn.Sequential(nn.Linear(2, 2), wrapped(seed=1))  # which is not wrapped itself
    plain = nn.Sequential(nn.Linear(2, 2), Toy()).state_dict()
    parent.load_state_dict(plain)
    assert_equal(parent.state_dict(), plain)


def check_summoning():
    model, plain, rank = wrapped(), Toy(), distributed.get_rank()
    names, rows = whole_names(plain), rows_for(rank)
    with FSDP.summon_full_params(model):
        assert whole_names(model) == names
        if rank == 1:  # no other rank takes part
            assert_equal(model.state_dict(), plain.state_dict())
            assert_equal(model(rows), plain(rows))
        with pytest.raises(StateError, match="gathered copy"):
            loss_of(model).backward()
        model.unused.data.fill_(2)
    with model.summon_full_params(volatile=True):
        model.unused.data.fill_(3)
    assert model.state_dict()["unused"].tolist() == [2] * 3 and not whole_names(model)

    with FSDP.summon_full_params(model, writeback=False, rank0_only=True, offload_to_cpu=True):
        assert whole_names(model) == ([] if rank else names)
    with FSDP.summon_full_params(model, recurse=False), torch.no_grad():
        assert whole_names(model) == [name for name in names if not name.startswith("blocks")]
        for _ in range(rank + 1):
            assert_equal(model(rows), plain(rows))

    loss_of(model).backward()
    before = gradients(model)
    with FSDP.summon_full_params(model, with_grads=True):
        assert_equal(gradients(model), before)
        model.embed.weight.grad.mul_(2)
    assert_equal(gradients(model), before | {"embed.weight": 2 * before["embed.weight"]})


def check_apply():
    def initialize(module):
        if isinstance(module, nn.Linear):
            nn.init.orthogonal_(module.weight)
        if isinstance(module, nn.LayerNorm):
            module.requires_grad_(False)
        counts.append(len(whole_names(model)))

    counts, model = [], wrapped()
    expected = Toy().apply(initialize)
    model = wrapped()
    model.apply(initialize)
    assert_equal(model.state_dict(), expected.state_dict())
    assert not model.blocks[0].norm.weight.requires_grad and model.scale.requires_grad
    assert max(counts) == 3 + len(list(Block().parameters()))  # the root's, and one block's


def check_weights(folder):
    check_state_dicts(folder)
    check_summoning()
    check_apply()


def test_state_dicts_summoning_and_apply(tmp_path):
    on_ranks(3, check_weights, tmp_path)


def step(model, optimizer, number=0):
    optimizer.zero_grad()
    loss_of(model, step=number).backward()
    optimizer.step()


def adam(model, groups=1):
    parameters = list(model.parameters())
    parts = [parameters] if groups == 1 else [parameters[:4:-1], parameters[:5]]
    return torch.optim.Adam([{"params": p, "lr": 0.01 / (1 + i)} for i, p in enumerate(parts)])


def check_resuming():
    def on_rank_0(model):
        config = FullOptimStateDictConfig(rank0_only=True)
        FSDP.set_state_dict_type(model, FULL, optim_state_dict_config=config)
        return model

    def to_load(state, model, optimizer):
        return FSDP.optim_state_dict_to_load(model, optimizer, state)

    def scatter(state, model, optimizer):
        assert bool(state) == (distributed.get_rank() == 0)
        return FSDP.scatter_full_optim_state_dict(state or None, model, optim=optimizer)

    def set_both(states, model, optimizer):
        options = StateDictOptions(strict=False)  # the unused weight has no moments
        set_state_dict(
            model,
            optimizer,
            model_state_dict=states[0],
            optim_state_dict=states[1],
            options=options,
        )
        return optimizer.state_dict()

    def everywhere(model, optimizer):
        return FSDP.full_optim_state_dict(model, optimizer, rank0_only=False)

    def numbered(model, optimizer):
        state = everywhere(model, optimizer)
        return FSDP.rekey_optim_state_dict(state, OptimStateKeyType.PARAM_ID, model)

    for groups, save, load in (
        (2, FSDP.optim_state_dict, to_load),
        (2, FSDP.full_optim_state_dict, scatter),
        (2, FSDP.sharded_optim_state_dict, FSDP.flatten_sharded_optim_state_dict),
        (2, get_state_dict, set_both),
        (1, everywhere, lambda state, model, _: FSDP.shard_full_optim_state_dict(state, model)),
        (1, FSDP.gather_full_optim_state_dict, scatter),
        (1, numbered, lambda state, model, _: model.get_shard_from_optim_state_dict(state)),
        (
            1,
            lambda model, optimizer: FSDP.optim_state_dict(on_rank_0(model), optimizer),
            lambda state, model, optimizer: to_load(state, on_rank_0(model), optimizer),
        ),
    ):
        model, resumed = wrapped(), wrapped(seed=1)
        first, second = adam(model, groups), adam(resumed, groups)
        step(model, first)
        resumed.load_state_dict(model.state_dict())
        second.load_state_dict(load(copy.deepcopy(save(model, first)), resumed, second))
        step(model, first, 1)
        step(resumed, second, 1)
        assert_equal(resumed.state_dict(), model.state_dict())

    state = everywhere(model, adam(model, groups=2))
    with pytest.raises(InputError, match="give optim"):
        FSDP.shard_full_optim_state_dict(state, model)
    with pytest.raises(InputError, match="other groups"):
        FSDP.shard_full_optim_state_dict(state, model, optim=first)


def check_against_fsdp1():
    def make(wrapper):
        plain = Toy()
        plain.scale.data = plain.scale.data[None]  # FSDP1 takes no scalar
        del plain.unused
        model = wrapper(plain, auto_wrap_policy=BLOCKS, device_id=torch.device("cpu"))
        return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    for saver, loader in (kinds := (FSDP, fsdp1.FullyShardedDataParallel), kinds[::-1]):
        (model, first), (resumed, second) = make(saver), make(loader)
        step(model, first)
        config = FullOptimStateDictConfig(rank0_only=False)
        with saver.state_dict_type(model, FULL, optim_state_dict_config=config):
            weights, state = through_a_file(
                (model.state_dict(), saver.optim_state_dict(model, first))
            )
        resumed.load_state_dict(weights)
        second.load_state_dict(loader.optim_state_dict_to_load(resumed, second, state))
        step(model, first, 1)
        step(resumed, second, 1)
        assert_close(
            dict(sorted(resumed.state_dict().items())), dict(sorted(model.state_dict().items()))
        )


def test_training_resumes_from_each_form_of_optimizer_state():
    on_ranks(3, check_resuming)


def test_states_pass_to_and_from_fsdp1():
    on_ranks(2, check_against_fsdp1)
