"""The WebSocket routes on picows and uvloop. Argument: PORT."""

# mypy: allow-subclassing-any

import sys

import uvloop
from picows import WSFrame, WSListener, WSMsgType, WSTransport, WSUpgradeRequest, ws_create_server

from ..garbage_collection import tune_garbage_collector
from . import BACKLOG

subscribers: set[WSTransport] = set()


class EchoListener(WSListener):
    def on_ws_frame(self, transport: WSTransport, frame: WSFrame) -> None:
        if frame.msg_type == WSMsgType.BINARY:
            transport.send(WSMsgType.BINARY, frame.get_payload_as_memoryview())


class BroadcastListener(WSListener):
    def on_ws_connected(self, transport: WSTransport) -> None:
        subscribers.add(transport)

    def on_ws_disconnected(self, transport: WSTransport) -> None:
        subscribers.discard(transport)

    def on_ws_frame(self, transport: WSTransport, frame: WSFrame) -> None:
        if frame.msg_type == WSMsgType.BINARY:
            message = frame.get_payload_as_bytes()
            for subscriber in subscribers:
                subscriber.send(WSMsgType.BINARY, message)


def create_listener(request: WSUpgradeRequest) -> WSListener:
    return BroadcastListener() if request.path == b"/broadcast" else EchoListener()


async def main(port: str) -> None:
    server = await ws_create_server(create_listener, "127.0.0.1", int(port), backlog=BACKLOG)
    await server.serve_forever()


if __name__ == "__main__":
    tune_garbage_collector()
    uvloop.run(main(*sys.argv[1:]))
