"""One HTTP/1 connection: requests are dispatched one at a time, so responses are sent in request order.

Input passes through three stages, and `process_pending` always advances the last one that it can:

    _unparsed --parser--> _pipeline --actor--> _stream

_unparsed  Received bytes. They are parsed only while `_pipeline` is empty, and reading pauses once they
           and the unread body of `_stream` reach `INPUT_HIGH_WATER`.
_pipeline  Requests whose head is parsed. An invalid request is queued too, with its `error` set, so that
           its response follows those of the valid requests before it.
_stream    The request that is being answered. Its body may still be arriving, and the parser appends to it.

A connection holds a parser only while a request is partly received, so `_parser` also indicates which
timeout applies. After a WebSocket handshake, `_upgrade_handler` replaces all three stages.

The transport reports nothing more after the peer's end-of-file, or while reading is paused, and a client
that has disconnected looks the same as one that has half-closed. Only a write tells them apart, by causing
a reset. `_send_probe` therefore sends one byte that is valid whatever the application writes next.
"""

# Compiled by mypyc.

import socket
from typing import Final, final

from uvactor import State
from uvactor.lowlevel import Port, request_kill, stop_actor

from .._errors import HTTPError
from .._http.message import RequestMessage
from .._http.service import HttpService
from .._http.stream import UpgradeHandler
from .._transport.protocol import INPUT_HIGH_WATER, BaseProtocol
from .._transport.sockets import Address
from .parser import ParserPool, RequestParser
from .stream import MAX_DISCARDED_SIZE, Http1Stream

# Parsed requests take many times the memory of their bytes, so a long pipeline is parsed incrementally.
_PARSE_CHUNK_SIZE: Final = 64 * 1024
# After the peer's end-of-file, a response may be idle for this long before the peer is probed.
_PROBE_DELAY: Final = 0.2


