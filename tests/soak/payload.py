"""Pseudo-random bytes that client and server derive from a seed. All chunks differ, so reordering is detected."""

from hashlib import shake_128

_CHUNK_SIZE = 16 * 1024


def generate_chunks(seed, size):
    for offset in range(0, size, _CHUNK_SIZE):
        block = shake_128(f"{seed}/{offset}".encode()).digest(257)
        yield (block * 64)[: min(_CHUNK_SIZE, size - offset)]


def generate_payload(seed, size):
    return b"".join(generate_chunks(seed, size))
