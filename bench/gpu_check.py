"""Checks Shardline on a GPU, and times it beside PyTorch FSDP2, in rounds of eight minutes.

The most telling stages come first. Each has a log and a time limit, and a round takes as many as
are sure to fit. A failure does not stop the later stages. The exit status is 0 only if every stage
of the round ran and passed.
"""

import argparse
import re
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gpu_speed as speed
import gpu_values as values
from gpu_machine import Failure, NotRun, Shell, find_gpus, peak_teraflops, unpack
from gpu_runs import REAL, SPARSE_AND_HYBRID, TINY, Check, Sizes, Workload

HERE = Path(__file__).resolve().parent
ROUND_SECONDS = 465  # leaves time to unpack, and to stop stages
STAND_IN_PATIENCE = 5  # the harness runs every thread of a kernel in turn


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: int
    run: Callable[[Check, Shell], str]


def timing(workload: Workload, trainer: str) -> Stage:
    run = partial(speed.time_trainer, workload=workload, trainer=trainer)
    return Stage(f"speed: {workload.name}: {trainer}", 100 if "compiled" in trainer else 45, run)


def tuning(variant: str) -> Stage:
    return Stage(
        f"speed: packed LoRA: {variant}", 60, partial(speed.time_fine_tune, variant=variant)
    )


def list_stages(sizes: Sizes, two_gpus: bool) -> list[Stage]:
    chief, *others = sizes.workloads
    parity, torch_parity = values.test_parity, values.test_pytorch_parity
    long_examples, dropout = values.test_long_examples, values.test_dropout
    on_gpu = partial(values.test_ops, device="cuda")
    other_ops = values.EXPERT_OPS + values.DELTA_NET_OPS
    stages = [
        Stage("gpu: ops", 140, on_gpu),
        Stage("gpu: packed examples", 55, values.test_examples),
        tuning("cuDNN"),
        timing(chief, "Shardline"),
        timing(chief, speed.BEST_RIVAL),
        Stage("gpu: long examples", 45, partial(long_examples, deterministic="on")),
        Stage("gpu: NCCL on one rank", 20, values.test_nccl_alone),
    ]
    if two_gpus:
        stages.append(Stage("gpu: two GPUs, NCCL", 40, partial(parity, ranks=2, gpus=2)))
    stages += [
        Stage("gpu: expert ops", 40, partial(on_gpu, programs=values.EXPERT_OPS)),
        Stage("gpu: delta net ops", 40, partial(on_gpu, programs=values.DELTA_NET_OPS)),
        *(
            Stage(f"gpu: family {kind}", 60, partial(values.test_family, kind=kind))
            for kind in reversed(SPARSE_AND_HYBRID)
        ),
        *(timing(workload, "Shardline") for workload in sizes.sparse_and_hybrid),
        Stage("gpu: lengths and prompts", 60, values.test_lengths),
        Stage("gpu: generation", 30, values.test_generation),
        Stage("gpu: not deterministic", 40, partial(long_examples, deterministic="off")),
        Stage("gpu: dropout 0.1", 35, partial(dropout, rate=0.1, packed=False)),
        Stage("gpu: windowed examples", 55, partial(values.test_examples, window=True)),
        timing(sizes.long_rows, "Shardline"),
        timing(sizes.long_rows, speed.NONDETERMINISTIC),
        Stage("speed: packed LoRA: by op", 60, speed.trace_fine_tune),
        Stage("gpu: one rank", 40, partial(parity, ranks=1, gpus=1)),
        Stage("gpu: two ranks sharing it", 40, partial(parity, ranks=2, gpus=1)),
        Stage("sanitizer: memcheck", 240, values.test_memory),
        Stage(
            "sanitizer: experts and delta net", 120, partial(values.test_memory, programs=other_ops)
        ),
        Stage("sanitizer: racecheck", 75, values.test_races),
        Stage("torch: one rank", 60, partial(torch_parity, ranks=1, gpus=1)),
        Stage("gpu: padded examples", 55, partial(values.test_examples, packing="off")),
        # Some of cuDNN's kernels have only rates that are sixteenths.
        Stage("gpu: packed dropout 0.125", 55, partial(dropout, rate=0.125, packed=True)),
        tuning("not deterministic"),
        tuning("tiled"),
        tuning("NF4"),
        timing(chief, speed.NARROW_STATE),
        *(timing(workload, "Shardline") for workload in others),
        Stage("torch: two ranks sharing it", 60, partial(torch_parity, ranks=2, gpus=1)),
    ]
    if two_gpus:
        stages.append(Stage("torch: two GPUs", 60, partial(torch_parity, ranks=2, gpus=2)))
    stages += [timing(workload, speed.BEST_RIVAL) for workload in (sizes.long_rows, *others)]
    for trainer in (
        "compiled FSDP2",
        "compiled shardline.torch",
        "PyTorch FSDP2",
        "shardline.torch",
    ):
        stages += [timing(workload, trainer) for workload in sizes.workloads[:3]]
    return [
        *stages,
        Stage("cpu: ops", 60, partial(values.test_ops, device="cpu")),
        Stage("cpu: two ranks", 30, partial(parity, ranks=2, gpus=0)),
    ]


