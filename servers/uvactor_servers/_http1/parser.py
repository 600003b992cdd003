"""Splits a connection's bytes into requests, within the size limits and with no I/O.

All input passes through httptools before it is used, which validates the grammar and rejects ambiguous
framing. It gets no callbacks, since they cost two objects and a call per header. `head.py` and `chunked.py`
read what they need from the same bytes.
"""

# Compiled by mypyc.

import re
from collections.abc import Callable
from typing import Final, final

import httptools
from mypy_extensions import i64

from .._errors import HTTPError
from .._http.fields import find_next_line
from .._http.message import UNKNOWN_LENGTH, RequestMessage
from .._http.syntax import has_token
from .._options import Options
from .chunked import ChunkedBodyDecoder
from .head import normalize_target, parse_fields, parse_request_line

_LINE_FEED: Final = 10
_CARRIAGE_RETURN: Final = 13
_CRLF_SIZE: Final = 2
_END_OF_HEAD: Final = b"\r\n\r\n"
_LINE_TERMINATORS: Final = re.compile(rb"[\r\n]*")
_find_bytes: Final[Callable[[bytes, bytes, int], int]] = bytes.find


@final
class RequestParser:
    """Parses a sequence of requests. It has no state between requests, so connections can share it."""

    def __init__(self, options: Options, supports_websocket: bool) -> None:
        self._limit_line: i64 = options.limit_request_line
        self._limit_head: i64 = options.limit_request_head
        self._limit_fields: i64 = options.limit_request_fields
        self._supports_websocket = supports_websocket
        self.request = RequestMessage()  # the request whose body is being parsed, or the previous one
        self.is_in_head = False
        self.is_in_body = False
        self.is_stopped = False  # by an error or a WebSocket handshake; it accepts no more input
        self._parsed_requests: list[RequestMessage] = []
        self._partial_head = bytearray()
        self._is_upgrade = False
        self._chunked_decoder: ChunkedBodyDecoder | None = None
        validator = httptools.HttpRequestParser(None)
        # Continue after "Connection: close", so that another connection can reuse this parser.
        validator.set_dangerous_leniencies(lenient_keep_alive=True)
        self._validate: Callable[[bytes], None] = validator.feed_data

    def feed_data(self, data: bytes, parsed_requests: list[RequestMessage]) -> bytes:
        """Parse `data`, and append each request to `parsed_requests` once its head is complete or invalid.

        Returns the bytes that follow a WebSocket handshake.
        """
        self._parsed_requests = parsed_requests
        offset: i64 = 0
        try:
            while offset < len(data) and not self.is_stopped:
                if not self.is_in_body:
                    offset = self._parse_head(data, offset)
                elif self._chunked_decoder is not None:
                    offset = self._parse_chunked_body(self._chunked_decoder, data, offset)
                else:
                    offset = self._parse_sized_body(data, offset)
        except HTTPError as error:
            self.reject_request(error.status, error.message)
        except httptools.HttpParserError as error:
            self.reject_request(400, f"Malformed request: {error}")
        return data[offset:] if self.is_stopped and self.request.error is None else b""

    def get_remaining_body_size(self) -> int:
        """Return how many of the next bytes are known to be body data. The result is negative if chunked."""
        return self.request.content_length - self.request.received_size if self.is_in_body else 0

    def reject_request(self, status: int, reason: str) -> None:
        """Set the `error` of the current request, and stop parsing."""
        if self.is_stopped:
            return
        self.is_stopped = True
        if not self.is_in_body:
            self._parsed_requests.append(self.request)
        self.request.error = HTTPError(status, reason)

    # Each of these three consumes a part of `data` from `offset` on, and returns the offset after it.

    def _parse_head(self, data: bytes, offset: i64) -> i64:
        if not self.is_in_head:
            if data[offset] == _CARRIAGE_RETURN or data[offset] == _LINE_FEED:
                empty_lines = _LINE_TERMINATORS.match(data, offset)
                assert empty_lines is not None
                return empty_lines.end()
            self.request = RequestMessage()
        end = _find_segment_end(data, offset)
        segment = data[offset:end] if offset > 0 or end < len(data) else data
        try:
            self._validate(segment)
        except httptools.HttpParserUpgrade:
            self._is_upgrade = True
        if self.is_in_head or not segment.endswith(_END_OF_HEAD):
            self._append_partial_head(segment)
        else:
            self._complete_head(segment)
        return end

    def _parse_sized_body(self, data: bytes, offset: i64) -> i64:
        remaining_size = self.get_remaining_body_size()
        chunk = data[offset : offset + min(remaining_size, len(data))]
        self._validate(chunk)
        self.request.append_body(chunk)
        if len(chunk) == remaining_size:
            self._complete_request()
        return offset + len(chunk)

    def _parse_chunked_body(self, decoder: ChunkedBodyDecoder, data: bytes, offset: i64) -> i64:
        chunks: list[bytes] = []
        end = decoder.decode_data(data, offset, chunks)
        self._validate(data[offset:end])
        if len(chunks):
            self.request.append_body(b"".join(chunks))
        if decoder.is_complete:
            self.request.trailers = b"".join(decoder.trailers or []).decode("latin-1")
            self._chunked_decoder = None
            self._complete_request()
        return end

    def _append_partial_head(self, segment: bytes) -> None:
        self.is_in_head = True
        head = self._partial_head
        head.extend(segment)
        if head.endswith(_END_OF_HEAD):
            self.is_in_head = False
            self._partial_head = bytearray()
            self._complete_head(bytes(head))
        elif len(head) > self._limit_head or (len(head) > self._limit_line and _LINE_FEED not in head):
            self._extract_fields(bytes(head))

    def _extract_fields(self, head: bytes) -> str:
        """Parse the request line, and return the field section. Raises `HTTPError` if a size exceeds its limit."""
        text = head.decode("latin-1")
        line_end = find_next_line(text, 0)
        if line_end - _CRLF_SIZE > self._limit_line:
            raise HTTPError(414, "The request line is too long")
        if head[line_end - 1] == _LINE_FEED:
            parse_request_line(self.request, head[:line_end])
        if len(head) - 2 * _CRLF_SIZE > self._limit_head:
            raise HTTPError(431, "The request head is too large")
        return text[line_end : len(head) - _CRLF_SIZE]

    def _complete_head(self, head: bytes) -> None:
        request = self.request
        parse_fields(request, self._extract_fields(head), self._limit_fields)
        normalize_target(request)
        self._parsed_requests.append(request)
        self.is_in_body = True
        if request.content_length == UNKNOWN_LENGTH:
            self._chunked_decoder = ChunkedBodyDecoder(self._limit_head, self._limit_fields)
        elif request.content_length == 0:
            self._complete_request()
        if self._is_upgrade:
            self._handle_upgrade(request)

    def _handle_upgrade(self, request: RequestMessage) -> None:
        self._is_upgrade = False
        if request.is_complete:
            request.is_websocket = self.is_stopped = self._supports_websocket and _requests_websocket(request)
            return
        # The upgrade is declined, but httptools has ended the request at its head. A synthetic head with the
        # same framing puts it back in the state for the body.
        length = request.content_length
        framing = "transfer-encoding: chunked" if length == UNKNOWN_LENGTH else f"content-length: {length}"
        self._validate(f"POST / HTTP/1.1\r\n{framing}\r\n\r\n".encode())

    def _complete_request(self) -> None:
        self.request.is_complete = True
        self.request.expects_continue = False
        self.is_in_body = False


