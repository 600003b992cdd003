"""Timeouts that cost a request neither a timer nor a clock read."""

# Compiled by mypyc.

import logging
import socket
from typing import TYPE_CHECKING, Final, final

from .sockets import get_send_queue_size, shut_down_socket

if TYPE_CHECKING:
    from .protocol import BaseProtocol

_log: Final = logging.getLogger("uvactor.servers")

_LINGER_IDLE_TIMEOUT: Final = 1.0
_LINGER_TIMEOUT: Final = 5.0


@final
class TimeoutTracker:
    """Measures how long the periodic check has found a connection in the same state.

    The measurement starts at the first check that finds the state, so a timeout expires up to two check
    intervals late, and never early.
    """

    def __init__(self) -> None:
        self._state = ""
        self._start_time = 0.0
        # For the two functions below, whose measurements input from the peer must not restart.
        self.unsent_size = -1  # at the last check
        self.unsent_since = 0.0
        self.close_time = 0.0

    def reset(self) -> None:
        """Record progress, which restarts the measurement at the next check."""
        self._state = ""

    def has_expired(self, state: str, now: float, timeout: float) -> bool:
        """Return True if every check of the last `timeout` seconds has passed this `state`, with no `reset`."""
        if state != self._state:
            self._state = state
            self._start_time = now
        return now - self._start_time >= timeout


def check_write_timeout(connection: BaseProtocol, now: float) -> None:
    """Abort `connection` if its peer has read nothing for `timeout_write`."""
    # A socket becomes writable only after megabytes have been sent, so the kernel's queue counts too.
    unsent_size = connection.transport.get_write_buffer_size() + get_send_queue_size(connection.sock)
    tracker, timeout = connection.timeout, connection.manager.options.timeout_write
    if unsent_size != tracker.unsent_size:
        tracker.unsent_size = unsent_size
        tracker.unsent_since = now
    elif now - tracker.unsent_since >= timeout:
        _log.info(
            "closing connection from %s: peer read no data for timeout_write=%g s (%d bytes unsent)",
            connection.peer,
            timeout,
            unsent_size + connection.get_write_buffer_size(),
        )
        connection.abort()


def check_linger_timeout(connection: BaseProtocol, now: float) -> None:
    """Stop waiting for the peer of a closing `connection`, whose output has been sent, to close its side."""
    tracker, manager = connection.timeout, connection.manager
    if not tracker.close_time:
        tracker.close_time = now
    elapsed = now - tracker.close_time
    if not manager.is_tls:
        if elapsed >= _LINGER_TIMEOUT or tracker.has_expired("linger", now, _LINGER_IDLE_TIMEOUT):
            connection.transport.close()
    elif manager.is_shutting_down and elapsed >= (_LINGER_TIMEOUT if connection.is_lingering else 0.0):
        # Idle clients rarely answer close_notify. A local end-of-file ends the wait and loses no output.
        shut_down_socket(connection.sock, socket.SHUT_RD)
    else:
        check_write_timeout(connection, now)
