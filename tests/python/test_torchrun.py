"""The Trainer under torchrun: mpirun's bits on one host or two, and a job that always ends."""

import json
import re
import sys

import pytest
import torch
from harness import programs, runs
from harness.hosts import ADDRESSES
from harness.jobs import background
from harness.programs import CUDA_STAND_IN
from harness.python_jobs import ENVIRONMENT, launcher, torchrun

START = """
import multiprocessing, os, signal, subprocess, sys, threading, time
from pathlib import Path
import numpy as np, pytest, shardline

os.chdir(Path(__file__).parent)
ids = [[5, 6, 7, 8]]

def make(**options):
    return shardline.Trainer("config.json", seq_len=8, batch_size=8, **options)
"""

# The table of tokens is wide enough for several turns of an exchange, and for several broadcasts.
TRAINING = """
def rows(trainer):
    dice = np.random.default_rng([trainer.rank, trainer.steps])
    return dice.integers(200, size=((trainer.rank + trainer.steps) % 3, 8))

def use_a_process_group():
    from torch import distributed, ones
    if not distributed.is_initialized():
        distributed.init_process_group("gloo")
    distributed.all_reduce(count := ones(1))
    assert count == 4

assert shardline.plan("config.json")["options"]["threads"] == 1  # the user set OMP_NUM_THREADS
if "before" in sys.argv:
    use_a_process_group()
of_hybrid = {"shard_group": 2, "reduce_precision": "bf16", "optimizer": "muon"}
with make(sharding="full") as full, make(**of_hybrid) as hybrid:
    if "after" in sys.argv:
        use_a_process_group()
    record = [each.step(rows(each)) for _ in range(2) for each in (full, hybrid)]
    full.save("checkpoint")
with make(sharding="none", micro_batch=1) as resumed:
    resumed.resume("checkpoint")
    record += [resumed.step(rows(resumed)), resumed.evaluate(ids), resumed.ranks]
    record += [resumed.gradient("transformer.ln_f.weight").tolist()]
    resumed.export("model")
Path(f"rank-{resumed.rank}").write_text(repr(record))
if "before" in sys.argv or "after" in sys.argv:
    use_a_process_group()
    sys.modules["torch.distributed"].destroy_process_group()
"""


def write_program(folder, text, **fields):
    (folder / "config.json").write_text(json.dumps(runs.CONFIG | fields))
    (folder / "program.py").write_text(START + text)
    return folder / "program.py"


def run(command, env=None):
    """Unlike programs.run, it leaves no worker behind, though each has a session of its own."""
    *_, program = (word for word in command if str(word).endswith("program.py"))
    with background(command, program, ENVIRONMENT | (env or {})) as job:
        return job.finish()


def succeed(command, env=None):
    status, errors = run(command, env)
    assert status == 0, errors


def write_training(folder):
    return write_program(folder, TRAINING, vocab_size=70001)


def results(folder):
    files = [*(f"rank-{rank}" for rank in range(4)), "model/model.safetensors"]
    return [(folder / name).read_bytes() for name in files]


@pytest.fixture(scope="module")
def under_mpirun(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mpirun")
    succeed([*launcher(4), sys.executable, write_training(folder)], {"OMP_NUM_THREADS": "1"})
    return results(folder)


def test_one_host_trains_to_mpiruns_bits(tmp_path, under_mpirun):
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    succeed([*torchrun(4), write_training(tmp_path), "after"], settings)
    assert results(tmp_path) == under_mpirun


def test_two_hosts_train_to_mpiruns_bits(tmp_path, under_mpirun, hosts):
    """To the first host the master is loopback, as its own name is in Debian's /etc/hosts."""
    program = write_training(tmp_path)
    settings = ENVIRONMENT | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "wire"}

    def start(node, master):
        options = ["--nnodes=2", f"--node-rank={node}", f"--master-addr={master}"]
        command = [*hosts[node].enter, *torchrun(2, *options), program, "before"]
        return background(command, tmp_path / f"node-{node}", settings)

    with start(0, "127.0.0.1") as first, start(1, ADDRESSES[0]) as second:
        for status, errors in (first.finish(), second.finish()):
            assert status == 0, errors
    assert results(tmp_path) == under_mpirun


