"""Checks Shardline on a GPU, then times it beside PyTorch FSDP2, all within eight minutes.

Every stage has a time limit and a log, and a failure does not stop the later stages. The exit
status is 0 only if every chosen stage ran and passed.
"""

import argparse
import importlib.util
import json
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from gpu_examples import describe_ops, draw_lengths, write_examples
from gpu_machine import Failure, NotRun, Shell, find_gpus, find_tool, peak_teraflops, unpack
from turns import WARM_UP_STEPS

HERE = Path(__file__).resolve().parent
TOTAL_SECONDS = 465  # leaves time to stop the last stage
STAND_IN_PATIENCE = 5  # the harness runs every thread of a kernel in turn
MPIEXEC_OPTIONS = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
WITHOUT_CUDNN = ["env", "SHARDLINE_CUDNN=off"]

Config = dict[str, Any]


def gpt2(layers: int, width: int, heads: int, vocabulary: int) -> Config:
    sizes = {"n_layer": layers, "n_embd": width, "n_head": heads, "vocab_size": vocabulary}
    return {"model_type": "gpt2", "n_positions": 1024, **sizes}


def llama(layers: int, width: int, heads: int, kv_heads: int, vocabulary: int) -> Config:
    return {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 16384,
        "tie_word_embeddings": True,
    }


def flops_per_token(model: Config, length: int) -> float:
    """Matmuls of the forward and backward passes: attention's causal half, no recomputation."""
    if model["model_type"] == "gpt2":
        layers, width = model["n_layer"], model["n_embd"]
        block = 12 * width * width
    else:
        layers, width = model["num_hidden_layers"], model["hidden_size"]
        kv_fraction = model["num_key_value_heads"] / model["num_attention_heads"]
        block = width * (2 * width * (1 + kv_fraction) + 3 * model["intermediate_size"])
    return float(6 * (layers * (block + length * width) + model["vocab_size"] * width))


@dataclass(frozen=True)
class Workload:
    name: str
    model: Config
    rows: int
    length: int
    recompute: str


@dataclass(frozen=True)
class FineTune:
    """LoRA on every linear layer, with a step's examples packed into rows of `length`."""

    model: Config
    examples: int
    mean_length: int
    length: int


@dataclass(frozen=True)
class Sizes:
    """What is trained: for parity, and for speed."""

    gpt2: Config
    llama: Config
    length: int
    workloads: list[Workload]
    timed_steps: int
    fine_tune: FineTune


GPT2_MEDIUM = gpt2(24, 1024, 16, 50257)
LLAMA_1B = llama(16, 2048, 32, 8, 128256)
REAL = Sizes(
    gpt2(2, 128, 2, 257),
    llama(2, 256, 4, 2, 257),
    128,
    [
        Workload("GPT-2 medium", GPT2_MEDIUM, 16, 1024, "none"),
        Workload("GPT-2 medium, recomputed", GPT2_MEDIUM, 16, 1024, "non-reentrant"),
        Workload("Llama 1B", LLAMA_1B, 8, 1024, "none"),
    ],
    10,
    FineTune(LLAMA_1B, 64, 400, 4096),
)
TINY_LLAMA = llama(2, 16, 2, 1, 257)
TINY = Sizes(
    gpt2(2, 16, 2, 257),
    TINY_LLAMA,
    8,
    [Workload("tiny", TINY_LLAMA, 2, 8, "non-reentrant")],
    1,
    FineTune(TINY_LLAMA, 4, 6, 16),
)

# Relative, on losses and gradient norms. fp32 differs only in the order of its sums. In bf16
# each side rounds its activations differently, which is allowed four roundings' worth.
TOLERANCE = {"fp32": 1e-4, "bf16": 4 * 2**-8}


