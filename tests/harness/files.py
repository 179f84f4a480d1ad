"""Reads, writes and damages files."""

import json
import os
from pathlib import Path


def contents(folder, pattern="**/*"):
    files = (path for path in Path(folder).glob(pattern) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def read_json(path):
    return json.loads(path.read_text())


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))
    return path


def edit_json(path, **fields):
    write_json(path, read_json(path) | fields)


def flip_a_bit(path, at=None):
    """Changes the byte at that offset, or the one in the middle."""
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 1
    path.write_bytes(data)


def cut_off(path, count=1):
    os.truncate(path, path.stat().st_size - count)


def rewrite_keeping_size_and_time(path, change):
    before = path.stat()
    with path.open("r+b") as file:
        data = change(file.read())
        file.seek(0)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
