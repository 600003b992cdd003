"""Validation of the status and the headers that an application responds with."""

# Compiled by mypyc.

from collections.abc import Sequence
from typing import Final, final

from .message import UNKNOWN_LENGTH
from .syntax import NAME_TABLE, VALUE_TABLE, has_token, parse_content_length


@final
class ResponseHeaders:
    """Validated response headers or trailers.

    Content-Length, Connection and Transfer-Encoding are not stored in `fields`, because framing is the
    protocol's responsibility. An instance may be shared by many responses, so a protocol never modifies the headers.
    """

    def __init__(self) -> None:
        self.fields: list[bytes] = []  # lower-case name, value, name, value...
        self.content_length = UNKNOWN_LENGTH
        self.content_type: bytes | None = None
        self.closes_connection = False
        self.has_date = False
        self.http1_encoding: bytes | None = None  # of `fields`; a cache for shared instances

    def add_header(self, name: bytes, value: bytes) -> None:
        """Append a header. Raises `ValueError` if it is invalid or could inject another header."""
        lower_name = name.translate(NAME_TABLE)
        if not len(name) or 0 in lower_name:
            raise ValueError(f"invalid header name {name!r}")
        if 0 in value.translate(VALUE_TABLE):
            raise ValueError(f"the value of the {lower_name.decode()} header contains a control character")
        if lower_name == b"content-length":
            self._set_content_length(value)
        elif lower_name == b"connection":
            self.closes_connection = self.closes_connection or has_token(value, b"close")
        elif lower_name == b"transfer-encoding":
            if value.strip().lower() != b"chunked":
                raise ValueError(f"transfer-encoding must be chunked, not {value!r}")
        else:
            if lower_name == b"content-type":
                self.content_type = value
            elif lower_name == b"date":
                self.has_date = True
            self.fields.append(lower_name)
            self.fields.append(value)
            self.http1_encoding = None

    def _set_content_length(self, value: bytes) -> None:
        length = parse_content_length(value)
        if length < 0:
            raise ValueError(f"invalid content-length {value!r}")
        if self.content_length != UNKNOWN_LENGTH and self.content_length != length:
            raise ValueError(f"two different content-length headers: {self.content_length} and {length}")
        self.content_length = length


def create_content_type_headers(content_type: bytes) -> ResponseHeaders:
    headers = ResponseHeaders()
    headers.add_header(b"content-type", content_type)
    return headers


PLAIN_TEXT_HEADERS: Final = create_content_type_headers(b"text/plain; charset=utf-8")


def encode_extra_headers(pairs: object) -> list[bytes]:
    """Return the `headers` option in the format of `ResponseHeaders.fields`. Raises `ValueError` if invalid."""
    if isinstance(pairs, str) or not isinstance(pairs, Sequence):
        raise ValueError(f"headers must be a list of (name, value) pairs, not {pairs!r}")
    headers = ResponseHeaders()
    for pair in pairs:
        if (
            not isinstance(pair, tuple | list)
            or len(pair) != 2
            or not all(isinstance(part, str) for part in pair)
        ):
            raise ValueError(f"headers must contain (name, value) pairs of str, not {pair!r}")
        name, value = pair[0], pair[1]
        if name.lower() in ("connection", "content-length", "date", "transfer-encoding"):
            raise ValueError(f"headers must not contain {name}, which the server sets")
        try:
            headers.add_header(name.encode("latin-1"), value.encode("latin-1"))
        except ValueError as error:
            raise ValueError(f"headers contains an invalid {name!r} header: {error}") from None
    return headers.fields


def check_status(status: int) -> None:
    """Raise `ValueError` unless `status` is valid for a final response."""
    if not 200 <= status <= 599:
        raise ValueError(f"response status must be from 200 to 599, not {status}")