def test_what_stops_one_rank_reaches_the_other_and_both_go_on(tmp_path, monkeypatch):
    text = """
trainer = make()
odd = trainer.rank == 1
with pytest.raises(shardline.InputError, match="rank 1.*999"):
    trainer.step([[1, 999]] if odd else ids)
with pytest.raises(shardline.InputError, match="clip" if odd else None):
    make(clip="much" if odd else 1)
with pytest.raises(shardline.InputError, match="comm needs mpirun"):
    make(comm=object())
with pytest.raises(shardline.InputError, match="ranks= is 3, but this trainer has 2"):
    make(ranks=3)
with pytest.raises(shardline.StateError, match="same calls in the same order"):
    (trainer.evaluate if odd else trainer.step)(ids)
with multiprocessing.get_context("fork").Pool(1) as pool:
    with pytest.raises(shardline.StateError, match="forked from a rank"):
        pool.apply(make)

subprocess.run([sys.argv[1], "plan", "--model", "config.json"], check=True)  # a worker's own call

# torchrun has set OMP_NUM_THREADS to 1, which the user did not ask for.
threads = shardline.plan("config.json")["options"]["threads"]
del os.environ["OMP_NUM_THREADS"]
assert shardline.plan("config.json")["options"]["threads"] == threads

descriptors = len(os.listdir("/proc/self/fd"))
with make() as other:
    assert other.step(ids) == trainer.step(ids)
assert len(os.listdir("/proc/self/fd")) == descriptors

# Rank 0 is interrupted inside a step that rank 1, interrupted sooner, never begins.
try:
    if odd:
        while not os.path.exists("heard"):
            time.sleep(0.01)
        raise KeyboardInterrupt
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
    trainer.step(ids)
except KeyboardInterrupt:
    Path("heard").touch()
    trainer.save("checkpoint")
trainer.resume("checkpoint")
assert trainer.steps == 1 and not trainer.step(ids).skipped
"""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")  # so rank 0 serves the store
    succeed([*torchrun(2), write_program(tmp_path, text), programs.SHARDLINE])


# Each leaves with status 0, to which torchrun does nothing.
@pytest.mark.parametrize(
    ("leaving", "staying", "message"),
    [
        ("make(); sys.exit()", "make().step(ids)", "StateError: .* sl_trainer_destroy"),
        ("kept = make(); sys.exit()", "kept = make(); make()", "RunError: rank 1 has died or left"),
        (
            "kept = make(); os._exit(0) if os.fork() else outlive_rank_0()",
            "make().step(ids)",
            "RunError: .*lost the connection to rank 1",
        ),
        ("sys.exit()", "_torchrun.ARRIVAL_SECONDS = 0; make()", "rank 1 did not create a Trainer"),
    ],
    ids=["between steps", "between trainers", "abruptly, leaving a child", "before any trainer"],
)
def test_a_rank_that_leaves_ends_the_job(tmp_path, leaving, staying, message):
    text = f"""
from shardline import _torchrun

def outlive_rank_0():
    while not os.path.exists("ended"):
        time.sleep(0.01)
    os._exit(0)

if os.environ["RANK"] == "1":
    {leaving}
{staying}
"""
    try:
        status, errors = run([*torchrun(2), write_program(tmp_path, text)])
    finally:
        (tmp_path / "ended").touch()
    assert status == 1 and re.search(message, errors), errors


def test_after_a_rank_is_killed_restarted_workers_go_on(tmp_path):
    """Rank 1 comes late the second time, when the store still holds its first name."""
    text = """
restarted = os.path.exists("checkpoint")
if restarted and os.environ["RANK"] == "1":
    import torch.distributed
    time.sleep(1)
with make() as trainer:
    if restarted:
        trainer.resume("checkpoint")
    else:
        trainer.step(ids)
        trainer.save("checkpoint")
        if trainer.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
    step = trainer.step(ids)
with make() as unbroken:
    assert restarted and [unbroken.step(ids) for _ in range(2)][1] == step
"""
    succeed([*torchrun(2), "--max-restarts=1", write_program(tmp_path, text)])


@pytest.mark.skipif(not CUDA_STAND_IN.exists(), reason="needs the headers of CUDA and NCCL")
@pytest.mark.skipif(torch.version.cuda is not None, reason="this PyTorch loads the real NCCL")
def test_ranks_on_pretend_gpus_match_the_cpu(tmp_path):
    """Only ranks that have different GPUs use NCCL, whose stand-in fails after a few steps."""
    text = """
def train(trainer):
    return [trainer.step([[trainer.rank, 6, 7, 8]]).loss for _ in range(2)]

options = {"sharding": "full", "precision": "fp32", "optimizer": "sgd", "lr": 0.5}
with make(device="cuda", **options) as on_gpus, make(device="cpu", **options) as on_cpus:
    assert train(on_gpus) == pytest.approx(train(on_cpus), abs=1e-5)  # only sums' order differs
    Path("matched").touch()
    for _ in range(50):
        train(on_gpus)
"""
    machine = {"SHARDLINE_CUDA_MODULE": str(CUDA_STAND_IN), "CUDA_VISIBLE_DEVICES": "0,1"}
    machine |= {"HARNESS_GPUS": "2", "HARNESS_NCCL_FAILS_AT": "50", "HARNESS_FOLDER": str(tmp_path)}
    status, errors = run([*torchrun(2), write_program(tmp_path, text)], machine)
    assert status == 1 and "NCCL cannot finish a collective" in errors, errors
    assert (tmp_path / "matched").exists()


@pytest.mark.parametrize("command", ["train", "tokenize"])
def test_the_command_is_refused(tmp_path, command):
    (tmp_path / "config.json").write_text(json.dumps(runs.CONFIG))
    (tmp_path / "text.txt").write_text("to be " * 99)
    options = {"model": tmp_path / "config.json", "data": tmp_path / "text.txt"}
    options |= {"tokenizer": "bytes", "out": tmp_path / "out.npy"}
    words = [*torchrun(2), "--no-python", programs.SHARDLINE, command, *programs.flags(options)]
    assert "shardline: torchrun's 2 workers" in programs.run(words, status=1).stderr
    assert not options["out"].exists()
