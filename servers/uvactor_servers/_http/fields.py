"""Reads a field section: headers or trailers as `name: value` lines, each of which ends with CRLF.

A request keeps its headers in this form, as one string decoded as Latin-1. A browser sends a dozen, of which a
handler reads few, so creating objects for all of them would cost more than the rest of the request. It is a
`str` because mypyc compiles `str.find`, unlike `bytes.find`, to a direct call. The functions here assume a
section whose grammar has been validated.
"""

# Compiled by mypyc.

from typing import Final

from mypy_extensions import i64

from .syntax import NAME_TABLE

_SPACE: Final = 32
_COLON: Final = 58


def find_next_line(text: str, offset: i64) -> i64:
    """Return the offset after the first line feed at or after `offset`, or else the length of `text`."""
    index: i64 = text.find("\n", offset)
    return len(text) if index < 0 else index + 1


def has_field_name(section: str, line_start: i64, name: bytes) -> bool:
    """Return True if the line at `line_start` has the lower-case `name`, in any case."""
    size: i64 = len(name)
    if line_start + size >= len(section) or ord(section[line_start + size]) != _COLON:
        return False
    index: i64 = 0
    while index < size:
        character: i64 = ord(section[line_start + index])
        if NAME_TABLE[character] != name[index] or name[index] == 0:
            return False
        index += 1
    return True


def get_field_value(section: str, line_start: i64, line_end: i64) -> str:
    """Return the value in the line from `line_start` to `line_end`, without the whitespace around it."""
    start = _find_value_start(section, section.find(":", line_start), line_end)
    return section[start : _find_value_end(section, start, line_end)]


def _find_value_start(section: str, colon_index: i64, line_end: i64) -> i64:
    start = colon_index + 1
    while start < line_end and ord(section[start]) <= _SPACE:
        start += 1
    return start


def _find_value_end(section: str, value_start: i64, line_end: i64) -> i64:
    end = line_end
    while end > value_start and ord(section[end - 1]) <= _SPACE:
        end -= 1
    return end


def find_field(section: str, name: bytes, offset: i64) -> i64:
    """Return the offset of the first line from `offset` on that has the lower-case `name`, or -1."""
    while offset < len(section):
        if has_field_name(section, offset, name):
            return offset
        offset = find_next_line(section, offset)
    return -1


def split_fields(section: str) -> list[tuple[bytes, bytes]]:
    """Return the lower-case name and the value of each line."""
    data = section.encode("latin-1")
    pairs: list[tuple[bytes, bytes]] = []
    line_start: i64 = 0
    while line_start < len(section):
        colon_index: i64 = section.find(":", line_start)
        line_end = find_next_line(section, line_start)
        value_start = _find_value_start(section, colon_index, line_end)
        value = data[value_start : _find_value_end(section, value_start, line_end)]
        pairs.append((data[line_start:colon_index].translate(NAME_TABLE), value))
        line_start = line_end
    return pairs


def encode_fields(fields: list[bytes]) -> bytes:
    """Return the encoded section for `fields`, which alternates names and values."""
    if not len(fields):
        return b""
    return b"".join(
        [b"%b: %b\r\n" % (fields[index], fields[index + 1]) for index in range(0, len(fields), 2)]
    )


def create_section(fields: list[bytes]) -> str:
    """Return the section for `fields`, which alternates names and values."""
    return encode_fields(fields).decode("latin-1")
