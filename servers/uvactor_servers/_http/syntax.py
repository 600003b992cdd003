"""The byte classes and field syntax of RFC 9110 (sections 5.1, 5.5 and 7.2).

Each table is for `bytes.translate` and maps a forbidden byte to 0, so validation takes two passes in C.
"""

# Compiled by mypyc.

from string import ascii_letters, digits
from typing import Final


def _build_table(allowed: bytes) -> bytes:
    return bytes([byte if byte in allowed else 0 for byte in range(256)])


# This table also converts to lower case.
NAME_TABLE: Final = _build_table((ascii_letters + digits + "!#$%&'*+-.^_`|~").encode()).lower()
VALUE_TABLE: Final = _build_table(b"\t" + bytes(range(0x20, 0x7F)) + bytes(range(0x80, 0x100)))
HOST_TABLE: Final = _build_table((ascii_letters + digits + "-._~%!$&'()*+,;=:[]").encode())


def parse_content_length(value: bytes) -> int:
    """Return `value` as an integer, or -1 if it is invalid. `int` would accept signs and underscores."""
    digits = value.rstrip(b" \t") if len(value) and value[-1] <= 32 else value
    length = 0 if len(digits) else -1
    for index in range(len(digits)):
        if not 48 <= digits[index] <= 57:
            return -1
        length = length * 10 + digits[index] - 48
    return length


def has_token(value: bytes, token: bytes) -> bool:
    """Return True if the comma-separated field `value` contains the lower-case `token`."""
    if len(value) < len(token):
        return False
    value = value.lower()
    return token in value and token in [item.strip() for item in value.split(b",")]
