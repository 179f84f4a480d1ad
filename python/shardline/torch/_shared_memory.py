"""Gathers and reduces between the CPU ranks of one host, through a small window of shared memory.

In each round every rank writes its row of the window, all meet, and each reads the others' rows.
Rounds alternate between two windows, so one meeting a round is enough. Ranks meet over Unix
sockets, which also tell at once if one of them has gone.
"""

import ctypes
import mmap
import os
import secrets
import socket
import struct
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as distributed
from torch import Tensor

from shardline.torch._links import CPU, Transfer

ROW_BYTES = 2 * 2**20  # few meetings, and a round still fits the last-level cache
ALWAYS_MAPPED_BYTES = 32 * 2**20  # glibc maps every block of this size afresh
MADV_HUGEPAGE = 14
LIBC = ctypes.CDLL(None)


def allocate(elements: int, dtype: torch.dtype) -> Tensor:
    """Asks for huge pages, since faulting in a fresh block's small pages is slower than a copy."""
    tensor = torch.empty(elements, dtype=dtype, device=CPU)
    if tensor.nbytes >= ALWAYS_MAPPED_BYTES:
        start = ctypes.c_void_p(tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE)
        LIBC.madvise(start, ctypes.c_size_t(tensor.nbytes), MADV_HUGEPAGE)
    return tensor


class Piece(NamedTuple):
    """The part of one tensor's chunks that a round moves."""

    tensor: int
    in_chunk: slice
    in_window: slice


def rounds(chunks: Sequence[int], width: int) -> Iterator[list[Piece]]:
    pieces: list[Piece] = []
    used = 0
    for tensor, chunk in enumerate(chunks):
        start = 0
        while start < chunk:
            count = min(chunk - start, width - used)
            pieces.append(Piece(tensor, slice(start, start + count), slice(used, used + count)))
            start, used = start + count, used + count
            if used == width:
                yield pieces
                pieces, used = [], 0
    if pieces:
        yield pieces


class HostLink:
    overlaps = False

    def __init__(self, rank: int, size: int, peers: list[socket.socket], memory: int) -> None:
        """Rank 0's peers are all other ranks, and theirs is rank 0."""
        self.rank, self.size, self.peers = rank, size, peers
        mapped = torch.frombuffer(mmap.mmap(memory, 0), dtype=torch.uint8)
        self.windows = list(mapped.view(2, size, -1))

    def next_window(self, dtype: torch.dtype) -> Tensor:
        self.windows.reverse()
        return self.windows[0].view(dtype)

    def meet(self) -> None:
        if self.rank > 0:
            self.peers[0].sendall(b".")
        for peer in self.peers:
            if not peer.recv(1):
                raise ConnectionResetError("a rank on this host has closed its connection")
        if self.rank == 0:
            for peer in self.peers:
                peer.sendall(b".")

    def gather(
        self, shards: Sequence[Tensor], chunks: Sequence[int], dtype: torch.dtype
    ) -> Transfer[list[Tensor]]:
        wholes = [allocate(self.size * chunk, dtype).view(self.size, chunk) for chunk in chunks]
        for pieces in rounds(chunks, ROW_BYTES // dtype.itemsize):
            window = self.next_window(dtype)
            for tensor, in_chunk, in_window in pieces:
                source = shards[tensor][in_chunk]
                window[self.rank, in_window][: len(source)].copy_(source)
            self.meet()
            for tensor, in_chunk, in_window in pieces:
                wholes[tensor][:, in_chunk].copy_(window[:, in_window])
        yield from ()
        return [whole.view(-1) for whole in wholes]

    def reduce(
        self, terms: list[Tensor | None], chunks: Sequence[int], dtype: torch.dtype
    ) -> Transfer[Tensor]:
        """Sums in rank order."""
        out = allocate(sum(chunks), dtype)
        width = ROW_BYTES // dtype.itemsize // self.size
        for pieces, total in zip(rounds(chunks, width), out.split(width), strict=True):
            # By sender, receiver and element.
            window = self.next_window(dtype)[:, : self.size * width].unflatten(1, (self.size, -1))
            for tensor, in_chunk, in_window in pieces:
                write_chunks(
                    window[self.rank, :, in_window], terms[tensor], chunks[tensor], in_chunk
                )
            self.meet()
            first, second, *others = window[:, self.rank, : len(total)]
            torch.add(first, second, out=total)
            for other in others:
                total.add_(other)
        terms.clear()
        yield from ()
        return out


def write_chunks(target: Tensor, term: Tensor | None, chunk: int, part: slice) -> None:
    """Row r of `target` gets that part of chunk r, padded with zeros."""
    full = 0 if term is None else len(term) // chunk
    if full < len(target):
        target[full:].zero_()
    if term is not None:
        target[:full].copy_(term[: full * chunk].view(full, chunk)[:, part])
        rest = term[full * chunk :][part]
        if len(rest):
            target[full, : len(rest)].copy_(rest)


def peer_user(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("iII", credentials)[1])


def connect_host(group: Any, timeout: float) -> HostLink | None:
    """None unless all of the group's ranks are on this host. Nothing is left on any disk."""
    if sys.platform != "linux":
        return None
    rank, size = distributed.get_rank(group), distributed.get_world_size(group)

    def collect(value: Any) -> list[Any]:
        values = [None] * size
        distributed.all_gather_object(values, value, group)
        return values

    own = socket.socket(socket.AF_UNIX)
    address = f"\0shardline-{secrets.token_hex(16)}"
    if rank == 0:
        own.bind(address)
        own.listen(size)
    address = collect(address)[0]
    near = rank == 0 or (own.connect_ex(address) == 0 and peer_user(own) == os.geteuid())
    if not all(collect(near)):
        own.close()
        return None

    own.settimeout(timeout)
    if rank == 0:
        peers: list[socket.socket] = []
        # Unlike a file, this needs no room in /dev/shm. conda's Python has no os.memfd_create.
        memory = LIBC.memfd_create(b"shardline", 0)
        os.ftruncate(memory, 2 * size * ROW_BYTES)
        with own:
            while len(peers) < size - 1:
                peer = own.accept()[0]
                if peer_user(peer) == os.geteuid():
                    peer.settimeout(timeout)
                    socket.send_fds(peer, [b"."], [memory])
                    peers.append(peer)
    else:
        peers, memory = [own], socket.recv_fds(own, 1, 1)[1][0]
    link = HostLink(rank, size, peers, memory)
    os.close(memory)
    return link
