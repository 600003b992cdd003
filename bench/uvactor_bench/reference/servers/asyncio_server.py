"""Echo on asyncio's streams and its default event loop. Argument: PORT."""

import asyncio
import sys
from contextlib import closing, suppress

from ..garbage_collection import tune_garbage_collector
from . import BACKLOG


async def echo_data(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(ConnectionError):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()


async def main(port: str) -> None:
    server = await asyncio.start_server(echo_data, "127.0.0.1", int(port), backlog=BACKLOG)
    await server.serve_forever()


if __name__ == "__main__":
    tune_garbage_collector()
    asyncio.run(main(*sys.argv[1:]))
