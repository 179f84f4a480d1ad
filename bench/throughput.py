"""Times Shardline and PyTorch, in turns, on the same model, batch and options.

Prints each trainer's median tokens/s and its peak memory: that of its largest process, or of the
fullest GPU. Run it through bench/run, on a quiet machine.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

BENCH = Path(__file__).resolve().parent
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

    def flags(self) -> list[str]:
        """Both trainers spell their options alike."""
        return [f"--{name.replace('_', '-')}={value}" for name, value in vars(self).items()]


@dataclass(frozen=True)
class Turn:
    tokens_per_second: list[float]
    peak_bytes: int


# A trainer gives the commands to run side by side. They leave metrics.jsonl in the folder.
Trainer = Callable[[Workload, Path], list[list[str]]]


def shardline(workload: Workload, out: Path) -> list[list[str]]:
    program = Path(os.environ.get("SHARDLINE_BUILD", BENCH.parent / "build")) / "shardline"
    options = ["--data=random", "--sharding=full", "--save-every=0", f"--out={out}"]
    return [[str(program), "train", *workload.flags(), *options]]


def fsdp2(workload: Workload, out: Path) -> list[list[str]]:
    command = [sys.executable, str(BENCH / "fsdp2_rank.py"), *workload.flags(), f"--out={out}"]
    return [[*command, f"--rank={rank}"] for rank in range(workload.ranks)]


def compiled_fsdp2(workload: Workload, out: Path) -> list[list[str]]:
    return [[*command, "--compile"] for command in fsdp2(workload, out)]


TRAINERS: dict[str, Trainer] = {
    "Shardline": shardline,
    "PyTorch FSDP2": fsdp2,
    "compiled FSDP2": compiled_fsdp2,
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
    """Returns the peak resident bytes of the largest process, descendants included."""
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


def take_turn(trainer: Trainer, workload: Workload, scratch: Path) -> Turn:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        out = Path(folder)
        with gpu_memory_samples(workload) as samples:
            peak_bytes = run_side_by_side(trainer(workload, out), scratch / "log")
        records = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    if workload.device == "cuda":
        peak_bytes = max(samples, default=0)
        print((scratch / "log").read_text())  # it says if a slower kernel had to stand in
    timed = [record for record in records if record["step"] > WARM_UP_STEPS[workload.device]]
    return Turn([record["tokens"] / record["step_seconds"] for record in timed], peak_bytes)


def report(turns: dict[str, list[Turn]], json_file: Path | None) -> None:
    rates = {
        name: [rate for turn in taken for rate in turn.tokens_per_second]
        for name, taken in turns.items()
    }
    speed = {name: statistics.median(rates[name]) for name in turns}
    peak = {name: max(turn.peak_bytes for turn in taken) for name, taken in turns.items()}
    if json_file:
        json_file.write_text(json.dumps({name: [speed[name], peak[name]] for name in turns}))
    print(f"\n{'':16}{'median tokens/s':>16}{'range':>20}{'peak MiB a rank':>18}")
    for name in turns:
        spread = f"{min(rates[name]):.1f} to {max(rates[name]):.1f}"
        print(f"{name:16}{speed[name]:16.1f}{spread:>20}{peak[name] / MEBIBYTE:18.0f}")
    ours, *rivals = turns
    for name in rivals:
        memory = f", in {peak[ours] / peak[name]:.0%} of its memory" if peak[name] else ""
        print(f"\n{ours} has {speed[ours] / speed[name]:.2f} times the speed of {name}{memory}.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("--model", type=Path, help="a config.json (default: GPT-2 124M)")
    parser.add_argument("--seq-len", type=int, default=1024)
    parser.add_argument("--batch-size", type=int, default=2, help="rows a step, over all ranks")
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument(
        "--recompute", choices=["none", "reentrant", "non-reentrant"], default="non-reentrant"
    )
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=2, help="timed steps a turn, after a warm-up")
    parser.add_argument("--turns", type=int, default=2, help="runs of each trainer")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=list(TRAINERS)[:2])
    parser.add_argument("--json", type=Path, help="write {trainer: [tokens/s, peak bytes]} here")
    arguments = parser.parse_args()
    if min(arguments.ranks, arguments.steps, arguments.turns) < 1:
        parser.error("--ranks, --steps and --turns must be at least 1")
    if arguments.batch_size % arguments.ranks:
        parser.error("FSDP2 needs a --batch-size that divides by --ranks")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="shardline-bench-") as folder:
        scratch = Path(folder)
        config = scratch / "config.json"
        config.write_text(arguments.model.read_text() if arguments.model else json.dumps(GPT2_124M))
        workload = Workload(
            model=config,
            seq_len=arguments.seq_len,
            batch_size=arguments.batch_size,
            steps=WARM_UP_STEPS[arguments.device] + arguments.steps,
            dropout=arguments.dropout,
            recompute=arguments.recompute,
            ranks=arguments.ranks,
            threads=max(1, len(os.sched_getaffinity(0)) // arguments.ranks),
            device=arguments.device,
            precision=arguments.precision,
        )
        print(arguments.model or "GPT-2 124M", *workload.flags()[1:])
        turns: dict[str, list[Turn]] = {name: [] for name in arguments.trainers}
        for number in range(1, arguments.turns + 1):
            for name in turns:
                print(f"turn {number} of {arguments.turns}: {name}", flush=True)
                turns[name].append(take_turn(TRAINERS[name], workload, scratch))
    report(turns, arguments.json)


if __name__ == "__main__":
    main()
