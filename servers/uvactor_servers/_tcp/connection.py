"""The actor classes that users subclass to serve TCP."""

import threading
from collections.abc import Awaitable, Callable
from itertools import count
from typing import Any, Self

from uvactor import Actor, Ref, Scope

from .._options import Options
from .._transport.protocol import log
from .._transport.protocol_async import drain
from .protocol import TcpProtocol, TcpService


class _Construction(threading.local):
    """Passes the protocol to `Connection.__new__`, so that `write` and `peer` work in `__init__`."""

    protocol: TcpProtocol | None = None


_construction = _Construction()
_connection_numbers = count(1)


class Connection(Actor[Any, Any]):
    """One TCP connection, as an actor. Subclass it and pass the class to `listen`.

    `on_data`, `on_eof` and `receive` may each be `def` or `async def`, and run one at a time. An exception
    in one of them closes only this connection. `on_stop` runs however the connection terminates.
    """

    _protocol: TcpProtocol

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        connection = super().__new__(cls)
        if _construction.protocol is not None:
            connection._protocol, _construction.protocol = _construction.protocol, None
        return connection

    def on_data(self, data: bytes) -> Awaitable[None] | None:
        """Handle bytes from the peer. TCP preserves their order, but not the boundaries between writes."""
        raise NotImplementedError(f"{type(self).__name__} must define on_data")

    def on_eof(self) -> Awaitable[None] | None:
        """Handle the peer's end-of-file, after all its data. The default closes the connection."""
        self.close()
        return None

    def write(self, data: bytes | bytearray | memoryview) -> None:
        """Send `data` without waiting. Does nothing once the connection is closing."""
        self._protocol.send_data(data)

    async def drain(self) -> None:
        """Wait while the write buffer is full. Raises `ClientDisconnected` if the peer has disconnected."""
        if self._protocol.should_drain():
            await drain(self._protocol)

    def close(self) -> None:
        """Send the buffered output, then close the connection and stop the actor."""
        self._protocol.close_and_stop_actor()

    @property
    def peer(self) -> tuple[str, int] | None:
        """The peer's address and port; None on a Unix socket."""
        return self._protocol.peer


class LineConnection(Connection):
    """A connection that receives lines. A line longer than the `limit_line` option closes it."""

    def on_line(self, line: bytes) -> Awaitable[None] | None:
        """Handle one line, without its LF or CRLF."""
        raise NotImplementedError(f"{type(self).__name__} must define on_line")

    def on_partial_line(self, data: bytes) -> Awaitable[None] | None:
        """Handle the bytes after the last LF, before `on_eof`. The default logs a warning and drops them.

        They may be a line that a crash of the peer has truncated, so `on_line` does not receive them.
        """
        log.warning("dropping %d bytes from %s: end-of-file in an unterminated line", len(data), self.peer)
        return None


def create_tcp_service(
    actor_scope: Scope, options: Options, factory: Callable[..., Connection], args: tuple[object, ...]
) -> TcpService:
    """Return the service that spawns `factory(*args)` for each connection."""
    factory_name = getattr(factory, "__name__", "Connection")

    def create_connection(protocol: TcpProtocol) -> Connection:
        _construction.protocol = protocol
        try:
            connection = factory(*args)
        finally:
            _construction.protocol = None
        if getattr(connection, "_protocol", None) is not protocol:
            raise TypeError(f"{factory_name} must return a new Connection, not {connection!r}")
        if isinstance(connection, LineConnection):
            protocol.set_handlers(connection.on_line, connection.on_eof, connection.on_partial_line)
        else:
            protocol.set_handlers(connection.on_data, connection.on_eof, None)
        return connection

    def spawn_connection(protocol: TcpProtocol) -> Ref[Any, Any]:
        name = f"{factory_name}-{next(_connection_numbers)}"
        return actor_scope.spawn(create_connection, protocol, name=name, on_failure="stop")

    return TcpService(actor_scope, options, spawn_connection)
