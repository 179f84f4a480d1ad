"""Checks the source's layout, as docs/architecture.md gives it: check_layers.py SOURCE_FOLDER."""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

# From the top down.
LAYERS = """cli api job report engine checkpoint options data tokenizer
model runtime comm device plan graph hub format base""".split()  # noqa: SIM905

# Lower folders that a layer must know nothing of.
HIDDEN = {
    "cli": ["api"],
    "api": ["job"],
    "checkpoint": ["runtime", "device"],
    "options": ["runtime", "comm", "device"],
    "data": ["model", "runtime", "comm", "device", "plan"],
    "tokenizer": ["model", "runtime", "comm", "device", "plan", "graph"],
    "model": ["runtime", "comm", "device", "plan"],
    "comm": ["device/cuda", "plan"],
    "device": ["plan"],
}

# Only the front doors, and the table that they parse with, know which command is running.
KNOW_THE_COMMAND = ["cli", "api", "options"]
MOST_C_FILES = 25

INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')
COMMAND = re.compile(r"\bCOMMAND_[A-Z]|options(->|\.)command\b")


def included_path(source: Path, file: Path, name: str) -> Path:
    """The header's path under `source`, found as a compiler would."""
    beside = file.parent / name
    return Path(os.path.relpath(beside if beside.exists() else source / name, source))


def file_violations(source: Path, file: Path) -> Iterator[str]:
    layer = file.relative_to(source).parts[0]
    if layer not in LAYERS:
        yield f"{file}: {layer} is not a layer"
        return
    if file.name.endswith("_parts.h"):
        yield f"{file}: split a header by job, and name each part for its job"
    barred = LAYERS[: LAYERS.index(layer)] + HIDDEN.get(layer, [])
    for number, line in enumerate(file.read_text(encoding="utf-8").splitlines(), 1):
        match = INCLUDE.match(line)
        if match and any(map(included_path(source, file, match[1]).is_relative_to, barred)):
            yield f"{file}:{number}: {layer} may not include {match[1]}"
        if layer not in KNOW_THE_COMMAND and COMMAND.search(line):
            yield f"{file}:{number}: {layer} may not ask which command is running"


def violations(source: Path) -> Iterator[str]:
    for file in sorted(source.rglob("*")):
        if file.suffix in (".c", ".h", ".cpp", ".cu", ".cuh"):
            yield from file_violations(source, file)
    for folder, count in Counter(file.parent for file in source.rglob("*.c")).items():
        if count > MOST_C_FILES:
            yield f"{folder}: {count} .c files are more than {MOST_C_FILES}; split it by job"


if __name__ == "__main__":
    root = Path(sys.argv[1])
    if not root.is_dir():
        sys.exit(f"{root} is not a folder")
    sys.exit("\n".join(violations(root)) or None)
