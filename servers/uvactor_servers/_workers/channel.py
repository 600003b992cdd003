"""The typed messages between the parent and a worker, and their framing.

The channel is a private Unix socket pair. A frame is a 4-byte length and a pickled message; descriptors travel
with the first byte of their frame. The kernel closes the channel however the parent exits, which is how a
worker learns that it has become an orphan.

Apart from one-time notifications, a worker writes only to answer a request, and the parent has at most one
request of each type outstanding. A stopped process therefore never makes the other one block on a full buffer.
"""

import asyncio
import os
import pickle
import socket
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from .._process.config import Config

_HEADER = struct.Struct("!I")
_MAX_DESCRIPTORS = 253  # SCM_MAX_FD on Linux


@dataclass(frozen=True)
class StartWorker:
    """The first message. The descriptors in it are inherited by the worker under the same numbers."""

    config: Config
    socket_descriptors: list[int]
    counter_descriptor: int | None  # the file of `AcceptBalancer`, if the workers share their sockets
    counter_index: int


@dataclass(frozen=True)
class Ping:
    """Asks for a `Pong` from the worker's event loop."""


@dataclass(frozen=True)
class GetMetrics:
    """Asks for `Metrics`."""


@dataclass(frozen=True)
class BorrowSockets:
    """Tells the worker to accept also from the attached sockets, whose own worker is not accepting."""

    slot_index: int


@dataclass(frozen=True)
class ReturnSockets:
    """Reverses `BorrowSockets`."""

    slot_index: int


@dataclass(frozen=True)
class Retire:
    """Tells the worker to drain its connections and exit while other workers continue to serve."""


@dataclass(frozen=True)
class Ready:
    """The worker is accepting connections at `url`."""

    url: str


@dataclass(frozen=True)
class StartupFailed:
    """The worker is exiting before `Ready`. `text` is a `StartupError`'s message, or a traceback."""

    text: str
    is_traceback: bool


@dataclass(frozen=True)
class Pong:
    """The worker's event loop is running."""


@dataclass(frozen=True)
class Metrics:
    """The worker's metrics in Prometheus's text format."""

    text: str


@dataclass(frozen=True)
class RequestLimitReached:
    """The worker has served `limit` requests. It continues to serve until it receives `Retire`."""

    limit: int


@dataclass(frozen=True)
class Stopping:
    """The worker has begun to shut down and accepts no more connections."""


type ParentMessage = StartWorker | Ping | GetMetrics | BorrowSockets | ReturnSockets | Retire
type WorkerMessage = Ready | StartupFailed | Pong | Metrics | RequestLimitReached | Stopping


def send_message(
    channel: socket.socket, message: ParentMessage | WorkerMessage, descriptors: Sequence[int] = ()
) -> None:
    """Write `message` to `channel`, with `descriptors` attached. Raises `OSError` if the peer has exited."""
    payload = pickle.dumps(message)
    frame = _HEADER.pack(len(payload)) + payload
    sent_count = socket.send_fds(channel, [frame], descriptors) if descriptors else 0
    if sent_count < len(frame):
        channel.sendall(frame[sent_count:])


def receive_parent_message(channel: socket.socket) -> tuple[ParentMessage, list[int]]:
    """Block until a message arrives, and return it with its descriptors. Raises `EOFError` at end-of-file."""
    header, descriptors, _, _ = socket.recv_fds(channel, _HEADER.size, _MAX_DESCRIPTORS)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    (size,) = _HEADER.unpack(_read_exactly(channel, _HEADER.size, header))
    return pickle.loads(_read_exactly(channel, size, b"")), descriptors


async def receive_worker_message(reader: asyncio.StreamReader) -> WorkerMessage:
    """Wait for a message and return it. Raises `EOFError` at end-of-file."""
    (size,) = _HEADER.unpack(await reader.readexactly(_HEADER.size))
    message: WorkerMessage = pickle.loads(await reader.readexactly(size))
    return message


def _read_exactly(channel: socket.socket, size: int, data: bytes) -> bytes:
    """Extend `data` to `size` bytes from `channel`."""
    while len(data) < size:
        chunk = channel.recv(size - len(data))
        if not chunk:
            raise EOFError("the parent process closed the channel")
        data += chunk
    return data
