"""The set of connections of one server: counters, the timeout timer, and shutdown."""

# Compiled by mypyc.

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from uvactor import Scope

from .._options import Options
from .io_batcher import IoBatcher
from .poller import SocketPoller

if TYPE_CHECKING:
    from .protocol import BaseProtocol

_MIN_CHECK_INTERVAL: Final = 0.005
_MAX_CHECK_INTERVAL: Final = 0.25


class ConnectionManager:
    """The state that the connections of one server share.

    A connection is a member from `accept()` until its socket is closed and its actor has terminated.
    """

    def __init__(self, actor_scope: Scope, options: Options) -> None:
        self.actor_scope = actor_scope
        self.options = options
        self.loop = asyncio.get_running_loop()
        self.io_batcher = IoBatcher(self.loop)
        self.poller = SocketPoller(self.loop)
        self.is_tls = options.ssl is not None
        self.limit_concurrency: int = options.limit_concurrency or 0
        self.connections: set[BaseProtocol] = set()
        self.open_connections = 0
        self.orphan_count = 0  # closed connections whose actor is still working
        self.total_connections = 0
        self.response_counts = [0] * 6  # indexed by the first digit of the status
        self.is_shutting_down = False
        self.on_drained: Callable[[], object] | None = None
        timeouts = [
            options.timeout_head,
            options.timeout_body,
            options.timeout_unread_body,
            options.timeout_write,
        ]
        timeouts += [options.timeout_keep_alive, options.ws_ping_interval or 1, options.ws_ping_timeout or 1]
        self._check_interval = max(_MIN_CHECK_INTERVAL, min(_MAX_CHECK_INTERVAL, min(timeouts) / 4))
        self._timer: asyncio.TimerHandle | None = None

    def add_connection(self, connection: BaseProtocol) -> None:
        connection.exceeds_concurrency_limit = 0 < self.limit_concurrency <= self.count_active_connections()
        self.connections.add(connection)
        self.open_connections += 1
        self.total_connections += 1

    def remove_connection(self, connection: BaseProtocol) -> None:
        self.connections.discard(connection)
        self.notify_if_drained()

    def count_active_connections(self) -> int:
        """Return the number that `limit_concurrency` bounds, which includes work for disconnected clients."""
        return self.open_connections + self.orphan_count

    def count_unfinished(self) -> int:
        """Return the number of connections and tasks that shutdown has to wait for."""
        return len(self.connections)

    def notify_if_drained(self) -> None:
        if self.on_drained is not None and not self.count_unfinished():
            self.on_drained()

    def check_timeouts(self) -> None:
        """Check the timeouts of all connections, and schedule the next check.

        One periodic timer serves all connections, so a request never creates or cancels a timer.
        """
        self._timer = self.loop.call_later(self._check_interval, self.check_timeouts)
        now = self.loop.time()
        for connection in list(self.connections):
            connection.check_timeouts(now)

    def cancel_timeout_checks(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def begin_shutdown(self) -> None:
        """Start the first phase of shutdown, in which connections still read new requests."""
        self.is_shutting_down = True
        for connection in list(self.connections):
            connection.disable_keep_alive()

    def shut_down_connections(self) -> None:
        """Start the second phase of shutdown, in which each connection finishes its work and closes."""
        for connection in list(self.connections):
            if connection.is_connected:
                connection.shutdown()
            else:
                connection.abort()

    def kill_connections(self) -> None:
        """Abort all connections and cancel their handlers."""
        for connection in list(self.connections):
            connection.kill()
