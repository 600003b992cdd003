"""A baseline: uvloop protocols without actors, routing or limits. Arguments: echo|http PORT."""

import asyncio
import sys
from email.utils import formatdate
from typing import cast

import uvloop
from httptools import HttpRequestParser

from ..garbage_collection import tune_garbage_collector
from . import BACKLOG


class EchoProtocol(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.transport.write(data)

    def pause_writing(self) -> None:
        self.transport.pause_reading()

    def resume_writing(self) -> None:
        self.transport.resume_reading()


class HttpProtocol(EchoProtocol):
    """Parses each request, and answers it with an empty 200."""

    reply = b""

    def __init__(self) -> None:
        self.parser = HttpRequestParser(self)
        self.request_count = 0

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)
        self.transport.write(self.reply * self.request_count)
        self.request_count = 0

    def on_message_complete(self) -> None:
        self.request_count += 1


async def main(mode: str, port: str) -> None:
    protocol = EchoProtocol if mode == "echo" else HttpProtocol
    await asyncio.get_running_loop().create_server(protocol, "127.0.0.1", int(port), backlog=BACKLOG)
    while True:
        HttpProtocol.reply = (
            f"HTTP/1.1 200 OK\r\ndate: {formatdate(usegmt=True)}\r\ncontent-length: 0\r\n\r\n".encode()
        )
        await asyncio.sleep(1)


if __name__ == "__main__":
    tune_garbage_collector()
    uvloop.run(main(*sys.argv[1:]))
