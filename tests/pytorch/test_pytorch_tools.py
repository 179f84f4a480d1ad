"""PyTorch's own optimizers, scaler, autograd, compiler and checkpoints on a sharded model."""

import copy
import math

import pytest
import torch
import torch.distributed as distributed
import torch.distributed.checkpoint as dcp
from harness.torch_ranks import assert_close, gradients, mean_gradients, on_ranks, preload
from harness.toys import Toy, expected_gradients, loss_of, plain_backward, rows_for
from shardline import InputError, StateError
from shardline.torch import full_state_dict, gathered, shard
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

preload("torch._dynamo.testing")

FP64 = 1e-11  # sums in another order, which Adam's division magnifies


def all_ranks_loss(model, step=0):
    ranks = distributed.get_world_size()
    return sum(loss_of(model, rank, step) for rank in range(ranks)) / ranks


def check_gradients(model, backward, reference=None, tolerance=2e-6):
    expected = mean_gradients(reference or Toy(), backward)
    for _ in range(2):
        model.zero_grad()
        backward(model, distributed.get_rank())
        assert_close(gradients(model), expected, tolerance)


def optimizers_with_clipping(keywords):
    for kind, options in (
        (torch.optim.AdamW, {}),
        (torch.optim.AdamW, {"foreach": True}),
        (torch.optim.AdamW, {"fused": True}),
        (torch.optim.RMSprop, {"momentum": 0.9}),
    ):
        model, reference = shard(Toy().double(), **keywords), Toy().double()
        norms = []
        for each, loss in ((model, loss_of), (reference, all_ranks_loss)):
            optimizer = kind(each.parameters(), 0.01, **options)
            for step in range(2):
                loss(each, step=step).backward()
                norms.append(nn.utils.clip_grad_norm_(each.parameters(), 0.1).item())
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
        assert norms[:2] == pytest.approx(norms[2:], rel=FP64) and min(norms) > 0.1
        assert_close(full_state_dict(model), reference.state_dict(), FP64)


@pytest.mark.parametrize(("ranks", "keywords"), [(3, {}), (2, {"sharding": "none"})])
def test_stock_optimizers_and_clipping(ranks, keywords):
    on_ranks(ranks, optimizers_with_clipping, keywords)


def scaled_steps():
    """In the second step, only rank 1's shard of one gradient overflows."""
    model, reference = shard(Toy()), Toy()
    for each, loss in ((model, loss_of), (reference, all_ranks_loss)):
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        scaler = torch.amp.GradScaler("cpu", 1024)
        for step in range(3):
            scaler.scale(loss(each, step=step)).backward()
            gradient = each.blocks[1].up.weight.grad
            if step == 1 and (each is reference or distributed.get_rank() == 1):
                (gradient if each is reference else gradient.to_local())[0, 0] = math.inf
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 512
    assert_close(full_state_dict(model), reference.state_dict())


def test_an_overflow_in_one_shard_skips_the_step_on_all_ranks():
    on_ranks(2, scaled_steps)


def under_autocast():
    def backward(model, rank):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model, rank)
        loss.backward()

    for reentrant in (None, True, False):
        check_gradients(shard(Toy(reentrant)), backward, Toy(reentrant))


def test_autocast():
    on_ranks(2, under_autocast)


def uses_of_autograd():
    def two_forward_passes(model, rank):
        with torch.inference_mode():
            loss_of(model, rank)
        (loss_of(model, rank) * loss_of(model, rank, 1)).backward()

    def twice_through_one_graph(model, rank):
        loss = loss_of(model, rank)
        loss.backward(retain_graph=True)
        loss.square().backward()

    def gradient_penalty(model, rank):
        inputs = torch.full((2, 10), 0.1 + rank).double().cumsum(1).requires_grad_()
        output = model.blocks[1](model.blocks[0](inputs))
        (slope,) = torch.autograd.grad(output.square().sum(), inputs, create_graph=True)
        slope.square().sum().backward()

    def some_inputs(model, rank):
        loss_of(model, rank).backward(inputs=[model.blocks[2].gate])

    def checkpointed_whole(model, rank):
        def run(_):
            return loss_of(model, rank)

        for reentrant in (True, False):
            start = torch.ones(1, requires_grad=True)
            torch.utils.checkpoint.checkpoint(run, start, use_reentrant=reentrant).backward()

    def saved_elsewhere(model, rank):
        with torch.autograd.graph.save_on_cpu():
            plain_backward(model, rank)

    def hooked(model, rank):
        handle = model.blocks[0].up.weight.register_hook(lambda each: each * (rank + 2))
        plain_backward(model, rank)
        handle.remove()

    def scalar_outside(model, rank):
        (loss_of(model, rank).detach() * model.scale).backward()
        plain_backward(model, rank)

    def unfrozen_later(model, rank):
        model.blocks.requires_grad_(False)
        plain_backward(model, rank)
        model.blocks[1].requires_grad_(True)
        plain_backward(model, rank)

    for backward in (
        two_forward_passes,
        twice_through_one_graph,
        gradient_penalty,
        some_inputs,
        checkpointed_whole,
        saved_elsewhere,
        hooked,
        scalar_outside,
        unfrozen_later,
    ):
        check_gradients(shard(Toy().double()), backward, Toy().double(), 1e-13)

    model, seen = Toy(), []
    model.scale.register_hook(torch.ones_like)
    model.scale.register_post_accumulate_grad_hook(lambda each: seen.append(each.grad.item()))
    loss_of(shard(model)).backward()
    assert seen == [1]


