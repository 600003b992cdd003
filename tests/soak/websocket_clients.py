"""The behaviours of WebSocket clients, each on one connection. See `clients` for how they report failures."""

import asyncio
from collections import deque
from contextlib import suppress

from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.uri import parse_uri

from tests.servers.wire import TIMEOUT
from tests.soak.clients import HTTP1_SERVERS, KIB, UNBOUNDED_SIZE
from tests.soak.payload import generate_payload


class WebSocketClient:
    """Runs the websockets library's sans-I/O protocol on a `Connection`."""

    def __init__(self, connection):
        self.protocol = ClientProtocol(parse_uri("ws://test/websocket"), max_size=None)
        self._client = connection.client
        self._events = deque()

    @classmethod
    async def connect(cls, connection):
        self = cls(connection)
        self.protocol.send_request(self.protocol.connect())
        self.flush_output()
        response = await self._read_event()
        assert response.status_code == 101, f"status {response.status_code}"
        return self

    def flush_output(self):
        self._client.send(b"".join(self.protocol.data_to_send()))

    async def read_frame(self):
        """Return the next data or close frame."""
        while not isinstance(frame := await self._read_event(), Frame) or frame.opcode is Opcode.PING:
            pass
        return frame

    async def _read_event(self):
        while not self._events:
            data = await asyncio.wait_for(self._client.reader.read(64 * KIB), TIMEOUT)
            assert data, "the server closed the connection without a close frame"
            self.protocol.receive_data(data)
            self._events += self.protocol.events_received()
            self.flush_output()
        return self._events.popleft()


async def echo_websocket_messages(connection):
    websocket, random = await WebSocketClient.connect(connection), connection.random
    for _ in range(random.randint(1, 20)):
        message = generate_payload(random.getrandbits(48), int((256 * KIB) ** random.random()))
        offset = random.randrange(len(message))
        websocket.protocol.send_binary(message[:offset] or message, fin=not offset)
        if offset:
            websocket.protocol.send_continuation(message[offset:], fin=True)
        websocket.flush_output()
        connection.check_body(bytes((await websocket.read_frame()).data), message)
    websocket.protocol.send_close(1000)
    websocket.flush_output()
    assert (await websocket.read_frame()).opcode is Opcode.CLOSE


async def trigger_websocket_error(connection):
    websocket = await WebSocketClient.connect(connection)
    websocket.protocol.send_text(b"crash")
    websocket.flush_output()
    await websocket.read_frame()
    assert websocket.protocol.close_rcvd.code == 1011, websocket.protocol.close_rcvd
    await asyncio.sleep(0.01)


async def leave_websocket_unread(connection):
    """Request an unbounded stream of messages, and then reset the connection or let the server time out."""
    websocket = await WebSocketClient.connect(connection)
    connection.pause_reading()
    websocket.protocol.send_text(b"%d" % UNBOUNDED_SIZE)
    websocket.flush_output()
    await asyncio.sleep(connection.random.uniform(0.01, 1.5) * connection.server_timeout)
    with suppress(OSError, AttributeError):  # the server has already closed it
        connection.client.reset()


BEHAVIOURS = [
    (echo_websocket_messages, 4, HTTP1_SERVERS),
    (trigger_websocket_error, 1, HTTP1_SERVERS),
    (leave_websocket_unread, 2, HTTP1_SERVERS),
]
