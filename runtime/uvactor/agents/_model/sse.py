"""An incremental parser for server-sent events. It performs no I/O."""

import codecs
from collections.abc import Iterator


class EventParser:
    """Splits a byte stream into events, regardless of chunk boundaries and line length."""

    def __init__(self) -> None:
        self._partial_line = bytearray()
        self._is_first_line = True
        self._ended_with_cr = False
        self._event_type = b""
        self._data_lines: list[bytes] = []

    def parse_chunk(self, chunk: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Yield the type and the data of each event that `chunk` completes."""
        # A line ends with CR, LF or CRLF, and a chunk boundary may fall between the CR and the LF.
        remainder = chunk.removeprefix(b"\n") if self._ended_with_cr else chunk
        self._ended_with_cr = chunk.endswith(b"\r")
        for segment in remainder.splitlines(keepends=True):
            self._partial_line += segment
            if not segment.endswith((b"\r", b"\n")):
                return
            line = self._partial_line.take_bytes().strip()
            if self._is_first_line:
                self._is_first_line = False
                line = line.removeprefix(codecs.BOM_UTF8)
            if line:
                self._add_field(line)
                continue
            if data := b"\n".join(self._data_lines):
                yield self._event_type, data
            self._event_type, self._data_lines = b"", []

    def _add_field(self, line: bytes) -> None:
        name, _, value = line.partition(b":")
        if name == b"data":
            self._data_lines.append(value.lstrip())
        elif name == b"event":
            self._event_type = value.lstrip()
        elif name == b"error":  # A non-standard field, in which llama.cpp reports a failure.
            self._event_type = b"error"
            self._data_lines.append(value.lstrip())
