"""Times a mixture of experts and a hybrid model beside FSDP2, and delta layers as rows grow.

Run it as `bench/run sparse`, on a quiet machine.
"""

import argparse
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from slices import time_in_slices
from throughput import compare
from turns import MEBIBYTE, TRAINERS, Workload, pytorch
from variations import write_config

EXPERTS_400M: dict[str, object] = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 12,
    "hidden_size": 768,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 384,
    "norm_topk_prob": True,
    "vocab_size": 32000,
}
# Six layers with the delta net and two with attention.
QWEN3_5: dict[str, object] = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 8,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "vocab_size": 32000,
    "tie_word_embeddings": True,
}
DELTA_LAYERS = QWEN3_5 | {"num_hidden_layers": 3, "intermediate_size": 64, "vocab_size": 256}
LENGTHS = (1024, 2560, 5120, 10240)


def time_lengths(base: Workload, scratch: Path) -> None:
    """A step is one row, and all lengths take turns in short slices."""
    model = write_config(scratch / "delta.json", DELTA_LAYERS)
    base = replace(base.on_one_rank(), model=model, batch_size=1)
    workloads = [replace(base, seq_len=n, steps=1 + 2 * LENGTHS[-1] // n) for n in LENGTHS]
    timings, _ = time_in_slices(workloads, scratch)
    print(f"\n{'length':>8}{'µs a token':>12}{'peak MiB':>10}{'planned':>10}")
    for workload, timing in zip(workloads, timings, strict=True):
        peak, planned = timing.peak_bytes / MEBIBYTE, workload.plan()["memory_bytes"] / MEBIBYTE
        print(f"{workload.seq_len:8}{1e6 / timing.speed:12.0f}{peak:10.0f}{planned:10.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run sparse", description=__doc__)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--turns", type=int, default=2, help="runs of each trainer")
    arguments = parser.parse_args()
    trainers = {name: TRAINERS[name] for name in ("Shardline", "PyTorch FSDP2")}
    by_loop = {"FSDP2, eager experts": pytorch("fsdp2", "--experts=eager")}
    with tempfile.TemporaryDirectory(prefix="shardline-bench-") as folder:
        scratch = Path(folder)
        base = Workload(
            model=write_config(scratch / "experts.json", EXPERTS_400M),
            seq_len=1024,
            batch_size=2,
            steps=3,
            dropout=0,
            recompute="non-reentrant",
            ranks=2,
            threads=max(1, len(os.sched_getaffinity(0)) // 2),
            device="cpu",
            precision=arguments.precision,
            lora_rank=0,
        )
        hybrid = replace(base, model=write_config(scratch / "hybrid.json", QWEN3_5))
        for workload, more in ((base, by_loop), (hybrid, {})):
            print(f"\n{workload.model.stem}: {workload.plan()['parameters']:,} parameters")
            compare(workload, trainers | more, arguments.turns, scratch)
        time_lengths(base, scratch)


if __name__ == "__main__":
    main()