@dataclass
class Check:
    folder: Path
    environment: dict[str, str]
    sizes: Sizes
    gpus: dict[str, str]
    stand_in: Path | None
    peak: float | None  # dense bf16 TFLOP/s
    timings: dict[tuple[str, str], list[float]] = field(default_factory=dict)
    tuning_losses: dict[str, list[float]] = field(default_factory=dict)

    def program(self, name: str) -> str:
        return str(self.folder / "bin" / name)

    def on_gpus(self, count: int = 1) -> dict[str, str]:
        """The environment of a program that may use so many GPUs."""
        if self.stand_in:
            pretence = {"SHARDLINE_CUDA_MODULE": str(self.stand_in), "HARNESS_GPUS": str(count)}
            return self.environment | pretence
        if len(self.gpus) < count:
            raise NotRun("nvidia-smi finds no GPU")
        return self.environment | {"CUDA_VISIBLE_DEVICES": ",".join(list(self.gpus)[:count])}

    def new_model(self, model: Config) -> Path:
        path = Path(tempfile.mkdtemp(dir=self.folder)) / "config.json"
        path.write_text(json.dumps(model))
        return path

    def records(
        self, shell: Shell, model: Config, options: list[str], gpus: int, prefix: list[str]
    ) -> list[dict[str, Any]]:
        """Trains, on the CPU if `gpus` is 0, and by default on this file's text."""
        environment = self.on_gpus(gpus) if gpus else self.environment
        config = self.new_model(model)
        out = config.parent / "run"
        command = [self.program("shardline"), "train", f"--model={config}", f"--out={out}"]
        if not any(option.startswith("--data=") for option in options):
            command += [f"--data={self.folder / 'text.txt'}", "--tokenizer=bytes"]
        command += ["--batch-size=4", f"--seq-len={self.sizes.length}", "--steps=4", "--threads=2"]
        shell.run(
            [*prefix, *command, f"--device={'cuda' if gpus else 'cpu'}", *options], environment
        )
        return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]

    def train(
        self, shell: Shell, model: Config, options: list[str], gpus: int, prefix: list[str]
    ) -> list[float]:
        """Returns losses and norms."""
        records = self.records(shell, model, options, gpus, prefix)
        return [record[name] or math.nan for record in records for name in ("loss", "grad_norm")]

    def examples(self, lengths: list[int], row_length: int, steps: int) -> list[str]:
        """The options that train once on examples of these lengths, in their order."""
        path = write_examples(Path(tempfile.mkdtemp(dir=self.folder)) / "rows.jsonl", lengths)
        options = [f"--data={path}", f"--seq-len={row_length}", "--shuffle=off", "--precision=bf16"]
        return [*options, f"--steps={steps}", f"--batch-size={len(lengths) // steps}"]


def compare(results: list[float], expected: list[float], tolerance: float, what: str) -> str:
    gaps = [abs(result / wanted - 1) for result, wanted in zip(results, expected, strict=True)]
    if not gaps or not all(gap <= tolerance for gap in gaps):
        raise Failure(f"{what}: losses and norms are {results}, not {expected}")
    return f"{what} {max(gaps):.0e}"


def test_ops(check: Check, shell: Shell, device: str, prefix: list[str] | None = None) -> str:
    environment = check.on_gpus() if device == "cuda" else check.environment
    for name in ("test_ops", "test_optimizer_kernels"):
        command = [*(prefix or []), check.program(name)]
        shell.run(command, environment | {"SHARDLINE_TEST_DEVICE": device})
    if not check.stand_in:
        require_fused_attention(check, shell)
    return ""


def test_parity(check: Check, shell: Shell, ranks: int, gpus: int) -> str:
    """Against one rank on the CPU. Only fp32 has dropout, as cuDNN draws masks of its own."""
    launcher = [check.program("mpiexec"), *MPIEXEC_OPTIONS, "-n", str(ranks)] if ranks > 1 else []
    plan = ["--sharding=full", "--recompute=non-reentrant", "--offload=all"] if ranks > 1 else []
    gaps = []
    for model, precision, dropout in (
        (check.sizes.gpt2, "fp32", 0.1),
        (check.sizes.llama, "bf16", 0),
    ):
        options = [f"--precision={precision}", f"--dropout={dropout}"]
        results = check.train(shell, model, options + plan, gpus, launcher)
        expected = check.train(shell, model, options, 0, [])
        gaps.append(compare(results, expected, TOLERANCE[precision], precision))
    return "largest gaps: " + ", ".join(gaps)


def require_fused_attention(check: Check, shell: Shell) -> None:
    for line in shell.log.read_text(errors="replace").splitlines():
        # The op tests have odd head sizes, and run in every type.
        if "is tiled" in line and "head size" not in line and "in fp32" not in line:
            raise Failure(line.strip()[:300])


def test_fused_attention(check: Check, shell: Shell) -> str:
    """cuDNN must pass its trial, and recomputation must meet its dropout masks again."""
    # Some of cuDNN's kernels have only dropout rates that are sixteenths.
    options = ["--precision=bf16", "--dropout=0.125", "--micro-batch=2"]
    kept, recomputed = (
        check.train(shell, check.sizes.gpt2, [*options, f"--recompute={choice}"], 1, [])
        for choice in ("none", "reentrant")
    )
    gap = compare(recomputed, kept, 0, "recomputed:")
    require_fused_attention(check, shell)
    if kept == check.train(
        shell, check.sizes.gpt2, [*options, "--recompute=none"], 1, WITHOUT_CUDNN
    ):
        raise Failure("cuDNN was not used: the dropout masks are those of tiled attention")
    return gap