def test_uses_of_autograd():
    on_ranks(2, uses_of_autograd)


def one_model_after_another():
    def backward(pair, rank):
        pair[1](pair[0](rows_for(rank))[..., :10]).square().mean().backward()

    def new_pair():
        return nn.ModuleList([Toy(True), Toy(seed=1).blocks[0]])

    pair = new_pair()
    shard(pair[0]), shard(pair[1], sharding="none")
    check_gradients(pair, backward, new_pair())


def test_one_backward_pass_through_two_models():
    on_ranks(2, one_model_after_another)


def compiled_blocks(way, reentrant, wrap):
    counter = CompileCounterWithBackend("aot_eager")
    torch._dynamo.reset()
    model = Toy(reentrant)
    if way == "after":
        shard(model, wrap=wrap)
    for index, block in enumerate(model.blocks):
        if way == "wrapper":
            model.blocks[index] = torch.compile(block, backend=counter)
        elif way != "whole":
            block.compile(backend=counter, fullgraph=way == "before")
    if way != "after":
        shard(model, wrap=wrap)
    run = torch.compile(model, backend=counter) if way == "whole" else model
    expected = expected_gradients(Toy(reentrant))
    for _ in range(2):
        model.zero_grad()
        loss_of(run).backward()
        assert_close(dict(zip(expected, gradients(model).values(), strict=True)), expected)
    return counter.frame_count, counter.op_count


def all_compiled_blocks():
    return {
        case: compiled_blocks(*case)
        for case in (
            ("before", None, None),
            ("after", False, None),
            ("wrapper", False, None),
            ("after", True, "root"),
            ("whole", None, None),
        )
    }


def test_all_blocks_share_one_compiled_graph_with_no_gather_in_it():
    counts = on_ranks(2, all_compiled_blocks)[0]
    assert counts.pop(("whole", None, None))[1] >= 6
    for (_, reentrant, _), (frames, ops) in counts.items():
        # A block has 6 ops. A reentrant checkpoint runs it with gradients and without.
        assert (frames, ops) == ((2, 12) if reentrant else (1, 6)), counts


def on_meta(**keywords):
    with torch.device("meta"):
        return shard(Toy(), **keywords)


