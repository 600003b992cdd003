"""The ordered queue of a node's publications."""

import asyncio
from collections import OrderedDict
from collections.abc import Hashable
from typing import Final

from .._admission import ReplyBuffer
from .client import RECONNECT_DELAY, NatsClient, Publication

# Time after an outage for the other nodes to reconnect too. Until then their names appear unexported.
_RECONNECT_GRACE_PERIOD: Final = 3 * RECONNECT_DELAY
_MAX_BATCH_COUNT: Final = 500
_MAX_BATCH_BYTES: Final = 256 * 2**10


class SendQueue:
    """Writes publications in order, and buffers them while the socket is congested or disconnected.

    The first publication of an event loop iteration is written at once, for latency. The others are written
    together after the iteration, for throughput.
    """

    def __init__(self, nats_client: NatsClient) -> None:
        self.reply_buffer = ReplyBuffer()
        self._nats_client = nats_client
        self._loop = asyncio.get_running_loop()
        self._entries: OrderedDict[Hashable, tuple[Publication, bool]] = OrderedDict()
        self._has_backlog = asyncio.Event()
        self._is_flush_scheduled = False
        self._reconnect_count = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    @property
    def is_empty(self) -> bool:
        return not self._entries

    def add_publication(self, key: Hashable, publication: Publication, is_reply: bool = False) -> None:
        """Write or queue `publication`, unless one with the same `key` is still queued.

        With `is_reply`, its size is released from `reply_buffer` when it is written.
        """
        self._entries.setdefault(key, (publication, is_reply))
        if not self._is_flush_scheduled:
            self._is_flush_scheduled = True
            self._loop.call_soon(self._run_scheduled_flush)
            self._try_write_batch()

    def withdraw_publication(self, key: Hashable) -> bool:
        """Remove a queued publication. Return False if it has already been written."""
        return self._entries.pop(key, None) is not None

    async def run_send_loop(self) -> None:
        """Write the backlog as fast as the socket accepts it."""
        while True:
            if not self._entries:
                self._has_backlog.clear()
                await self._has_backlog.wait()
            elif self._is_ready():
                self._write_batch()
                await asyncio.sleep(0)
            else:
                await self._wait_until_ready()
            await self._nats_client.drain_output()

    def _run_scheduled_flush(self) -> None:
        self._is_flush_scheduled = False
        if self._entries:
            self._try_write_batch()
            if self._entries:
                self._has_backlog.set()

    def _is_ready(self) -> bool:
        return (
            self._nats_client.is_connected and self._reconnect_count == self._nats_client.stats["reconnects"]
        )

    async def _wait_until_ready(self) -> None:
        while not self._nats_client.is_connected:
            await asyncio.sleep(RECONNECT_DELAY)
        reconnect_count = self._nats_client.stats["reconnects"]
        await asyncio.sleep(_RECONNECT_GRACE_PERIOD)
        self._reconnect_count = reconnect_count

    def _try_write_batch(self) -> None:
        if self._is_ready() and self._nats_client.can_write_immediately():
            self._write_batch()

    def _write_batch(self) -> None:
        batch: list[Publication] = []
        batch_bytes = reply_bytes = 0
        while self._entries and len(batch) < _MAX_BATCH_COUNT and batch_bytes < _MAX_BATCH_BYTES:
            publication, is_reply = self._entries.popitem(last=False)[1]
            batch.append(publication)
            batch_bytes += len(publication[1])
            if is_reply:
                reply_bytes += len(publication[1])
        self._nats_client.write_publications(batch)
        self.reply_buffer.release_bytes(reply_bytes)
