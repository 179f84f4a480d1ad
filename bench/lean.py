"""What QLoRA, state in bf16 and shared frozen weights save, and what they cost.

    bench/run lean [--data TEXT] large speed state cards disk

`large` needs 27 GB in TMPDIR, `state` a text of about 11 MB, and `disk` the Hub.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optimizers
from slices import time_in_slices
from turns import BUILD, Workload

GIB = 2**30
QLORA = ["--lora-rank=16", "--lora-targets=all-linear", "--quantize=nf4"]


def llama(layers: int, width: int, hidden: int, kv_heads: int, vocabulary: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_attention_heads": width // 128,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 131072,
    }


LLAMA_7B = llama(32, 4096, 11008, 32, 32000)
LLAMA_70B = llama(80, 8192, 28672, 8, 128256)
LLAMA_1B = llama(16, 2048, 8192, 4, 32000)


def write_config(folder: Path, config: dict[str, Any]) -> Path:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


def write_model(folder: Path, config: dict[str, Any]) -> Path:
    """In bf16, a file for each block. The blocks have the same random weights."""
    import torch
    import transformers
    from safetensors.torch import save_file

    write_config(folder, config)
    models: Any = transformers.AutoModelForCausalLM
    shape = transformers.AutoConfig.from_pretrained(folder, num_hidden_layers=1)
    weights = models.from_config(shape, dtype=torch.bfloat16).state_dict()
    files = {
        "rest.safetensors": {name: each for name, each in weights.items() if ".0." not in name}
    }
    for layer in range(config["num_hidden_layers"]):
        files[f"block-{layer}.safetensors"] = {
            name.replace(".0.", f".{layer}."): each
            for name, each in weights.items()
            if ".0." in name
        }
    for file, tensors in files.items():
        save_file(tensors, folder / file)
    index = {"weight_map": {name: file for file, tensors in files.items() for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def plan(*options: str) -> Any:
    """None if nothing fits."""
    done = subprocess.run([BUILD / "shardline", "plan", "--json", *options], capture_output=True)
    return json.loads(done.stdout) if done.returncode == 0 else None


def train(out: Path, *options: str) -> list[Any]:
    subprocess.run(
        [BUILD / "shardline", "train", f"--out={out}", *options],
        check=True,
        stdout=subprocess.DEVNULL,
    )
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def measure(scratch: Path, *options: str) -> tuple[list[float], int, int]:
    """Gives the speeds of the steps after the first, and the planned and the measured peak."""
    options = (*options, "--data=random", "--batch-size=1", "--offload=none", "--save-every=0")
    with tempfile.TemporaryDirectory(dir=scratch) as out:
        records = train(Path(out), *options)
    speeds = [record["tokens_per_second"] for record in records[1:]]
    return speeds, plan(*options)["memory_bytes"], records[-1]["peak_rss_bytes"]


def show(name: str, speeds: list[float], planned: int, peak: int) -> None:
    print(
        f"| {name} | {statistics.median(speeds):.1f} | {planned / GIB:.3f} | {peak / GIB:.3f} "
        f"| {peak / planned - 1:+.1%} |",
        flush=True,
    )


HEADER = "| Job | Tokens/s | Planned GiB | Peak GiB | Difference |\n" + "|---" * 5 + "|"


def large(scratch: Path) -> None:
    job = [f"--model={write_model(scratch / 'model', LLAMA_7B)}", *QLORA, "--merge=off"]
    job += ["--seq-len=256", "--steps=2", "--memory-limit=6GiB"]
    print(HEADER)
    for precision in ("bf16", "fp32"):
        show(f"7B, {precision}", *measure(scratch, *job, f"--precision={precision}"))


@dataclass(frozen=True)
class Tuning(Workload):
    quantize: str
    lora_targets: str = "all-linear"
    merge: str = "off"


def speed(scratch: Path) -> None:
    """The two share the machine in short slices, as its speed drifts."""
    model, cores = write_model(scratch / "model", LLAMA_1B), len(os.sched_getaffinity(0))
    print(HEADER)
    for precision in ("bf16", "fp32"):
        jobs = [
            Tuning(model, 512, 1, 5, 0, "none", 1, cores, "cpu", precision, 16, quantize)
            for quantize in ("none", "nf4")
        ]
        for job, timing in zip(jobs, time_in_slices([*jobs], scratch)[0], strict=True):
            name = f"1B, {precision}, --quantize {job.quantize}"
            show(name, [timing.speed], job.plan()["memory_bytes"], timing.peak_bytes)


def state(scratch: Path, text: Path) -> None:
    """The fine-tunes start from weights that are exact in bf16, so that both begin alike."""
    optimizers.prepare(text, scratch)
    job = [f"--data={scratch / 'train.npy'}", f"--eval-data={scratch / 'eval.npy'}", "--steps=300"]
    job += ["--batch-size=32", "--seq-len=128", "--precision=bf16", "--save-every=0"]
    jobs = {
        "from scratch": [f"--model={scratch / 'config.json'}", "--lr=3e-3", "--warmup-steps=30"],
        "then at 1e-5": [
            f"--model={scratch / 'from scratch fp32' / 'model'}",
            "--lr=1e-5",
            "--seed=1",
            "--schedule=constant",
        ],
    }
    print("| Run | State | Eval loss before | After |\n" + "|---" * 4 + "|")
    for name, options in jobs.items():
        for precision in ("fp32", "bf16"):
            more = [f"--state-precision={precision}", "--export-precision=bf16"]
            records = train(scratch / f"{name} {precision}", *job, *options, *more)
            before, after = records[0]["initial_eval_loss"], records[-1]["eval_loss"]
            print(f"| {name} | {precision} | {before:.4f} | {after:.4f} |", flush=True)
    config = write_config(scratch / "wide", LLAMA_1B)
    job = [f"--model={config}", "--seq-len=512", "--steps=3", "--precision=bf16"]
    print("\n" + HEADER)
    for precision in ("fp32", "bf16"):
        show(
            f"1B in full, state in {precision}",
            *measure(scratch, *job, f"--state-precision={precision}"),
        )


def longest_row(*options: str) -> tuple[int, Any]:
    """A multiple of 1,024 tokens, with its plan."""
    fits, too_long, best = 0, 129, None
    while too_long - fits > 1:
        middle = (fits + too_long) // 2
        found = plan(*options, f"--seq-len={middle * 1024}")
        fits, too_long, best = (middle, too_long, found) if found else (fits, middle, best)
    return fits * 1024, best


def cards(scratch: Path) -> None:
    job = [f"--model={write_config(scratch / '70b', LLAMA_70B)}", *QLORA, "--save-every=0"]
    print(
        "| Cards | Offload | Group | Longest row | GPU GiB | Host GiB, in all |\n"
        + "|---" * 6
        + "|"
    )
    for card, gibibytes, ranks in (("h100", 80, 1), ("rtx4090", 24, 2)):
        setting = [f"--gpu={card}", f"--ranks={ranks}", f"--batch-size={ranks}"]
        setting.append(f"--memory-limit={int(0.95 * gibibytes * 1024)}MiB")
        for offload, group in (("none", 0), ("none", 9), ("params", 0), ("params", 9), ("all", 0)):
            length, found = longest_row(
                *job, *setting, f"--offload={offload}", f"--recompute-group={group}"
            )
            memory = (
                [found["memory_bytes"], ranks * found["host_memory_bytes"]] if found else [0, 0]
            )
            cells = [
                f"{ranks} {card}",
                offload,
                group,
                length,
                *(f"{each / GIB:.1f}" for each in memory),
            ]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


def disk(scratch: Path) -> None:
    out = scratch / "run"
    job = ["--model=HuggingFaceTB/SmolLM2-135M-Instruct", "--data=random", "--lora-rank=8"]
    train(out, *job, "--steps=2", "--save-every=1", "--seq-len=64", "--batch-size=1")
    model = (out / "model" / "model.safetensors").stat().st_size
    seen: set[int] = set()
    for folder in sorted(out.glob("checkpoints/step-*")):
        files = {facts.st_ino: facts for facts in map(Path.stat, folder.iterdir())}
        added = sum(512 * files[inode].st_blocks for inode in files.keys() - seen)
        seen |= files.keys()
        print(f"{folder.name} adds {added / 1e6:.1f} MB, {added / model:.1%} of the model")


def main() -> None:
    parts = {"large": large, "speed": speed, "cards": cards, "disk": disk}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=[*parts, "state"])
    parser.add_argument("--data", type=Path, help="a text file, for `state`")
    arguments = parser.parse_args()
    if "state" in arguments.parts and not arguments.data:
        parser.error("`state` needs --data")
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            if part == "state":
                state(Path(scratch), arguments.data)
            else:
                parts[part](Path(scratch))
        print()


if __name__ == "__main__":
    main()
