"""Output that is queued for a slow peer."""

from collections import deque
from typing import Final

# The maximum size of one write to a transport. The transport's own buffer then stays small, so that the
# write timeout can observe a peer's progress through a large response, also under TLS.
MAX_WRITE_SIZE: Final = 256 * 1024


class WriteBuffer:
    """A FIFO queue of bytes. Large writes are stored without a copy, and small ones are merged."""

    def __init__(self) -> None:
        self.size = 0
        self._chunks: deque[memoryview | bytearray] = deque()

    def append(self, data: bytes) -> None:
        self.size += len(data)
        last_chunk = self._chunks[-1] if self._chunks else None
        if len(data) >= MAX_WRITE_SIZE:
            self._chunks.append(memoryview(data))
        elif isinstance(last_chunk, bytearray) and len(last_chunk) < MAX_WRITE_SIZE:
            last_chunk.extend(data)
        else:
            self._chunks.append(bytearray(data))

    def pop_chunk(self) -> memoryview | bytearray:
        """Remove and return the oldest data, about `MAX_WRITE_SIZE` bytes at most."""
        chunk = self._chunks.popleft()
        if isinstance(chunk, memoryview) and len(chunk) > MAX_WRITE_SIZE:
            self._chunks.appendleft(chunk[MAX_WRITE_SIZE:])
            chunk = chunk[:MAX_WRITE_SIZE]
        self.size -= len(chunk)
        return chunk
