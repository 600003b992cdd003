"""Translates between ASGI's `http.*` messages and an `HttpStream`."""

# Compiled by mypyc.

from collections.abc import Mapping
from typing import Any, ClassVar, final

from .._errors import HTTPError
from .._http.response_headers import ResponseHeaders, check_status
from .._http.stream import HttpStream
from .._http.syntax import has_token
from .._transport.protocol import log
from . import http_async
from .types import AsgiMessage


@final
class HttpCall:
    """The `receive` and `send` callables of one request."""

    def __init__(self, stream: HttpStream) -> None:
        self.stream = stream
        self._is_body_delivered = False
        self._is_disconnect_delivered = False
        self._is_started = False
        self._is_body_sent = False
        self._has_trailers = False
        self._trailers: ResponseHeaders | None = None

    receive: ClassVar = http_async.receive
    send: ClassVar = http_async.send

    def poll_message(self) -> AsgiMessage | None:
        """Return the next message for `receive`, or None if it has to wait."""
        stream = self.stream
        request = stream.request
        if self._is_body_delivered:
            is_disconnected = stream.is_half_closed or stream.is_closing
        else:
            is_disconnected = stream.is_closing and not request.is_complete
        if stream.is_finished or is_disconnected:
            self._is_disconnect_delivered = True
            return {"type": "http.disconnect"}
        if not self._is_body_delivered:
            body = stream.read_body()
            if len(body) or request.is_complete:
                self._is_body_delivered = request.is_complete
                return {"type": "http.request", "body": body, "more_body": not request.is_complete}
        return None

    def process_message(self, mapping: Mapping[str, Any]) -> bool:
        """Apply a message from `send`. Return True if the caller must `drain` the stream."""
        stream = self.stream
        if stream.is_closing and not (stream.is_finished and self._is_body_sent):
            return True  # so that an application that keeps sending yields to the event loop
        message = convert_to_dict(mapping)
        message_type: object = message["type"]
        if not self._is_started:
            _check_message_type("http.response.start", message_type)
            self._start_response(message)
        elif not self._is_body_sent:
            _check_message_type("http.response.body", message_type)
            body = _convert_to_bytes(message.get("body", b""))
            stream.write_body(body)
            if message.get("more_body"):
                stream.flush()
                return stream.should_drain()
            self._is_body_sent = True
            if not self._has_trailers:
                stream.end_response(None)
            stream.flush()  # the application may have more work to do before it suspends
        elif stream.is_finished:
            raise RuntimeError(f"unexpected ASGI message {message_type!r} after the response was complete")
        else:
            _check_message_type("http.response.trailers", message_type)
            self._add_trailers(message)
        return False

    def _start_response(self, message: AsgiMessage) -> None:
        status: int = message["status"]
        check_status(status)
        headers = add_message_headers(ResponseHeaders(), message)
        self._is_started = True
        self._has_trailers = bool(message.get("trailers"))
        self.stream.start_response(status, headers, headers.content_length)
        self.stream.defer_flush()

    def _add_trailers(self, message: AsgiMessage) -> None:
        self._trailers = add_message_headers(self._trailers or ResponseHeaders(), message)
        if not message.get("more_trailers"):
            headers = self.stream.request.get_header_pairs()
            accepts_trailers = any(name == b"te" and has_token(value, b"trailers") for name, value in headers)
            self.stream.end_response(self._trailers if accepts_trailers else None)

    def is_disconnected(self) -> bool:
        return self.stream.is_closing

    def on_return(self) -> None:
        if self.stream.is_finished or self.stream.is_closing:
            return
        if self._is_disconnect_delivered:
            self.stream.abort_response()
        else:
            log.error("the ASGI application returned without completing its response")
            self.on_error()

    def on_error(self) -> None:
        self.stream.fail_request(HTTPError(500))


def add_message_headers(headers: ResponseHeaders, message: AsgiMessage) -> ResponseHeaders:
    """Append the headers of `message` to `headers`, and return `headers`."""
    for header in message.get("headers") or ():
        name, value = tuple(header)  # compiled code unpacks a tuple without an iterator
        headers.add_header(_convert_to_bytes(name), _convert_to_bytes(value))
    return headers


def convert_to_dict(message: Mapping[str, Any]) -> AsgiMessage:
    """Return `message` as a dict, which compiled code reads fastest. Frameworks may send any mapping."""
    return message if isinstance(message, dict) else dict(message)


def _convert_to_bytes(data: object) -> bytes:
    if isinstance(data, bytes):
        return data
    if isinstance(data, bytearray | memoryview):
        return bytes(data)
    raise TypeError(f"ASGI headers and bodies must be bytes, not {type(data).__name__}")


def _check_message_type(expected: str, actual: object) -> None:
    if actual != expected:
        raise RuntimeError(f"expected the ASGI message {expected!r}, not {actual!r}")
