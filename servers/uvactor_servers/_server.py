"""`listen` and `serve`: the lifecycle of a server, from binding to graceful shutdown."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Unpack

from uvactor import Scope
from uvactor.extras import require

from ._app.app import App
from ._asgi.lifespan import run_asgi_service
from ._asgi.types import ASGIApp
from ._http.service import HttpService
from ._http1.protocol import Http1ProtocolFactory
from ._options import Options, ServerOptions
from ._tcp.connection import Connection, create_tcp_service
from ._tcp.protocol import TcpProtocolFactory
from ._transport.connection_manager import ConnectionManager
from ._transport.listener import Listener, ProtocolFactory
from ._transport.protocol import log
from ._transport.sockets import bind, create_listen_error, format_address, raise_descriptor_limit

# At shutdown, a connection that appears idle may have a request in the kernel or in transit.
_SHUTDOWN_READ_DELAY = 0.1
# On a saturated loop, that delay may be too short for a new connection to reach its first read.
_ITERATIONS_UNTIL_FIRST_READ = 4
# Time for cancelled handlers to clean up. A handler that ignores cancellation cannot block shutdown.
_CANCELLATION_TIMEOUT = 5.0


class Server:
    """A running server: its address and its counters."""

    def __init__(
        self, manager: ConnectionManager, factory: ProtocolFactory, sockets: list[socket.socket], scheme: str
    ) -> None:
        self._manager = manager
        self._factory = factory
        self._listeners: list[Listener] = []
        sock = sockets[0]
        address = sock.getsockname()
        is_unix = sock.family == socket.AF_UNIX
        self.options: Options = manager.options
        """The options that the server was started with."""
        self.host: str = address if is_unix else address[0]
        """The bound address, or the path of a Unix socket."""
        self.port: int = 0 if is_unix else address[1]
        """The bound port; 0 on a Unix socket."""
        self.url: str = f"unix:{address}" if is_unix else f"{scheme}://{format_address(self.host, self.port)}"
        """The address as a URL, such as `http://127.0.0.1:8000`, `tcp://[::1]:7` or `unix:/run/app.sock`."""

    @property
    def open_connections(self) -> int:
        """The number of open connections."""
        return self._manager.open_connections

    @property
    def total_connections(self) -> int:
        """The number of connections accepted since startup."""
        return self._manager.total_connections

    @property
    def requests(self) -> dict[str, int]:
        """The number of HTTP responses since startup, by status class: `"1xx"` to `"5xx"`."""
        return {f"{digit}xx": self._manager.response_counts[digit] for digit in range(1, 6)}

    def __repr__(self) -> str:
        return f"<Server {self.url}>"

    def _add_listener(self, sock: socket.socket) -> Listener:
        """Accept connections from the bound `sock` until `_remove_listener` or shutdown."""
        try:
            self._listeners.append(Listener(sock, self._manager, self._factory))
        except OSError as error:
            raise create_listen_error(self.options, error) from error
        return self._listeners[-1]

    def _remove_listener(self, listener: Listener) -> None:
        self._listeners.remove(listener)
        listener.close()

    def _close_listeners(self, accept_queued: bool) -> None:
        """Stop accepting. Connections that are not accepted remain for another process that has the socket."""
        while self._listeners:
            listener = self._listeners.pop()
            if accept_queued:
                listener.accept_connections()
            listener.close()

    def _disable_keep_alive(self) -> None:
        """Close each connection after its next response, and continue to accept."""
        self._manager.begin_shutdown()

    async def _drain_connections(self, timeout: float) -> None:
        """Stop accepting, and give each connection up to `timeout` seconds to close after one more response."""
        self._close_listeners(accept_queued=False)
        self._disable_keep_alive()
        await _wait_until_drained(self._manager, timeout)


def listen(
    system: Scope, factory: Callable[..., Connection], /, *args: object, **options: Unpack[ServerOptions]
) -> AbstractAsyncContextManager[Server]:
    """Serve TCP inside an `async with` block, with one actor, `factory(*args)`, for each connection.

    On exit the server stops accepting, lets each connection handle the data that it has received, and
    closes it. If the block raises, all connections are aborted immediately.

    Raises `ValueError` for an invalid option and, on entry, `StartupError` if the address cannot be bound.
    """
    validated = Options(**options)
    if not callable(factory) or (isinstance(factory, type) and not issubclass(factory, Connection)):
        raise TypeError(
            f"listen() requires a Connection class or a function that returns one, not {factory!r}"
        )
    return _run_server(
        validated,
        "tls" if validated.ssl else "tcp",
        lambda: nullcontext(create_tcp_service(system, validated, factory, args)),
        TcpProtocolFactory,
    )


def serve(
    system: Scope, app: App | ASGIApp, /, **options: Unpack[ServerOptions]
) -> AbstractAsyncContextManager[Server]:
    """Serve an `App` or an ASGI 3 application over HTTP inside an `async with` block.

    On exit the server stops accepting, closes idle connections, completes the requests in flight, and shuts
    down the lifespan. If the block raises, the requests in flight are cancelled.

    Raises `ValueError` for an invalid option and, on entry, `StartupError` if the address cannot be bound or
    the ASGI lifespan fails to start. If that lifespan fails later, the block is cancelled and raises
    `RuntimeError`.
    """
    validated = Options(**options)
    scheme = "https" if validated.ssl else "http"
    create_factory = _load_http2_factory() if validated.http2 else Http1ProtocolFactory
    if isinstance(app, App):
        return _run_server(validated, scheme, lambda: app._run_service(system, validated), create_factory)
    if not callable(app):
        raise TypeError(f"serve() requires an App or an ASGI application, not {app!r}")
    return _run_server(validated, scheme, lambda: run_asgi_service(system, validated, app), create_factory)


def _load_http2_factory() -> Callable[[HttpService], ProtocolFactory]:
    require("http2", "ngh2")
    from ._http2.negotiation import NegotiatingProtocolFactory

    return NegotiatingProtocolFactory


@asynccontextmanager
async def _run_server[M: ConnectionManager](
    options: Options,
    scheme: str,
    run_service: Callable[[], AbstractAsyncContextManager[M]],
    create_factory: Callable[[M], ProtocolFactory],
) -> AsyncIterator[Server]:
    raise_descriptor_limit()
    # Bind first, so that a port in use fails before the application starts. Listen once it has started.
    with bind(options) as sockets:
        async with run_service() as manager:
            server = Server(manager, create_factory(manager), sockets, scheme)
            manager.check_timeouts()
            try:
                for sock in sockets:
                    server._add_listener(sock)
                yield server
                server._close_listeners(accept_queued=True)
                await _shut_down_gracefully(manager)
            finally:
                server._close_listeners(accept_queued=False)
                manager.cancel_timeout_checks()
                manager.kill_connections()
                await _wait_until_drained(manager, _CANCELLATION_TIMEOUT)


async def _shut_down_gracefully(manager: ConnectionManager) -> None:
    timeout = manager.options.timeout_graceful_shutdown
    manager.begin_shutdown()
    await _wait_until_drained(manager, _SHUTDOWN_READ_DELAY)
    for _ in range(_ITERATIONS_UNTIL_FIRST_READ):
        await asyncio.sleep(0)
    manager.shut_down_connections()
    if not await _wait_until_drained(manager, max(timeout - _SHUTDOWN_READ_DELAY, _SHUTDOWN_READ_DELAY)):
        log.warning(
            "cancelling %d connection(s) or task(s) still running after timeout_graceful_shutdown=%g s",
            manager.count_unfinished(),
            timeout,
        )


async def _wait_until_drained(manager: ConnectionManager, timeout: float) -> bool:
    """Wait until `manager` has no connection or task left. Return False if `timeout` expires first."""
    if not manager.count_unfinished():
        return True
    drained = asyncio.Event()
    manager.on_drained = drained.set
    try:
        async with asyncio.timeout(timeout):
            return await drained.wait()
    except TimeoutError:
        return False
