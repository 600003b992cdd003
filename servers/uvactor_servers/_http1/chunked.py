"""Decodes a chunked request body and its trailers (RFC 9112, section 7.1)."""

# Compiled by mypyc.

from collections.abc import Callable
from typing import Final, final

from .._errors import HTTPError

_CRLF: Final = b"\r\n"
_find_bytes: Final[Callable[[bytes, bytes, int], int]] = bytes.find


@final
class ChunkedBodyDecoder:
    """Decodes one body. It does not validate the grammar, so the caller must do that before using the output."""

    def __init__(self, max_trailer_size: int, max_trailer_count: int) -> None:
        self._max_trailer_size = max_trailer_size
        self._max_trailer_count = max_trailer_count
        self.is_complete = False
        self.trailers: list[bytes] | None = None  # their lines, from the last chunk on
        self._trailer_size = 0
        self._remaining_size = 0  # of the current chunk's data
        self._partial_line = bytearray()

    def decode_data(self, data: bytes, offset: int, chunks: list[bytes]) -> int:
        """Append the body data in `data[offset:]` to `chunks`, and return the offset at which decoding stopped.

        Raises `HTTPError` if a chunk size is invalid or a limit is exceeded.
        """
        while offset < len(data) and not self.is_complete:
            if self._remaining_size > 0:
                end = min(offset + self._remaining_size, len(data))
                chunks.append(data[offset:end])
                self._remaining_size -= end - offset
            else:
                line_feed_index = _find_bytes(data, b"\n", offset)
                end = len(data) if line_feed_index < 0 else line_feed_index + 1
                self._append_to_line(data[offset:end], line_feed_index >= 0)
            offset = end
        return offset

    def _append_to_line(self, part: bytes, is_last_part: bool) -> None:
        if self._trailer_size + len(self._partial_line) + len(part) > self._max_trailer_size + len(_CRLF):
            raise HTTPError(431, "The request trailers or chunk extensions are too large")
        if not is_last_part:
            self._partial_line += part
        elif len(self._partial_line):
            self._handle_line(self._partial_line.take_bytes() + part)
        else:
            self._handle_line(part)

    def _handle_line(self, line: bytes) -> None:
        if self.trailers is not None:
            self._handle_trailer_line(self.trailers, line)
        elif line != _CRLF:  # an empty line ends a chunk's data
            try:
                self._remaining_size = int(line.partition(b";")[0], 16)
            except ValueError:
                raise HTTPError(400, "Malformed request: Invalid chunk size") from None
            if self._remaining_size == 0:
                self.trailers = []

    def _handle_trailer_line(self, trailers: list[bytes], line: bytes) -> None:
        if line == _CRLF:
            self.is_complete = True
        elif len(trailers) == self._max_trailer_count:
            raise HTTPError(431, "The request has too many trailers")
        else:
            trailers.append(line)
            self._trailer_size += len(line)
