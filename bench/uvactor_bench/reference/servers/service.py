"""The application logic that the Python servers share."""

import asyncio
import os
from collections import deque
from collections.abc import Callable
from typing import TypedDict, cast

from . import STOCK_LEVELS


class OrderItem(TypedDict):
    quantity: int
    cents: int


class Order(TypedDict):
    customer: str
    items: list[OrderItem]


def create_receipt(order: Order) -> dict[str, object]:
    total = sum(item["quantity"] * item["cents"] for item in order["items"])
    return {"customer": order["customer"], "total": total}


class Inventory:
    """The shared state of /stock, for the servers that have no actors."""

    def __init__(self) -> None:
        self.levels = dict(STOCK_LEVELS)
        self.lookup_count = 0

    def get_level(self, sku: str) -> int:
        self.lookup_count += 1
        return self.levels.get(sku, 0)


class BackendClient(asyncio.Protocol):
    """One pipelined connection, as in a Redis client: a line per request, and replies in request order."""

    def __init__(self) -> None:
        self._pending_replies: deque[asyncio.Future[bytes]] = deque()
        self._partial_line = b""
        self._queued_requests: list[bytes] = []
        self._write: Callable[[bytes], None] = self._queued_requests.append
        self._loop: asyncio.AbstractEventLoop | None = None

    def send_request(self, key: str) -> asyncio.Future[bytes]:
        """Return a future for the backend's reply. The first call opens the connection."""
        if self._loop is None:
            self._loop = asyncio.get_running_loop()
            port = int(os.environ["BENCH_BACKEND_PORT"])
            self._connect_task = self._loop.create_task(
                self._loop.create_connection(lambda: self, "127.0.0.1", port)
            )
        reply = self._loop.create_future()
        self._pending_replies.append(reply)
        self._write(f"{key}\n".encode())
        return reply

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._write = cast(asyncio.Transport, transport).write
        self._write(b"".join(self._queued_requests))

    def data_received(self, data: bytes) -> None:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            reply = self._pending_replies.popleft()
            if not reply.cancelled():
                reply.set_result(line)
