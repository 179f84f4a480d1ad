"""Files of examples, and a model to read them with that needs no PyTorch."""

import json

from harness.files import write_json
from harness.runs import CONFIG

END = 256  # of the bytes tokenizer


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def byte_model(folder):
    """Options for a tiny random GPT-2 of 64 positions, which reads bytes."""
    return {"model": write_json(folder / "tiny.json", CONFIG), "tokenizer": "bytes"}
