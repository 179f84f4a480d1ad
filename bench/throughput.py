"""Times Shardline and PyTorch, in turns, on the same model, batch and options.

Prints each trainer's median tokens/s, its fraction of peak FLOP/s, and its peak memory: that of
its largest process, or of the fullest GPU. Run it through bench/run, on a quiet machine.
"""

import argparse
import itertools
import json
import os
import tempfile
from pathlib import Path

from by_op import time_by_op
from chat_job import CHAT_TRAINERS, chat_job
from dpo_job import DPO_TRAINERS, dpo_job
from families import compare_with_llama, family_workloads
from turns import (
    BUILD,
    GPT2_124M,
    MEBIBYTE,
    TRAINERS,
    WARM_UP_STEPS,
    Peak,
    Timing,
    Trainer,
    Workload,
    measure_peak,
    shardline,
    take_turn,
)
from variations import time_variations


def report(timings: dict[str, Timing], seconds_per_token: float | None, unit: str) -> None:
    """`seconds_per_token` is what a token would take at peak FLOP/s, if that is known."""
    print(f"\n{'':26}{f'median {unit}/s':>16}{'range':>20}{'of the peak':>13}{'MiB a rank':>12}")
    for name, timing in timings.items():
        speeds, form = timing.tokens_per_second, ".1f" if timing.speed >= 10 else ".3f"
        spread = f"{min(speeds):{form}} to {max(speeds):{form}}"
        fraction = f"{timing.speed * seconds_per_token:.1%}" if seconds_per_token else ""
        memory = timing.peak_bytes / MEBIBYTE
        print(f"{name:26}{timing.speed:16{form}}{spread:>20}{fraction:>13}{memory:12.0f}")
    print()
    own = [name for name in timings if "shardline" in name.lower()]
    for first, name in itertools.product(own, [name for name in timings if name not in own]):
        ours, rival = timings[first], timings[name]
        ratio = f"{first} has {ours.speed / rival.speed:.2f} times the speed of {name}"
        known = rival.peak_bytes > 0
        print(
            f"{ratio}, in {ours.peak_bytes / rival.peak_bytes:.0%} of its memory"
            if known
            else ratio
        )


def compare(workload: Workload, trainers: dict[str, Trainer], turns: int, scratch: Path) -> None:
    timings = dict.fromkeys(trainers, Timing())
    peak = Peak(0, 0, [], "")
    for number in range(1, turns + 1):
        for name, trainer in trainers.items():
            print(f"turn {number} of {turns}: {name}", flush=True)
            if workload.device == "cpu" and (BUILD / "bench_peak").exists():
                peak = peak.best_of(measure_peak(workload.precision))
            timings[name] += take_turn(trainer, workload, scratch)
    seconds_per_token = None
    if peak.flops:
        print(f"\n{peak}")
    if not workload.has_full_rows:
        print("Only targets count as tokens. " * (workload.unit == "tokens"), end="")
        print("The first step's loss:")
        print(*(f"{name:26}{each.first_loss:16.4f}" for name, each in timings.items()), sep="\n")
    elif peak.flops:
        print(f"A token takes {workload.flops_per_token() / 1e9:.3f} GFLOP")
        seconds_per_token = workload.flops_per_token() / peak.flops
    report(timings, seconds_per_token, workload.unit)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("--model", type=Path, help="a config.json (default: GPT-2 124M)")
    parser.add_argument("--seq-len", type=int, default=1024)
    parser.add_argument("--batch-size", type=int, default=2, help="rows a step, over all ranks")
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument(
        "--recompute", choices=["none", "reentrant", "non-reentrant"], default="non-reentrant"
    )
    parser.add_argument("--ranks", type=int, help="default: 2, or 1 with --chats or --dpo")
    parser.add_argument("--steps", type=int, default=2, help="timed steps a turn, after a warm-up")
    parser.add_argument(
        "--turns", type=int, default=2, help="runs of each trainer that is compared"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--lora-rank", type=int, default=0)
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    job = parser.add_mutually_exclusive_group()
    job.add_argument(
        "--dpo",
        action="store_true",
        help="DPO on chats with SmolLM2-135M, beside TRL; "
        "it sets the model, the batch size, recomputation and the trainers",
    )
    job.add_argument(
        "--chats",
        action="store_true",
        help="LoRA on packed chats with SmolLM2-135M, beside transformers and PEFT; "
        "it sets the model, the batch size, the LoRA rank, recomputation and the trainers",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--families",
        action="store_true",
        help="the shapes of Gemma 3 270M and Pythia 160M, beside a Llama and then beside PyTorch",
    )
    mode.add_argument("--by-op", action="store_true", help="Shardline's time by op, with floors")
    mode.add_argument(
        "--variations",
        nargs="*",
        metavar="WORD",
        help="Shardline alone, as threads, dropout, precision, model and length vary; "
        "with words, only the variations that have one in their names",
    )
    arguments = parser.parse_args()
    arguments.is_real = arguments.chats or arguments.dpo
    if arguments.ranks is None:
        arguments.ranks = 1 if arguments.is_real else 2
    if arguments.device != "cpu" and (
        arguments.by_op or arguments.families or arguments.variations is not None
    ):
        parser.error("--by-op, --families and --variations compare with a CPU's peak")
    if arguments.is_real and (arguments.model or arguments.variations is not None):
        parser.error("--chats and --dpo have their own model, and no variations")
    if arguments.families and (arguments.model or arguments.is_real):
        parser.error("--families has its own models")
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
            lora_rank=arguments.lora_rank,
        )
        trainers = {name: TRAINERS[name] for name in arguments.trainers}
        if arguments.chats:
            workload, trainers = chat_job(workload, scratch), CHAT_TRAINERS
        if arguments.dpo:
            workload, trainers = dpo_job(workload, scratch), DPO_TRAINERS
        if arguments.families:
            workloads = family_workloads(workload, scratch)
            compare_with_llama(workloads, scratch)
            for name, each in workloads.items():
                print(f"\n{name}", *each.flags()[1:])
                compare(each, trainers, arguments.turns, scratch)
            return
        title = workload.model if arguments.is_real else arguments.model or "GPT-2 124M"
        print(title, *workload.flags()[1:])
        if arguments.by_op:
            time_by_op(trainers.get("Shardline", shardline), workload, scratch)
        elif arguments.variations is not None:
            time_variations(workload, arguments.variations, scratch)
        else:
            compare(workload, trainers, arguments.turns, scratch)


if __name__ == "__main__":
    main()