def train_from_checkpoint(source, target, steps, keywords):
    """The rows do not depend on the rank, so any number of ranks trains alike."""
    model = on_meta(**keywords).to_empty(device="cpu") if source else shard(Toy(), **keywords)
    model.unused.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)

    def state():
        return dict(
            zip(("model", "optimizer"), states.get_state_dict(model, optimizer), strict=True)
        )

    if source:
        loaded = state()
        dcp.load(loaded, checkpoint_id=source)
        states.set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    for step in steps:
        loss_of(model, 0, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    if target:
        dcp.save(state(), checkpoint_id=target)
    return full_state_dict(model, rank0_only=True)


def test_a_distributed_checkpoint_resumes_to_the_bit_and_on_other_ranks(tmp_path):
    unbroken, others = on_ranks(2, train_from_checkpoint, None, None, range(4), {})
    assert others == {}
    on_ranks(2, train_from_checkpoint, None, tmp_path, range(2), {})
    for ranks, keywords in ((2, {}), (4, {"shard_group": 2}), (1, {})):
        resumed = on_ranks(ranks, train_from_checkpoint, tmp_path, None, range(2, 4), keywords)[0]
        assert_close(resumed, unbroken, 0)  # the mean of 2 or 4 equal terms is exact


def loading(path):
    expected = Toy(seed=5).state_dict()
    sharded, first = shard(Toy(seed=5)).state_dict(), distributed.get_rank() == 0
    if first:
        torch.save(sharded, path.with_name("rank-0.pt"))
    for model, state, options in (
        (shard(Toy()), expected, {}),
        (shard(Toy()), sharded, {}),
        (on_meta(), torch.load(path, mmap=True), {}),
        (on_meta(), expected, {"assign": True}),
        (on_meta(), sharded, {}),
    ):
        model.load_state_dict(state, **options)
        assert model.head.weight is model.embed.weight
        assert_close(full_state_dict(model), expected, 0)
        check_gradients(model, plain_backward, Toy(seed=5))

    model = on_meta().to_empty(device="cpu")
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_model_state_dict(model, dict(expected) if first else {}, options=options)
    assert_close(full_state_dict(model), expected, 0)

    assert_close(full_state_dict(shard(Toy(seed=5)) if first else on_meta()), expected, 0)
    with pytest.raises(RuntimeError, match="size mismatch for embed.weight"):
        model.load_state_dict(expected | {"embed.weight": torch.ones(2, 2)})
    if not first:
        with pytest.raises(InputError, match="another rank's shard of scale"):
            model.load_state_dict(torch.load(path.with_name("rank-0.pt"), weights_only=False))
    with pytest.raises(StateError, match="still on the meta device"):
        loss_of(on_meta())


def test_whole_and_sharded_states_load_also_on_the_meta_device(tmp_path):
    torch.save(Toy(seed=5).state_dict(), tmp_path / "state.pt")
    on_ranks(3, loading, tmp_path / "state.pt")


def random_draws(keywords):
    model, reference = on_meta(**keywords).to_empty(device="cpu"), Toy()
    for draw in (
        nn.init.normal_,
        nn.init.uniform_,
        torch.Tensor.log_normal_,
        torch.Tensor.exponential_,
        torch.Tensor.cauchy_,
        lambda weight: weight.geometric_(0.1),
        lambda weight: weight.bernoulli_(0.5),
        lambda weight: weight.normal_(generator=torch.Generator().manual_seed(3)),
        lambda weight: weight.copy_(torch.rand_like(weight).bernoulli()),
        lambda weight: weight.add_(torch.randn_like(weight, dtype=torch.float64).float()),
        lambda weight: weight.copy_(
            torch.randint_like(weight, 9) * torch.randint_like(weight, 2, 5)
        ),
    ):
        for each in (model, reference):
            torch.manual_seed(1)
            with torch.no_grad():
                each.shift.zero_()
                for weight in each.parameters():
                    draw(weight)
        assert_close(full_state_dict(model), reference.state_dict(), 0)

    # A mesh that is not ours keeps PyTorch's way, which draws for the shard alone.
    mesh = init_device_mesh("cpu", (1, distributed.get_world_size()))
    foreign = distribute_tensor(torch.zeros(8), mesh, [Replicate(), Shard(0)])
    torch.manual_seed(1)
    drawn = foreign.uniform_().to_local()
    torch.manual_seed(1)
    assert torch.equal(drawn, torch.rand(drawn.shape))


@pytest.mark.parametrize("ranks, keywords", [(3, {}), (4, {"shard_group": 2})])
def test_shards_draw_the_random_numbers_of_the_whole_parameter(ranks, keywords):
    on_ranks(ranks, random_draws, keywords)


def changing_weights():
    """No change may be missed, though a forward pass has left weights gathered."""
    model, reference = shard(Toy(), sharding="gradients"), Toy()
    for each in (model, reference):
        loss_of(each)
        for parameter in each.parameters():
            parameter.data.mul_(0.5)
    assert loss_of(model) == loss_of(reference)

    with gathered(model):
        if distributed.get_rank() == 1:
            assert loss_of(model) == loss_of(reference)
        for each in (model, reference):
            each.blocks[2].up.weight.data[20, 3] = 7
    with gathered(model.blocks[0], write_back=False):
        model.blocks[0].gate.data.zero_()
    assert_close(full_state_dict(model), reference.state_dict(), 0)
    check_gradients(model, plain_backward, reference)


def test_weights_can_be_changed_between_passes():
    on_ranks(2, changing_weights)


def assigning_data():
    """As manual steps, moving averages and PEFT's merges do."""
    model, reference = shard(Toy()), Toy()
    for each, loss in ((model, loss_of), (reference, all_ranks_loss)):
        loss(each).backward()
        for parameter in each.blocks.parameters():
            parameter.data = parameter.data - 0.5 * parameter.grad
        backup, each.embed.weight.data = each.embed.weight.data, torch.ones(23, 10)
        each.blocks[0].gate.data = each.blocks[0].gate.data + each.embed.weight.data.mean()
        each.embed.weight.data = backup
    assert_close(full_state_dict(model), reference.state_dict())
    with pytest.raises(InputError, match="cannot change its shape"):
        model.scale.data = torch.ones(2)


def test_assigning_to_data_changes_the_shard():
    on_ranks(2, assigning_data)


def discarded_gradients():
    expected = expected_gradients(Toy())
    for foreach, set_to_none in ((False, True), (False, False), (True, False)):
        model = shard(Toy())
        with model.no_sync():
            loss_of(model, step=1).backward()
        torch.optim.SGD(model.parameters(), foreach=foreach).zero_grad(set_to_none)
        loss_of(model).backward()
        assert_close(gradients(model), expected)


def test_zero_grad_drops_what_no_sync_holds():
    on_ranks(2, discarded_gradients)


def optimizer_states(folder):
    def stepped(model, loss, state=None):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        if state:
            optimizer.load_state_dict(copy.deepcopy(state))
        loss(model).backward()
        optimizer.step()
        return optimizer.state_dict()

    whole = stepped(Toy().double(), all_ranks_loss)
    model, reference = shard(Toy(seed=1).double()), Toy(seed=1).double()
    own = stepped(model, loss_of, whole)
    stepped(reference, all_ranks_loss, whole)
    assert_close(full_state_dict(model), reference.state_dict(), FP64)

    torch.save(own, folder / str(distributed.get_rank()))
    distributed.barrier()
    stepped(model, loss_of, torch.load(folder / str(distributed.get_rank()), weights_only=False))
    other = torch.load(folder / str(1 - distributed.get_rank()), weights_only=False)
    with pytest.raises(InputError, match="optimizer's state holds another rank's shard"):
        stepped(model, loss_of, other)


def test_an_optimizer_loads_a_whole_state_or_its_own_but_not_another_ranks(tmp_path):
    on_ranks(2, optimizer_states, tmp_path)


class Repacks(nn.Linear):
    def forward(self, hidden):
        self.weight.data = self.weight.data.clone()  # as cuDNN's flatten_parameters does
        return super().forward((hidden @ hidden.T).tanh()).tanh()


def replaced_storage():
    def slope(model):
        inputs = torch.linspace(0, 1, 64).view(8, 8).requires_grad_()
        return torch.autograd.grad(model(inputs).sum(), inputs)[0]

    model = nn.Sequential(*(Repacks(8, 8) for _ in range(4))).requires_grad_(False)
    shard(model)
    reference = nn.Sequential(*(Repacks(8, 8) for _ in range(4))).requires_grad_(False)
    reference.load_state_dict(full_state_dict(model))
    assert all(torch.equal(slope(model), slope(reference)) for _ in range(20))
    assert len(model._parameters.runtime.gathered) == 2  # the last unit, which was not read again


def test_a_weight_whose_storage_is_replaced_is_not_taken_for_an_activation():
    on_ranks(2, replaced_storage)


def channels_last():
    def trained(prepare):
        torch.manual_seed(0)
        model = prepare(nn.Conv2d(3, 4, 2).double()).to(memory_format=torch.channels_last)
        model(torch.randn(1, 3, 4, 4).double()).square().sum().backward()
        torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()
        return model

    assert_close(full_state_dict(trained(shard)), trained(copy.copy).state_dict(), FP64)


def test_a_gradient_has_its_parameters_strides():
    on_ranks(2, channels_last)


def double_input(_module, inputs, _output):
    inputs[0].mul_(2)


def misuse():
    model = Toy()
    early = torch.optim.SGD(model.parameters())
    original = model.scale
    optimizer = torch.optim.SGD(shard(model).parameters(), foreach=True)
    with pytest.raises(InputError, match="a reference to scale from before shard"):
        original.exp().backward()
    with pytest.raises(InputError, match="cannot be replaced"):
        model.blocks[0].gate = model.blocks[1].gate
    loss = loss_of(model)
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(InputError, match="make the optimizer after shard"):
        early.step()
    with pytest.raises(InputError, match="cannot be copied"):
        copy.deepcopy(model)
    with pytest.raises(InputError, match="embed.weight is sharded, and cannot be replaced"):
        model.embed.weight = nn.Parameter(torch.ones(23, 10))
    with pytest.raises(InputError, match="cannot be given a parameter"):
        model.head.bias = nn.Parameter(torch.ones(23))
    with pytest.raises(StateError, match="autograd.grad cannot"):
        torch.autograd.grad(loss_of(model), model.scale)

    loss = loss_of(model)
    with torch.no_grad():
        model.blocks[1].up.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation: blocks.1.up.weight"):
        loss.backward()
    with model.blocks[0].down.register_forward_hook(double_input):
        loss = loss_of(model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation: a saved tensor"):
        loss.backward()

    with model.no_sync():
        loss_of(model).backward()
    with pytest.raises(StateError, match="outside no_sync"):
        optimizer.step()

    model.blocks[0].norm = nn.LayerNorm(10)
    with pytest.raises(InputError, match="blocks.0.norm.weight was added after shard"):
        loss_of(model)
    with pytest.raises(StateError, match="changed weight in place"):
        shard(nn.Embedding(4, 4, max_norm=0.1))(torch.tensor([1]))
    with pytest.raises(InputError, match="is not sharded"):
        full_state_dict(Toy())


def test_what_would_train_wrongly_is_refused():
    on_ranks(2, misuse)
