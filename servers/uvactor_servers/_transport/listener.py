"""The accept loop.

libuv accepts one connection per event loop iteration, so on a saturated server new connections would wait
for seconds. This loop empties the accept queue, and starts each connection: a plain-text one on an
`InitialTransport`, and a TLS one on a transport of the event loop.
"""

import asyncio
import errno
import socket
from collections.abc import Callable, Coroutine
from contextvars import copy_context
from typing import Any, cast

from .connection_manager import ConnectionManager
from .initial_transport import InitialTransport
from .protocol import BaseProtocol, log
from .sockets import Address, configure_listening_socket

type ProtocolFactory = Callable[[socket.socket, Address | None], BaseProtocol]

_RESOURCE_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
# Long enough to avoid a busy loop while descriptors are exhausted, and short enough to add little latency.
_RETRY_DELAY = 0.1
_LOG_INTERVAL = 10.0
# In effect infinite: `BaseProtocol` enforces this timeout itself, because it can observe progress.
_TLS_SHUTDOWN_TIMEOUT = 86_400.0


class _AcceptedSocket(socket.socket):
    """A socket whose `family` and `type` are plain integers.

    The event loop reads them five times per connection, and converting them to enums costs more than a request.
    """

    __slots__ = ()
    family: Any = socket.SocketType.family
    type: Any = socket.SocketType.type


class Listener:
    """Accepts connections on one socket, from construction until `close`."""

    def __init__(self, sock: socket.socket, manager: ConnectionManager, factory: ProtocolFactory) -> None:
        self._sock = sock
        self._accept = sock._accept  # type: ignore[attr-defined]
        self._socket_arguments = (int(sock.family), int(sock.type), sock.proto)
        self._manager = manager
        self._create_protocol = factory
        self._loop = asyncio.get_running_loop()
        self._retry_timer: asyncio.TimerHandle | None = None
        self._next_log_time = 0.0
        self._context = copy_context()
        configure_listening_socket(sock)
        sock.setblocking(False)
        sock.listen(manager.options.backlog)
        manager.poller.add_listener()
        self._resume_accepting()

    def close(self) -> None:
        """Stop accepting and close the socket."""
        if self._retry_timer is not None:
            self._retry_timer.cancel()
        self._manager.poller.remove_reader(self._sock.fileno())
        self._manager.poller.remove_listener()
        self._sock.close()

    def _resume_accepting(self) -> None:
        self._manager.poller.add_reader(self._sock.fileno(), self.accept_connections)

    def accept_connections(self) -> None:
        """Accept the connections that are queued now."""
        manager = self._manager
        for _ in range(manager.options.backlog):
            try:
                descriptor, address = self._accept()
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno in _RESOURCE_ERRORS:
                    self._pause_accepting(error)
                    return
                continue  # accept() also reports the errors of a connection that failed in the queue
            sock = _AcceptedSocket(*self._socket_arguments, descriptor)
            protocol = self._create_protocol(sock, address[:2] if isinstance(address, tuple) else None)
            manager.add_connection(protocol)
            if manager.is_tls:
                self._start_task(self._attach_tls_transport(protocol))
            else:
                sock.setblocking(False)
                InitialTransport(protocol, self._start_handover, self._context).start()
            if manager.poller.is_time_slice_expired():
                return

    def _start_task(self, coroutine: Coroutine[object, None, None]) -> None:
        asyncio.Task(coroutine, loop=self._loop, context=self._context.copy(), eager_start=True)

    def _start_handover(self, initial: InitialTransport) -> None:
        self._start_task(self._attach_transport(initial))

    async def _attach_transport(self, initial: InitialTransport) -> None:
        try:
            await self._loop.connect_accepted_socket(lambda: cast(asyncio.Protocol, initial), initial.sock)
        except OSError as error:
            log.debug("attaching a socket to the event loop failed: %r", error)
        finally:
            initial.connection_lost(None)

    async def _attach_tls_transport(self, protocol: BaseProtocol) -> None:
        options = self._manager.options
        try:
            await self._loop.connect_accepted_socket(
                lambda: cast(asyncio.Protocol, protocol),
                protocol.sock,
                ssl=options.ssl,
                ssl_handshake_timeout=options.timeout_head,
                ssl_shutdown_timeout=_TLS_SHUTDOWN_TIMEOUT,
            )
        except OSError as error:
            log.debug("TLS handshake with %s failed: %r", protocol.peer, error)
        finally:
            if not protocol.is_connected:
                protocol.connection_lost(None)

    def _pause_accepting(self, error: OSError) -> None:
        now = self._loop.time()
        if now >= self._next_log_time:
            self._next_log_time = now + _LOG_INTERVAL
            log.error(
                "cannot accept connections: %s (%d are open). New connections wait in the backlog until "
                "others close; raise `ulimit -n` to allow more.",
                error.strerror,
                self._manager.open_connections,
            )
        self._manager.poller.remove_reader(self._sock.fileno())
        if self._retry_timer is not None:
            self._retry_timer.cancel()
        self._retry_timer = self._loop.call_later(_RETRY_DELAY, self._resume_accepting)
