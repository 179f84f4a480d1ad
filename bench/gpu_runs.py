"""What gpu-check trains, and how its stages run Shardline and compare the results."""

import importlib.util
import json
import math
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpu_examples import write_examples
from gpu_machine import Failure, NotRun, Shell
from sparse import EXPERTS_400M, QWEN3_5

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
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
    }


SPARSE_AND_HYBRID = (
    "mixtral",
    "qwen2_moe",
    "qwen3_moe",
    "olmoe",
    "gpt_oss",
    "qwen3_5_text",
    "qwen3_5_moe_text",
)


def sparse_or_hybrid(kind: str, dense: Config) -> Config:
    """A model of this type with a Llama's sizes. Any experts have an auxiliary loss."""
    width = dense["hidden_size"]
    size = width // dense["num_attention_heads"]
    model = dense | {"model_type": kind, "head_dim": size, "intermediate_size": width}
    if kind != "qwen3_5_text":
        model |= {"num_experts": 8, "num_experts_per_tok": 2, "output_router_logits": True}
    if "_moe" in kind:
        model |= {"moe_intermediate_size": width // 2}
    if kind in ("qwen2_moe", "qwen3_5_moe_text"):
        model |= {"shared_expert_intermediate_size": width}
    if kind.startswith("qwen3_5"):
        model |= {"full_attention_interval": 2, "linear_num_key_heads": 1}
        model |= {"linear_num_value_heads": 2}
        model |= {"linear_key_head_dim": 2 * size, "linear_value_head_dim": 2 * size}
    return model


@dataclass(frozen=True)
class Workload:
    name: str
    model: Config
    rows: int
    length: int
    recompute: str = "none"
    dropout: float = 0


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
    workloads: list[Workload]  # the most telling first
    long_rows: Workload
    timed_steps: int
    fine_tune: FineTune
    sparse_and_hybrid: list[Workload]


GPT2_MEDIUM = gpt2(24, 1024, 16, 50257)
LLAMA_1B = llama(16, 2048, 32, 8, 128256)
REAL = Sizes(
    gpt2(2, 128, 2, 257),
    llama(2, 256, 4, 2, 257),
    128,
    [
        Workload("Llama 1B", LLAMA_1B, 8, 1024),
        Workload("GPT-2 medium", GPT2_MEDIUM, 16, 1024),
        Workload("GPT-2 medium, recomputed", GPT2_MEDIUM, 16, 1024, "non-reentrant"),
        Workload("GPT-2 medium, dropout 0.1", GPT2_MEDIUM, 16, 1024, dropout=0.1),
    ],
    Workload("Llama 1B at 4,096", LLAMA_1B, 2, 4096),
    10,
    FineTune(LLAMA_1B, 64, 400, 4096),
    [Workload("32 experts", EXPERTS_400M, 16, 1024), Workload("Qwen3.5", QWEN3_5, 4, 4096)],
)
TINY_LLAMA = llama(2, 16, 2, 1, 257)
TINY = Sizes(
    gpt2(2, 16, 2, 257),
    TINY_LLAMA,
    8,
    [Workload("tiny", TINY_LLAMA, 2, 8, "non-reentrant")],
    Workload("tiny at 16", TINY_LLAMA, 1, 16),
    1,
    FineTune(TINY_LLAMA, 4, 6, 16),
    [Workload("hybrid", sparse_or_hybrid("qwen3_5_moe_text", TINY_LLAMA), 2, 8)],
)

# Relative, on losses and gradient norms. fp32 differs only in the order of its sums. In bf16
# each side rounds its activations differently, which is allowed four roundings' worth.
TOLERANCE = {"fp32": 1e-4, "bf16": 4 * 2**-8}


def read_records(out: Path) -> list[dict[str, Any]]:
    """Those of the steps that a run has finished so far."""
    path = out / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


@dataclass
class Check:
    folder: Path
    environment: dict[str, str]
    sizes: Sizes
    gpus: dict[str, str]
    stand_in: Path | None
    peak: float | None  # dense bf16 TFLOP/s
    timings: dict[tuple[str, str], tuple[float, int]] = field(default_factory=dict)
    losses: dict[str, tuple[str, list[float]]] = field(default_factory=dict)  # by job: whose, first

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
        """Trains, on the CPU if `gpus` is 0, and by default on the scripts' text."""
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
        return read_records(out)

    def train(
        self, shell: Shell, model: Config, options: list[str], gpus: int, prefix: list[str]
    ) -> list[float]:
        """Returns losses and norms."""
        records = self.records(shell, model, options, gpus, prefix)
        return [record[name] or math.nan for record in records for name in ("loss", "grad_norm")]

    def examples(
        self, lengths: list[int], row_length: int, steps: int, prompts: bool = False
    ) -> list[str]:
        """The options that train once on examples of these lengths, in their order."""
        path = write_examples(
            Path(tempfile.mkdtemp(dir=self.folder)) / "rows.jsonl", lengths, prompts
        )
        options = [f"--data={path}", f"--seq-len={row_length}", "--shuffle=off", "--precision=bf16"]
        return [*options, f"--steps={steps}", f"--batch-size={len(lengths) // steps}"]


def compare(results: list[float], expected: list[float], tolerance: float, what: str) -> str:
    gaps = [abs(result / wanted - 1) for result, wanted in zip(results, expected, strict=True)]
    if not gaps or not all(gap <= tolerance for gap in gaps):
        raise Failure(f"{what}: losses and norms are {results}, not {expected}")
    return f"{what} {max(gaps):.0e}"


def require_fused_attention(shell: Shell, excuses: tuple[str, ...] = ()) -> None:
    for line in shell.log.read_text(errors="replace").splitlines():
        if "is tiled" in line and not any(excuse in line for excuse in excuses):
            raise Failure(line.strip()[:300])


def pytorch_environment(check: Check, gpus: int = 1) -> dict[str, str]:
    """PyTorch has its own libraries, and cannot use a stand-in."""
    if not all(importlib.util.find_spec(name) for name in ("torch", "transformers")):
        raise NotRun("this Python lacks torch or transformers")
    return {"CUDA_VISIBLE_DEVICES": check.on_gpus(gpus).get("CUDA_VISIBLE_DEVICES", "")}
