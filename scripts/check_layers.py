"""Checks that includes point down the layers: check_layers.py SOURCE_FOLDER."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the top down.
LAYERS = "cli api train data model runtime comm device plan graph format base".split()  # noqa: SIM905

# Lower layers that a layer must know nothing of.
HIDDEN = {
    "cli": {"api"},
    "data": {"model", "runtime", "comm", "device", "plan"},
    "model": {"runtime", "comm", "device", "plan"},
    "comm": {"plan"},
    "device": {"plan"},
}

INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def included_layer(source: Path, file: Path, name: str) -> str:
    """The first folder of the header's path under `source`, found as a compiler would."""
    beside = file.parent / name
    header = beside if beside.exists() else source / name
    return Path(os.path.relpath(header, source)).parts[0]


def violations(source: Path) -> Iterator[str]:
    for file in sorted(source.rglob("*")):
        if file.suffix not in (".c", ".h", ".cpp", ".cu", ".cuh"):
            continue
        layer = file.relative_to(source).parts[0]
        if layer not in LAYERS:
            yield f"{file}: {layer} is not a layer"
            continue
        barred = set(LAYERS[: LAYERS.index(layer)]) | HIDDEN.get(layer, set())
        for number, line in enumerate(file.read_text(encoding="utf-8").splitlines(), 1):
            match = INCLUDE.match(line)
            if match and included_layer(source, file, match[1]) in barred:
                yield f"{file}:{number}: {layer} may not include {match[1]}"


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if not folder.is_dir():
        sys.exit(f"{folder} is not a folder")
    sys.exit("\n".join(violations(folder)) or None)
