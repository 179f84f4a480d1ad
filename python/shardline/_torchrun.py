"""Connects torchrun's workers with a socket for each pair, which the library uses in place of MPI.

The workers first find each other through torchrun's store. Those first sockets are kept, to pass on
the addresses for each trainer's own, and to show at once if a worker has gone in the meantime.
"""

import atexit
import contextlib
import ctypes
import functools
import hmac
import ipaddress
import json
import os
import secrets
import socket
import struct
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shardline._errors import Error, RunError, StateError

# How long to wait for a worker to create its first trainer. The limit is init_process_group's.
WARNING_SECONDS = 60
ARRIVAL_SECONDS = 1800

CONNECTION_SECONDS = 120  # once all workers have come
GREETING = struct.Struct("!32si")  # the listener's token, and the caller's rank
CARD_BYTES = 256

# A card is JSON, and says where a worker listens and what token it asks for. A Trade gives this
# worker's card to the others, and returns all of them by rank.
Trade = Callable[[bytes], list[bytes]]
Sockets = dict[int, socket.socket]  # by the rank at the other end

opened: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()
connecting = threading.Lock()


def started_several() -> bool:
    workers = os.environ.get("WORLD_SIZE", "")
    return "TORCHELASTIC_RUN_ID" in os.environ and workers.isdecimal() and int(workers) > 1


def track(new: socket.socket) -> socket.socket:
    opened.add(new)
    return new


def close_all(sockets: Iterable[socket.socket]) -> None:
    for each in list(sockets):
        each.close()


def wait_for(find_missing: Callable[[], list[int]]) -> None:
    start, warned = time.monotonic(), False
    while missing := find_missing():
        waited = time.monotonic() - start
        names = ", ".join(f"rank {rank}" for rank in missing)
        problem = f"{names} did not create a Trainer within {waited:.0f} seconds; every rank must"
        if waited > ARRIVAL_SECONDS:
            raise RunError(problem)
        if waited > WARNING_SECONDS and not warned:
            warnings.warn(f"still waiting: {problem}", stacklevel=1)
            warned = True
        time.sleep(0.05)


