"""The base of all protocol clients: one non-blocking socket, optionally with TLS.

A client sends requests and validates replies. A driver decides when it sends.
"""

# Compiled by mypyc.

import errno
import os
import socket
import ssl
import struct
from collections.abc import Callable
from typing import Any, Final

from ._poller import READABLE, WRITABLE, create_poller
from ._tls import TlsSession

MAX_READ_SIZE: Final = 65536
EXCERPT_SIZE: Final = 200
UNSOLICITED_DATA: Final = "wrong bytes: the server sent more data than was requested"
CLOSED_BY_SERVER: Final = "connection lost: closed by the server"

# recv() allocates its whole buffer first. Up to this size, that uses Python's small-object allocator.
_INITIAL_READ_SIZE: Final = 448
_RESET_ON_CLOSE: Final = struct.pack("ii", 1, 0)


class ClientError(Exception):
    """A connection is unusable. The message is the cause."""


class ClientGroup:
    """The address, poller and counters that all clients of one server share."""

    def __init__(self, family: int, address: Any, hostname: str, tls_context: ssl.SSLContext | None) -> None:
        self.family = family
        self.address = address
        self.hostname = hostname
        self.tls_context = tls_context
        self.poller = create_poller()
        self.clients_by_descriptor: list[Client] = []
        self.error_counts: dict[str, int] = {}
        self.first_invalid_reply = ""
        self.status_counts = [0] * 1000  # indexed by HTTP status
        self.reconnect_count = 0
        # The last HTTP/1.1 read that was a complete and valid reply to a batch, and its status.
        self.verified_reply = b""
        self.verified_status = 0

    def register_client(self, client: Client, descriptor: int) -> None:
        """Poll `descriptor` for `client`. Only the entries of polled descriptors are ever read."""
        self.clients_by_descriptor.extend([client] * (descriptor + 1 - len(self.clients_by_descriptor)))
        self.clients_by_descriptor[descriptor] = client
        self.poller.register(descriptor, READABLE)

    def record_error(self, cause: str) -> None:
        self.error_counts[cause] = self.error_counts.get(cause, 0) + 1

    def record_invalid_reply(self, description: str) -> None:
        if not self.first_invalid_reply:
            self.first_invalid_reply = description


def format_excerpt(data: bytes) -> str:
    """Return the start of `data` as a quoted literal, in which control characters are escaped."""
    return repr(data[:EXCERPT_SIZE])[1:] + ("..." if len(data) > EXCERPT_SIZE else "")


def _raise_not_connected(argument: object) -> Any:
    raise OSError(errno.ENOTCONN, os.strerror(errno.ENOTCONN))


class Client:
    """A connection that is opened by its first write."""

    def __init__(self, group: ClientGroup) -> None:
        self.group = group
        self.socket: socket.socket | None = None
        self.tls: TlsSession | None = None
        # The socket's bound methods, cached to save a lookup per call.
        self._recv: Callable[[int], bytes] = _raise_not_connected
        self._send: Callable[[Any], int] = _raise_not_connected
        self.read_size = _INITIAL_READ_SIZE
        self.unsent: memoryview | None = None
        self.pending_count = 0  # replies not yet received
        # Nanoseconds. Latency runs from `scheduled_at`, and the timeout from `sent_at`.
        self.scheduled_at = 0
        self.sent_at = 0
        self.idle_since = 0
        self.records_latency = True
        self.has_failed = False

    def send_request(self) -> None:
        """Send the next request, and increase `pending_count`."""
        raise NotImplementedError

    def on_data(self, data: bytes) -> int:
        """Validate received bytes, and return the number of valid replies that they complete."""
        raise NotImplementedError

    def on_eof(self) -> int:
        """Handle the end of the server's data. Return the number of valid replies that it completes."""
        raise ClientError(CLOSED_BY_SERVER)

    def receive(self) -> int:
        """Read from the socket, and return the number of valid replies that were completed."""
        data = self._recv(self.read_size)
        if not data:
            return self.on_eof()
        if len(data) == self.read_size:
            self.read_size = MAX_READ_SIZE
        tls = self.tls
        if tls is None:
            return self.on_data(data)
        data = tls.decrypt(data)
        self.write(b"")  # sends the handshake messages that decrypting produced
        reply_count = self.on_data(data) if data else 0
        if tls.is_closed and self.tls is tls:
            reply_count += self.on_eof()
        return reply_count

    def write(self, data: bytes) -> None:
        """Send `data`, and buffer the part that the socket doesn't accept."""
        connection = self.socket
        if connection is None:
            connection = self._connect()
        if self.tls is not None:
            data = self.tls.encrypt(data)
        if not data:
            return
        if self.unsent is not None:
            self.unsent = memoryview(bytes(self.unsent) + data)
            return
        sent_size = self._try_send(data)
        if sent_size < len(data):
            self.unsent = memoryview(data)[sent_size:]
            self.group.poller.modify(connection.fileno(), READABLE | WRITABLE)

    def flush(self) -> None:
        """Send buffered data after the socket has become writable."""
        if self.unsent is not None and self.socket is not None:
            self.unsent = self.unsent[self._try_send(self.unsent) :]
            if not len(self.unsent):
                self.unsent = None
                self.group.poller.modify(self.socket.fileno(), READABLE)

    def close(self, reset: bool = False) -> None:
        """Close the socket. `reset` avoids TIME_WAIT, so that reconnecting never exhausts the ports."""
        connection = self.socket
        if connection is None:
            return
        if reset:
            try:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            except OSError:
                pass  # macOS rejects options after the peer has reset the connection
        self.socket = None
        self.tls = None
        self.unsent = None
        with connection:
            try:
                self.group.poller.unregister(connection.fileno())
            except FileNotFoundError, KeyError:
                pass  # KeyboardInterrupt was raised before the socket was registered

    def _connect(self) -> socket.socket:
        group = self.group
        connection = socket.socket(group.family, socket.SOCK_STREAM)
        self.socket = connection
        self._recv, self._send = connection.recv, connection.send
        group.register_client(self, connection.fileno())
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if group.tls_context is not None:
            self.tls = TlsSession(group.tls_context, group.hostname)
        code = connection.connect_ex(group.address)
        if code not in (0, errno.EINPROGRESS):
            raise OSError(code, os.strerror(code))
        return connection

    def _try_send(self, data: object) -> int:
        try:
            return self._send(data)
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.ENOTCONN):  # buffer full, or still connecting
                raise
            return 0