def _find_segment_end(data: bytes, offset: i64) -> i64:
    """Return the first offset after `offset` at which an empty line may end, or else the length of `data`."""
    if offset == 0 and len(data) > 1 and data[0] <= _CARRIAGE_RETURN:
        # The empty line may have started in the previous read.
        return 1 if data[0] == _LINE_FEED else 2
    index: i64 = _find_bytes(data, b"\n\r\n", offset - 1 if offset > 0 else 0)
    return len(data) if index < 0 else index + 3


def _requests_websocket(request: RequestMessage) -> bool:
    protocols = b",".join([value for name, value in request.get_header_pairs() if name == b"upgrade"])
    return request.method == "GET" and request.http_version == "1.1" and has_token(protocols, b"websocket")


@final
class ParserPool:
    """Caches one idle parser.

    Most reads contain only complete requests, so that parser serves nearly all connections and stays in the
    CPU cache, and an idle connection needs no parser.
    """

    def __init__(self, options: Options, supports_websocket: bool) -> None:
        self._options = options
        self._supports_websocket = supports_websocket
        self._idle_parser: RequestParser | None = None

    def acquire_parser(self) -> RequestParser:
        parser = self._idle_parser
        self._idle_parser = None
        return RequestParser(self._options, self._supports_websocket) if parser is None else parser

    def release_parser(self, parser: RequestParser) -> None:
        self._idle_parser = parser
