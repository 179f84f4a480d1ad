"""Runs the shardline command and the test tools, and reads what a run leaves behind."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("SHARDLINE_BUILD", ROOT / "build")).resolve()
SHARDLINE = BUILD / "shardline"
LIBRARY = BUILD / "libshardline.so"
CUDA_STAND_IN = BUILD / "tests/cuda/libcuda_stand_in.so"
RUN_FILES = {"checkpoints", "metrics.jsonl", "model", "report.html", "tensorboard"}

# Only a guard against hangs, far above what any test takes on a busy machine.
TIMEOUT_SECONDS = 300

# A child's peak starts from its parent's size, so the parent must be small, unlike pytest.
REPORT_PEAK = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


def run(command, *, status=0, env=None, stdin=None, timeout=TIMEOUT_SECONDS):
    """Runs a command, checks its exit status (unless None), and returns its output as text.

    `env` adds to the environment. A command that hangs is killed with all its children.
    """
    words = [str(word) for word in command]
    with subprocess.Popen(
        words,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        env=os.environ | {name: str(value) for name, value in (env or {}).items()},
        start_new_session=True,
    ) as process:
        try:
            stdout, stderr = process.communicate(stdin, timeout=timeout)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert status in (None, process.returncode), (
        f"{' '.join(words)}\nexited with {process.returncode}, not {status}:\n{stdout}{stderr}"
    )
    return subprocess.CompletedProcess(words, process.returncode, stdout, stderr)


def in_own_mounts(script, *command, **keywords):
    """Runs the script and then the command, in one process whose mounts nobody else sees."""
    unshare = ["unshare", "--user", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode != 0:
        pytest.skip("this system allows no mount namespace")
    return run([*unshare, "sh", "-ec", f'{script}\nexec "$@"', "sh", *command], **keywords)


def tool(name, *arguments, **keywords):
    """Runs the program built from tests/tools/<name>.c. Keywords are those of `run`."""
    return run([BUILD / "tests" / name, *arguments], **keywords)


def peak_bytes(command, **keywords):
    """The peak memory of the command's largest process, as the kernel counted it."""
    return int(run([sys.executable, "-S", "-c", REPORT_PEAK, *command], **keywords).stdout)


def flags(options):
    """{"seq_len": 8, "paranoid": True, "data": [a, b]} → --seq-len 8 --paranoid --data a b"""
    words = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, bool):
            words.append(flag if value else f"{flag}=off")
        elif value is not None:
            words += [flag, *map(str, value if isinstance(value, list) else [value])]
    return words


def shardline(command, *, status=0, env=None, **options):
    """Runs one shardline command with keywords as its options."""
    return run([SHARDLINE, command, *flags(options)], status=status, env=env)


@dataclass(frozen=True)
class Run:
    """The folder of a training run."""

    folder: Path

    @property
    def model(self):
        return self.folder / "model"

    @property
    def metrics(self):
        lines = (self.folder / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def column(self, field):
        """One field of every training step."""
        return [record[field] for record in self.metrics]


def train(out, **options):
    shardline("train", out=out, **options)
    return Run(Path(out))


def plan(**options):
    return json.loads(shardline("plan", json=True, **options).stdout)


def evaluate(**options):
    return json.loads(shardline("eval", json=True, **options).stdout)
