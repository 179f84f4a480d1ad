"""The stages of gpu-check that check values."""

import json
import sys
from pathlib import Path

from gpu_examples import draw_lengths
from gpu_machine import Failure, NotRun, Shell, find_tool
from gpu_runs import (
    TOLERANCE,
    WITHOUT_CUDNN,
    Check,
    Config,
    compare,
    pytorch_environment,
    require_fused_attention,
    sparse_or_hybrid,
)

MPIEXEC_OPTIONS = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
UNEVEN_ATTENTION = {"initializer_range": 0.05}  # so that it is far from uniform
DENSE_OPS = ("test_ops", "test_optimizer_kernels")
EXPERT_OPS = ("test_experts",)
DELTA_NET_OPS = ("test_convolution", "test_delta_rule", "test_delta_rule_blocks")


def test_ops(
    check: Check,
    shell: Shell,
    device: str,
    programs: tuple[str, ...] = DENSE_OPS,
    prefix: list[str] | None = None,
) -> str:
    environment = check.on_gpus() if device == "cuda" else check.environment
    for name in programs:
        command = [*(prefix or []), check.program(name)]
        shell.run(command, environment | {"SHARDLINE_TEST_DEVICE": device})
    require_fused_attention(shell, excuses=("head size", "in fp32", "soft cap"))
    return ""


def test_nccl_alone(check: Check, shell: Shell) -> str:
    if not Path(check.program("nccl_alone")).exists():
        raise NotRun("the bundle was built without nccl.h")
    shell.run([check.program("nccl_alone")], check.on_gpus() | {"NCCL_SOCKET_IFNAME": "lo"})
    return ""


def test_parity(check: Check, shell: Shell, ranks: int, gpus: int) -> str:
    """Against one rank on the CPU. Only fp32 has dropout, as cuDNN draws masks of its own."""
    launcher = [check.program("mpiexec"), *MPIEXEC_OPTIONS, "-n", str(ranks)] if ranks > 1 else []
    plan = ["--sharding=full", "--recompute=non-reentrant", "--offload=all"] if ranks > 1 else []
    gaps = []
    for model, precision, more in (
        (check.sizes.gpt2, "fp32", ["--dropout=0.1"]),
        (check.sizes.llama, "bf16", ["--dropout=0"]),
        (check.sizes.llama, "bf16", ["--dropout=0", "--optimizer=muon", "--z-loss=0.01"]),
        (check.sizes.llama, "bf16", ["--dropout=0", "--state-precision=bf16", "--micro-batch=1"]),
        (check.sizes.gpt2, "fp32", ["--dropout=0", "--lora-rank=4", "--quantize=nf4"]),
        (check.sizes.llama, "bf16", ["--dropout=0", "--lora-rank=8", "--quantize=nf4"]),
    ):
        options = [f"--precision={precision}", *more]
        sharded = [*plan, f"--reduce-precision={precision}"] if plan else []
        results = check.train(shell, model, options + sharded, gpus, launcher)
        expected = check.train(shell, model, options, 0, [])
        name = " ".join([precision, *more[1:3]])
        gaps.append(compare(results, expected, TOLERANCE[precision], name))
    return "largest gaps: " + ", ".join(gaps)


