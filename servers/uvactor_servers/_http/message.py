"""A received request: its head, and the buffered part of its body."""

# Compiled by mypyc.

from typing import Final, final

from .._errors import HTTPError
from .fields import split_fields

UNKNOWN_LENGTH: Final = -1


@final
class RequestMessage:
    """The data of one request. A protocol fills it in, and the application reads it through an `HttpStream`."""

    def __init__(self) -> None:
        self.method = ""
        self.target = b""  # path and query, percent-encoded
        self.query_index = -1  # of the "?" in `target`
        self.http_version = "1.1"
        self.fields = ""  # a field section; see `fields.py`
        self.keep_alive = False  # HTTP/1 only: the connection stays open after the response
        self.has_proxy_headers = False  # X-Forwarded-For or X-Forwarded-Proto
        self.is_websocket = False
        self.error: HTTPError | None = None  # set if the request is invalid

        self.content_length = 0  # UNKNOWN_LENGTH if a body follows and its length is not declared
        self.expects_continue = False  # the client is waiting for a 100 response
        self.received_size = 0
        self.buffered_size = 0
        self.discarded_size = 0  # received after `discard_body`
        self.is_complete = False  # the whole body, and any trailers, have been received
        self.is_body_discarded = False
        self.trailers = ""  # a field section
        self._chunks: list[bytes] | None = None

    def get_raw_path(self) -> bytes:
        return self.target if self.query_index < 0 else self.target[: self.query_index]

    def get_query_string(self) -> bytes:
        return b"" if self.query_index < 0 else self.target[self.query_index + 1 :]

    def get_header_pairs(self) -> list[tuple[bytes, bytes]]:
        return split_fields(self.fields)

    def format_for_log(self) -> str:
        """Return the method and the path. The query is omitted because it may contain secrets."""
        return f"{self.method} {self.get_raw_path().decode('utf-8', 'replace')!r}"

    def append_body(self, chunk: bytes) -> None:
        self.received_size += len(chunk)
        self.expects_continue = False
        if self.is_body_discarded:
            self.discarded_size += len(chunk)
            return
        self.buffered_size += len(chunk)
        if self._chunks is None:
            self._chunks = [chunk]
        else:
            self._chunks.append(chunk)

    def take_body(self) -> bytes:
        """Remove and return the buffered part of the body."""
        chunks = self._chunks
        if chunks is None:
            return b""
        self._chunks = None
        self.buffered_size = 0
        return b"".join(chunks)

    def merge_chunks(self) -> None:
        """Join the buffered chunks, which saves the overhead of one object for each."""
        if self._chunks is not None:
            self._chunks = [b"".join(self._chunks)]

    def discard_body(self) -> None:
        """Drop the buffered part of the body, and all of it that arrives later."""
        self.is_body_discarded = True
        self._chunks = None
        self.buffered_size = 0
