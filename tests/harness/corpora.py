"""Documents, and the files of every format that hold them."""

import csv
import gzip
import json
import random

import pyarrow.parquet

from harness.examples import write_rows

WORDS = [
    "the",
    "of",
    "stream",
    "naïve",
    "日本語",
    "1984",
    '"quoted"',
    "a,b",
    "\\n",
    "\n",
    "\t",
    "🙂",
]


def documents(count, words, seed=0):
    """Texts of up to that many words, no two alike."""
    dice = random.Random(seed)
    return [
        f"{number} " + " ".join(dice.choices(WORDS, k=dice.randint(1, words)))
        for number in range(count)
    ]


def write_files(folder, texts):
    folder.mkdir()
    for number, text in enumerate(texts):
        (folder / f"{number:05}.txt").write_bytes(text.encode())
    return folder


def write_corpus(path, texts, field="text"):
    """The name's ending gives the format."""
    rows = [{"id": number, field: text} for number, text in enumerate(texts)]
    kind = path.name.partition(".")[2]
    if kind in ("parquet", "arrow"):
        table = pyarrow.Table.from_pylist(rows)
        opener = pyarrow.parquet.ParquetWriter if kind == "parquet" else pyarrow.ipc.new_file
        with opener(path, table.schema) as tables:
            tables.write_table(table)
    elif kind in ("csv", "tsv"):
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, ["id", field], delimiter="," if kind == "csv" else "\t")
            writer.writeheader()
            writer.writerows(rows)
    elif kind == "json":
        path.write_text(json.dumps(rows, indent=1, ensure_ascii=False), encoding="utf-8")
    else:
        write_rows(path, rows)
    if kind.endswith(".gz"):
        path.write_bytes(gzip.compress(path.read_bytes(), 1))
    if kind.endswith(".zst"):
        path.write_bytes(pyarrow.compress(path.read_bytes(), "zstd", asbytes=True))
    return path
