"""Serialises HTTP/1 responses, with no I/O."""

# Compiled by mypyc.

from typing import Final

from .._errors import get_reason_phrase
from .._http.fields import encode_fields
from .._http.response_headers import ResponseHeaders

CONTINUE_RESPONSE: Final = b"HTTP/1.1 100 Continue\r\n\r\n"

# Values for the `framing` parameter of `encode_head`. Each ends with the empty line that ends the head.
NO_FRAMING: Final = b"\r\n"
CHUNKED_FRAMING: Final = b"transfer-encoding: chunked\r\n\r\n"
WEBSOCKET_FRAMING: Final = b"upgrade: websocket\r\nconnection: Upgrade\r\n\r\n"

_STATUS_LINES: Final = [
    f"HTTP/1.1 {status} {get_reason_phrase(status)}\r\n".encode() for status in range(600)
]
_CACHED_LENGTH_COUNT: Final = 1024
_LENGTH_FRAMINGS: Final = [b"content-length: %d\r\n\r\n" % length for length in range(_CACHED_LENGTH_COUNT)]
_CHUNK_SIZE_LINES: Final = [b"%x\r\n" % size for size in range(_CACHED_LENGTH_COUNT)]


def encode_length_framing(length: int) -> bytes:
    return (
        _LENGTH_FRAMINGS[length] if length < _CACHED_LENGTH_COUNT else b"content-length: %d\r\n\r\n" % length
    )


def encode_head(
    status: int, date: bytes, extra_fields: list[bytes], headers: ResponseHeaders, framing: bytes
) -> bytes:
    """Return a response head. `date` is used unless `headers` has a Date of its own."""
    lines = headers.http1_encoding
    if lines is None:
        lines = headers.http1_encoding = encode_fields(headers.fields)
    if len(extra_fields):
        lines = encode_fields(extra_fields) + lines
    if headers.has_date:
        return b"%b%b%b" % (_STATUS_LINES[status], lines, framing)
    return b"%bdate: %b\r\n%b%b" % (_STATUS_LINES[status], date, lines, framing)


def encode_chunk_size(size: int) -> bytes:
    return _CHUNK_SIZE_LINES[size] if size < _CACHED_LENGTH_COUNT else b"%x\r\n" % size


def encode_last_chunk(trailers: ResponseHeaders | None) -> bytes:
    return b"0\r\n\r\n" if trailers is None else b"0\r\n%b\r\n" % encode_fields(trailers.fields)
