"""Distributes connections evenly over workers that accept from one socket, which the kernel does not do.

Without it, the first worker to wake would accept a whole burst. Each worker counts its accepted connections in a
shared array, and one that is `_MAX_LEAD` ahead of the lowest count leaves new connections to the others. A count
of 0 excludes a worker from that comparison; it rejoins by accepting a connection.

There is no lock. A worker writes another's count only to set it to 0, and a lost update costs only fairness.
"""

import mmap
import os
import select
import socket
import struct
import tempfile
import time
from typing import IO, Final

from .._process.config import MAX_WORKERS

_COUNT_FORMAT: Final = "q"
# Element 0 of the array holds the highest index that has been used. While a worker is replaced, the old
# process, the new one and the one before them each have an element.
FIRST_COUNTER_INDEX = 1
_COUNTER_CAPACITY = FIRST_COUNTER_INDEX + 4 * MAX_WORKERS
_MAX_LEAD = 8
# A worker that leaves a connection unaccepted for this many seconds is blocked or dead, and is excluded.
_ACCEPT_TIMEOUT = 0.2


def create_counter_file() -> IO[bytes]:
    """Return an anonymous file for the shared array of accept counts, all of which are 0."""
    if hasattr(os, "memfd_create"):  # needs no writable directory
        file: IO[bytes] = open(os.memfd_create("uvactor-accept-counts"), "r+b")  # noqa: SIM115
    else:
        file = tempfile.TemporaryFile()  # noqa: SIM115
    file.truncate(_COUNTER_CAPACITY * struct.calcsize(_COUNT_FORMAT))
    return file


class AcceptBalancer:
    """Decides whether the worker at `index` of the shared array accepts. `descriptor` is the array's file."""

    def __init__(self, descriptor: int, index: int) -> None:
        self._array = memoryview(mmap.mmap(descriptor, 0)).cast(_COUNT_FORMAT)
        self._index = index
        self._has_left = False
        self._last_total = 0
        self._last_progress_time = 0.0

    def join_rotation(self) -> None:
        """Include this worker, starting at the lowest count of the others."""
        self._array[0] = max(self._array[0], self._index)
        self._array[self._index] = self._get_min_count()

    def leave_rotation(self) -> None:
        """Exclude this worker, which from now on accepts unconditionally: at shutdown no other worker may."""
        self._has_left = True
        self._array[self._index] = 0

    def record_accept(self) -> None:
        """Count one accepted connection."""
        if not self._has_left:
            self._array[self._index] = max(self._array[self._index], self._get_min_count()) + 1

    def should_accept(self, listener: socket.socket) -> bool:
        """Return whether this worker may accept the next connection from `listener`."""
        lagging_count = self._array[self._index] - _MAX_LEAD
        if self._get_min_count() > lagging_count:
            return True
        poller = select.poll()  # `select.select` fails for a descriptor above 1023
        poller.register(listener, select.POLLIN)
        if not poller.poll(0):
            return False
        counts = self._get_counts()
        total, now = sum(counts), time.monotonic()
        if total != self._last_total:
            self._last_total, self._last_progress_time = total, now
        if now - self._last_progress_time < _ACCEPT_TIMEOUT:
            os.sched_yield()  # the worker that should accept may be waiting for this CPU
            return False
        for index, count in enumerate(counts):
            if count <= lagging_count:
                counts[index] = 0
        return True

    def _get_counts(self) -> memoryview:
        return self._array[FIRST_COUNTER_INDEX : self._array[0] + 1]

    def _get_min_count(self) -> int:
        return min(filter(None, self._get_counts()), default=1)


class BalancedSocket(socket.socket):
    """A listening socket that reports an empty backlog whenever `balancer` selects another worker."""

    def __init__(self, descriptor: int, balancer: AcceptBalancer) -> None:
        super().__init__(fileno=descriptor)
        self._balancer = balancer

    def _accept(self) -> tuple[int, object]:
        """Accept one connection. Both `socket.accept` and `Listener` call this method."""
        if not self._balancer.should_accept(self):
            raise BlockingIOError
        connection: tuple[int, object] = super()._accept()  # type: ignore[misc]
        self._balancer.record_accept()
        return connection
