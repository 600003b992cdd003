"""Polls listening sockets and new connections, also in the middle of an event loop iteration.

An iteration of a saturated server reads every ready connection and takes many milliseconds, and a new
connection would need several iterations to get from `accept()` to its first response. These sockets are
therefore registered with a selector of their own. The event loop watches that selector like any other
descriptor, and `poll_if_due` also checks it between two reads.
"""

# Compiled by mypyc.

import asyncio
import math
import selectors
import time
from collections.abc import Callable
from typing import Final, final

# Within an iteration, the poller runs for at most this long and then waits for at least this long, so a
# flood of new connections gets at most half of the CPU time.
_POLL_INTERVAL: Final = 0.001
_get_time: Final = time.monotonic


@final
class SocketPoller:
    """Calls a function whenever a registered descriptor is readable."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._selector: selectors.DefaultSelector | None = None
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._listener_count = 0
        self._next_poll_time = 0.0
        self._deadline = math.inf
        self._is_polling = False

    def add_listener(self) -> None:
        """Keep the selector open until `remove_listener`, because reopening it fails if no descriptor is free."""
        if self._selector is None:
            self._selector = selectors.DefaultSelector()
            self._loop.add_reader(self._selector.fileno(), self._poll_sockets)
        self._listener_count += 1

    def remove_listener(self) -> None:
        self._listener_count -= 1
        self._close_if_unused()

    def add_reader(self, descriptor: int, callback: Callable[[], None]) -> None:
        assert self._selector is not None
        self._selector.register(descriptor, selectors.EVENT_READ)
        self._callbacks[descriptor] = callback

    def remove_reader(self, descriptor: int) -> None:
        if self._callbacks.pop(descriptor, None) is not None and self._selector is not None:
            self._selector.unregister(descriptor)
            self._close_if_unused()

    def _close_if_unused(self) -> None:
        if self._selector is not None and not self._listener_count and not self._callbacks:
            self._loop.remove_reader(self._selector.fileno())
            self._selector.close()
            self._selector = None

    def poll_if_due(self) -> None:
        """Poll if the interval has passed. No handler may be on the call stack, because callbacks run handlers."""
        now = _get_time()
        if now >= self._next_poll_time and not self._is_polling:
            self._deadline = now + _POLL_INTERVAL
            self._poll_sockets()

    def is_time_slice_expired(self) -> bool:
        """Return True if a callback must return, leaving its descriptor readable for the next poll."""
        return _get_time() >= self._deadline

    def _poll_sockets(self) -> None:
        self._is_polling = True
        try:
            for key, _ in self._selector.select(0) if self._selector is not None else ():
                callback = self._callbacks.get(key.fd)  # an earlier callback may have removed it
                if callback is not None:
                    callback()
                if self.is_time_slice_expired():
                    break
        finally:
            self._is_polling = False
            self._deadline = math.inf
            self._next_poll_time = _get_time() + _POLL_INTERVAL
