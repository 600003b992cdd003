"""Pickled frames over a Unix stream socket.

A frame is a header, the size of each out-of-band buffer, a pickle, and then the buffers. A buffer is
written straight from the memory of the object that owns it, and read into the memory that the unpickled
object keeps, so the only copies are the kernel's.
"""

import itertools
import pickle
import socket
import struct
from collections import deque
from collections.abc import Callable
from typing import Any

_HEADER = struct.Struct("=QI")  # The size of the pickle, and the number of buffers.
_BUFFER_SIZE = struct.Struct("=Q")
_READ_CHUNK_SIZE = 64 * 1024
_MAX_VIEWS_PER_WRITE = 512  # Below IOV_MAX on every supported platform.

#: The name of the receiver's method, followed by its arguments.
type Frame = tuple[str, *tuple[Any, ...]]


def _consume_bytes(views: deque[memoryview], byte_count: int) -> None:
    """Remove `byte_count` bytes from the front of `views`."""
    while views and len(views[0]) <= byte_count:
        byte_count -= len(views.popleft())
    if byte_count:
        views[0] = views[0][byte_count:]


class FrameWriter:
    """Writes frames to a blocking or non-blocking socket."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._unsent: deque[memoryview] = deque()

    def write_frame(self, frame: Frame) -> bool:
        """Queue `frame` and send as much as possible. Return True if nothing remains unsent."""
        buffers: list[pickle.PickleBuffer] = []
        payload = pickle.dumps(frame, pickle.HIGHEST_PROTOCOL, buffer_callback=buffers.append)
        prefix = _HEADER.pack(len(payload), len(buffers))
        views = [buffer.raw() for buffer in buffers]
        for view in views:
            prefix += _BUFFER_SIZE.pack(len(view))
        self._unsent.append(memoryview(prefix + payload))
        self._unsent += views
        return self.flush()

    def flush(self) -> bool:
        """Send queued data until the socket would block. Return True if nothing remains unsent."""
        unsent = self._unsent
        try:
            while unsent:
                _consume_bytes(unsent, self._socket.sendmsg(itertools.islice(unsent, _MAX_VIEWS_PER_WRITE)))
        except BlockingIOError:
            return False
        except ConnectionError:  # The peer has exited, which each side detects separately.
            unsent.clear()
        return True


class FrameReader:
    """Reads frames from a socket without blocking, and passes each to `on_frame`."""

    def __init__(self, sock: socket.socket, on_frame: Callable[[Frame], None]) -> None:
        self.at_eof = False
        self._socket = sock
        self._on_frame = on_frame
        self._unparsed = bytearray()
        # The frame whose buffers are being received, and the parts of them that are still empty.
        self._payload: bytearray | None = None
        self._buffers: list[bytearray] = []
        self._unfilled: deque[memoryview] = deque()

    def read_chunk(self) -> bool:
        """Read from the socket once, and dispatch the complete frames. Return False if there was no data."""
        try:
            if self._unfilled:
                byte_count = self._socket.recv_into(self._unfilled[0], 0, socket.MSG_DONTWAIT)
                _consume_bytes(self._unfilled, byte_count)
            else:
                chunk = self._socket.recv(_READ_CHUNK_SIZE, socket.MSG_DONTWAIT)
                byte_count = len(chunk)
                self._unparsed += chunk
        except BlockingIOError:
            return False
        except ConnectionError:
            byte_count = 0
        self.at_eof = byte_count == 0
        self._dispatch_frames()
        return not self.at_eof

    def _dispatch_frames(self) -> None:
        unparsed, unfilled = self._unparsed, self._unfilled
        while self._payload is not None or self._parse_prefix():
            while unfilled and unparsed:
                byte_count = min(len(unfilled[0]), len(unparsed))
                unfilled[0][:byte_count] = unparsed[:byte_count]
                del unparsed[:byte_count]
                _consume_bytes(unfilled, byte_count)
            if unfilled or self._payload is None:
                return
            frame = pickle.loads(self._payload, buffers=self._buffers)
            self._payload, self._buffers = None, []
            self._on_frame(frame)

    def _parse_prefix(self) -> bool:
        """Take all that precedes the next frame's buffers, and allocate those. Return False if incomplete."""
        unparsed = self._unparsed
        if len(unparsed) < _HEADER.size:
            return False
        payload_size, buffer_count = _HEADER.unpack_from(unparsed)
        payload_start = _HEADER.size + buffer_count * _BUFFER_SIZE.size
        payload_end = payload_start + payload_size
        if len(unparsed) < payload_end:
            return False
        if buffer_count:
            sizes = _BUFFER_SIZE.iter_unpack(unparsed[_HEADER.size : payload_start])
            self._buffers = [bytearray(size) for (size,) in sizes]
            self._unfilled += [memoryview(buffer) for buffer in self._buffers if buffer]
        self._payload = unparsed[payload_start:payload_end]
        del unparsed[:payload_end]
        return True
