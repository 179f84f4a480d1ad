"""Published shapes of other families, beside a Llama's."""

from dataclasses import replace
from pathlib import Path

from slices import time_in_slices
from turns import Workload
from variations import SMOLLM2_135M, write_config

SHAPES: dict[str, dict[str, object]] = {
    "Gemma 3 270M": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 18,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
        "max_position_embeddings": 32768,
        "vocab_size": 262144,
    },
    "Pythia 160M": {
        "model_type": "gpt_neox",
        "num_hidden_layers": 12,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_attention_heads": 12,
        "vocab_size": 50304,
    },
}


def family_workloads(base: Workload, scratch: Path) -> dict[str, Workload]:
    return {
        name: replace(base, model=write_config(scratch / f"{shape['model_type']}.json", shape))
        for name, shape in SHAPES.items()
    }


def compare_with_llama(workloads: dict[str, Workload], scratch: Path) -> None:
    """All are in memory together, and take turns in short slices."""
    model = write_config(scratch / "llama.json", SMOLLM2_135M)
    every = {"SmolLM2-135M": replace(next(iter(workloads.values())), model=model)} | workloads
    timings, peak = time_in_slices(list(every.values()), scratch)
    shares = [
        timing.speed * workload.flops_per_token() / peak.flops
        for workload, timing in zip(every.values(), timings, strict=True)
    ]
    print(f"\n{peak}\n{'':16}{'tokens/s':>10}{'of the peak':>13}{'against Llama':>18}")
    for name, timing, share in zip(every, timings, shares, strict=True):
        print(f"{name:16}{timing.speed:10.1f}{share:13.1%}{share / shares[0]:18.1%}", flush=True)
