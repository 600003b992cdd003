"""The `HttpStream` of HTTP/1: chooses how a response is framed, and whether the connection is reused."""

# Compiled by mypyc.

from typing import TYPE_CHECKING, Final, final

from .._http.message import UNKNOWN_LENGTH, RequestMessage
from .._http.response_headers import ResponseHeaders
from .._http.stream import HttpStream, UpgradeHandler
from .._transport.sockets import set_reset_on_close
from .encoder import (
    CHUNKED_FRAMING,
    CONTINUE_RESPONSE,
    NO_FRAMING,
    WEBSOCKET_FRAMING,
    encode_chunk_size,
    encode_head,
    encode_last_chunk,
    encode_length_framing,
)

if TYPE_CHECKING:
    from .protocol import Http1Protocol

# Up to this much of an unread request body is discarded to reuse the connection. More closes it.
MAX_DISCARDED_SIZE: Final = 256 * 1024


@final
class Http1Stream(HttpStream):
    """A request that has exclusive use of its connection until the response is finished."""

    def __init__(self, protocol: Http1Protocol, request: RequestMessage) -> None:
        super().__init__(protocol.service, protocol, request)
        self._protocol = protocol
        self.is_chunked = False
        self._is_close_delimited = False

    def write_continue(self) -> None:
        self._protocol.write_head(CONTINUE_RESPONSE)
        self._protocol.schedule_flush()

    def write_head(self, status: int, headers: ResponseHeaders, content_length: int) -> None:
        request = self.request
        if headers.closes_connection or (not request.is_complete and not self._can_skip_body()):
            request.keep_alive = False
        is_http_10 = request.http_version == "1.0"
        if content_length != UNKNOWN_LENGTH:
            framing = encode_length_framing(content_length)
        elif not self.has_response_body:
            framing = NO_FRAMING
        elif is_http_10:
            framing = NO_FRAMING
            self._is_close_delimited = True
            # An orderly close marks the end of this body, so every other close, even by a crash, must reset.
            set_reset_on_close(self._protocol.sock, True)
            request.keep_alive = False
        else:
            framing = CHUNKED_FRAMING
            self.is_chunked = True
        if not request.keep_alive:
            framing = b"connection: close\r\n" + framing
        elif is_http_10:
            framing = b"connection: keep-alive\r\n" + framing
        self._write_encoded_head(status, headers, framing)

    def _write_encoded_head(self, status: int, headers: ResponseHeaders, framing: bytes) -> None:
        service = self.service
        self._protocol.write_head(encode_head(status, service.date, service.extra_fields, headers, framing))

    def _can_skip_body(self) -> bool:
        """Return True if the next request can be expected after the rest of this request's body."""
        request = self.request
        remaining_size = request.content_length - request.received_size
        return self.is_reading_body or not (request.expects_continue or remaining_size > MAX_DISCARDED_SIZE)

    def write_data(self, data: bytes) -> None:
        if self.is_chunked:
            self._protocol.append_output(encode_chunk_size(len(data)))
            self._protocol.append_output(data)
            self._protocol.write(b"\r\n")
        else:
            self._protocol.write(data)
        self._protocol.on_response_progress()

    def write_end(self, trailers: ResponseHeaders | None) -> None:
        if self.is_chunked:
            self._protocol.write(encode_last_chunk(trailers))
        elif self._is_close_delimited and not self.is_closing:
            set_reset_on_close(self._protocol.sock, False)
        self._protocol.on_response_complete(self.request)

    def on_body_consumed(self, size: int) -> None:
        if self._protocol.is_read_paused:
            self._protocol.update_flow_control()

    def abort_response(self) -> None:
        if self._is_close_delimited:
            self._protocol.flush()
            self._protocol.reset()
        else:
            self._protocol.close(linger=True)

    def upgrade_to_websocket(self, headers: ResponseHeaders, handler: UpgradeHandler) -> bytes:
        self.has_response_body = False
        self._write_encoded_head(101, headers, WEBSOCKET_FRAMING)
        self.record_status(101)
        self._protocol.flush()
        return self._protocol.switch_protocol(handler)
