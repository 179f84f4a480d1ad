"""Tiny training jobs that need no PyTorch, and ways to stop them and to read what they leave."""

import contextlib
import os
import random
import signal
import subprocess
from pathlib import Path

import numpy as np

from harness import programs
from harness.files import contents, write_json
from harness.jobs import descendants, hear_signals, rank_of

CONFIG = {
    "model_type": "gpt2",
    "n_layer": 2,
    "n_embd": 32,
    "n_head": 4,
    "n_positions": 64,
    "vocab_size": 257,
}
WIDE_CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "vocab_size": 257,
}
NARROW_LLAMA = {
    "model_type": "llama",
    "vocab_size": 257,
    "max_position_embeddings": 16,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
LLAMA_405B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_hidden_layers": 126,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
}
IDS = [[5, 6, 7, 8], [9, 10, 11, 12]]  # a batch for any of them

TIMEOUT = 2  # seconds: short, but more than a busy machine keeps a process waiting
PLACE = r"at step \d+, in [\w ]+"  # where the watchdog last saw a rank


def tiny_job(folder):
    """Options for 23 shuffled rows in steps of 4, so that an epoch ends with a short step 6."""
    config, text = write_json(folder / "tiny.json", CONFIG), folder / "text.txt"
    text.write_text("".join(random.Random(0).choices("abcdefgh ", k=23 * 8)))
    return {
        "model": config,
        "data": text,
        "tokenizer": "bytes",
        "seq_len": 8,
        "batch_size": 4,
        "steps": 10,
        "dropout": 0.1,
        "warmup_steps": 4,
        "schedule": "cosine",
        "threads": 1,
    }


def wide_job(folder):
    """tiny_job with a Llama whose matmuls are large enough for the tuned kernels' deepest paths."""
    job = tiny_job(folder)
    write_json(job["model"], WIDE_CONFIG)
    return job


def endless_job(folder):
    """A wide_job that never ends by itself, and whose first steps do not depend on its length."""
    return wide_job(folder) | {"steps": 10**9, "schedule": "constant", "out": folder / "run"}


def watched_job(folder):
    """Options for an endless run whose watchdog waits only TIMEOUT seconds."""
    (folder / "text.txt").write_text("All work and no play makes a dull job. " * 20)
    return {
        "model": write_json(folder / "config.json", NARROW_LLAMA),
        "tokenizer": "bytes",
        "data": folder / "text.txt",
        "batch_size": 3,
        "threads": 1,
        "steps": 10**9,
        "timeout": TIMEOUT,
        "out": folder / "run",
    }


def small_job(folder):
    """Options for a text of 20 rows, which is 3 steps an epoch, with all else at its default."""
    config = CONFIG | {"n_positions": 16, "n_embd": 16, "n_head": 2}
    (folder / "text.txt").write_text("to be or not to " * 20)
    model = write_json(folder / "config.json", config)
    return {"model": model, "data": folder / "text.txt", "tokenizer": "bytes"}


def save_tokens(path, seed):
    np.save(path, np.random.default_rng(seed).integers(256, size=1500, dtype=np.uint16))
    return path


def saved_steps(out):
    return sorted(int(path.name[5:]) for path in Path(out).glob("checkpoints/step-*"))


def checkpoint(out, step):
    return Path(out) / "checkpoints" / f"step-{step}"


def outcome(out):
    """All that must be the same, bit for bit, however often a run was stopped."""
    fields = ("step", "loss", "grad_norm", "lr", "tokens", "skipped", "loss_scale")
    records = programs.Run(Path(out)).metrics
    model = contents(Path(out) / "model")
    assert "model.safetensors" in model
    return [[record.get(field) for field in fields] for record in records], model


@contextlib.contextmanager
def started(command):
    """Starts a command whose output can be followed, and kills it afterwards if it still runs."""

    with subprocess.Popen(
        [str(word) for word in command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=hear_signals,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def training(**options):
    return started([programs.SHARDLINE, "train", *programs.flags(options)])


def read_until(process, start):
    """Reads a started command's output up to a line that begins so."""
    lines = []
    for line in process.stdout:
        if line.startswith(start):
            return
        lines.append(line)
    raise AssertionError(f"no line starts with {start!r} in:\n{''.join(lines)}")


def finish(process):
    """The exit status and the rest of the output."""
    output, _ = process.communicate(timeout=programs.TIMEOUT_SECONDS)
    return process.returncode, output


def rank_processes(process):
    """The ids of a started command's ranks, by rank."""
    return {rank_of(child): child for child in descendants(process.pid)}


def train_disturbed(options, disturb):
    """Holds a run after its first steps, disturbs it, and lets it end."""
    with training(**options) as process:
        read_until(process, "step")
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        assert not (options["out"] / "model").exists(), "the run is too short for this test"
        disturb()
        process.send_signal(signal.SIGCONT)
        return finish(process)
