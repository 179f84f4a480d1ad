"""Streams a Parquet or Arrow file as JSON Lines, one for each row.

A Parquet file is read a few pages at a time, however large its row groups are. An Arrow file is
read a record batch at a time.
"""

import errno
import json
import os
import stat
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardline._errors import InputError, RunError
from shardline._helper.columns import read_values
from shardline._helper.fields import plain_name

PAYLOAD_BYTES = 1 << 20
BUFFER_BYTES = 1 << 16  # for each column
MOST_ROWS = 256  # at a time; a dictionary's rows are far larger than the file says
MOST_CLASSES = 10_000  # as in the command
ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False)
# How files that are often taken for tables begin.
OTHER_STARTS = {
    b"version https://git-lfs": "is a Git LFS pointer, and not the data; run `git lfs pull`",
    b"PARE": "is encrypted; write a copy without encryption",
    b"FEA1": "is of Feather version 1; write it again with a newer pyarrow",
    b"\x1f\x8b": "is compressed with gzip; decompress it first",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd; decompress it first",
    b"PK\x03\x04": "is a zip archive; unpack it first",
    b"{": "seems to be JSON; give it a name that ends with .jsonl, or give --data-format",
    b"<": "seems to be a web page; download the file itself",
}

Batches = Iterator[tuple[Any, float]]  # each with the fraction of the file that ends with it


def rows_at_a_time(rows: int, size: int) -> int:
    return max(1, min(MOST_ROWS, rows * PAYLOAD_BYTES // max(size, 1)))


def find_classes(schema: Any) -> dict[str, list[str]]:
    """The names that `datasets` keeps for the numbers in each column that is a ClassLabel."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            column: [str(name).replace("\0", " ") for name in feature["names"][:MOST_CLASSES]]
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return {}  # the numbers will do


class Table:
    def __init__(self, path: str, kind: str, ignored: frozenset[str]) -> None:
        self.kind, self.ignored = kind.capitalize(), ignored
        self.done, self.rows = 0.0, 0
        self.classes: dict[str, list[str]] = {}
        try:
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise InputError(f"{self.kind} is read only from a regular file; save it as one")
            self.file = pa.OSFile(os.fsencode(path))
            self.lines = self.write_lines(self.open_batches())
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise self.explain(error) from None

    def close(self) -> None:
        self.file.close()

    def explain(self, error: Exception) -> Exception:
        if isinstance(error, MemoryError):
            return RunError("a batch of the file does not fit in memory, or its size is damaged")
        if number := getattr(error, "errno", None):
            theirs = number in (errno.ENOENT, errno.EACCES, errno.ENOTDIR, errno.ELOOP)
            problem = f"cannot read the file: {os.strerror(number)}"
            return InputError(problem) if theirs else RunError(problem)
        reason = "".join(letter if letter.isprintable() else " " for letter in str(error))[:200]
        if "crypt" in reason.lower():
            return InputError("the file is encrypted; write a copy without encryption")
        if isinstance(error, pa.ArrowNotImplementedError):
            return InputError(f"pyarrow {pa.__version__} cannot read the file ({reason})")
        return self.damaged(reason)

    def damaged(self, reason: str) -> InputError:
        where = f" after row {self.rows}" if self.rows else ""
        return InputError(
            f"the {self.kind} file is damaged or cut off{where} ({reason.strip()}); download or "
            "write it again"
        )

    def open_batches(self) -> Batches:
        """The file's first bytes decide, since .arrow names two formats."""
        start = self.file.read(32)
        self.file.seek(0)
        if start.startswith(b"PAR1"):
            self.kind = "Parquet"
            return self.read_parquet(self.open_parquet())
        if start.startswith(b"ARROW1"):
            self.kind = "Arrow"
            return self.read_arrow_file(self.open_arrow(pa.ipc.open_file))
        if start.startswith(b"\xff\xff\xff\xff"):
            self.kind = "Arrow"
            return self.read_arrow_stream(self.open_arrow(pa.ipc.open_stream))
        known = (problem for magic, problem in OTHER_STARTS.items() if start.startswith(magic))
        other = f"does not begin as {self.kind} files do" if start else "is empty"
        raise InputError(f"the file {next(known, other)}")

    def wanted(self, names: list[str]) -> list[int]:
        return [at for at, name in enumerate(names) if plain_name(name) not in self.ignored]

    def open_parquet(self) -> Any:
        parquet = pq.ParquetFile(
            self.file, pre_buffer=False, buffer_size=BUFFER_BYTES, page_checksum_verification=True
        )
        self.classes = find_classes(parquet.schema_arrow)
        return parquet

    def read_parquet(self, parquet: Any) -> Batches:
        names, metadata = parquet.schema_arrow.names, parquet.metadata
        columns = list(dict.fromkeys(names[at] for at in self.wanted(names)))
        total = sum(metadata.row_group(at).num_rows for at in range(metadata.num_row_groups))
        rows = 0
        for index in range(metadata.num_row_groups):
            group = metadata.row_group(index)
            end = rows + group.num_rows
            count = rows_at_a_time(group.num_rows, group.total_byte_size)
            for batch in parquet.iter_batches(count, [index], columns, use_threads=False):
                rows += batch.num_rows
                yield batch, min(rows / max(total, 1), 1.0)
            if rows != end:
                raise self.damaged("a row group has other rows than the footer says")

    def open_arrow(self, opener: Any) -> Any:
        schema = opener(self.file).schema
        wanted, self.classes = self.wanted(schema.names), find_classes(schema)
        self.file.seek(0)
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=wanted)
        return opener(self.file, options=options)

    def slices(self, batch: Any, done: float) -> Batches:
        batch.validate(full=True)  # the reader trusts the file's offsets
        count, before = rows_at_a_time(batch.num_rows, batch.get_total_buffer_size()), self.done
        for first in range(0, batch.num_rows, count):
            part = min((first + count) / batch.num_rows, 1.0)
            yield batch.slice(first, count), before + (done - before) * part

    def read_arrow_file(self, reader: Any) -> Batches:
        for index in range(count := reader.num_record_batches):
            yield from self.slices(reader.get_batch(index), (index + 1) / count)

    def read_arrow_stream(self, reader: Any) -> Batches:
        size = self.file.size()
        for batch in reader:
            yield from self.slices(batch, self.file.tell() / size)
        if self.file.tell() < size:
            raise self.damaged("more follows the end of its stream")
        # pyarrow takes a file that is cut between two batches for a whole one.
        if self.file.read_at(8, size - 8) != b"\xff\xff\xff\xff\0\0\0\0":
            raise self.damaged("its stream has no end marker")

    def write_lines(self, batches: Batches) -> Iterator[bytes]:
        for batch, done in batches:
            names = batch.schema.names
            columns = []
            for at in self.wanted(names):
                key = ENCODER.encode(names[at]) + ":"
                values = read_values(batch.column(at), top=True)
                columns.append([key + ENCODER.encode(value) for value in values])
            self.done = done
            for cells in zip(*columns, strict=True) if columns else [()] * batch.num_rows:
                self.rows += 1
                # What is not Unicode becomes half of a \u pair, which is refused where it is used.
                yield ("{" + ",".join(cells) + "}\n").encode(errors="backslashreplace")

    def read(self) -> bytes:
        """The next lines; none at the end."""
        payload = bytearray()
        try:
            for line in self.lines:
                payload += line
                if len(payload) >= PAYLOAD_BYTES:
                    return bytes(payload)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise self.explain(error) from None
        self.done = 1.0
        return bytes(payload)
