"""Batches the small reads and writes of different connections within one event loop iteration.

A write to a sleeping peer pays for waking it, which can cost more than handling the request. Consecutive
writes share one wake-up. This applies to responses from resumed tasks as much as to responses to a read.

Reads are collected before they are processed, so that the kernel's code and the server's each run many times
in a row, from the CPU's instruction cache, instead of evicting each other.

Batching adds no latency at low load: while batches have at most one writing connection, input is processed
immediately, and the first write of each iteration is sent immediately.
"""

# Compiled by mypyc.

import asyncio
import time
from contextvars import Context
from typing import TYPE_CHECKING, Final, final

if TYPE_CHECKING:
    from .protocol import BaseProtocol

# A batch is flushed in the next iteration, or when a handler returns after this many seconds.
_MAX_DELAY: Final = 0.0003
# Reads are processed in the next iteration, or once there are this many. Larger reads are not batched.
_MAX_READ_COUNT: Final = 32
_MAX_BATCHED_READ_SIZE: Final = 4 * 1024
_get_time: Final = time.monotonic


@final
class IoBatcher:
    """The connections of one server that have input to process or output to flush."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._call_soon = loop.call_soon
        self._empty_context = Context()
        self._readers: list[BaseProtocol] = []
        self._writers: list[BaseProtocol] = []
        self._deadline = 0.0
        self._is_open = False
        self._is_load_low = True
        self._writer_count = 0  # of this batch; consecutive writes of one connection count once
        self._last_writer: BaseProtocol | None = None
        self.batch_number = 0  # changes in the loop iteration after `open_batch`

    def open_batch(self) -> None:
        """Schedule the flush. Call this before a handler, so that the flush precedes the work it schedules."""
        if not self._is_open:
            self._is_open = True
            self._deadline = _get_time() + _MAX_DELAY
            self._call_soon(self._close_batch, context=self._empty_context)

    def schedule_read(self, connection: BaseProtocol, data: bytes) -> None:
        """Have `connection` process `data` immediately at low load, and otherwise with the batch."""
        self.open_batch()
        if self._is_load_low or len(data) > _MAX_BATCHED_READ_SIZE or len(connection.deferred_input):
            connection.process_deferred_input()
            connection.process_input(data)
            return
        connection.deferred_input = data
        self._readers.append(connection)
        if len(self._readers) == _MAX_READ_COUNT:
            self._process_reads()

    def schedule_flush(self, connection: BaseProtocol) -> None:
        """Flush `connection` immediately at low load, and otherwise with the batch."""
        if connection is not self._last_writer:
            self._last_writer = connection
            self._writer_count += 1
            if self._is_load_low and self._writer_count == 1:
                connection.flush()
                self.open_batch()
                return
        self.defer_flush(connection)

    def defer_flush(self, connection: BaseProtocol) -> None:
        """Flush `connection` with the batch."""
        self.open_batch()
        if not connection.is_flush_scheduled:
            connection.is_flush_scheduled = True
            self._writers.append(connection)

    def flush_if_due(self) -> bool:
        """Flush the batch and return True if its maximum delay has passed."""
        if _get_time() < self._deadline:
            return False
        self._flush_writers()
        self._deadline = _get_time() + _MAX_DELAY
        return True

    def _process_reads(self) -> None:
        readers = self._readers
        self._readers = []
        for connection in readers:
            connection.process_deferred_input()

    def _close_batch(self) -> None:
        self._process_reads()
        self._is_open = False
        self._is_load_low = self._writer_count <= 1
        self._writer_count = 0
        self._last_writer = None
        self.batch_number += 1
        self._flush_writers()

    def _flush_writers(self) -> None:
        writers = self._writers
        self._writers = []
        for connection in writers:
            connection.is_flush_scheduled = False
            connection.flush()
