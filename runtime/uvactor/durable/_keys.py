# Compiled by mypyc.
"""The strings that become primary keys in the store: their validation, and the shard of a key."""

import zlib
from typing import Final

MAX_NAME_SIZE: Final = 512  # three of them fit in an index entry of PostgreSQL
SHARD_COUNT: Final = 256  # per entity type; part of the stored format
_crc32: Final = zlib.crc32


def compute_shard_index(key: str) -> int:
    """Return the shard of `key`. Unlike `hash`, it is the same in every process."""
    return _crc32(key.encode()) % SHARD_COUNT


def check_name(description: str, name: object) -> None:
    """Raise `TypeError` or `ValueError`, naming `description`, unless both stores accept `name` as a key."""
    if not isinstance(name, str):
        raise TypeError(f"{description} must be a str, not {type(name).__name__}")
    try:
        size = len(name.encode())
    except UnicodeEncodeError:
        raise ValueError(f"{description} must be valid Unicode, but has a lone surrogate") from None
    if not 0 < size <= MAX_NAME_SIZE:
        raise ValueError(f"{description} must have 1 to {MAX_NAME_SIZE} bytes in UTF-8, not {size}")
    if "\0" in name:
        raise ValueError(f"{description} must not contain a NUL character: {name!r}")