def compare_with_tiles(
    check: Check, shell: Shell, model: Config, options: list[str], what: str
) -> str:
    """cuDNN must agree with the tiled path, and give the same bits again under recomputation."""
    model = model | {"initializer_range": 0.05}  # so that attention is far from uniform
    fused, again, tiled = (
        check.train(shell, model, [*options, f"--recompute={choice}"], 1, prefix)
        for choice, prefix in (("none", []), ("non-reentrant", []), ("none", WITHOUT_CUDNN))
    )
    compare(again, fused, 0, f"{what}, recomputed")
    gap = compare(fused, tiled, TOLERANCE["bf16"], what)
    if fused == tiled and not check.stand_in:
        require_fused_attention(check, shell)
        raise Failure(f"{what}: cuDNN was not used, as the bits are those of tiled attention")
    return gap


def test_packed_examples(check: Check, shell: Shell) -> str:
    unit, model = check.sizes.length, check.sizes.llama
    lengths = [2, 3, *draw_lengths(6 if check.stand_in else 94, 2 * unit, 8 * unit)]
    options = [*check.examples(lengths, 8 * unit, 4), "--micro-batch=4"]
    windowed = model | {"model_type": "mistral", "sliding_window": unit * 3 // 4}
    gaps = [
        compare_with_tiles(check, shell, model, options, "packed"),
        compare_with_tiles(check, shell, model, [*options, "--packing=off"], "padded"),
        compare_with_tiles(check, shell, windowed, options, "windowed"),
    ]
    kept, recomputed = (
        check.train(shell, check.sizes.gpt2, [*options, "--dropout=0.125", choice], 1, [])
        for choice in ("--recompute=none", "--recompute=reentrant")
    )
    compare(recomputed, kept, 0, "with dropout, recomputed")
    require_fused_attention(check, shell)
    return "largest gaps: " + ", ".join(gaps)


def test_long_examples(check: Check, shell: Shell) -> str:
    """On a GPU, the rows have 1,023, 5,119 and 16,383 slots."""
    lengths = [times * check.sizes.length for times in ((1, 2) if check.stand_in else (8, 40, 128))]
    options = check.examples(lengths, lengths[-1], len(lengths))
    gap = compare_with_tiles(check, shell, check.sizes.llama, options, "long")
    require_fused_attention(check, shell)
    return f"largest gap: {gap}"


def pytorch_environment(check: Check, gpus: int = 1) -> dict[str, str]:
    """PyTorch has its own libraries, and cannot use a stand-in."""
    if not all(importlib.util.find_spec(name) for name in ("torch", "transformers")):
        raise NotRun("this Python lacks torch or transformers")
    return {"CUDA_VISIBLE_DEVICES": check.on_gpus(gpus).get("CUDA_VISIBLE_DEVICES", "")}


def test_pytorch_parity(check: Check, shell: Shell, ranks: int, gpus: int) -> str:
    command = [sys.executable, str(HERE / "pytorch_parity.py"), f"--ranks={ranks}"]
    return shell.run(command, pytorch_environment(check, gpus)).strip().rpartition("\n")[2]


def sanitize(check: Check, shell: Shell, tool: str) -> str:
    if check.stand_in:
        raise NotRun("compute-sanitizer needs a real GPU")
    # cuDNN and cuBLASLt probe the driver with calls that may fail. Ours are checked anyway.
    prefix = [find_tool("compute-sanitizer"), f"--tool={tool}", "--error-exitcode=9"]
    if tool == "memcheck":
        return test_ops(check, shell, "cuda", [*prefix, "--report-api-errors=no"])
    prefix.append("--kernel-name-exclude=regex=nvjet|cutlass|cublas|gemm|gemv|cudnn")
    for model in (check.sizes.gpt2, check.sizes.llama):
        check.train(shell, model, ["--precision=fp32", "--steps=1"], 1, prefix)
    return ""


def time_trainer(check: Check, shell: Shell, workload: Workload, trainer: str) -> str:
    environment, device = check.on_gpus(), "cuda"
    if trainer != "Shardline":
        environment, device = pytorch_environment(check), "cpu" if check.stand_in else "cuda"
    config = check.new_model(workload.model)
    result = config.parent / "result.json"
    command = [sys.executable, str(HERE / "throughput.py"), f"--model={config}", f"--json={result}"]
    command += [f"--seq-len={workload.length}", f"--batch-size={workload.rows}", "--ranks=1"]
    command += [f"--recompute={workload.recompute}", f"--device={device}", "--precision=bf16"]
    command += [f"--steps={check.sizes.timed_steps}", "--turns=1", f"--trainers={trainer}"]
    shell.run(command, environment)
    check.timings[workload.name, trainer] = json.loads(result.read_text())[trainer]
    return "with tiled attention" if "is tiled" in shell.log.read_text(errors="replace") else ""


def fine_tune(
    check: Check, shell: Shell, options: list[str], prefix: list[str]
) -> tuple[list[int], list[dict[str, Any]]]:
    """Returns the examples' lengths, and the steps' records."""
    job, steps = check.sizes.fine_tune, WARM_UP_STEPS["cuda"] + check.sizes.timed_steps
    lengths = draw_lengths(job.examples * steps, job.mean_length, job.length)
    options = [*options, *check.examples(lengths, job.length, steps), "--save-every=0"]
    options += ["--lora-rank=16", "--lora-targets=all-linear", "--merge=off"]
    return lengths, check.records(shell, job.model, options, 1, prefix)


def time_fine_tune(check: Check, shell: Shell, attention: str) -> str:
    """The loss must fall, and be the same with either attention."""
    lengths, records = fine_tune(check, shell, [], WITHOUT_CUDNN if attention == "tiled" else [])
    losses = [record["loss"] or math.nan for record in records]
    timed = records[WARM_UP_STEPS["cuda"] :]
    speed = statistics.median(step["input_tokens"] / step["step_seconds"] for step in timed)
    details = f"{speed:.0f} tokens/s"
    if check.peak:
        # A token's example has this length on average. Frozen weights get no gradient.
        model, length = check.sizes.fine_tune.model, sum(n * n for n in lengths) // sum(lengths)
        flops = flops_per_token(model, length) - flops_per_token(model, 0) / 3
        details += f", {speed * flops / (check.peak * 1e12):.1%} of peak"
    details += f"; loss {losses[0]:.3f} to {losses[-1]:.3f}"
    for other, expected in check.tuning_losses.items():
        details += "; " + compare(losses, expected, TOLERANCE["bf16"], f"largest gap to {other}")
    check.tuning_losses[attention] = losses
    if not check.stand_in:  # whose few tiny steps learn nothing
        require_fused_attention(check, shell)
        if not losses[-1] < losses[0]:
            raise Failure(f"the loss did not fall: {details}")
    return details


def trace_fine_tune(check: Check, shell: Shell) -> str:
    trace = check.folder / "trace.json"
    fine_tune(check, shell, [f"--trace={trace}"], [])
    return "\n" + describe_ops(trace, WARM_UP_STEPS["cuda"])


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: int
    run: Callable[[Check, Shell], str]


def list_stages(check: Check) -> list[Stage]:
    stages = [
        Stage("cpu: ops", 30, partial(test_ops, device="cpu")),
        Stage("cpu: two ranks", 30, partial(test_parity, ranks=2, gpus=0)),
        Stage("gpu: ops", 90, partial(test_ops, device="cuda")),
        Stage("gpu: one rank", 40, partial(test_parity, ranks=1, gpus=1)),
        Stage("gpu: two ranks sharing it", 40, partial(test_parity, ranks=2, gpus=1)),
        Stage("gpu: fused attention", 60, test_fused_attention),
        Stage("gpu: packed examples", 90, test_packed_examples),
        Stage("gpu: long examples", 60, test_long_examples),
        Stage("torch: one rank", 60, partial(test_pytorch_parity, ranks=1, gpus=1)),
        Stage("torch: two ranks sharing it", 60, partial(test_pytorch_parity, ranks=2, gpus=1)),
        Stage("sanitizer: memcheck", 60, partial(sanitize, tool="memcheck")),
        Stage("sanitizer: racecheck", 30, partial(sanitize, tool="racecheck")),
    ]
    if len(check.gpus) > 1 or check.stand_in:
        stages.append(Stage("gpu: two GPUs, NCCL", 40, partial(test_parity, ranks=2, gpus=2)))
        stages.append(Stage("torch: two GPUs", 60, partial(test_pytorch_parity, ranks=2, gpus=2)))
    for attention in ("cuDNN", "tiled"):
        tune = partial(time_fine_tune, attention=attention)
        stages.append(Stage(f"speed: packed LoRA: {attention}", 60, tune))
    stages.append(Stage("speed: packed LoRA: by op", 60, trace_fine_tune))
    for trainer, seconds in (
        ("Shardline", 60),
        ("shardline.torch", 45),
        ("PyTorch FSDP2", 45),
        ("compiled FSDP2", 100),
        ("compiled shardline.torch", 100),
    ):
        for workload in check.sizes.workloads:
            run = partial(time_trainer, workload=workload, trainer=trainer)
            stages.append(Stage(f"speed: {workload.name}: {trainer}", seconds, run))
    return stages


def run_stage(stage: Stage, check: Check, log: Path, deadline: float) -> tuple[str, str]:
    """Returns a verdict and its details."""
    now = time.monotonic()
    if deadline - now < 5:
        return "not run", "out of time; choose it with --only"
    log.write_text("")
    seconds = stage.seconds * (STAND_IN_PATIENCE if check.stand_in else 1)
    try:
        return "passed", stage.run(check, Shell(log, min(deadline, now + seconds)))
    except NotRun as reason:
        return "not run", str(reason)
    except (Failure, OSError, ValueError, KeyError) as fault:
        return "FAILED", f"{fault} ({log})"


def print_timings(check: Check) -> None:
    peak = check.peak
    print(f"\n{'bf16':52}{'tokens/s':>10}{'of peak':>9}{'GPU GiB':>9}{'Shardline is':>14}")
    for workload in check.sizes.workloads:
        flops = flops_per_token(workload.model, workload.length)
        ours = check.timings.get((workload.name, "Shardline"))
        for (name, trainer), (speed, memory) in check.timings.items():
            if name == workload.name:
                fraction = f"{speed * flops / (peak * 1e12):.1%}" if peak else "?"
                used = f"{memory / 2**30:.1f}" if memory and check.gpus else "?"
                ratio = f"{ours[0] / speed:.2f}x" if ours and trainer != "Shardline" else ""
                print(f"{f'{name}: {trainer}':52}{speed:10.0f}{fraction:>9}{used:>9}{ratio:>14}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", default=[""], help="stages whose names hold any of these"
    )
    parser.add_argument("--logs", type=Path, default=Path("gpu-check-logs"))
    parser.add_argument("--peak", type=float, help="the GPU's dense bf16 TFLOP/s, if not known")
    parser.add_argument("--stand-in", type=Path, help="rehearse with the tests' harness module")
    return parser.parse_args()


def run_stages(check: Check, arguments: argparse.Namespace, deadline: float) -> list[str]:
    """Returns the chosen stages' verdicts."""
    verdicts = []
    for number, stage in enumerate(list_stages(check), 1):
        if any(word in stage.name for word in arguments.only):
            start = time.monotonic()
            verdict, details = run_stage(stage, check, arguments.logs / f"{number}.log", deadline)
            seconds = time.monotonic() - start
            print(f"{verdict:8}{seconds:4.0f} s  {stage.name:58} {details}".rstrip(), flush=True)
            verdicts.append(verdict)
    return verdicts


def main() -> None:
    deadline = time.monotonic() + TOTAL_SECONDS
    arguments = parse_arguments()
    arguments.logs.mkdir(parents=True, exist_ok=True)
    stand_in = arguments.stand_in and arguments.stand_in.resolve()
    gpus = {} if stand_in else find_gpus()
    gpu = next(iter(gpus.values()), "none")
    print(f"GPU: {gpu}" + ("; a stand-in on the CPU, at tiny sizes" if stand_in else ""))
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as name:
        folder = Path(name)
        environment = unpack(HERE / "programs.tar.gz", folder)
        (folder / "text.txt").write_bytes(Path(__file__).read_bytes())
        peak = arguments.peak or peak_teraflops(gpu)
        check = Check(folder, environment, TINY if stand_in else REAL, gpus, stand_in, peak)
        verdicts = run_stages(check, arguments, deadline)
    if check.timings:
        print_timings(check)
    passed, failed, not_run = (verdicts.count(word) for word in ("passed", "FAILED", "not run"))
    left_out = len(list_stages(check)) - len(verdicts)
    print(f"\n{passed} passed, {failed} failed, {not_run} not run, {left_out} not chosen.")
    if not gpus:
        print("Nothing ran on a GPU.")
    elif len(gpus) == 1:
        print("NCCL was not tried, as it needs two GPUs.")
    sys.exit(0 if verdicts and passed == len(verdicts) else 1)


if __name__ == "__main__":
    main()
