"""The thread that makes all of one trainer's calls, in order, and destroys it last.

Python runs signal handlers only between the main thread's calls into C. With the calls made here,
Ctrl-C is answered at once, while the call runs to its end, and the next one waits behind it.
"""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

from shardline._errors import StateError

T = TypeVar("T")
Job = tuple[Callable[[], Any], "SimpleQueue[tuple[Any, BaseException | None]]"]

# How long a rank that has failed waits for the others to hear of it, before it leaves anyway.
GRACE_SECONDS = 3

# The signals of a crash or a profiler stay unblocked, since they concern the working thread.
OWN_SIGNALS = {
    signal.SIGBUS,
    signal.SIGFPE,
    signal.SIGILL,
    signal.SIGSEGV,
    signal.SIGSYS,
    signal.SIGTRAP,
    signal.SIGPROF,
}


class Worker:
    def __init__(self, destroy: Callable[[], None]) -> None:
        self.process = os.getpid()
        self.jobs: SimpleQueue[Job | None] = SimpleQueue()
        self.lock = threading.RLock()  # keeps a job from being queued after the stop marker
        self.closed = False
        self.has_state = False  # until the trainer exists, `close` waits for no call
        self.failed = False
        self.stranded = False  # other ranks may be inside a call that this one has left
        self.drained, self.destroyed = threading.Event(), threading.Event()
        threading.Thread(target=self.serve, args=[destroy], name="shardline", daemon=True).start()
        workers.add(self)

    def serve(self, destroy: Callable[[], None]) -> None:
        # Python's handlers run in the main thread, which only a signal of its own wakes.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - OWN_SIGNALS)
        while job := self.jobs.get():
            try:
                job[1].put((job[0](), None))
            except BaseException as error:
                job[1].put((None, error))
            del job  # it refers to the trainer, which could otherwise never be collected
        self.drained.set()
        destroy()
        if not self.stranded:
            workers.discard(self)
        self.destroyed.set()

    def call(self, work: Callable[[], T]) -> T:
        if os.getpid() != self.process:
            raise StateError("a trainer cannot be used in a forked process")
        reply: SimpleQueue[tuple[T, BaseException | None]] = SimpleQueue()
        with self.lock:
            if self.closed:
                raise StateError("the trainer is closed")
            self.jobs.put((work, reply))
        result, error = reply.get()
        if error:
            raise error
        return result

    def stop(self) -> None:
        with self.lock:
            self.closed = True
            self.jobs.put(None)

    def close(self, *, patient: bool) -> bool:
        """Returns whether the trainer is gone. Destroying it waits for the other ranks."""
        if os.getpid() != self.process:
            return True
        self.stop()
        if self.has_state:
            self.drained.wait()
        return self.destroyed.wait(None if patient else GRACE_SECONDS)

    def abandon(self) -> None:
        """Closes for the garbage collector, which may run on any thread, even the worker's."""
        if os.getpid() == self.process and not self.closed:
            self.stop()
            self.destroyed.wait(GRACE_SECONDS)


workers: set[Worker] = set()
os.register_at_fork(after_in_child=workers.clear)


@atexit.register
def close_all() -> None:
    """An orderly exit would pull libraries from under a running call, or in mpi4py's MPI_Finalize
    wait for ranks that wait for this one. In those cases the process just ends, and its launcher
    ends the others."""
    uncaught = getattr(sys, "last_value", None)
    remaining = list(workers)
    for worker in remaining:
        worker.stop()
    try:
        if all(
            worker.close(patient=not (uncaught or worker.failed)) and not worker.stranded
            for worker in remaining
        ):
            return
    except KeyboardInterrupt as interrupt:
        uncaught = interrupt
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(128 + signal.SIGINT if isinstance(uncaught, KeyboardInterrupt) else 1)