def test_lengths(check: Check, shell: Shell) -> str:
    """Against the CPU in bf16: full rows of odd and even lengths, and examples with prompts."""
    unit, model = check.sizes.length, check.sizes.llama | UNEVEN_ATTENTION
    lengths = (unit // 4 + 5, 8 * unit - 1, 16 * unit)
    cases = {f"{length}:": [f"--seq-len={length}", "--precision=bf16"] for length in lengths}
    cases["prompts"] = check.examples(draw_lengths(24, 2 * unit, 4 * unit), 4 * unit, 2, True)
    gaps = []
    for name, options in cases.items():
        results, expected = (
            check.train(shell, model, [*options, "--steps=2"], gpus, []) for gpus in (1, 0)
        )
        gaps.append(compare(results, expected, TOLERANCE["bf16"], name))
    require_fused_attention(shell)
    return "largest gaps: " + ", ".join(gaps)


def test_generation(check: Check, shell: Shell) -> str:
    windowed = {"model_type": "mistral", "sliding_window": 3 * check.sizes.length}
    return compare_samples(
        check, shell, check.sizes.gpt2, check.sizes.llama | windowed | UNEVEN_ATTENTION
    )


def compare_samples(check: Check, shell: Shell, *models: Config) -> str:
    """Against the CPU in fp32. Samples, unlike greedy tokens of a new model, are not all alike."""
    unit, found = check.sizes.length, []
    for model in models:
        prompt = (check.folder / "text.txt").read_text()[: 4 * unit]
        command = [check.program("shardline"), "generate", f"--model={check.new_model(model)}"]
        command += ["--tokenizer=bytes", f"--prompt={prompt}", "--precision=fp32", "--json"]
        command += ["--temperature=1", f"--max-new-tokens={unit // 2}"]
        printed = (
            shell.run([*command, f"--device={device}"], environment)
            for device, environment in (("cuda", check.on_gpus()), ("cpu", check.environment))
        )
        ids, expected = (json.loads(text[text.index("{") :])["ids"] for text in printed)
        if ids != expected:
            raise Failure(f"{model['model_type']}: the tokens are {ids}, not {expected}")
        found += ids
    return f"{len(found)} tokens, {len(set(found))} of them distinct"


def packed_examples(check: Check) -> list[str]:
    unit = check.sizes.length
    lengths = [2, 3, *draw_lengths(6 if check.stand_in else 94, 2 * unit, 8 * unit)]
    return [*check.examples(lengths, 8 * unit, 4), "--micro-batch=4"]


def test_family(check: Check, shell: Shell, kind: str) -> str:
    """Packed examples against the CPU, and to the bit under recomputation; then samples."""
    model, gaps = sparse_or_hybrid(kind, check.sizes.llama), []
    nf4 = ["--lora-rank=4", "--lora-targets=all-linear", "--quantize=nf4"]
    for precision, more in (("fp32", []), ("fp32", nf4), ("bf16", [])):
        options = [*packed_examples(check), f"--precision={precision}", "--steps=2", *more]
        results, expected = (
            check.train(shell, model, [*options, "--recompute=none"], gpus, []) for gpus in (1, 0)
        )
        gaps.append(compare(results, expected, TOLERANCE[precision], "NF4" if more else precision))
    recomputed = check.train(shell, model, [*options, "--recompute=reentrant"], 1, [])
    compare(recomputed, results, 0, "recomputed")
    require_fused_attention(shell, excuses=("in fp32",))
    return f"largest gaps: {', '.join(gaps)}; {compare_samples(check, shell, model)}"


def test_dropout(check: Check, shell: Shell, rate: float, packed: bool) -> str:
    """cuDNN must have the rate, and recomputation must meet its masks again."""
    options = packed_examples(check) if packed else ["--precision=bf16", "--micro-batch=2"]
    kept, recomputed, tiled = (
        check.train(
            shell,
            check.sizes.gpt2,
            [*options, f"--dropout={rate}", f"--recompute={choice}"],
            1,
            prefix,
        )
        for choice, prefix in (("none", []), ("reentrant", []), ("none", WITHOUT_CUDNN))
    )
    compare(recomputed, kept, 0, "recomputed")
    require_fused_attention(shell)
    if kept == tiled:
        raise Failure("cuDNN was not used: the dropout masks are those of tiled attention")
    return ""


def compare_with_tiles(check: Check, shell: Shell, model: Config, options: list[str]) -> str:
    """cuDNN must agree with the tiled path, and give the same bits again unless it need not."""

    def train(recompute: str, prefix: list[str]) -> list[float]:
        return check.train(
            shell, model | UNEVEN_ATTENTION, [*options, f"--recompute={recompute}"], 1, prefix
        )

    fused, tiled = train("none", []), train("none", WITHOUT_CUDNN)
    require_fused_attention(shell)
    if fused == tiled:
        raise Failure("cuDNN was not used, as the bits are those of tiled attention")
    gap = compare(fused, tiled, TOLERANCE["bf16"], "largest gap to tiles")
    if "--deterministic=off" not in options:
        compare(train("non-reentrant", []), fused, 0, "recomputed")
    return gap


def test_examples(check: Check, shell: Shell, packing: str = "on", window: bool = False) -> str:
    model = check.sizes.llama
    if window:
        model = model | {"model_type": "mistral", "sliding_window": check.sizes.length * 3 // 4}
    return compare_with_tiles(
        check, shell, model, [*packed_examples(check), f"--packing={packing}"]
    )


def test_long_examples(check: Check, shell: Shell, deterministic: str) -> str:
    """On a GPU the rows have 1,023, 5,119 and 16,383 slots, or without determinism 32,767."""
    multiples = (1, 2) if check.stand_in else (8, 40, 128 if deterministic == "on" else 256)
    lengths = [times * check.sizes.length for times in multiples]
    options = [
        *check.examples(lengths, lengths[-1], len(lengths)),
        f"--deterministic={deterministic}",
    ]
    return compare_with_tiles(check, shell, check.sizes.llama, options)


def test_pytorch_parity(check: Check, shell: Shell, ranks: int, gpus: int) -> str:
    command = [
        sys.executable,
        str(Path(__file__).with_name("pytorch_parity.py")),
        f"--ranks={ranks}",
    ]
    return shell.run(command, pytorch_environment(check, gpus)).strip().rpartition("\n")[2]


def sanitizer(tool: str, *options: str) -> list[str]:
    return [find_tool("compute-sanitizer"), f"--tool={tool}", "--error-exitcode=9", *options]


def test_memory(check: Check, shell: Shell, programs: tuple[str, ...] = DENSE_OPS) -> str:
    """Each operand is an allocation, with a gap after it. The harness guards those by itself."""
    prefix = ["env", "SHARDLINE_TEST_APART=1"]
    if not check.stand_in:
        # cuDNN and cuBLASLt probe the driver with calls that may fail. Ours are checked anyway.
        prefix += sanitizer("memcheck", "--padding=4096", "--report-api-errors=no")
    return test_ops(check, shell, "cuda", programs, prefix)


def test_races(check: Check, shell: Shell) -> str:
    if check.stand_in:
        raise NotRun("compute-sanitizer needs a real GPU")
    prefix = sanitizer(
        "racecheck", "--kernel-name-exclude=regex=nvjet|cutlass|cublas|gemm|gemv|cudnn"
    )
    options = ["--precision=fp32", "--steps=1"]
    check.train(shell, check.sizes.gpt2, options, 1, prefix)
    prompts = check.examples(draw_lengths(8, 100, 200), 200, 1, True)
    for model in (check.sizes.llama, sparse_or_hybrid("qwen3_5_moe_text", check.sizes.llama)):
        check.train(shell, model, prompts + options, 1, prefix)
    return ""