def divide_into_rounds(stages: list[Stage]) -> list[list[Stage]]:
    rounds: list[list[Stage]] = []
    for stage in stages:
        if not rounds or sum(each.seconds for each in rounds[-1]) + stage.seconds > ROUND_SECONDS:
            rounds.append([])
        rounds[-1].append(stage)
    return rounds


def run_stage(stage: Stage, check: Check, log: Path, deadline: float) -> tuple[str, str]:
    """Returns a verdict and its details."""
    log.write_text("")
    try:
        return "passed", stage.run(check, Shell(log, deadline))
    except NotRun as reason:
        return "not run", str(reason)
    except (Failure, OSError, ValueError, LookupError) as fault:
        return "FAILED", f"{fault} ({log})"


def run_round(stages: list[Stage], check: Check, logs: Path) -> list[str]:
    """Returns the verdicts. A stage also gets the time that the round has to spare so far."""
    logs.mkdir(parents=True, exist_ok=True)
    patience = STAND_IN_PATIENCE if check.stand_in else 1
    deadline = time.monotonic() + ROUND_SECONDS - sum(stage.seconds for stage in stages)
    verdicts = []
    for stage in stages:
        start = time.monotonic()
        deadline += stage.seconds * patience
        log = logs / (re.sub(r"\W+", "-", stage.name) + ".log")
        verdict, details = run_stage(stage, check, log, deadline)
        seconds = time.monotonic() - start
        print(f"{verdict:8}{seconds:4.0f} s  {stage.name:58} {details}".rstrip(), flush=True)
        verdicts.append(verdict)
    return verdicts


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", default=[""], help="stages whose names hold any of these"
    )
    parser.add_argument("--round", type=int, default=1, help="of the chosen stages (default: 1)")
    parser.add_argument("--list", action="store_true", help="print the rounds, and run nothing")
    parser.add_argument("--logs", type=Path, default=Path("gpu-check-logs"))
    parser.add_argument("--peak", type=float, help="the GPU's dense bf16 TFLOP/s, if not known")
    parser.add_argument("--stand-in", type=Path, help="rehearse with the tests' harness module")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    stand_in = arguments.stand_in and arguments.stand_in.resolve()
    gpus, sizes = ({}, TINY) if stand_in else (find_gpus(), REAL)
    stages = list_stages(sizes, two_gpus=bool(stand_in) or len(gpus) > 1)
    rounds = divide_into_rounds(
        [stage for stage in stages if any(word in stage.name for word in arguments.only)]
    )
    if arguments.list:
        for number, members in enumerate(rounds, 1):
            print(
                *(f"round {number}{stage.seconds:5} s  {stage.name}" for stage in members), sep="\n"
            )
        return
    if not 1 <= arguments.round <= len(rounds):
        sys.exit(f"gpu-check: the chosen stages have no round {arguments.round}; see --list")
    gpu = next(iter(gpus.values()), "none")
    print(f"GPU: {gpu}" + ("; a stand-in on the CPU, at tiny sizes" if stand_in else ""))
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as name:
        folder = Path(name)
        environment = unpack(HERE / "programs.tar.gz", folder)
        (folder / "text.txt").write_bytes(
            b"".join(path.read_bytes() for path in sorted(HERE.glob("gpu_*.py")))
        )
        peak = arguments.peak or peak_teraflops(gpu)
        check = Check(folder, environment, sizes, gpus, stand_in, peak)
        verdicts = run_round(rounds[arguments.round - 1], check, arguments.logs)
    if check.timings:
        speed.print_timings(check)
    passed, failed, not_run = (verdicts.count(word) for word in ("passed", "FAILED", "not run"))
    left_out = len(stages) - len(verdicts)
    print(f"\n{passed} passed, {failed} failed, {not_run} not run, {left_out} not chosen.")
    if arguments.round < len(rounds):
        print(f"That was round {arguments.round} of {len(rounds)}; give --round for another.")
    if not gpus:
        print("Nothing ran on a GPU.")
    elif len(gpus) == 1:
        print("NCCL was not tried between ranks, as that needs two GPUs.")
    sys.exit(0 if passed == len(verdicts) else 1)


if __name__ == "__main__":
    main()
