"""The stages of gpu-check that time a trainer. A speed counts only if the run's loss is right."""

import math
import os
import statistics
from typing import Any

import turns
from gpu_examples import describe_ops, draw_lengths
from gpu_machine import Failure, Shell
from gpu_runs import (
    TOLERANCE,
    WITHOUT_CUDNN,
    Check,
    Config,
    Workload,
    compare,
    pytorch_environment,
    read_records,
    require_fused_attention,
)

WARM_UP_STEPS = turns.WARM_UP_STEPS["cuda"]
NONDETERMINISTIC = "Shardline, not deterministic"
NARROW_STATE = "Shardline, bf16 state"
OURS = {
    "Shardline": [],
    NONDETERMINISTIC: ["--deterministic=off"],
    NARROW_STATE: ["--state-precision=bf16"],
}
TUNINGS = {
    "cuDNN": [],
    "tiled": [],
    "not deterministic": ["--deterministic=off"],
    "NF4": ["--quantize=nf4"],
}
BEST_RIVAL = "compiled FSDP2, chunked loss"
TRAINERS = turns.TRAINERS | {BEST_RIVAL: turns.pytorch("fsdp2", "--compile", "--chunked-loss")}


def flops_per_token(model: Config, length: int) -> float:
    """A dense model's matmuls, forward and backward: attention's causal half, no recomputation."""
    if model["model_type"] == "gpt2":
        layers, width = model["n_layer"], model["n_embd"]
        block = 12 * width * width
    else:
        layers, width = model["num_hidden_layers"], model["hidden_size"]
        kv_fraction = model["num_key_value_heads"] / model["num_attention_heads"]
        block = width * (2 * width * (1 + kv_fraction) + 3 * model["intermediate_size"])
    return float(6 * (layers * (block + length * width) + model["vocab_size"] * width))


def losses_of(records: list[dict[str, Any]]) -> list[float]:
    return [record["loss"] or math.nan for record in records]


def compare_with_first(check: Check, job: str, runner: str, losses: list[float]) -> str:
    """Runs of Shardline on the same rows and weights must have the same losses."""
    first, expected = check.losses.setdefault(job, (runner, losses))
    if first == runner:
        return ""
    return "; " + compare(losses, expected, TOLERANCE["bf16"], f"largest gap to {first}")


def check_random_losses(losses: list[float], vocabulary: int) -> str:
    """No model predicts random tokens better than chance, and a new one is not much worse."""
    chance = math.log(vocabulary)
    if losses[0] > chance + 1 or not all(chance - 0.2 < loss < 2 * chance for loss in losses):
        raise Failure(f"on random tokens the losses should be near {chance:.2f}, not {losses}")
    return f"loss {losses[0]:.3f} to {losses[-1]:.3f}"


def time_trainer(check: Check, shell: Shell, workload: Workload, trainer: str) -> str:
    """Shardline is given more steps and stopped, so that no time goes on exporting a model."""
    ours = trainer in OURS
    steps, config = WARM_UP_STEPS + check.sizes.timed_steps, check.new_model(workload.model)
    job = turns.Workload(
        model=config,
        seq_len=workload.length,
        batch_size=workload.rows,
        steps=100 * steps if ours else steps,
        dropout=workload.dropout,
        recompute=workload.recompute,
        ranks=1,
        threads=len(os.sched_getaffinity(0)),
        device="cpu" if check.stand_in and not ours else "cuda",
        precision="bf16",
        lora_rank=0,
    )
    out = config.parent / "run"
    out.mkdir()
    with turns.gpu_memory_samples(job) as samples:
        if ours:
            command = [check.program("shardline"), *job.command("train")[1:], f"--out={out}"]
            command += OURS[trainer]
            shell.run(command, check.on_gpus(), until=lambda: len(read_records(out)) >= steps)
        else:
            shell.run(TRAINERS[trainer](job, out)[0], pytorch_environment(check))
    records = read_records(out)[:steps]
    details = check_random_losses(losses_of(records), workload.model["vocab_size"])
    if ours and not workload.dropout:
        rows = f"{workload.model} {workload.rows} {workload.length}"
        details += compare_with_first(
            check, rows, f"{workload.name}: {trainer}", losses_of(records)
        )
    speeds = [step["tokens"] / step["step_seconds"] for step in records[WARM_UP_STEPS:]]
    check.timings[workload.name, trainer] = statistics.median(speeds), max(samples, default=0)
    tiled = "is tiled" in shell.log.read_text(errors="replace")
    return f"{statistics.median(speeds):.0f} tokens/s; {details}" + (
        "; with tiled attention" if tiled else ""
    )


