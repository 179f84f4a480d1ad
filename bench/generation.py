"""Times generation by Shardline, transformers and llama.cpp, in turns, with the same threads.

    bench/run generation [--model NAME] [--precision fp32 bf16] [--threads 2] [--rounds 3]

Tokens are greedy and nothing ends a reply early. A speed counts the new tokens, and its time
includes reading the prompts. llama.cpp needs `llama-bench` on the PATH, the `gguf` package and a
Llama model; it gets the same weights in the same precision, and beside bf16 also in its usual fp16.
Build it for this processor: conda-forge's has no AVX. Run it all on a quiet machine.
"""

import argparse
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from turns import BENCH, BUILD, processor_name

Prompts = list[list[int]]
Figures = dict[str, float]
PROMPT, NEW_TOKENS = 32, 128
CASES = {"1 prompt": [PROMPT], "16 prompts": list(range(PROMPT - 15, PROMPT + 17, 2))}  # lengths
GGUF_TYPES = {"fp32": ["F32"], "bf16": ["BF16", "F16"]}
EARLY, LATE, AROUND = 10, 1000, 9  # a token's time is the median of those AROUND it
COUNTING = "1, 2, 3, 4, 5, 6, 7, 8,"  # a prompt that a model continues without end


def draw(lengths: list[int]) -> Prompts:
    generator = np.random.default_rng(0)
    return [generator.integers(100, 20000, length).tolist() for length in lengths]


def seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def time_cases(generate: Callable[[Prompts, int], object]) -> Figures:
    figures = {}
    for name, lengths in CASES.items():
        generate(draw(lengths), 4)
        figures[name] = len(lengths) * NEW_TOKENS / seconds(generate, draw(lengths), NEW_TOKENS)
    return figures


def time_shardline(arguments: argparse.Namespace) -> Figures:
    import shardline

    options = {"precision": arguments.precision[0], "threads": arguments.threads}
    options |= {"device": arguments.device, "batch_size": 1, "seq_len": LATE, "optimizer": "sgd"}
    with shardline.Trainer(arguments.model, **options) as trainer:

        def generate(prompts: Prompts, count: int) -> object:
            return trainer.generate(prompts, count, temperature=0, end_tokens=[])

        figures = time_cases(generate)
        long = draw([LATE])
        generate(long, 1)
        prefill = seconds(generate, long, 1)
        trainer.evaluate(long)
        figures["prefill"] = len(long[0]) / prefill
        figures["evaluate"] = len(long[0]) / seconds(trainer.evaluate, long)
        figures["parameters"] = trainer.plan["parameters"]
        return figures


def time_tokens(arguments: argparse.Namespace, precision: str) -> Figures:
    """The seconds between tokens, as the command prints them."""
    given = [f"--{each}={getattr(arguments, each)}" for each in ("model", "threads", "device")]
    given += [f"--precision={precision}", f"--prompt={COUNTING}", "--temperature=0"]
    command = [str(BUILD / "shardline"), "generate", *given, f"--max-new-tokens={LATE + AROUND}"]
    times = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as process:
        while process.stdout and process.stdout.read(4096):
            times.append(time.perf_counter())
    if process.returncode != 0 or len(times) < LATE - AROUND:
        raise SystemExit(f"{' '.join(command)} printed only {len(times)} tokens")
    gaps = np.diff(times)
    early, late = gaps[EARLY - AROUND - 1 : EARLY + AROUND], gaps[-2 * AROUND - 1 :]
    return {"early": statistics.median(early), "late": statistics.median(late)}


def load_model(arguments: argparse.Namespace) -> Any:
    import torch
    import transformers

    dtype = torch.float32 if arguments.precision[0] == "fp32" else torch.bfloat16
    return transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)


