"""The transport that a plain-text connection starts with.

Attaching a socket to a transport of the event loop takes two loop iterations, eight system calls, and more
CPU time than a request. `InitialTransport` postpones that. It reads and writes the socket directly, so the
first request is answered during `accept()`, and a connection that closes after it is never attached.

It implements no buffering or flow control of its own. The second read, a partial write and `pause_reading`
all start the handover to the event loop's transport:

    direct --_start_handover--> attaching --connection_made--> replaced

While attaching, the event loop owns the descriptor. Writes still go to the socket, and `close`, `abort` and
`write_eof` are recorded, to be repeated on the new transport.
"""

# Compiled by mypyc.

import asyncio
import socket
from collections.abc import Callable
from contextvars import Context
from typing import Final, cast, final

from .protocol import BaseProtocol, log
from .sockets import shut_down_socket

_READ_SIZE: Final = 64 * 1024


@final
class InitialTransport:
    """The part of `asyncio.Transport` that `BaseProtocol` uses, on a non-blocking socket.

    `attach(self)` must connect the socket to an event loop transport with this object as its protocol.
    `context` is the listener's, so that a callback never inherits the context variables of a request.
    """

    def __init__(
        self, protocol: BaseProtocol, attach: Callable[[InitialTransport], None], context: Context
    ) -> None:
        self.sock = protocol.sock
        self._descriptor = protocol.sock.fileno()
        self._manager = protocol.manager
        self._protocol: BaseProtocol | None = protocol  # None once it is lost or has a new transport
        self._attach = attach
        self._context = context
        self._unsent = b""
        self._is_polled = False
        self._has_received_data = False
        self._is_read_finished = False
        self._is_attaching = False
        self._is_eof_pending = False
        self._is_closing = False
        self._is_aborted = False
        self._is_new_transport_paused = False

    def start(self) -> None:
        """Connect the protocol, and deliver the data that has already arrived."""
        assert self._protocol is not None
        self._protocol.connection_made(cast(asyncio.Transport, self))
        self._read_socket()
        if not self._is_read_finished:
            self._manager.poller.add_reader(self._descriptor, self._read_socket)
            self._is_polled = True

    def _read_socket(self) -> None:
        protocol = self._protocol
        if self._is_read_finished or protocol is None:
            return
        try:
            data = self.sock.recv(_READ_SIZE)
        except BlockingIOError:
            return
        except OSError:
            self.abort()
            return
        try:
            if not len(data):
                self._stop_reading()
                protocol.eof_received()
                return
            is_second_read = self._has_received_data
            self._has_received_data = True
            protocol.process_input(data)
            if is_second_read:
                self._start_handover()
        except Exception:
            log.exception("closing connection from %s: internal error", protocol.peer)
            self.abort()

    def _stop_reading(self) -> None:
        self._is_read_finished = True
        if self._is_polled:
            self._is_polled = False
            self._manager.poller.remove_reader(self._descriptor)

    # The transport interface.

    def set_protocol(self, protocol: BaseProtocol) -> None:
        self._protocol = protocol

    def get_extra_info(self, name: str) -> object:
        return self.sock.getsockname() if name == "sockname" else None

    def is_closing(self) -> bool:
        return self._is_closing

    def get_write_buffer_size(self) -> int:
        return len(self._unsent)

    def pause_reading(self) -> None:
        self._start_handover()

    def resume_reading(self) -> None:
        """Do nothing. The new transport starts to read when it is attached."""

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self.writelines([data])

    def writelines(self, chunks: list[bytes | bytearray | memoryview]) -> None:
        if self._is_closing or self._protocol is None:
            return
        data = b"".join(chunks)
        if len(self._unsent):
            self._unsent += data
            return
        try:
            sent_size = self.sock.send(data)
        except BlockingIOError:
            sent_size = 0
        except OSError:
            self.abort()
            return
        if sent_size < len(data):
            self._unsent = data[sent_size:]
            self._protocol.pause_writing()
            self._start_handover()

    def write_eof(self) -> None:
        if len(self._unsent):
            self._is_eof_pending = True
        else:
            shut_down_socket(self.sock, socket.SHUT_WR)

    def close(self) -> None:
        if not self._is_closing:
            self._is_closing = True
            self._stop_reading()
            if not self._is_attaching:
                self._manager.loop.call_soon(self.connection_lost, None, context=self._context)

    def abort(self) -> None:
        self._is_aborted = True
        self.close()

    # The handover, in which this object is the protocol of the new transport.

    def _start_handover(self) -> None:
        if not self._is_attaching and not self._is_closing:
            self._is_attaching = True
            self._stop_reading()
            self._attach(self)

    def connection_made(self, transport: asyncio.Transport) -> None:
        protocol = self._protocol
        assert protocol is not None
        self._protocol = None
        if len(self._unsent) and not self._is_aborted:
            transport.write(self._unsent)
            if not self._is_new_transport_paused:
                protocol.resume_writing()
        transport.set_protocol(cast(asyncio.BaseProtocol, protocol))
        protocol.replace_transport(transport)
        if self._is_aborted:
            transport.abort()
        elif self._is_closing:
            transport.close()
        elif self._is_eof_pending and not transport.is_closing():
            transport.write_eof()

    def pause_writing(self) -> None:
        self._is_new_transport_paused = True

    def connection_lost(self, error: Exception | None) -> None:
        """Close the socket, unless the handover has succeeded."""
        protocol = self._protocol
        if protocol is not None:
            self._protocol = None
            self._is_closing = True
            self.sock.close()
            protocol.connection_lost(error)