@final
class Http1Protocol(BaseProtocol):
    def __init__(
        self, service: HttpService, parser_pool: ParserPool, sock: socket.socket, peer: Address | None
    ) -> None:
        super().__init__(service, sock, peer)
        self.service = service
        self._parser_pool = parser_pool
        self._port: Port | None = None
        self._parser: RequestParser | None = None
        self._unparsed = b""
        self._pipeline: list[RequestMessage] = []
        self._stream: Http1Stream | None = None
        self._upgrade_handler: UpgradeHandler | None = None
        self._has_responded = False
        self._has_sent_probe = False  # since the application last wrote

    def spawn_actor(self) -> None:
        ref = self.ref = self.service.spawn_actor()
        self._port = self.service.create_port(ref)

    # From the socket to the application.

    def handle_input(self, data: bytes) -> None:
        if self._upgrade_handler is not None:
            self._upgrade_handler.handle_input(data)
        else:
            self._unparsed = self._unparsed + data if len(self._unparsed) else data
            self.process_pending()

    def process_pending(self) -> None:
        if self.is_coalescing_writes:
            return  # a nested call, from a handler that the loop below is running
        self.is_coalescing_writes = True
        while not self.is_closing:
            if len(self._pipeline):
                if self._stream is not None or self.is_write_paused or self.is_yielding:
                    break
                self._dispatch_request(self._pipeline.pop(0))
                if len(self._pipeline):
                    self.yield_if_time_slice_expired()
            elif len(self._unparsed) and not self._is_parser_stopped():
                self._parse_input()
            elif self.is_eof and self._parser is not None and not self._parser.is_stopped:
                self._reject_partial_request(self._parser, 400, "The request is incomplete")
            else:
                if self.is_eof and self._stream is None:
                    self.close(linger=False)
                break
        self.stop_coalescing_writes()
        if self._upgrade_handler is not None:
            self._upgrade_handler.process_pending()
        else:
            self.update_flow_control()
        if self.is_lost and self.ref is not None:
            if self._stream is not None and self._stream.is_streaming:
                request_kill(self.ref)
            else:
                stop_actor(self.ref)

    def update_flow_control(self) -> None:
        """Pause or resume reading according to the amount of buffered input."""
        body_size = 0 if self._stream is None else self._stream.request.buffered_size
        # Reading continues behind a queued request, without parsing, in order to detect a disconnect.
        self.set_reading_paused(len(self._unparsed) + body_size >= INPUT_HIGH_WATER)

    def _is_parser_stopped(self) -> bool:
        return self._parser is not None and self._parser.is_stopped

    def _parse_input(self) -> None:
        parser = self._parser
        if parser is None:
            parser = self._parser = self._parser_pool.acquire_parser()
        data = self._unparsed
        self._unparsed = b""
        if len(data) > _PARSE_CHUNK_SIZE:
            size = max(_PARSE_CHUNK_SIZE, parser.get_remaining_body_size())
            self._unparsed = data[size:]
            data = data[:size]
        partial_request = parser.request if parser.is_in_body else None
        remainder = parser.feed_data(data, self._pipeline)
        if len(remainder):
            self._unparsed = remainder + self._unparsed
        if not (parser.is_in_head or parser.is_in_body or parser.is_stopped):
            self._parser = None
            self._parser_pool.release_parser(parser)
        if partial_request is not None:
            self._on_body_progress(partial_request)

    def _on_body_progress(self, request: RequestMessage) -> None:
        """React to more data, or to an error, in the body of a request whose head was parsed earlier."""
        self.timeout.reset()
        error, stream = request.error, self._stream
        if request.is_body_discarded:
            if error is not None or (request.discarded_size > MAX_DISCARDED_SIZE and not request.is_complete):
                self.close(linger=True)
        elif error is not None and stream is not None and stream.request is request:
            stream.fail_request(error)
        if self.is_in_read and not self._is_time_slice_expired():
            self.notifier.resume_all()
        else:
            self.notifier.notify_all()

    def _reject_partial_request(self, parser: RequestParser, status: int, reason: str) -> None:
        parser.reject_request(status, reason)
        if parser.is_in_body:
            self._on_body_progress(parser.request)

    def _dispatch_request(self, request: RequestMessage) -> None:
        service = self.service
        stream = self._stream = Http1Stream(self, request)
        if service.is_shutting_down and not len(self._pipeline):
            request.keep_alive = False
        if self.exceeds_concurrency_limit and service.count_active_connections() <= service.limit_concurrency:
            self.exceeds_concurrency_limit = False
        if request.error is not None:
            stream.fail_request(request.error)
        elif self.exceeds_concurrency_limit:
            stream.fail_request(HTTPError(503))
        elif service.handler_context is None:
            service.handle_request(stream)
        elif self._port is not None:
            self._port.deliver(stream)

    # Calls from the stream.

    def write_head(self, head: bytes) -> None:
        """Write a response head, without its first byte if a probe has sent that."""
        self.write(head[1:] if self._has_sent_probe else head)
        self.on_response_progress()

    def on_response_progress(self) -> None:
        self._has_sent_probe = False
        if self.is_eof or self.is_read_paused:
            self.timeout.reset()

    def on_response_complete(self, request: RequestMessage) -> None:
        """Close the connection or continue with the next request."""
        self._has_responded = True
        self._has_sent_probe = False
        self._stream = None
        self.timeout.reset()
        if not request.keep_alive:
            has_more_input = len(self._pipeline) > 0 or len(self._unparsed) > 0 or self._parser is not None
            self.close(linger=has_more_input or not request.is_complete or self.service.is_shutting_down)
        self.notifier.notify_all()
        self.process_pending()

    def switch_protocol(self, handler: UpgradeHandler) -> bytes:
        """Pass all further input to `handler`. Return the input that followed the handshake."""
        self._upgrade_handler = handler
        buffered_input = self._unparsed
        self._unparsed = b""
        self._parser = None
        return buffered_input

    # Timeouts and termination.

    def check_protocol_timeouts(self, now: float) -> None:
        options = self.service.options
        parser, stream = self._parser, self._stream
        if self._upgrade_handler is not None:
            self._upgrade_handler.check_protocol_timeouts(now)
        elif stream is not None and (self.is_eof or self.is_read_paused):
            self._check_unobserved_peer(stream, now)
        elif len(self._pipeline):
            self.timeout.reset()  # the server is the cause of this delay
        elif parser is not None and parser.is_in_body and not parser.request.expects_continue:
            if self.timeout.has_expired("request body", now, options.timeout_body):
                self._reject_partial_request(parser, 408, "Timed out while reading the request body")
        elif stream is not None and stream.is_awaiting_continue:
            self._check_unread_body(stream, "awaiting continue", now)
        elif stream is not None:
            self.timeout.reset()
        elif parser is not None:
            if self.timeout.has_expired("request head", now, options.timeout_head):
                self._reject_partial_request(parser, 408, "Timed out while reading the request head")
                self.process_pending()
        else:
            idle_timeout = options.timeout_keep_alive if self._has_responded else options.timeout_head
            if self.timeout.has_expired("idle", now, idle_timeout):
                self.close(linger=False)

    def _check_unobserved_peer(self, stream: Http1Stream, now: float) -> None:
        """Detect a disconnect while the transport is not reading, and limit the half-closed state."""
        options = self.service.options
        if self.is_reset_by_peer():
            self.abort()
        elif not self.is_eof:
            if self.timeout.has_expired("reading paused", now, options.timeout_body):
                self._send_probe(stream)
            self._check_unread_body(stream, "reading paused", now)
        elif self.timeout.has_expired("half-closed", now, options.timeout_keep_alive):
            self.reset()
        elif self.timeout.has_expired("half-closed", now, _PROBE_DELAY):
            self._send_probe(stream)

    def _check_unread_body(self, stream: Http1Stream, state: str, now: float) -> None:
        """Fail an incomplete request once the connection has been in `state` for `timeout_unread_body`."""
        parser = self._parser
        if parser is None or stream.request.is_complete:
            return
        if self.timeout.has_expired(state, now, self.service.options.timeout_unread_body):
            error = stream.report_unread_body()
            self._reject_partial_request(parser, error.status, error.message)

    def _send_probe(self, stream: Http1Stream) -> None:
        """Send the "H" of the status line, or a leading zero of the next chunk's size."""
        if not self._has_sent_probe and (stream.is_chunked or not stream.status):
            self._has_sent_probe = True
            self.write(b"0" if stream.is_chunked else b"H")
            self.flush()

    def is_handler_running(self) -> bool:
        return self._stream is not None

    def disable_keep_alive(self) -> None:
        if self._stream is not None and not len(self._pipeline):
            self._stream.request.keep_alive = False

    def shutdown(self) -> None:
        parser = self._parser
        if self._upgrade_handler is not None:
            self._upgrade_handler.shutdown()
        elif self._stream is not None:
            self._stream.shutdown()
        elif not len(self._pipeline) and (parser is None or parser.is_in_body):
            self.close(linger=parser is not None)

    def on_actor_terminated(self, state: State) -> None:
        self._port = None
        if self._stream is not None:
            self._stream.fail_request(HTTPError(500 if state is State.FAILED else 503))
        self.close(linger=True)


@final
class Http1ProtocolFactory:
    """Creates the protocol of each connection of one HTTP server."""

    def __init__(self, service: HttpService) -> None:
        self._service = service
        self._parser_pool = ParserPool(service.options, service.supports_websocket)

    def __call__(self, sock: socket.socket, peer: Address | None) -> BaseProtocol:
        return Http1Protocol(self._service, self._parser_pool, sock, peer)
