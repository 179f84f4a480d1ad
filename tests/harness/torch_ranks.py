"""Runs a function on several ranks of torch.distributed, and compares sharded with unsharded."""

import copy
import faulthandler
import multiprocessing
import os
import pickle
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as distributed
from torch.distributed.tensor import DTensor

from harness.python_jobs import LOOPBACK

SECONDS = 240

# Forked from a server that has imported these, a rank starts in a fraction of a second.
context = multiprocessing.get_context("forkserver")
preloaded = []


def preload(*modules):
    """Has an effect until the first ranks start, so call it as a test file is imported."""
    preloaded.extend(modules)
    context.set_forkserver_preload([*preloaded, "harness.frozen_heap"])


preload("shardline.torch", "torch.distributed.checkpoint", "transformers.modeling_utils", __name__)


def run_rank(function, arguments, rank, ranks, folder):
    faulthandler.dump_traceback_later(SECONDS, exit=True)  # shows where a rank hangs
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    try:
        outcome = True, function(*arguments)
    except BaseException:
        outcome = False, traceback.format_exc()
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))


def on_ranks(ranks, function, *arguments):
    """Returns each rank's result. The function must be at the top of a module."""
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=run_rank, args=(function, arguments, rank, ranks, folder))
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        try:
            for process in processes:
                process.join()
        finally:
            for process in processes:
                process.kill()
        files = [Path(folder, str(rank)) for rank in range(ranks)]
        outcomes = [pickle.loads(f.read_bytes()) if f.exists() else (False, "died") for f in files]
    faults = [f"rank {rank}: {text}" for rank, (ok, text) in enumerate(outcomes) if not ok]
    assert not faults, "\n".join(faults)
    return [result for _, result in outcomes]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gradients(model):
    """Whole copies. Shards travel in one message, since gloo is slow where ranks share cores."""
    found = {name: each.grad for name, each in model.named_parameters()}
    sharded = {name: each for name, each in found.items() if isinstance(each, DTensor)}
    if any(isinstance(each, DTensor) for each in model.parameters()):
        shards = [None] * distributed.get_world_size()
        own = {name: each.to_local().cpu().clone() for name, each in sharded.items()}
        distributed.all_gather_object(shards, own)
    for name, each in sharded.items():
        row = distributed.get_process_group_ranks(each.device_mesh.get_all_groups()[-1])
        found[name] = torch.cat([shards[rank][name] for rank in row]) if each.ndim else own[name]
    return {
        name: None if each is None else each.to_dense().cpu().clone()
        for name, each in found.items()
    }


def mean_gradients(model, backward):
    """The reference: `backward(model, rank)` on an unsharded copy for each rank, averaged."""
    ranks = distributed.get_world_size()
    each = []
    for rank in range(ranks):
        twin = copy.deepcopy(model)
        twin.zero_grad()
        backward(twin, rank)
        each.append(gradients(twin))
    terms = {name: [one[name] for one in each if one[name] is not None] for name in each[0]}
    return {name: sum(found) / ranks if found else None for name, found in terms.items()}


def assert_close(found, expected, tolerance=2e-6):
    """Each tensor, relative to its largest element. The default allows fp32 sums in another order.

    One that is zero but for rounding, like a key bias's gradient, is held to the others' scale.
    """
    assert list(found) == list(expected)
    scale = max(float(each.abs().max()) for each in expected.values() if each is not None)
    assert scale > 0
    for name, wanted in expected.items():
        assert (found[name] is None) == (wanted is None), name
        if wanted is not None:
            assert found[name].shape == wanted.shape, name
            error = float((found[name].double() - wanted.double()).abs().max())
            allowed = tolerance * max(float(wanted.abs().max()), scale / 100)
            assert error <= allowed, f"{name} is off by {error:.3g}, not {allowed:.3g} at most"


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
