"""Signals that arrive inside the matrix library's kernels harm nothing."""

import signal
import time

import pytest
from harness import programs
from harness.files import write_json
from harness.jobs import background
from harness.python_jobs import python
from harness.runs import WIDE_CONFIG, saved_steps

# In narrower models and shorter batches, oneDNN never works on the heap.
WIDE = WIDE_CONFIG | {"vocab_size": 320}
ON_THE_LIBRARY = {"SHARDLINE_CPU_KERNELS": "baseline"}

PROFILED = """
import signal, sys, numpy, shardline
threads = int(sys.argv[2])
ids = numpy.arange(5 * 512).reshape(5, 512) % 317
def train():
    with shardline.Trainer(sys.argv[1], seq_len=512, batch_size=5, threads=threads) as trainer:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPROF])  # the trainer's threads get it
        steps = [trainer.step(ids, lr=1e-3) for _ in range(3)]
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    return steps
quiet, samples = train(), []
signal.signal(signal.SIGPROF, lambda *_: samples.append(1))
signal.setitimer(signal.ITIMER_PROF, 1e-3, 1e-3)
profiled = train()
signal.setitimer(signal.ITIMER_PROF, 0)
assert samples and profiled == quiet
"""


@pytest.fixture
def config(tmp_path):
    return write_json(tmp_path / "wide.json", WIDE)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_hail_of_stop_signals_ends_in_the_right_checkpoint(config, tmp_path, threads):
    job = {"model": config, "data": "random", "seq_len": 512, "batch_size": 5, "threads": threads}
    job |= {"steps": 10**9, "save_every": 0}
    out, whole = tmp_path / "run", tmp_path / "whole"
    words = [programs.SHARDLINE, "train", *programs.flags(job | {"out": out})]
    with background(words, out, ON_THE_LIBRARY) as running:
        running.reach(1)
        deadline = time.monotonic() + programs.TIMEOUT_SECONDS
        while running.command.poll() is None:
            assert time.monotonic() < deadline, "it hangs"
            running.command.send_signal(signal.SIGUSR1)
            time.sleep(0.001)
        status, errors = running.finish()
    assert status == 75, errors
    [step] = saved_steps(out)
    programs.train(whole, **job, stop_after=step, env=ON_THE_LIBRARY)
    shard = f"checkpoints/step-{step}/shard-00000.safetensors"
    assert (out / shard).read_bytes() == (whole / shard).read_bytes()


@pytest.mark.parametrize("threads", [1, 2])
def test_a_python_profilers_handler_changes_no_result(config, threads):
    python("-c", PROFILED, config, threads, env=ON_THE_LIBRARY)
