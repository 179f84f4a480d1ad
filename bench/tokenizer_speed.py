"""Compares Shardline's token ids and CPU time with the `tokenizers` library's, for each family.

    ninja -C build print_tokens && python bench/tokenizer_speed.py [--threads N]

Shardline's time is that of a whole process: it loads the tokenizer, fills the token cache and
prints the ids. The library's is that of encoding alone, on the text in a batch of short pieces.
"""

import argparse
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from harness.programs import tool
from harness.tokenizer_kinds import END, FAMILIES, random_text, real_text

PUBLISHED = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
PIECE = 2000  # characters


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def compare(family: str, text: str, threads: int, folder: Path) -> bool:
    if family in PUBLISHED:
        path = hf_hub_download(PUBLISHED[family], "tokenizer.json")
    else:
        sample = text[:500_000] + random_text(0, 5000)
        path = str(FAMILIES[family](folder, text=sample, size=8000))
    (folder / "text.txt").write_bytes(text.encode())
    start = children_seconds()
    result = tool(
        "print_tokens", path, END, 1 << 20, threads, folder / "cache", folder / "text.txt"
    )
    ours = children_seconds() - start

    library = Tokenizer.from_file(path)
    pieces = [text[at : at + PIECE] for at in range(0, len(text), PIECE)]
    start = time.process_time()
    library.encode_batch_fast(pieces, add_special_tokens=False)
    theirs = time.process_time() - start

    expected = library.encode_batch_fast([text], add_special_tokens=False)[0].ids
    same: bool = [int(word) for word in result.stdout.split()[:-1]] == expected
    verdict = "equal" if same else "DIFFERENT"
    print(
        f"| {family} | {len(expected):,} | {verdict} | {ours:.2f} s | {theirs:.2f} s |", flush=True
    )
    return same


def main() -> int:
    parser = argparse.ArgumentParser(description="Compares tokenizers' ids and CPU time.")
    parser.add_argument("--threads", type=int, default=2)
    threads = parser.parse_args().threads
    os.environ["RAYON_NUM_THREADS"] = str(threads)
    text = real_text(4_700_000) + random_text(1, 180_000)
    print(f"{len(text.encode()) / 1e6:.1f} MB on {threads} threads\n")
    print("| Family | Tokens | Ids | Shardline | `tokenizers` |\n|---|---|---|---|---|")
    verdicts = []
    for family in FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            verdicts.append(compare(family, text, threads, Path(folder)))
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
