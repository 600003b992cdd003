"""Two HTTP/2 clients: one that sends arbitrary frames, and one that runs the HTTP/1.1 tests over h2."""

import asyncio
from collections import defaultdict, deque

import h2.config
import h2.connection
import h2.events
import h11
import hpack
from hyperframe import frame as frames

from tests.servers.wire import TIMEOUT, Client, RawResponse

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


def build_frame(frame_type, flags=0, stream_id=0, payload=b""):
    """Serialize a frame without validating it."""
    return len(payload).to_bytes(3) + bytes([frame_type, flags]) + stream_id.to_bytes(4) + payload


def build_fields(path="/", *fields, method="GET"):
    return [(":method", method), (":scheme", "http"), (":authority", "test"), (":path", path), *fields]


class FrameClient:
    """Sends and receives single frames. It sends no WINDOW_UPDATE unless the test does."""

    def __init__(self, client):
        self.client = client
        self.send = client.send
        self.encoder = hpack.Encoder()
        self.decoder = hpack.Decoder()
        self.server_settings = {}

    @classmethod
    async def connect(cls, harness, settings=None):
        """Open a connection and exchange SETTINGS."""
        self = cls(await harness.connect())
        self.send(PREFACE + frames.SettingsFrame(0, settings or {}).serialize())
        self.server_settings = (await self.read_frame(frames.SettingsFrame)).settings
        self.send(frames.SettingsFrame(0, flags=["ACK"]).serialize())
        await self.read_frame(frames.SettingsFrame)
        return self

    def build_headers(self, stream_id, fields, end_stream=True):
        """Serialize a header block as a HEADERS frame and as many CONTINUATION frames as it needs."""
        block = self.encoder.encode(fields, huffman=False)
        output = b""
        for start in range(0, len(block), 16384):
            flags = (4 if start + 16384 >= len(block) else 0) | (end_stream and not start)
            output += build_frame(9 if start else 1, flags, stream_id, block[start : start + 16384])
        return output

    def send_request(self, stream_id, path="/", *fields, method="GET", end_stream=True):
        self.send(self.build_headers(stream_id, build_fields(path, *fields, method=method), end_stream))

    def send_data(self, stream_id, data, end_stream=False):
        for start in range(0, len(data) or 1, 16384):
            is_last = end_stream and start + 16384 >= len(data)
            self.send(build_frame(0, int(is_last), stream_id, data[start : start + 16384]))

    def send_reset(self, stream_id):
        self.send(frames.RstStreamFrame(stream_id, 8).serialize())

    def send_window_update(self, stream_id, increment):
        self.send(frames.WindowUpdateFrame(stream_id, increment).serialize())

    async def read_frame(self, *frame_types):
        """Return the next frame of one of `frame_types`. A HEADERS frame gets a `fields` dict."""
        while True:
            frame, length = frames.Frame.parse_frame_header(memoryview(await self.client.read_exactly(9)))
            frame.parse_body(memoryview(await self.client.read_exactly(length)))
            if isinstance(frame, frames.HeadersFrame):
                frame.fields = dict(self.decoder.decode(frame.data))
            if isinstance(frame, frame_types or frames.Frame):
                return frame

    async def read_response(self, stream_id):
        """Return the response on `stream_id`, skipping the frames of other streams."""
        response = None
        while True:
            frame = await self.read_frame(frames.HeadersFrame, frames.DataFrame, frames.RstStreamFrame)
            if frame.stream_id != stream_id:
                continue
            assert not isinstance(frame, frames.RstStreamFrame), frame
            if isinstance(frame, frames.DataFrame):
                response.body += frame.data
            else:
                response = RawResponse(int(frame.fields.pop(":status")), frame.fields)
            if "END_STREAM" in frame.flags:
                return response

    async def synchronize(self):
        """Wait until the server has processed everything sent so far. Returns the frames that it sent."""
        self.send(frames.PingFrame(0, b"barrier!").serialize())
        received = []
        while not isinstance(frame := await self.read_frame(), frames.PingFrame):
            received.append(frame)
        return received


def join_fields(pairs):
    fields = {}
    for name, value in pairs:
        fields[name] = f"{fields[name]}\n{value}" if name in fields else value
    return fields