def time_transformers(arguments: argparse.Namespace) -> Figures:
    import torch

    torch.set_num_threads(arguments.threads)
    model = load_model(arguments).to(arguments.device)
    model.generation_config.eos_token_id = None

    def generate(prompts: Prompts, count: int) -> object:
        longest = max(map(len, prompts))
        ids = torch.tensor([[0] * (longest - len(each)) + each for each in prompts])
        ids = ids.to(arguments.device)
        settings = {"max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        found = model.generate(ids, attention_mask=(ids > 0).long(), **settings).cpu()
        assert found.shape[1] == longest + count
        return found

    return time_cases(generate)


def write_gguf(arguments: argparse.Namespace) -> Figures:
    """llama-bench reads no text, so the file has no tokenizer. It is named for its type."""
    gguf = importlib.import_module("gguf")
    model = load_model(arguments)
    config = model.config
    writer = gguf.GGUFWriter(arguments.gguf, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values = parameter.detach().float().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # its RoPE turns neighbours
            halves = values.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            values = halves.swapaxes(1, 2).reshape(values.shape)
        kind = gguf.GGMLQuantizationType[Path(arguments.gguf).stem if values.ndim == 2 else "F32"]
        stored = gguf.quantize(values, kind)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {}


TURNS = {"Shardline": time_shardline, "transformers": time_transformers, "gguf": write_gguf}


def output_of(command: list[Any], **environment: str) -> Any:
    words = list(map(str, command))
    done = subprocess.run(
        words, capture_output=True, text=True, env=os.environ | environment, check=False
    )
    if done.returncode != 0:
        raise SystemExit(f"{' '.join(words)} failed:\n{done.stdout}{done.stderr}")
    return json.loads(done.stdout)


def take_turn(name: str, arguments: argparse.Namespace, precision: str, *more: object) -> Any:
    """Each has a process of its own, so that no library's threads disturb another's."""
    given = [f"--{each}={getattr(arguments, each)}" for each in ("model", "threads", "device")]
    command = [sys.executable, __file__, *given, "--precision", precision, "--turn", name, *more]
    library = os.environ.get("SHARDLINE_LIBRARY", str(BUILD / "libshardline.so"))
    folders = [str(BENCH.parent / "python"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return output_of(command, SHARDLINE_LIBRARY=library, PYTHONPATH=os.pathsep.join(folders))


def time_llama_cpp(file: Path, threads: int) -> Figures:
    test = ["-p", 0, "-n", 0, "-pg", f"{PROMPT},{NEW_TOKENS}", "-r", 1, "-o", "json"]
    (result,) = output_of(["llama-bench", "-m", file, "-t", threads, *test])
    return {"1 prompt": NEW_TOKENS / (result["avg_ns"] / 1e9)}


def obstacle_to_llama_cpp(arguments: argparse.Namespace) -> str | None:
    from transformers import AutoConfig

    if arguments.device != "cpu":
        return "it is compared on the CPU only"
    if not shutil.which("llama-bench"):
        return "llama-bench is not on the PATH"
    if not importlib.util.find_spec("gguf"):
        return "the gguf package is not installed"
    is_llama = AutoConfig.from_pretrained(arguments.model).model_type == "llama"
    return None if is_llama else "only Llama models are converted for it"


def report(precision: str, turns: dict[str, list[Figures]]) -> None:
    def median(name: str, figure: str) -> float:
        return statistics.median(each[figure] for each in turns[name])

    def cell(name: str, case: str) -> str:
        if case not in turns[name][0]:
            return ""
        speeds = [each[case] for each in turns[name]]
        text = f"{median(name, case):.1f} ({min(speeds):.1f} to {max(speeds):.1f})"
        ratio = median("Shardline", case) / median(name, case)
        return text if name == "Shardline" else f"{text}; Shardline has {ratio:.2f} times that"

    print(f"\n| Tokens/s in {precision}: median (range) | {' | '.join(CASES)} |\n|---|---|---|")
    for name in turns:
        print(f"| {name} | {' | '.join(cell(name, case) for case in CASES)} |")
    report_tokens(precision, turns["Shardline"])


def report_tokens(precision: str, turns: list[Figures]) -> None:
    """Ratios are taken within a round."""
    size = 4 if precision == "fp32" else 2
    rows = {
        "The 10th token, ms": [each["early"] * 1e3 for each in turns],
        "The 1,000th token, ms": [each["late"] * 1e3 for each in turns],
        "Their ratio": [each["late"] / each["early"] for each in turns],
        "A long prompt is read at, tokens/s": [each["prefill"] for each in turns],
        "It is evaluated at, tokens/s": [each["evaluate"] for each in turns],
    }
    if "bytes" in turns[0]:
        rows["These threads read memory at, GB/s"] = [each["bytes"] / 1e9 for each in turns]
        rows["The 10th token reads the weights at, % of that"] = [
            100 * each["parameters"] * size / each["early"] / each["bytes"] for each in turns
        ]
    print(f"\n| One prompt in {precision} | Median (range) |\n|---|---|")
    for name, values in rows.items():
        print(
            f"| {name} | {statistics.median(values):.4g} ({min(values):.4g} to {max(values):.4g}) |"
        )


def compare(arguments: argparse.Namespace, precision: str, files: list[Path]) -> None:
    for file in files:
        take_turn("gguf", arguments, precision, "--gguf", file)
    turns: dict[str, list[Figures]] = defaultdict(list)
    for _ in range(arguments.rounds):
        for name in ("Shardline", "transformers"):
            turns[name].append(take_turn(name, arguments, precision))
        for file in files:
            turns[f"llama.cpp, {file.stem}"].append(time_llama_cpp(file, arguments.threads))
        if arguments.device == "cpu":
            threads = str(arguments.threads)
            turns["Shardline"][-1] |= output_of(
                [BUILD / "bench_peak", "read"], OMP_NUM_THREADS=threads
            )
        turns["Shardline"][-1] |= time_tokens(arguments, precision)  # before the bandwidth drifts
    report(precision, turns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--precision", nargs="+", choices=["fp32", "bf16"], default=["fp32", "bf16"]
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--turn", choices=TURNS, help=argparse.SUPPRESS)
    parser.add_argument("--gguf", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.turn:
        print(json.dumps(TURNS[arguments.turn](arguments)))
        return
    print(f"{processor_name()}\n{arguments.model}, with {arguments.threads} threads")
    if obstacle := obstacle_to_llama_cpp(arguments):
        print(f"llama.cpp is left out: {obstacle}")
    for precision in arguments.precision:
        with tempfile.TemporaryDirectory() as folder:
            kinds = [] if obstacle else GGUF_TYPES[precision]
            compare(arguments, precision, [Path(folder, f"{kind}.gguf") for kind in kinds])


if __name__ == "__main__":
    main()
