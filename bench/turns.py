"""A workload, the trainers that can run it, and one timed turn of one of them."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

BENCH = Path(__file__).resolve().parent
BUILD = Path(os.environ.get("SHARDLINE_BUILD", BENCH.parent / "build"))
# With the checkout's package. A bundle has a copy of it beside the scripts.
PYTHON = ["env", f"PYTHONPATH={BENCH.parent / 'python'}", sys.executable]
MEBIBYTE = 2**20
WARM_UP_STEPS = {"cpu": 1, "cuda": 3}
GPT2_124M = {
    "model_type": "gpt2",
    "n_layer": 12,
    "n_embd": 768,
    "n_head": 12,
    "n_positions": 1024,
    "vocab_size": 50257,
}


@dataclass(frozen=True)
class Workload:
    """AdamW with clipping on random tokens, from random weights."""

    model: Path
    seq_len: int
    batch_size: int
    steps: int
    dropout: float
    recompute: str
    ranks: int
    threads: int
    device: str
    precision: str
    lora_rank: int
    has_full_rows: ClassVar[bool] = True
    unit: ClassVar[str] = "tokens"  # what the metrics count under that name

    def flags(self) -> list[str]:
        """All trainers spell their options alike."""
        return [f"--{name.replace('_', '-')}={value}" for name, value in vars(self).items()]

    def command(self, verb: str) -> list[str]:
        options = ["--data=random", "--sharding=full", "--save-every=0"]
        return [str(BUILD / "shardline"), verb, *self.flags(), *options]

    def plan(self) -> Any:
        return json.loads(subprocess.check_output([*self.command("plan"), "--json"]))

    def flops_per_token(self) -> float:
        """The needed work, recomputation included: the causal half of attention, logits once."""
        return float(self.plan()["flops"]) / (self.batch_size * self.seq_len)

    def on_one_rank(self) -> "Workload":
        return replace(self, ranks=1, threads=self.ranks * self.threads)


@dataclass(frozen=True)
class Peak:
    """What all of this machine's cores do in a second."""

    flops: float  # in the fastest vector instructions for the precision
    bytes: float
    usual: list[float]  # each measurement's mean FLOP/s, which other tenants of the host lower
    arithmetic: str  # fp32, where the processor has none for the precision

    def __str__(self) -> str:
        return (
            f"{processor_name()}\nPeak: {self.flops / 1e9:.0f} GFLOP/s in {self.arithmetic}, and "
            f"{self.bytes / 1e9:.0f} GB/s of memory. "
            f"Its own loop averaged {statistics.mean(self.usual) / self.flops:.1%} of the peak"
        )

    def best_of(self, other: "Peak") -> "Peak":
        flops, bytes = max(self.flops, other.flops), max(self.bytes, other.bytes)
        return Peak(flops, bytes, self.usual + other.usual, other.arithmetic)


def processor_name() -> str:
    """A virtual machine often hides the model's name, but not its numbers."""
    pairs = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    facts = {name.strip(): value.strip() for name, _, value in pairs}
    names = [name for name in ("model name", "cpu family", "model", "CPU part") if name in facts]
    return "Processor: " + ", ".join(f"{name} {facts[name]}" for name in names)


def measure_peak(precision: str) -> Peak:
    return Peak(**json.loads(subprocess.check_output([BUILD / "bench_peak", precision])))


@dataclass(frozen=True)
class Timing:
    """Every timed step of one or more turns."""

    tokens_per_second: tuple[float, ...] = ()
    peak_bytes: int = 0
    first_loss: float | None = None

    def __add__(self, other: "Timing") -> "Timing":
        speeds = self.tokens_per_second + other.tokens_per_second
        return Timing(speeds, max(self.peak_bytes, other.peak_bytes), other.first_loss)

    @property
    def speed(self) -> float:
        return statistics.median(self.tokens_per_second)


# A trainer gives the commands to run side by side. They leave metrics.jsonl in the folder.
Trainer = Callable[[Workload, Path], list[list[str]]]


def shardline(workload: Workload, out: Path) -> list[list[str]]:
    return [[*workload.command("train"), f"--out={out}"]]


def pytorch(sharder: str, *options: str) -> Trainer:
    def commands(workload: Workload, out: Path) -> list[list[str]]:
        workload = workload.on_one_rank() if sharder == "none" else workload
        command = [*PYTHON, str(BENCH / "pytorch_rank.py"), *workload.flags(), *options]
        command += [f"--sharder={sharder}", f"--out={out}"]
        return [[*command, f"--rank={rank}"] for rank in range(workload.ranks)]

    return commands


TRAINERS: dict[str, Trainer] = {
    "Shardline": shardline,
    "shardline.torch": pytorch("shardline"),
    "compiled shardline.torch": pytorch("shardline", "--compile"),
    "PyTorch FSDP2": pytorch("fsdp2"),
    "compiled FSDP2": pytorch("fsdp2", "--compile"),
    "PyTorch alone": pytorch("none"),
}


@contextmanager
def gpu_memory_samples(workload: Workload) -> Iterator[list[int]]:
    """Gives a list that holds, afterwards, the bytes in use on each GPU five times a second."""
    samples: list[int] = []
    if workload.device != "cuda" or not shutil.which("nvidia-smi"):
        yield samples
        return
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    query.append("--loop-ms=200")
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        query.append(f"--id={visible}")
    with tempfile.TemporaryFile("w+") as output, subprocess.Popen(query, stdout=output) as sampler:
        try:
            yield samples
        finally:
            sampler.terminate()
            sampler.wait()
        output.seek(0)
        samples += [int(word) * MEBIBYTE for word in output.read().split() if word.isdigit()]


def run_side_by_side(commands: list[list[str]], log: Path) -> int:
    """Returns the peak memory in bytes of the largest process, descendants included."""
    with log.open("w") as output:
        started = [subprocess.Popen(words, stdout=output, stderr=output) for words in commands]
    running = {process.pid: process for process in started}
    peak_bytes = 0
    try:
        while running:
            pid, status, usage = os.wait4(-1, 0)
            if pid not in running:
                continue
            process = running.pop(pid)
            process.returncode = os.waitstatus_to_exitcode(status)
            if process.returncode != 0:
                sys.exit(f"{process.args!r} failed:\n{log.read_text()}")
            peak_bytes = max(peak_bytes, usage.ru_maxrss * 1024)
    finally:
        for process in running.values():
            process.terminate()
            process.wait()
    return peak_bytes


def take_turn(trainer: Trainer, workload: Workload, scratch: Path) -> Timing:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        out = Path(folder)
        with gpu_memory_samples(workload) as samples:
            peak_bytes = run_side_by_side(trainer(workload, out), scratch / "log")
        records = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    if workload.device == "cuda":
        peak_bytes = max(samples, default=0)
        print((scratch / "log").read_text())  # it says if a slower kernel had to stand in
    timed = [record for record in records if record["step"] > WARM_UP_STEPS[workload.device]]
    speeds = tuple(step["tokens"] / step["step_seconds"] for step in timed)
    return Timing(speeds, peak_bytes, records[0].get("loss"))
