"""Times `--stream on` beside the `tokenizers` library, and on a corpus of two sizes.

    ./run --version && python bench/corpus.py TEXT [--megabytes 100 1000] [--threads N]

TEXT is a file of real text, which may be gzipped, such as /usr/share/dictd/gcide.dict.dz from
Debian's dict-gcide. It is cut into rows of JSON Lines. The comparison reads those once. The two
corpora repeat them, which flatters a cache of words, so their speed is not to be compared.

Shardline's time is that of a whole process, from the file to the token cache. The library's is that
of encode_batch_fast alone. The files go in TMPDIR, which needs twice the larger size.
"""

import argparse
import gzip
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from turns import BUILD, MEBIBYTE

TOKENIZERS = {"GPT-2": "openai-community/gpt2", "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
END = "<|endoftext|>"
ROW = 4000  # characters
BATCH = 1000  # rows, as in datasets' map

# So small that a run's time and memory are those of starting it.
MODEL = {"model_type": "gpt2", "n_layer": 1, "n_embd": 16, "n_head": 1, "n_positions": 64}

# A child's peak memory starts from its parent's size, so a small process starts the command.
MEASURE = """
import os, sys, time
start = time.monotonic()
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(time.monotonic() - start, usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass
class Cost:
    seconds: float = 0
    cpu_seconds: float = 0
    peak_bytes: float = 0

    def times(self) -> str:
        return f"{self.seconds:.2f} s | {self.cpu_seconds:.2f} s"


def read_texts(path: Path) -> list[str]:
    stored = path.read_bytes()
    text = (gzip.decompress(stored) if stored[:2] == b"\x1f\x8b" else stored).decode(
        errors="ignore"
    )
    return [text[at : at + ROW] for at in range(0, len(text), ROW)]


def write_rows(path: Path, texts: list[str], size: int | None = None) -> None:
    """Writes the texts once, or over and over up to the size."""
    lines = [
        (json.dumps({"url": f"https://example.com/{number}", "text": text}) + "\n").encode()
        for number, text in enumerate(texts)
    ]
    with path.open("wb") as file:
        for line in itertools.cycle(lines) if size else lines:
            if size and file.tell() >= size:
                break
            file.write(line)


def shardline(folder: Path, tokenizer: str, command: str, *words: str) -> Cost:
    options = [
        f"--model={folder / 'config.json'}",
        f"--data={folder / 'rows.jsonl'}",
        "--stream=on",
    ]
    options += [f"--tokenizer={tokenizer}", f"--end-token={END}", *words]
    done = subprocess.run(
        [sys.executable, "-S", "-c", MEASURE, str(BUILD / "shardline"), command, *options],
        env=os.environ | {"XDG_CACHE_HOME": str(folder / "cache")},
        capture_output=True,
        text=True,
    )
    if done.returncode != 0:
        sys.exit(done.stderr)
    return Cost(*map(float, done.stdout.splitlines()[-1].split()))


def tokenize(folder: Path, tokenizer: str) -> Cost:
    shutil.rmtree(folder / "cache", ignore_errors=True)
    return shardline(folder, tokenizer, "tokenize", "--show=0")


def compare(folder: Path, name: str, tokenizer: str, texts: list[str]) -> bool:
    ours, theirs = tokenize(folder, tokenizer), Cost()
    library = Tokenizer.from_file(tokenizer)
    end, batches = library.token_to_id(END), []
    for first in range(0, len(texts), BATCH):
        start, cpu_start = time.monotonic(), time.process_time()
        encoded = library.encode_batch_fast(texts[first : first + BATCH])
        theirs.seconds += time.monotonic() - start
        theirs.cpu_seconds += time.process_time() - cpu_start
        batches.append(np.array([token for text in encoded for token in (*text.ids, end)]))
    expected = np.concatenate(batches)
    same = np.array_equal(np.load(next((folder / "cache").rglob("*.npy"))), expected)
    verdict = "equal" if same else "DIFFERENT"
    print(f"| {name} | {len(expected):,} | {verdict} | {ours.times()} | {theirs.times()} |")
    return same


def scale(folder: Path, tokenizer: str, texts: list[str], megabytes: int) -> None:
    write_rows(folder / "rows.jsonl", texts, megabytes * 10**6)
    run = ["--steps=1", "--batch-size=1", "--device=cpu", f"--out={folder / 'run'}", "--overwrite"]
    costs = {"tokenize": tokenize(folder, tokenizer)}
    shutil.rmtree(folder / "cache")
    for task in ("train one step", "the same, from the cache"):
        costs[task] = shardline(folder, tokenizer, "train", *run)
    for task, cost in costs.items():
        print(
            f"| {megabytes:,} MB | {task} | {cost.times()} | {cost.peak_bytes / MEBIBYTE:.0f} MiB |"
        )


def main() -> int:
    parser = argparse.ArgumentParser(description="Times the tokenizing of a corpus of rows.")
    parser.add_argument("text", type=Path)
    parser.add_argument("--megabytes", type=int, nargs="*", default=[100, 1000])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    os.environ["RAYON_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = str(arguments.threads)
    paths = {name: hf_hub_download(hub, "tokenizer.json") for name, hub in TOKENIZERS.items()}
    texts = read_texts(arguments.text)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "config.json").write_text(json.dumps(MODEL))
        write_rows(folder / "rows.jsonl", texts)
        size = sum(len(text.encode()) for text in texts)
        print(f"{size / 1e6:.1f} MB of text, read once, on {arguments.threads} threads\n")
        print(
            "| Tokenizer | Tokens | Ids | Shardline | its CPU time | `tokenizers` | its CPU time |"
        )
        print("|---" * 7 + "|")
        verdicts = [compare(folder, name, path, texts) for name, path in paths.items()]
        print("\nThat text repeated, with GPT-2's tokenizer\n")
        print("| Corpus | Task | Time | CPU time | Peak memory |\n" + "|---" * 5 + "|", flush=True)
        for megabytes in arguments.megabytes:
            scale(folder, paths["GPT-2"], texts, megabytes)
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
