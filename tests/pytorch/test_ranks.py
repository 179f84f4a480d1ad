"""Ranks that do different things, fail or leave."""

import os
import textwrap
from itertools import chain, repeat
from unittest import mock

import pytest
import torch
import torch.distributed as distributed
from harness.python_jobs import LOOPBACK, python, under_torchrun
from harness.torch_ranks import assert_close, gradients, mean_gradients, on_ranks
from harness.toys import Toy, expected_gradients, loss_of
from shardline import RunError, StateError
from shardline.torch import _ranks, _unit, barrier, full_state_dict, shard
from torch import nn


class Skips(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Toy(True)

    def forward(self, rank):
        return torch.zeros(()) if rank == 1 else loss_of(self.inner, rank)


def a_rank_runs_no_module():
    def backward(model, rank):
        if rank != 1:
            model(rank).backward()

    expected, model = mean_gradients(Skips(), backward), shard(Skips())
    for _ in range(2):
        model.zero_grad()
        model(distributed.get_rank()).backward()
        assert_close(gradients(model), expected)


def test_a_rank_that_runs_no_module_can_call_backward():
    on_ranks(3, a_rank_runs_no_module)


def uneven_micro_batches(shared_memory):
    """Rank r has r micro-batches, and only rank 0 evaluates."""
    if not shared_memory:
        _ranks.connect_host = lambda *_: None
    own, reference = distributed.get_rank(), Toy(False).double()
    model = shard(Toy(False).double())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def backward(model, rank):
        for step in range(rank):
            loss_of(model, rank, step).backward()

    for _ in range(2):
        expected = mean_gradients(reference, backward)
        for name, parameter in reference.named_parameters():
            parameter.data -= 0 if expected[name] is None else 0.1 * expected[name]
        optimizer.zero_grad()
        backward(model, own)
        optimizer.step()
        if own == 0:
            with torch.no_grad():
                assert loss_of(model).item() == pytest.approx(loss_of(reference).item(), 1e-12)
        barrier(model)
        distributed.barrier()
    assert_close(full_state_dict(model), reference.state_dict(), 1e-12)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_ranks_may_run_any_number_of_micro_batches(shared_memory):
    on_ranks(3, uneven_micro_batches, shared_memory)


def fail(*_):
    raise MemoryError


def caught_exceptions():
    model = shard(Toy(True))
    expected = expected_gradients(Toy(True))
    block = model.blocks[1]
    for register, ranks in (
        (block.up.register_forward_hook, [1]),
        (block.register_full_backward_hook, [0, 1]),
    ):
        if distributed.get_rank() in ranks:
            with register(fail), pytest.raises(MemoryError):
                loss_of(model).backward()
        model.zero_grad()
        loss_of(model).backward()
        assert_close(gradients(model), expected)


def test_training_goes_on_after_a_caught_exception():
    on_ranks(2, caught_exceptions)


def a_second_graph_after_a_failed_pass():
    model = shard(Toy())
    with model.blocks[1].register_full_backward_hook(fail):
        failing = loss_of(model)
        healthy = loss_of(model, route=[0])
        with pytest.raises(MemoryError):
            failing.backward()
    model.zero_grad()
    healthy.backward()
    expected = mean_gradients(Toy(), lambda twin, rank: loss_of(twin, rank, route=[0]).backward())
    assert_close(gradients(model), expected)


def test_a_backward_pass_right_after_a_failed_one_is_complete():
    on_ranks(2, a_second_graph_after_a_failed_pass)


def interrupt(*_):
    raise KeyboardInterrupt


def interrupted_alone():
    model = shard(Toy(True))
    expected = expected_gradients(Toy(True))
    for interruption in (
        model.blocks[2].up.register_forward_hook(interrupt),
        mock.patch.object(
            _unit.Unit, "finish_gather", side_effect=chain([KeyboardInterrupt], repeat(None))
        ),
    ):
        with interruption, pytest.raises(KeyboardInterrupt):
            loss_of(model)
        model.zero_grad()
        loss_of(model).backward()
        assert_close(gradients(model), expected)


def test_a_lone_rank_goes_on_after_ctrl_c():
    on_ranks(1, interrupted_alone)


def one_backward_pass_fails():
    model = shard(Toy())
    if distributed.get_rank() == 1:
        model.blocks[1].register_full_backward_hook(fail)
        with pytest.raises(MemoryError):
            loss_of(model).backward()
        with pytest.raises(RunError):
            loss_of(model)
    else:
        with pytest.raises(RunError, match="another rank's backward pass has failed"):
            loss_of(model).backward()
        with pytest.raises(StateError, match="out of step"):
            loss_of(model)


def test_half_a_backward_pass_is_never_taken_for_a_whole_one():
    on_ranks(2, one_backward_pass_fails)


def different_calls():
    model = shard(Toy())
    calls = [torch.optim.SGD(model.parameters()).step, lambda: full_state_dict(model)]
    with pytest.raises(StateError, match="different calls: optimizer.step and a call that gathers"):
        calls[distributed.get_rank()]()


def test_ranks_at_different_calls_get_an_error():
    on_ranks(2, different_calls)


def a_rank_dies(shared_memory):
    if not shared_memory:
        _ranks.connect_host = lambda *_: None
    model = shard(Toy())
    loss_of(model).backward()
    if distributed.get_rank() == 1:
        model.blocks[2].register_forward_hook(lambda *_: os._exit(0))
    with pytest.raises(RunError, match="another rank has died"):
        loss_of(model).backward()


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_rank_that_dies_inside_a_pass_is_noticed_by_all(shared_memory):
    with pytest.raises(AssertionError, match=r"^rank 1: died\n"):
        try:
            on_ranks(3, a_rank_dies, shared_memory)
        except AssertionError as fault:
            assert "Traceback" not in str(fault)
            raise


SCRIPT = textwrap.dedent("""
    import os, sys, torch
    from shardline.torch import shard

    model = shard(torch.nn.Linear(4, 4))
    for step in range(3):
        if step == 2 and os.environ.get("RANK") == "1":
            sys.exit()
        model(torch.ones(4)).sum().backward()
        print("step", step, model.bias.grad.full_tensor().tolist(), flush=True)
    assert not any("libshardline" in line or "libmpi" in line for line in open("/proc/self/maps"))
""")


@pytest.fixture
def script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    return tmp_path / "script.py"


def test_under_torchrun_a_rank_that_leaves_ends_the_job_with_a_message(script):
    result = under_torchrun(2, script, status=None)
    assert result.returncode != 0
    assert result.stdout.count("[2.0, 2.0, 2.0, 2.0]") == 2
    assert "RunError: rank 1 has left the job" in result.stderr


def test_without_a_launcher_a_script_is_one_rank_and_loads_no_mpi(script):
    result = python(script, env=LOOPBACK, status=None)
    assert (result.returncode, result.stderr) == (0, "")
    assert "step 2 [3.0, 3.0, 3.0, 3.0]" in result.stdout


def test_ranks_of_another_launcher_do_not_train_as_lone_copies(script):
    result = python(script, env=LOOPBACK | {"PMI_SIZE": 2}, status=None)
    assert "start the script with torchrun" in result.stderr
