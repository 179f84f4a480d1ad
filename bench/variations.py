"""Shardline against itself as one thing at a time varies, and how soon it starts."""

import json
import subprocess
import time
from dataclasses import replace
from pathlib import Path

from slices import time_in_slices
from turns import BUILD, MEBIBYTE, Workload

BASE = "as given"
SMOLLM2_135M = {
    "model_type": "llama",
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}


def write_config(path: Path, config: dict[str, object]) -> Path:
    path.write_text(json.dumps(config))
    return path


def groups_of(base: Workload, scratch: Path) -> list[dict[str, Workload]]:
    """The variations of a group, and the base, are in memory together."""
    config = json.loads(base.model.read_text())
    positions = "n_positions" if config["model_type"] == "gpt2" else "max_position_embeddings"
    long_model = write_config(scratch / "long.json", config | {positions: 4096})
    settings = {
        "one rank": base.on_one_rank(),
        "one thread": replace(base, ranks=1, threads=1),
        "dropout 0.1": replace(base, dropout=0.1),
        "bf16": replace(base, precision="bf16"),
    }
    shapes = {
        "SmolLM2-135M": replace(base, model=write_config(scratch / "smol.json", SMOLLM2_135M)),
        "LoRA": replace(base, lora_rank=8),
        "4 rows of 256": replace(base, batch_size=4, seq_len=256),
    }
    lengths = {f"length {n}": replace(base, model=long_model, seq_len=n) for n in (400, 2000, 4000)}
    return [settings, shapes, lengths]


def time_group(base: Workload, group: dict[str, Workload], scratch: Path) -> None:
    workloads = {BASE: base} | group
    timings, peak = time_in_slices(list(workloads.values()), scratch)
    print(f"\n{peak}\n{'':16}{'tokens/s':>10}{'ratio':>8}{'of the peak':>13}{'MiB a rank':>12}")
    for (name, workload), timing in zip(workloads.items(), timings, strict=True):
        speed, memory = timing.speed, timing.peak_bytes / MEBIBYTE
        cores = workload.ranks * workload.threads / (base.ranks * base.threads)
        fraction = speed * workload.flops_per_token() / (peak.flops * cores)
        ratio = speed / timings[0].speed
        print(f"{name:16}{speed:10.1f}{ratio:8.3f}{fraction:13.1%}{memory:12.0f}", flush=True)


def planning_seconds(layers: int, scratch: Path) -> float:
    model = write_config(scratch / "deep.json", SMOLLM2_135M | {"num_hidden_layers": layers})
    command = [str(BUILD / "shardline"), "plan", f"--model={model}", "--ranks=64"]
    command += ["--batch-size=256", "--micro-batch=1", "--recompute=non-reentrant"]
    times = []
    for _ in range(5):
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - start)
    return min(times)


def seconds_to_first_step(workload: Workload, scratch: Path) -> float:
    """From the command's start, with the weights in a local folder."""
    maker = replace(workload, steps=1, seq_len=8, lora_rank=0).command("train")
    subprocess.run([*maker, f"--out={scratch / 'made'}"], check=True, capture_output=True)
    command = replace(workload, model=scratch / "made" / "model", steps=1).command("train")
    metrics = scratch / "started" / "metrics.jsonl"
    start = time.time()
    subprocess.run([*command, f"--out={metrics.parent}"], check=True, capture_output=True)
    return metrics.stat().st_mtime - float(json.loads(metrics.read_text())["step_seconds"]) - start


def time_variations(base: Workload, words: list[str], scratch: Path) -> None:
    def wanted(name: str) -> bool:
        return not words or any(word in name for word in words)

    for group in groups_of(base, scratch):
        if chosen := {name: workload for name, workload in group.items() if wanted(name)}:
            time_group(base, chosen, scratch)
    if wanted("planning"):
        few, many = planning_seconds(100, scratch), planning_seconds(1000, scratch)
        print(f"\nPlanning takes {few:.3f} s for 100 layers, and {many:.3f} s for 1,000")
    if wanted("start"):
        print(f"The first step begins after {seconds_to_first_step(base, scratch):.2f} s")
