"""`HttpStream`: one request and its response, as an application sees them under any HTTP version.

The response advances in one direction:

    not started --start_response--> started --write_body...--> started --end_response--> finished

`send_error` is valid in every state. It sends an error response if none has started, and otherwise aborts
the response so that the client can detect the truncation.

No method blocks or raises because the client has disconnected, except `read_body`; output is dropped once
`is_closing` is true. A coroutine that needs more input, or capacity for output, awaits
`wait_for_state_change` and checks again.

This class implements the rules that all versions share: which responses have a body, Content-Length
enforcement, 100-continue, counters and the access log. A subclass implements framing and flow control.
"""

# Compiled by mypyc.

import asyncio
import time
from typing import Final, Protocol

from .._errors import ClientDisconnected, HTTPError
from .._transport.protocol import BaseProtocol, log
from .._transport.sockets import Address
from .access_log import log_access
from .message import UNKNOWN_LENGTH, RequestMessage
from .response_headers import PLAIN_TEXT_HEADERS, ResponseHeaders
from .service import HttpService

# At shutdown, an event stream may run for this long, so that one that is about to end is not truncated.
_EVENT_STREAM_SHUTDOWN_TIMEOUT: Final = 2.0


class UpgradeHandler(Protocol):
    """Takes over a connection after a 101 response. The methods correspond to those of `BaseProtocol`."""

    def handle_input(self, data: bytes) -> None: ...

    def process_pending(self) -> None: ...

    def check_protocol_timeouts(self, now: float) -> None: ...

    def shutdown(self) -> None: ...


