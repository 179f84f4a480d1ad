"""Runs shardline with one allocation or file operation going wrong: see tests/faults/faults.h."""

import json
import os
import re
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import programs
from harness.files import contents

LIBRARY = programs.BUILD / "tests/faults/libfaults.so"

EVERY = bool(os.environ.get("SHARDLINE_EVERY_FAULT"))

# Only the clock and the system decide these.
UNREPEATABLE = {"step_seconds", "tokens_per_second", "peak_rss_bytes"}

NO_EVENTS = "Going on without TensorBoard events: "
NO_REPORT = "The report was not written: "


@dataclass(frozen=True)
class Outcome:
    status: int
    stdout: str
    stderr: str
    log: list[str]


def shardline(arguments, typed=None, **settings):
    """Each keyword is one of the library's settings: at=3 for FAULT_AT."""
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "log")
        env = {f"FAULT_{name.upper()}": value for name, value in settings.items()}
        env |= {"FAULT_LOG": log, "XDG_CACHE_HOME": scratch, "LD_PRELOAD": LIBRARY}
        # One thread keeps events in order, and a policy spares the command a restart.
        env |= {"OMP_THREAD_LIMIT": 1, "OMP_WAIT_POLICY": "passive"}
        # oneDNN would spend more than half of the run compiling kernels for wider vectors.
        env |= {"ONEDNN_MAX_CPU_ISA": "SSE41"}
        done = programs.run([programs.SHARDLINE, *arguments], status=None, env=env, stdin=typed)
        return Outcome(done.returncode, done.stdout, done.stderr, log.read_text().splitlines())


def operations(arguments, out, **settings):
    """The file operations of an unbroken command, with paths from `out` on."""
    whole = shardline(arguments, folder=out, **settings)
    assert whole.status == 0, whole.stderr
    return [line.replace(str(out), "") for line in whole.log]


def strike(arguments, out, at, effect, **settings):
    outcome = shardline(arguments, folder=out, at=at, effect=effect, **settings)
    assert len(outcome.log) == 1, "the operation never came"
    if effect == "kill":
        assert outcome.status == -signal.SIGKILL if not settings else outcome.status != 0
    elif outcome.status != 0:
        assert outcome.status in (1, 2), outcome.stderr
        assert str(out) in outcome.stderr, f"no file is named: {outcome.stderr}"
    return outcome


def dpo_options(folder):
    """Those that make write_job's a DPO run."""
    rows = [{"prompt": "a", "chosen": end, "rejected": "a"} for end in ("b", "bb", "ba", "aa")]
    (folder / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"objective": "dpo", "data": folder / "pairs.jsonl", "batch_size": 2}


def train_unharmed(out, **options):
    """Trains with the library loaded and idle, so that the bits are those of a run in a sweep."""
    done = shardline(["train", *programs.flags(options | {"out": out})], folder=out)
    assert done.status == 0, done.stderr
    return out


def check_each(check, cases):
    """Runs check(case) on every core, and reports all the cases that fail, not just the first."""

    def attempt(case):
        try:
            check(case)
        except (AssertionError, OSError, ValueError) as failure:
            return f"{case}: " + str(failure).partition("\nassert ")[0].strip()

    assert cases
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = [failure for failure in pool.map(attempt, cases) if failure]
    if failures:
        pytest.fail(f"{len(failures)} of {len(cases)} failed:\n" + "\n".join(failures[:40]))


def result_of(out):
    """All that a run must repeat to the bit: its model's files, and its metrics."""
    metrics = [
        {name: value for name, value in record.items() if name not in UNREPEATABLE}
        for record in programs.Run(out).metrics
    ]
    model = contents(out / "model")
    assert model, "there is no model"
    return model, metrics


def plots_of(out):
    """The run's plots, less what the clock, the system and the folder's name decide.

    These are the sizes of the records in each event file, and the text of the report.
    """
    events = []
    for path in out.glob("tensorboard/events.*"):
        data, sizes = path.read_bytes(), []
        while data:
            size = 16 + int.from_bytes(data[:8], "little")
            sizes.append(min(size, len(data)))
            data = data[size:]
        events += [sizes] if sizes else []  # a resumed run empties the earlier ones
    page = "".join(path.read_text() for path in out.glob("report.html")).replace(str(out), "")
    page = re.sub(r"(?s)<section id=.speed.*?</section>", "", page)
    return events, re.sub(r"<dt>(Time in steps|Peak memory|--resume)<.*", "", page)


def assert_plots_are_whole_or_noted(out, outcome, expected):
    events, page = plots_of(out)
    if "Going on without plots: " not in outcome.stdout:
        assert events == expected[0] or NO_EVENTS in outcome.stdout, "events were lost unnoticed"
        assert page == expected[1] or NO_REPORT in outcome.stdout, "the report is wrong"


def write_job(folder):
    """Options for about the smallest run that has a tokenizer, text, dropout and shuffling."""
    model = folder / "tiny"
    model.mkdir()
    config = {"model_type": "gpt2", "vocab_size": 9, "n_positions": 4, "layer_norm_epsilon": 1e-05}
    config |= {"n_embd": 4, "n_head": 2, "n_layer": 1, "a_name_longer_than_a_short_buffer": [1]}
    tokenizer = {
        "added_tokens": [{"id": 6, "content": "<end>"}],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "ByteLevel"},
        "model": {"vocab": {"a": 0, "b": 1, "Ġ": 2, "ab": 3, "Ã": 4, "©": 5}, "merges": ["a b"]},
    }
    (model / "config.json").write_text(json.dumps(config))
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    (model / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>"}))
    (folder / "text").mkdir()
    (folder / "text/1.txt").write_text("ab ba e\u0301 aab bb", encoding="utf-8")
    (folder / "text/2.txt").write_text("b a abab<end>ba")
    return {
        "model": model,
        "from_scratch": True,
        "data": folder / "text",
        "batch_size": 2,
        "threads": 1,
    }
