"""Gathers and reduces flat tensors among the ranks that shard them.

A tensor is cut into one chunk a rank, and the last chunks may be short or empty. A transfer is a
generator, which pauses where it could run in the background, and returns its result.
"""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as distributed
from torch import Tensor

CPU = torch.device("cpu")

T = TypeVar("T")
Transfer = Generator[None, None, T]


def finish(transfer: Transfer[T]) -> T:
    try:
        while True:
            next(transfer)
    except StopIteration as end:
        result: T = end.value
        return result


class Link(Protocol):
    rank: int
    size: int
    overlaps: bool  # whether transfers run beside computing, so that prefetching helps

    def gather(
        self, shards: Sequence[Tensor], chunks: Sequence[int], dtype: torch.dtype
    ) -> Transfer[list[Tensor]]:
        """Each tensor whole and in `dtype`, padded to `size` chunks, in a storage of its own."""

    def reduce(
        self, terms: list[Tensor | None], chunks: Sequence[int], dtype: torch.dtype
    ) -> Transfer[Tensor]:
        """This rank's chunks of the sums, end to end. None is zeros. It empties `terms`."""


class Uploader:
    """Brings offloaded shards to a GPU on a stream of its own."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextlib.contextmanager
    def copying(self, targets: list[Tensor], shards: Sequence[Tensor]) -> Iterator[Any]:
        """Work that is started inside runs after the copies. Gives any event to wait for.

        Targets belong to the computing stream, which must wait before it lets go of them.
        """
        if self.stream is None or shards[0].is_cuda:
            torch._foreach_copy_(targets, shards)
            yield None
            return
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.stream):
            for target, shard in zip(targets, shards, strict=True):
                target.copy_(shard.to(self.device, non_blocking=True))
            yield self.stream.record_event()


def concatenate(terms: list[Tensor | None], chunks: Sequence[int], out: Tensor) -> None:
    """Row r of `out` gets chunk r of each term."""
    ranks = len(out)
    dtypes = {term.dtype for term in terms if term is not None}
    common = dtypes.pop() if len(dtypes) == 1 else out.dtype
    padded = []
    for term, chunk in zip(terms, chunks, strict=True):
        if term is None:
            term = out.new_zeros(ranks * chunk, dtype=common)
        elif len(term) < ranks * chunk:
            term = torch.nn.functional.pad(term, (0, ranks * chunk - len(term)))
        padded.append(term.to(common))
    terms.clear()
    torch._chunk_cat(padded, 0, ranks, out=out)


class Alone:
    rank, size, overlaps = 0, 1, False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.uploader = Uploader(device)

    def gather(
        self, shards: Sequence[Tensor], chunks: Sequence[int], dtype: torch.dtype
    ) -> Transfer[list[Tensor]]:
        if all(shard.device == self.device and shard.dtype == dtype for shard in shards):
            return list(shards)
        wholes = [torch.empty(chunk, dtype=dtype, device=self.device) for chunk in chunks]
        with self.uploader.copying(wholes, shards) as uploaded:
            pass
        yield
        if uploaded:
            uploaded.synchronize()
        return wholes

    def reduce(
        self, terms: list[Tensor | None], chunks: Sequence[int], dtype: torch.dtype
    ) -> Transfer[Tensor]:
        out = torch.empty(1, sum(chunks), dtype=dtype, device=self.device)
        concatenate(terms, chunks, out)
        yield from ()
        return out[0]


class GroupLink:
    """One collective a transfer, through a process group."""

    overlaps = True

    def __init__(self, group: Any, device: torch.device) -> None:
        self.group, self.device = group, device
        self.rank: int = distributed.get_rank(group)
        self.size: int = distributed.get_world_size(group)
        self.uploader = Uploader(device)

    def gather(
        self, shards: Sequence[Tensor], chunks: Sequence[int], dtype: torch.dtype
    ) -> Transfer[list[Tensor]]:
        rows = torch.empty(self.size, sum(chunks), dtype=dtype, device=self.device)
        own = rows[self.rank]
        targets = [
            chunk[: len(shard)] for chunk, shard in zip(own.split(chunks), shards, strict=True)
        ]
        with self.uploader.copying(targets, shards) as uploaded:
            output, own = rows.view(-1).view(torch.uint8), own.view(torch.uint8)
            work = self.group._allgather_base(output, own)
        yield
        if uploaded:
            uploaded.synchronize()  # the optimizer may then change the shards
        work.wait()
        wholes = [rows.new_empty(self.size, chunk) for chunk in chunks]
        torch.split_with_sizes_copy(rows, chunks, 1, out=wholes)
        return [whole.view(-1) for whole in wholes]

    def reduce(
        self, terms: list[Tensor | None], chunks: Sequence[int], dtype: torch.dtype
    ) -> Transfer[Tensor]:
        rows = torch.empty(self.size, sum(chunks), dtype=dtype, device=self.device)
        concatenate(terms, chunks, rows)
        out = torch.empty_like(rows[0])
        work = self.group._reduce_scatter_base(out, rows.view(-1))
        yield
        work.wait()
        return out