def fine_tune(
    check: Check, shell: Shell, options: list[str], prefix: list[str]
) -> tuple[list[int], list[dict[str, Any]]]:
    """Returns the examples' lengths, and the steps' records."""
    job, steps = check.sizes.fine_tune, WARM_UP_STEPS + check.sizes.timed_steps
    lengths = draw_lengths(job.examples * steps, job.mean_length, job.length)
    options = [*options, *check.examples(lengths, job.length, steps), "--save-every=0"]
    options += ["--lora-rank=16", "--lora-targets=all-linear", "--merge=off"]
    options += ["--lr=3e-3"]  # so that a few steps gain more than batches differ
    return lengths, check.records(shell, job.model, options, 1, prefix)


def time_fine_tune(check: Check, shell: Shell, variant: str) -> str:
    """The loss must fall, and be the same with any attention. NF4 makes another model."""
    options = TUNINGS[variant]
    lengths, records = fine_tune(check, shell, options, WITHOUT_CUDNN if variant == "tiled" else [])
    losses = losses_of(records)
    timed = records[WARM_UP_STEPS:]
    speed = statistics.median(step["input_tokens"] / step["step_seconds"] for step in timed)
    details = f"{speed:.0f} tokens/s"
    if check.peak:
        # A token's example has this length on average. Frozen weights get no gradient.
        model, length = check.sizes.fine_tune.model, sum(n * n for n in lengths) // sum(lengths)
        flops = flops_per_token(model, length) - flops_per_token(model, 0) / 3
        details += f", {speed * flops / (check.peak * 1e12):.1%} of peak"
    details += f"; loss {losses[0]:.3f} to {losses[-1]:.3f}"
    details += compare_with_first(check, "QLoRA" if variant == "NF4" else "LoRA", variant, losses)
    require_fused_attention(shell)
    if not check.stand_in and not losses[-1] < losses[0]:  # a few tiny steps learn nothing
        raise Failure(f"the loss did not fall: {details}")
    return details


def trace_fine_tune(check: Check, shell: Shell) -> str:
    trace = check.folder / "trace.json"
    fine_tune(check, shell, [f"--trace={trace}"], [])
    return "\n" + describe_ops(trace, WARM_UP_STEPS)


def print_timings(check: Check) -> None:
    peak = check.peak
    print(f"\n{'bf16':58}{'tokens/s':>10}{'of peak':>9}{'GPU GiB':>9}{'Shardline is':>14}")
    dense = (*check.sizes.workloads, check.sizes.long_rows)
    for workload in (*dense, *check.sizes.sparse_and_hybrid):
        flops = flops_per_token(workload.model, workload.length) if workload in dense else None
        ours = check.timings.get((workload.name, "Shardline"))
        for (name, trainer), (speed, memory) in check.timings.items():
            if name == workload.name:
                fraction = f"{speed * flops / (peak * 1e12):.1%}" if peak and flops else "?"
                used = f"{memory / 2**30:.1f}" if memory and check.gpus else "?"
                ratio = f"{ours[0] / speed:.2f}x" if ours and trainer != "Shardline" else ""
                print(f"{f'{name}: {trainer}':58}{speed:10.0f}{fraction:>9}{used:>9}{ratio:>14}")