class TranslatingClient(Client):
    """A `Client` that sends each HTTP/1.1 request that it is given as an HTTP/2 stream.

    Responses are returned in request order. A reset stream raises `IncompleteReadError`, as a truncated
    HTTP/1.1 response does.
    """

    def __init__(self, reader, writer):
        super().__init__(reader, writer)
        self.send = self._translate_requests
        self._connection = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="latin-1"))
        self._connection.initiate_connection()
        # Responses are acknowledged in request order, so later ones must not use up the connection's window.
        self._connection.increment_flow_control_window(2**25)
        self._parser = h11.Connection(h11.SERVER, max_incomplete_event_size=1_000_000)
        self._unsent_events = deque()
        self._sending_stream_id = 0
        self._unread_stream_ids = deque()
        self._received_events = defaultdict(deque)
        self._trailers = {}

    def _translate_requests(self, data):
        if data:
            self._parser.receive_data(data)
        while (event := self._parser.next_event()) is not h11.NEED_DATA:
            self._unsent_events.append(event)
            if isinstance(event, h11.EndOfMessage):
                remaining_data = self._parser.trailing_data[0]
                self._parser = h11.Connection(h11.SERVER, max_incomplete_event_size=1_000_000)
                if remaining_data:
                    self._parser.receive_data(remaining_data)
        self._send_events()

    def _send_events(self):
        """Send queued request events as far as flow control allows."""
        connection, events = self._connection, self._unsent_events
        while events:
            event, stream_id = events.popleft(), self._sending_stream_id
            if isinstance(event, h11.Request):
                self._send_request_head(event)
            elif isinstance(event, h11.EndOfMessage):
                if event.headers:
                    connection.send_headers(stream_id, list(event.headers), end_stream=True)
                else:
                    connection.end_stream(stream_id)
            else:
                data = memoryview(event.data)
                size = min(connection.local_flow_control_window(stream_id), 16384)
                if size:
                    connection.send_data(stream_id, bytes(data[:size]))
                if len(data) > size:
                    events.appendleft(h11.Data(data[size:]))
                if not size:
                    break
        self.writer.write(connection.data_to_send())

    def _send_request_head(self, request):
        self._sending_stream_id = stream_id = self._connection.get_next_available_stream_id()
        self._unread_stream_ids.append(stream_id)
        fields = [
            (b":method", request.method),
            (b":scheme", b"http"),
            (b":authority", dict(request.headers)[b"host"]),
            (b":path", request.target),
            *(pair for pair in request.headers if pair[0] != b"host"),
        ]
        has_body = any(name in (b"content-length", b"transfer-encoding") for name, _ in fields)
        self._connection.send_headers(stream_id, fields, end_stream=not has_body)
        if not has_body:
            self._unsent_events.popleft()

    async def _read_event(self):
        """Return the next event of the oldest stream whose response is unread."""
        async with asyncio.timeout(TIMEOUT):
            while not (events := self._received_events[self._unread_stream_ids[0]]):
                if not (data := await self.reader.read(65536)):
                    raise asyncio.IncompleteReadError(b"", None)
                for event in self._connection.receive_data(data):
                    if not isinstance(event, h2.events.WindowUpdated):
                        self._received_events[getattr(event, "stream_id", 0)].append(event)
                self._send_events()
        event = events.popleft()
        if isinstance(event, h2.events.StreamReset):
            raise asyncio.IncompleteReadError(b"", None)
        return event

    async def read_head(self):
        event = await self._read_event()
        fields = join_fields(event.headers)
        self._trailers = {}
        if getattr(event, "stream_ended", None):
            self._received_events[event.stream_id].clear()
            self._unread_stream_ids.popleft()
        self._has_body = isinstance(event, h2.events.ResponseReceived) and not event.stream_ended
        return RawResponse(int(fields.pop(":status")), fields)

    async def read_chunk(self):
        while not isinstance(event := await self._read_event(), h2.events.StreamEnded):
            if isinstance(event, h2.events.TrailersReceived):
                self._trailers = join_fields(event.headers)
            elif event.data:
                self._connection.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                self._send_events()
                return event.data
        self._unread_stream_ids.popleft()
        return b""

    async def read_response(self):
        response = await self.read_head()
        chunks = []
        while self._has_body and (chunk := await self.read_chunk()):
            chunks.append(chunk)
        response.body, response.trailers = b"".join(chunks), self._trailers
        return response
