"""Chooses between HTTP/1 and HTTP/2 for each connection of a server that has `http2=True`.

An HTTP/2 client starts with a fixed preface, whether it learned of the server's support from ALPN or knew in
advance, so the first bytes decide in both cases. A server without `http2=True` does not use this module.
"""

# Compiled by mypyc.

import asyncio
import socket
from typing import Final, cast, final

from .._http.service import HttpService
from .._http1.protocol import Http1ProtocolFactory
from .._transport.protocol import BaseProtocol
from .._transport.sockets import Address
from .protocol import Http2Protocol
from .scheduler import HandlerCounter

_PREFACE: Final = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


@final
class NegotiatingProtocolFactory:
    """Creates the protocol of each connection of one server that supports both versions."""

    def __init__(self, service: HttpService) -> None:
        self.service = service
        self._create_http1_protocol = Http1ProtocolFactory(service)
        self._handler_counter = HandlerCounter()
        if service.options.ssl is not None:
            service.options.ssl.set_alpn_protocols(["h2", "http/1.1"])

    def __call__(self, sock: socket.socket, peer: Address | None) -> BaseProtocol:
        return PrefaceDetector(self, sock, peer)

    def create_protocol(self, is_http2: bool, sock: socket.socket, peer: Address | None) -> BaseProtocol:
        if is_http2:
            return Http2Protocol(self.service, self._handler_counter, sock, peer)
        return self._create_http1_protocol(sock, peer)


@final
class PrefaceDetector(BaseProtocol):
    """Owns a connection until its version is known, then replaces itself with that version's protocol."""

    def __init__(
        self, factory: NegotiatingProtocolFactory, sock: socket.socket, peer: Address | None
    ) -> None:
        super().__init__(factory.service, sock, peer)
        self._factory = factory
        self._received = b""

    def spawn_actor(self) -> None:
        """Do nothing. The protocol that takes over spawns the actor."""

    def data_received(self, data: bytes) -> None:
        self.process_input(data)  # never deferred, since later events must go to the protocol that takes over

    def handle_input(self, data: bytes) -> None:
        self._received += data
        is_http2 = self._received.startswith(_PREFACE)
        if is_http2 or not _PREFACE.startswith(self._received):
            self._transfer_connection(self._factory.create_protocol(is_http2, self.sock, self.peer))

    def _transfer_connection(self, protocol: BaseProtocol) -> None:
        protocol.exceeds_concurrency_limit = self.exceeds_concurrency_limit
        self.manager.connections.discard(self)
        self.manager.connections.add(protocol)
        self.transport.set_protocol(cast(asyncio.BaseProtocol, protocol))
        protocol.connection_made(self.transport)
        protocol.process_input(self._received)

    def process_pending(self) -> None:
        if self.is_eof:
            self.close(linger=False)

    def check_protocol_timeouts(self, now: float) -> None:
        if self.timeout.has_expired("preface", now, self.manager.options.timeout_head):
            self.close(linger=False)

    def shutdown(self) -> None:
        self.close(linger=False)
