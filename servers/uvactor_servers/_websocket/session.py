"""`WebSocketSession`: one WebSocket, from the validated handshake to the closed socket.

    HANDSHAKE --accept--> OPEN --close--> CLOSING --peer's close frame, or timeout--> CLOSED
        |                   |                                                           ^
        +-------------------+--- peer's close frame, protocol error, disconnect --------+

Input passes through three buffers, and backpressure propagates through them in reverse:

    socket --> _parser --parse_frame--> _fragments --> _messages --poll_message--> application

Parsing stops while `_messages` is full, and reading pauses once `_parser` is full too. Input that was
received before a disconnect is still parsed and delivered, so the session can be OPEN after its connection
has closed. `is_disconnected` therefore means only that nothing can be sent.

Every state has a deadline. In OPEN it is the ping timeout, which any input restarts. While reading is paused
no pong can arrive, so each message that the application takes restarts it instead.
"""

# Compiled by mypyc.

import asyncio
from collections.abc import Callable
from typing import Final, final

from websockets.exceptions import PayloadTooBig, ProtocolError
from websockets.extensions.permessage_deflate import PerMessageDeflate
from websockets.frames import Close

from .._errors import ClientDisconnected, HTTPError
from .._http.response_headers import ResponseHeaders
from .._http.stream import HttpStream
from .._transport.protocol import INPUT_HIGH_WATER, log
from .frames import BINARY, CLOSE, CONTINUATION, PING, PONG, TEXT, FrameParser, serialize_frame

_HANDSHAKE: Final = 0
_OPEN: Final = 1
_CLOSING: Final = 2
_CLOSED: Final = 3

_PROTOCOL_ERROR: Final = 1002
_ABNORMAL_CLOSURE: Final = 1006
_INVALID_DATA: Final = 1007
_MESSAGE_TOO_BIG: Final = 1009
_INTERNAL_ERROR: Final = 1011
_SERVICE_RESTART: Final = 1012

_MESSAGE_OVERHEAD: Final = 256  # added to the size of each queued message, so that empty ones count too
_MAX_CLOSE_TIMEOUT: Final = 10.0
_MAX_CACHED_FRAME_SIZE: Final = 1024 * 1024


@final
class _FrameCache:
    """The last uncompressed message and its frame.

    A broadcast sends one object to many sessions, which then share one serialization and one copy in their
    write buffers.
    """

    def __init__(self) -> None:
        self.message: object = None
        self.frame = b""


_frame_cache: Final = _FrameCache()