class HttpStream:
    """The interface between an HTTP protocol and an application."""

    def __init__(self, service: HttpService, connection: BaseProtocol, request: RequestMessage) -> None:
        self.service = service
        self.connection = connection
        self.request = request
        self.status = 0  # 0 until the response has started
        self.has_response_body = True  # False for HEAD, 204 and 304
        self.is_finished = False
        self.is_reading_body = False
        # Set by the application while its actor produces a body. The protocol kills the actor on disconnect.
        self.is_streaming = False
        self._remaining_length = UNKNOWN_LENGTH
        self._content_type: bytes | None = None
        self._start_time = time.monotonic() if service.has_access_log else 0.0

    # State. The defaults suit a stream that has its connection to itself.

    @property
    def is_closing(self) -> bool:
        """True if the response can no longer be delivered: the connection is closing or the stream was reset."""
        return self.connection.is_closing

    @property
    def is_half_closed(self) -> bool:
        """True if the client has closed its side of the connection, which usually means a disconnect."""
        return self.connection.is_eof

    @property
    def is_write_paused(self) -> bool:
        """True while flow control blocks output. False once the stream is closing and its output is dropped."""
        return self.connection.is_write_paused

    def wait_for_state_change(self) -> asyncio.Future[None]:
        """Return a future that resolves when body data arrives, a property above changes, or the response ends."""
        return self.connection.wait_for_state_change()

    def should_drain(self) -> bool:
        """Return True if a producer that has just written must await `drain(stream)`."""
        return self.connection.should_drain() or self.is_write_paused or self.is_closing

    def flush(self) -> None:
        """Send the output written so far, now or with the current batch."""
        self.connection.schedule_flush()

    def defer_flush(self) -> None:
        """Send the output by the next loop iteration, so that it can share a system call with what follows."""
        self.connection.defer_flush()

    # Framing and flow control, for subclasses to implement. Applications call the methods further below.

    def write_continue(self) -> None:
        """Send a 100 response."""
        raise NotImplementedError

    def write_head(self, status: int, headers: ResponseHeaders, content_length: int) -> None:
        """Write the response head, with the service's `date` and `extra_fields`, and `content_length` if known."""
        raise NotImplementedError

    def write_data(self, data: bytes) -> None:
        """Write a non-empty part of the response body."""
        raise NotImplementedError

    def write_end(self, trailers: ResponseHeaders | None) -> None:
        """Terminate the response, flush it, and wake the waiters of `wait_for_state_change`."""
        raise NotImplementedError

    def on_body_consumed(self, size: int) -> None:
        """Let the client send more, after the application has read `size` bytes of the request body."""
        raise NotImplementedError

    def abort_response(self) -> None:
        """End an unfinished response in a way that the client cannot mistake for completion."""
        raise NotImplementedError

    def on_handler_finished(self) -> None:
        """Called when the application's task for this stream has ended."""

    def upgrade_to_websocket(self, headers: ResponseHeaders, handler: UpgradeHandler) -> bytes:
        """Send a 101 response and pass all further input to `handler`. Return the input already buffered.

        Only a protocol that sets `RequestMessage.is_websocket` implements this.
        """
        raise NotImplementedError

    # The request.

    def get_client(self) -> Address | None:
        """Return the client's address, as reported by a trusted proxy if there is one."""
        proxies = self.service.trusted_proxies
        if self.request.has_proxy_headers and proxies is not None:
            return proxies.resolve_client(self.connection.peer, self.request.get_header_pairs())
        return self.connection.peer

    def is_secure(self) -> bool:
        """Return True if the client uses TLS, as reported by a trusted proxy if there is one."""
        proxies = self.service.trusted_proxies
        if self.request.has_proxy_headers and proxies is not None:
            headers = self.request.get_header_pairs()
            return proxies.resolve_is_secure(self.connection.peer, self.service.is_tls, headers)
        return self.service.is_tls

    def read_body(self) -> bytes:
        """Remove and return the buffered part of the request body, which may be empty.

        Raises `ClientDisconnected` if the rest of the body can no longer be read.
        """
        request = self.request
        if request.is_body_discarded or (not request.is_complete and self.is_closing):
            raise ClientDisconnected("the request ended before its body was received")
        if not request.is_complete:
            self.is_reading_body = True
            if self.is_awaiting_continue:
                self.write_continue()
            request.expects_continue = False
        data = request.take_body()
        self.on_body_consumed(len(data))
        return data

    @property
    def is_awaiting_continue(self) -> bool:
        """True while the client withholds the body until it receives a 100 or a final response."""
        return self.request.expects_continue and not self.status

    def report_unread_body(self) -> HTTPError:
        """Log that `timeout_unread_body` has expired, and return the error to fail the request with."""
        log.warning(
            "failing %s from %s: the application did not read the request body for timeout_unread_body=%g s",
            self.request.format_for_log(),
            self.connection.peer,
            self.service.options.timeout_unread_body,
        )
        return HTTPError(503, "Timed out waiting for the application to read the request body")

    # The response.

    def start_response(self, status: int, headers: ResponseHeaders, content_length: int) -> None:
        """Write the head of a response whose body has `content_length` bytes, or `UNKNOWN_LENGTH`."""
        if status == 204 or status == 304:
            self.has_response_body = False
            content_length = UNKNOWN_LENGTH if status == 204 else headers.content_length
        elif self.request.method == "HEAD":
            self.has_response_body = False
        else:
            self._remaining_length = content_length
        self.write_head(status, headers, content_length)
        self.record_status(status)
        self._content_type = headers.content_type
        if self.service.is_shutting_down:
            self.shutdown()

    def record_status(self, status: int) -> None:
        """Mark the response as started, count it, and write the access log."""
        self.status = status
        self.service.response_counts[status // 100] += 1
        if self.service.has_access_log:
            log_access(self.get_client(), self.request, status, time.monotonic() - self._start_time)

    def write_body(self, data: bytes) -> None:
        """Write a part of the body. Raises `RuntimeError` if it exceeds the declared length."""
        size = len(data)
        if size == 0 or not self.has_response_body:
            return
        if self._remaining_length != UNKNOWN_LENGTH:
            if size > self._remaining_length:
                raise RuntimeError("the response body is longer than its content-length")
            self._remaining_length -= size
        self.write_data(data)

    def end_response(self, trailers: ResponseHeaders | None) -> None:
        """Finish the response. Raises `RuntimeError` if the body is shorter than the declared length."""
        if self._remaining_length > 0:
            raise RuntimeError("the response body is shorter than its content-length")
        self.is_finished = True
        if not self.request.is_complete:
            self.request.discard_body()
        self.write_end(trailers)

    def send_response(self, status: int, headers: ResponseHeaders, body: bytes) -> None:
        """Send a complete response."""
        self.is_reading_body = False
        declared_length = headers.content_length
        self.start_response(
            status, headers, len(body) if declared_length == UNKNOWN_LENGTH else declared_length
        )
        self.write_body(body)
        self.end_response(None)

    def send_error(self, error: HTTPError) -> None:
        """Respond with `error`, or abort the response if it has already started."""
        if self.is_finished or self.is_closing:
            return
        if self.status:
            self.abort_response()
        else:
            self.send_response(error.status, PLAIN_TEXT_HEADERS, error.message.encode(errors="replace"))

    def shutdown(self) -> None:
        """Abort the response soon if it is an event stream, which would otherwise delay shutdown indefinitely.

        The application observes a disconnect, and an `EventSource` client reconnects.
        """
        if self._content_type is not None and self._content_type.lower().startswith(b"text/event-stream"):
            timeout = min(_EVENT_STREAM_SHUTDOWN_TIMEOUT, self.service.options.timeout_graceful_shutdown / 2)
            self.service.loop.call_later(timeout, self.send_error, HTTPError(503))

    def fail_request(self, error: HTTPError) -> None:
        """Like `send_error`, and do not reuse an HTTP/1 connection."""
        log.debug("request from %s failed: %s", self.connection.peer, error)
        self.request.keep_alive = False
        self.send_error(error)
