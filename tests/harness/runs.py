"""A tiny training job that needs no PyTorch, and ways to stop it and to read what it leaves."""

import contextlib
import json
import os
import random
import signal
import subprocess
from pathlib import Path

from harness import programs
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


def tiny_job(folder):
    """Options for 23 shuffled rows in steps of 4, so that an epoch ends with a short step 6."""
    config, text = folder / "tiny.json", folder / "text.txt"
    config.write_text(json.dumps(CONFIG))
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
    job["model"].write_text(json.dumps(WIDE_CONFIG))
    return job


def saved_steps(out):
    return sorted(int(path.name[5:]) for path in Path(out).glob("checkpoints/step-*"))


def checkpoint(out, step):
    return Path(out) / "checkpoints" / f"step-{step}"


def contents(folder, pattern="**/*"):
    files = (path for path in Path(folder).glob(pattern) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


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