@final
class WebSocketSession:
    """The protocol state of one WebSocket. After `accept`, it is its connection's `UpgradeHandler`."""

    def __init__(
        self,
        stream: HttpStream,
        response_headers: ResponseHeaders,
        subprotocols: list[str],
        compression: PerMessageDeflate | None,
    ) -> None:
        self.stream = stream
        self.connection = stream.connection
        self.response_headers = response_headers  # of the 101 response
        self.subprotocols = subprotocols  # offered by the client
        self.is_accepted = False
        self.close_code = _ABNORMAL_CLOSURE
        self.close_reason = ""
        self.poll_count = 0
        self.on_disconnect: Callable[[], None] | None = None  # called once `is_disconnected` is true
        self._state = _HANDSHAKE
        self._compression = compression
        self._max_size = stream.service.options.ws_max_size

        self._parser = FrameParser(compression, self._max_size)
        self._fragments: bytearray | None = None  # of the incomplete message
        self._is_text = False
        self._messages: list[str | bytes] = []  # a few hundred at most, and an empty deque is 600 bytes
        self._queued_size = 0
        self._is_pong_blocked = False
        self._is_awaiting_pong = False
        stream.service.loop.call_soon(self._watch_handshake, None)

    # The opening handshake.

    def accept(self, subprotocol: str | None) -> None:
        """Send the 101 response. Raises `ClientDisconnected` if the handshake has already ended."""
        if self.is_disconnected():
            raise ClientDisconnected
        if subprotocol:
            self.response_headers.add_header(b"sec-websocket-protocol", subprotocol.encode("ascii"))
        self._state = _OPEN
        self.is_accepted = True
        self._parser.feed_data(self.stream.upgrade_to_websocket(self.response_headers, self))
        self.process_pending()
        if self.stream.service.is_shutting_down:
            self.shutdown()

    def _watch_handshake(self, state_change: asyncio.Future[None] | None) -> None:
        """Detect a disconnect before `accept`, while the connection does not call this session yet."""
        if self._state != _HANDSHAKE:
            return
        if self.connection.is_closing or self.connection.is_eof:
            self._terminate()
        else:
            self.connection.wait_for_state_change().add_done_callback(self._watch_handshake)

    # From the socket to the application.

    def handle_input(self, data: bytes) -> None:
        self._record_liveness()
        self._parser.feed_data(data)
        self._process_input()
        self.connection.notifier.resume_all()

    def process_pending(self) -> None:
        self._process_input()
        self.connection.notifier.notify_all()

    def _process_input(self) -> None:
        """Parse as many frames as backpressure allows, and then update flow control and detect end-of-file."""
        connection, parser = self.connection, self._parser
        try:
            while parser.has_input() and self._can_parse():
                payload = parser.parse_frame()
                if payload is not None:
                    self._handle_frame(parser.opcode, parser.is_final, payload)
                if parser.has_input():
                    connection.yield_if_time_slice_expired()
        except ProtocolError as error:
            self._fail(_PROTOCOL_ERROR, str(error))
        except PayloadTooBig:
            self._fail(_MESSAGE_TOO_BIG, f"message is larger than {self._max_size} bytes")
        except UnicodeDecodeError:
            self._fail(_INVALID_DATA, "text is not valid UTF-8")
        connection.set_reading_paused(parser.has_input() and parser.get_backlog_size() >= INPUT_HIGH_WATER)
        if connection.is_eof or connection.is_closing:
            connection.close(linger=False)
            if not parser.has_input():
                self._state = _CLOSED
            self._report_disconnect()

    def _can_parse(self) -> bool:
        if self._is_pong_blocked:  # a peer that pings and does not read must not fill the write buffer
            if self.connection.is_write_paused:
                return False
            self._is_pong_blocked = False
        if self.connection.is_yielding:
            return False
        return self._state == _CLOSING or (self._state == _OPEN and self._queued_size < INPUT_HIGH_WATER)

    def _handle_frame(self, opcode: int, is_final: bool, payload: bytes) -> None:
        if opcode in (TEXT, BINARY):
            if self._fragments is not None:
                raise ProtocolError("expected a continuation frame")
            self._is_text = opcode == TEXT
            if is_final:
                self._queue_message(payload)
            else:
                self._fragments = bytearray(payload)
        elif opcode == CONTINUATION:
            self._append_fragment(payload, is_final)
        elif opcode == PING:
            self._send_control_frame(PONG, payload)
            self._is_pong_blocked = self.connection.is_write_paused
        elif opcode == CLOSE:
            close = Close.parse(payload)
            if self._state == _OPEN:
                self.close_code, self.close_reason = int(close.code), close.reason
                self._send_control_frame(CLOSE, payload)
            self._terminate()

    def _append_fragment(self, payload: bytes, is_final: bool) -> None:
        fragments = self._fragments
        if fragments is None:
            raise ProtocolError("unexpected continuation frame")
        self._check_size(len(fragments) + len(payload))
        fragments += payload
        if is_final:
            self._fragments = None
            self._queue_message(fragments.take_bytes())

    def _check_size(self, size: int) -> None:
        if size > self._max_size:
            raise PayloadTooBig(size, self._max_size)

    def _queue_message(self, payload: bytes) -> None:
        self._check_size(len(payload))
        if self._state == _OPEN:
            message: str | bytes = payload.decode() if self._is_text else payload
            self._messages.append(message)
            self._queued_size += len(message) + _MESSAGE_OVERHEAD

    def poll_message(self) -> str | bytes | None:
        """Remove and return the next message. After None, call `wait_for_message`."""
        self.poll_count += 1
        if not self._queued_size and self._parser.has_input():
            self.process_pending()
        if not self._queued_size or self.connection.is_yielding:
            return None
        message = self._messages.pop(0)
        self._queued_size -= len(message) + _MESSAGE_OVERHEAD
        if self._queued_size or self._parser.has_input():
            self.connection.yield_if_time_slice_expired()
            if self._parser.has_input():
                self._record_liveness()
        return message

    def wait_for_message(self) -> asyncio.Future[None] | None:
        """Return a future to await before the next `poll_message`, or None if no more messages will arrive."""
        if not self._queued_size and (
            self._state >= _CLOSING or (self.connection.is_closing and not self._parser.has_input())
        ):
            return None
        return self.connection.wait_for_state_change()

    # From the application to the socket.

    def is_disconnected(self) -> bool:
        """Return True if no more messages can be sent."""
        return self._state >= _CLOSING or self.connection.is_closing

    def is_write_paused(self) -> bool:
        """Return True if a sender must `drain` the connection before `send_message`."""
        return self.connection.is_write_paused

    def send_message(self, message: object) -> bool:
        """Send a `str` as text or a bytes-like object as binary. Return True if the caller must `drain`.

        Raises `ClientDisconnected` if the session is closing.
        """
        if self.is_disconnected():
            raise ClientDisconnected
        self.connection.write(self._serialize_message(message))
        if self._queued_size:
            self.connection.defer_flush()  # the replies to the queued messages can share a system call
        else:
            self.connection.schedule_flush()
        return self.connection.should_drain()

    def push_message(self, message: object) -> None:
        """Send a message for a sender that cannot wait. Aborts the connection beyond `limit_output`."""
        connection = self.connection
        if self.is_disconnected():
            return
        limit = self.stream.service.options.limit_output if connection.is_write_paused else 0
        if 0 < limit < connection.get_write_buffer_size():
            log.warning(
                "closing WebSocket from %s: unsent output exceeds limit_output=%d bytes",
                connection.peer,
                limit,
            )
            connection.abort()
        else:
            connection.write(self._serialize_message(message))
            connection.defer_flush()

    def _serialize_message(self, message: object) -> bytes:
        if not isinstance(message, str):
            message = _convert_to_bytes(message)
        if message is _frame_cache.message and self._compression is None:
            return _frame_cache.frame
        if isinstance(message, str):
            frame = serialize_frame(TEXT, message.encode(), self._compression)
        else:
            frame = serialize_frame(BINARY, message, self._compression)
        if self._compression is None and len(frame) <= _MAX_CACHED_FRAME_SIZE:
            _frame_cache.message = message
            _frame_cache.frame = frame
        return frame

    def _send_control_frame(self, opcode: int, payload: bytes) -> None:
        self.connection.write(serialize_frame(opcode, payload, None))
        self.connection.schedule_flush()

    # Closing.

    def close(self, code: int, reason: str) -> None:
        """Start the closing handshake or, before `accept`, reject with 403. Does nothing if already closing.

        Raises `ValueError` if `code` or `reason` cannot be sent.
        """
        if self._state == _HANDSHAKE:
            self.reject(HTTPError(403))
        elif not self.is_disconnected():
            self._send_close_frame(code, reason)
            self._report_disconnect()
            self.process_pending()

    def reject(self, error: HTTPError) -> None:
        """Respond to the handshake with `error`."""
        self.stream.fail_request(error)
        self._terminate()

    def shutdown(self) -> None:
        self._fail(_SERVICE_RESTART, "")

    def _send_close_frame(self, code: int, reason: str) -> None:
        try:
            self._send_control_frame(CLOSE, Close(code, reason).serialize())
        except ProtocolError as error:
            raise ValueError(f"cannot close with code {code} and reason {reason!r}: {error}") from None
        self._state = _CLOSING
        self.close_code, self.close_reason = int(code), reason

    def _fail(self, code: int, reason: str) -> None:
        """Send a close frame, and close the connection without waiting for the peer's."""
        if self._state == _OPEN:
            self._send_close_frame(code, reason)
        self._terminate()

    def _terminate(self) -> None:
        self._state = _CLOSED
        self._fragments = None
        self.connection.close(linger=True)
        self.connection.notifier.notify_all()
        self._report_disconnect()

    def _report_disconnect(self) -> None:
        callback = self.on_disconnect
        if callback is not None:
            self.on_disconnect = None
            callback()

    # Timeouts.

    def _record_liveness(self) -> None:
        if self._is_awaiting_pong:
            self._is_awaiting_pong = False
            self.connection.timeout.reset()

    def check_protocol_timeouts(self, now: float) -> None:
        options, timeout = self.stream.service.options, self.connection.timeout
        if self.connection.is_read_paused and self.connection.is_reset_by_peer():
            self.connection.abort()
        elif self._state != _OPEN:
            if timeout.has_expired("close frame", now, min(options.timeout_write, _MAX_CLOSE_TIMEOUT)):
                self._terminate()
        elif self._is_awaiting_pong and options.ws_ping_timeout:
            if timeout.has_expired("pong", now, options.ws_ping_timeout):
                self._fail(_INTERNAL_ERROR, "keepalive ping timeout")
        elif options.ws_ping_interval and timeout.has_expired("ping", now, options.ws_ping_interval):
            timeout.reset()
            self._is_awaiting_pong = True
            self._send_control_frame(PING, b"")


def _convert_to_bytes(data: object) -> bytes:
    if isinstance(data, bytes):
        return data
    if isinstance(data, bytearray | memoryview):
        return bytes(data)
    raise TypeError(f"a WebSocket message must be str or bytes, not {type(data).__name__}")