class Job:
    """This process's part in torchrun's job."""

    def __init__(self) -> None:
        from torch import distributed

        self.process = os.getpid()
        meeting = distributed.rendezvous("env://")
        self.store, self.rank, self.size = next(meeting)  # kept, because rank 0 may be its server
        self.one_host = os.environ.get("LOCAL_WORLD_SIZE") == str(self.size)
        self.master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = distributed.PrefixStore("shardline", self.store)
        self.first = self.connect(lambda card: self.trade_through_store(store, card))
        atexit.register(self.leave)  # it runs before the exit handler that waits for trainers

    def leave(self) -> None:
        for each in self.first.values():
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def trade_through_store(self, store: Any, card: bytes) -> list[bytes]:
        """The store outlives a restart of the workers, so a key with a fixed name may be stale.
        Rank 0 therefore answers each worker's random name with its own, which prefixes the rest."""
        name = secrets.token_hex(16)

        if self.rank > 0:
            store.set(f"name/{self.rank}", name)
            wait_for(lambda: [] if store.check([name]) else [0])
            prefix = store.get(name).decode()
            store.set(f"{prefix}/{self.rank}", card)
            return list(store.get(prefix).splitlines())

        def answer_missing() -> list[int]:
            missing = [rank for rank in range(1, self.size) if not store.check([f"{name}/{rank}"])]
            for rank in missing:
                if store.check([f"name/{rank}"]):
                    store.set(store.get(f"name/{rank}").decode(), name)
            return missing

        wait_for(answer_missing)
        cards = [card, *(store.get(f"{name}/{rank}") for rank in range(1, self.size))]
        store.set(name, b"\n".join(cards))
        return cards

    def trade_directly(self, card: bytes) -> list[bytes]:
        cards = [card] * self.size
        for each in self.first.values():
            with contextlib.suppress(ConnectionError):  # reading from it will say so
                each.sendall(card.ljust(CARD_BYTES), socket.MSG_NOSIGNAL)
        for rank, each in self.first.items():
            cards[rank] = b""
            with contextlib.suppress(ConnectionError):
                cards[rank] = each.recv(CARD_BYTES, socket.MSG_WAITALL)
            if len(cards[rank]) < CARD_BYTES:
                raise RunError(f"rank {rank} has died or left; every rank must create the Trainer")
        return cards

    def listen(self) -> tuple[socket.socket, Any]:
        """A listener and its address. A job on one host opens no port."""
        if self.one_host:
            listener = socket.socket(socket.AF_UNIX)
            listener.bind("")  # the kernel chooses an abstract name, so there is no file
            listener.listen(self.size)
            return listener, listener.getsockname().decode()
        with socket.create_connection(self.master, CONNECTION_SECONDS) as route:
            family, host = route.family, route.getsockname()[0]
        if ipaddress.ip_address(host).is_loopback:
            # This is the master's host, whose name means another address to the other hosts.
            both = socket.has_dualstack_ipv6()
            listener = socket.create_server(
                ("", 0),
                family=socket.AF_INET6 if both else socket.AF_INET,
                backlog=self.size,
                dualstack_ipv6=both,
            )
            return listener, ("", listener.getsockname()[1])
        listener = socket.create_server((host, 0), family=family, backlog=self.size)
        return listener, (host, listener.getsockname()[1])

    def call(self, address: Any) -> socket.socket:
        if not self.one_host:
            host, port = address
            return track(
                socket.create_connection((host or self.master[0], port), CONNECTION_SECONDS)
            )
        caller = track(socket.socket(socket.AF_UNIX))
        caller.connect(address)
        return caller

    def answer(self, listener: socket.socket, token: bytes) -> tuple[int, socket.socket]:
        """The next caller that knows the token."""
        while True:
            caller = track(listener.accept()[0])
            caller.settimeout(CONNECTION_SECONDS / 10)
            with contextlib.suppress(OSError, struct.error):
                given, rank = GREETING.unpack(caller.recv(GREETING.size))
                if hmac.compare_digest(given, token):
                    return rank, caller
            caller.close()

    def connect(self, trade: Trade) -> Sockets:
        """Each worker calls those of lower rank, and answers the others."""
        sockets: Sockets = {}
        listener, address = self.listen()
        with track(listener), contextlib.ExitStack() as on_failure:
            on_failure.callback(close_all, sockets.values())
            listener.settimeout(CONNECTION_SECONDS)
            token = secrets.token_hex(16)
            cards = trade(json.dumps([address, token]).encode())
            for rank in range(self.rank):
                their_address, their_token = json.loads(cards[rank])
                sockets[rank] = self.call(their_address)
                greeting = GREETING.pack(their_token.encode(), self.rank)
                sockets[rank].sendall(greeting, socket.MSG_NOSIGNAL)
            while len(sockets) < self.size - 1:
                rank, caller = self.answer(listener, token.encode())
                sockets[rank] = caller
            for each in sockets.values():
                tune(each)
            on_failure.pop_all()
        return sockets


def tune(connection: socket.socket) -> None:
    connection.settimeout(None)
    if connection.family == socket.AF_UNIX:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        return
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A host that is cut off closes nothing, but its kernel stops answering.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 60)


@functools.cache
def this_job() -> Job:
    return Job()


@contextlib.contextmanager
def connected() -> Iterator[tuple[int, int, Any]]:
    """Gives the rank, the rank count and new sockets for a trainer. All ranks must call it."""
    try:
        with connecting:
            job = this_job()
            if os.getpid() != job.process:
                raise StateError("this process was forked from a rank; start a new program instead")
            sockets = job.connect(job.trade_directly)
    except Error:
        raise
    except (KeyError, OSError, RuntimeError, ValueError) as error:
        raise RunError(f"cannot connect torchrun's workers: {error!r}") from error
    try:
        numbers = [sockets[rank].fileno() if rank in sockets else -1 for rank in range(job.size)]
        yield job.rank, job.size, (ctypes.c_int * job.size)(*numbers)
    finally:
        close_all(sockets.values())


# A child that kept its copies open, such as a DataLoader's worker, would hide its parent's death.
os.register_at_fork(after_in_child=lambda: close_all(opened))
