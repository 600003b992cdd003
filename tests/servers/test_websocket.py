"""WebSocket, with the websockets client and with raw frames."""

import asyncio
import random
import sys
import time
import tracemalloc
from contextlib import suppress

import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.frames import Frame, Opcode

from tests.servers.wire import (
    build_request,
    create_echo_app,
    get_error_records,
    start_http_server,
    wait_until,
    wait_until_stable,
)

HANDSHAKE = (
    "Connection: keep-alive, Upgrade",
    "Upgrade: websocket",
    "Sec-WebSocket-Version: 13",
    "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==",
)
ACCEPT = {"type": "websocket.accept"}


def build_frame(opcode, data=b"", fin=True):
    return Frame(opcode, data, fin).serialize(mask=True)


def connect_websocket(harness, path="/", **options):
    return connect(harness.url.replace("http", "ws") + path, proxy=None, max_size=None, **options)


async def open_raw_websocket(harness):
    client = await harness.connect()
    assert (await client.ask(build_request("/", *HANDSHAKE))).status == 101
    return client


class EchoApp:
    def __init__(self, accept=ACCEPT):
        self.accept = accept
        self.may_read = asyncio.Event()
        self.may_read.set()
        self.scope = self.disconnect = None

    async def __call__(self, scope, receive, send):
        if scope["type"] != "websocket":
            return
        self.scope = scope
        assert await receive() == {"type": "websocket.connect"}
        await send(self.accept)
        await self.may_read.wait()
        while (message := await receive())["type"] == "websocket.receive":
            await send({**message, "type": "websocket.send"})
        self.disconnect = (message["code"], message["reason"])


def create_scripted_app(*steps):
    async def run_asgi_app(scope, receive, send):
        if scope["type"] == "websocket":
            await receive()
            for step in steps:
                if isinstance(step, Exception):
                    raise step
                await send(step)

    return run_asgi_app


@pytest.mark.parametrize("compression", ["deflate", None])
async def test_messages_round_trip_and_close_code_is_delivered(compression, caplog):
    app = EchoApp()
    async with (
        start_http_server(app) as harness,
        connect_websocket(harness, compression=compression) as client,
    ):
        assert bool(client.protocol.extensions) == bool(compression)
        for message in ("é", "", b"", random.Random(0).randbytes(1_000_000)):
            await client.send(message)
            assert await client.recv() == message
        await client.send(["frag", "", "ments"])
        assert await client.recv() == "fragments"
        await (await client.ping())
        await client.close(4000, "bye")
        await wait_until(lambda: app.disconnect)
        assert (app.disconnect, client.close_code) == ((4000, "bye"), 4000)
        assert harness.server.requests["1xx"] == 1
    assert not get_error_records(caplog)


async def test_accept_selects_subprotocol_and_adds_headers():
    app = EchoApp({**ACCEPT, "subprotocol": "b", "headers": [(b"x-room", b"1")]})
    proxy_headers = {"X-Forwarded-Proto": "https"}
    async with (
        start_http_server(app, root_path="/api") as harness,
        connect_websocket(
            harness, "/a%20b?q", subprotocols=["a", "b"], additional_headers=proxy_headers
        ) as client,
    ):
        assert (client.subprotocol, client.response.headers["x-room"]) == ("b", "1")
        parts = [app.scope[key] for key in ("subprotocols", "scheme", "path", "query_string")]
        assert parts == [["a", "b"], "wss", "/api/a b", b"q"]


@pytest.mark.parametrize(
    ("steps", "status", "text"),
    [
        ([{"type": "websocket.close"}], 403, b"Forbidden"),
        ([KeyError("handler error")], 500, b"Internal Server Error"),
        ([], 500, b"Internal Server Error"),
        ([{**ACCEPT, "subprotocol": "a\r\nb: c"}], 500, b"Internal Server Error"),
        (
            [
                {"type": "websocket.http.response.start", "status": 401},
                {"type": "websocket.http.response.body", "body": b"who ", "more_body": True},
                {"type": "websocket.http.response.body", "body": b"are you"},
            ],
            401,
            b"who are you",
        ),
    ],
)
async def test_handshake_can_be_denied(steps, status, text):
    async with start_http_server(create_scripted_app(*steps)) as harness:
        with pytest.raises(InvalidStatus) as raised:
            await connect_websocket(harness)
        assert (raised.value.response.status_code, raised.value.response.body) == (status, text)


@pytest.mark.parametrize("last", ["Sec-WebSocket-Key: short", "Sec-WebSocket-Key: \xe9\t", "X: no key"])
async def test_invalid_handshake_is_rejected_without_calling_app(last, caplog):
    app = EchoApp()
    async with start_http_server(app) as harness:
        assert (await harness.ask(build_request("/", *HANDSHAKE[:3], last))).status == 400
    assert app.scope is None
    assert not get_error_records(caplog)


@pytest.mark.parametrize(
    ("last", "code"),
    [([{"type": "websocket.close", "code": 4001}], 4001), ([], 1000), ([KeyError("handler error")], 1011)],
)
async def test_close_code_reflects_how_app_exits(last, code):
    app = create_scripted_app(ACCEPT, {"type": "websocket.send", "text": "last"}, *last)
    async with start_http_server(app) as harness, connect_websocket(harness) as client:
        assert await client.recv() == "last"
        await client.wait_closed()
        assert client.close_code == code


@pytest.mark.parametrize("compression", ["deflate", None])
async def test_message_over_limit_closes_with_1009(compression):
    app = EchoApp()
    async with (
        start_http_server(app, ws_max_size=1000) as harness,
        connect_websocket(harness, compression=compression) as client,
    ):
        await client.send(b"x" * 1000)
        assert await client.recv() == b"x" * 1000
        await client.send(b"x" * 1001)
        with pytest.raises(ConnectionClosed):
            await client.recv()
        await wait_until(lambda: app.disconnect)
        assert client.close_code == app.disconnect[0] == 1009


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (build_frame(Opcode.TEXT, b"\xff"), 1007),
        (build_frame(Opcode.TEXT, b"\xff") + build_frame(Opcode.CLOSE, b"\x03\xe8"), 1007),
        (build_frame(Opcode.CONT, b"x"), 1002),
        (b"\x81\x01x", 1002),
        (build_frame(Opcode.TEXT, b"a", fin=False) + build_frame(Opcode.TEXT, b"b"), 1002),
        (b"\xc1\x80\0\0\0\0", 1002),
        (b"\x83\x80\0\0\0\0", 1002),
        (b"\x09\x80\0\0\0\0", 1002),
        (build_frame(Opcode.CLOSE, b"\x03"), 1002),
        (build_frame(Opcode.CLOSE, b"\x03\xed"), 1002),
        (build_frame(Opcode.CLOSE, b"\x03\xe8\xff"), 1007),
        (b"\x82\xff" + b"\xff" * 8, 1009),
    ],
    ids=[
        "not UTF-8",
        "not UTF-8, then a close",
        "unexpected continuation",
        "unmasked",
        "missing continuation",
        "reserved bit",
        "reserved opcode",
        "fragmented ping",
        "short close",
        "reserved close code",
        "close reason not UTF-8",
        "length overflow",
    ],
)
async def test_protocol_error_closes_with_its_code(data, code, caplog):
    app = EchoApp()
    async with start_http_server(app) as harness:
        client = await harness.connect()
        assert (await client.ask(build_request("/", *HANDSHAKE))).status == 101
        client.send(data)
        assert (await client.read_until_eof())[0] == 0x88
        await wait_until(lambda: app.disconnect)
        assert app.disconnect[0] == code
    assert not get_error_records(caplog)


async def test_handshake_can_be_pipelined_with_request_and_first_frame():
    echo = EchoApp()

    async def run_asgi_app(scope, receive, send):
        if scope["type"] == "http":
            await send({"type": "http.response.start", "status": 204})
            await send({"type": "http.response.body"})
        else:
            await echo(scope, receive, send)

    async with start_http_server(run_asgi_app) as harness:
        client = await harness.connect()
        client.send(build_request() + build_request("/", *HANDSHAKE) + build_frame(Opcode.TEXT, b"hi"))
        assert [(await client.read_head()).status for _ in range(2)] == [204, 101]
        assert await client.read_exactly(4) == b"\x81\x02hi"


async def test_messages_before_close_frame_are_delivered():
    received_texts = []

    async def run_asgi_app(scope, receive, send):
        await receive()
        await send(ACCEPT)
        received_texts.extend([(await receive()).get("text") for _ in range(3)])

    async with start_http_server(run_asgi_app, lifespan="off") as harness:
        client = await harness.connect()
        await client.ask(build_request("/", *HANDSHAKE))
        client.send(
            build_frame(Opcode.TEXT, b"a") + build_frame(Opcode.TEXT, b"b") + build_frame(Opcode.CLOSE)
        )
        await wait_until(lambda: received_texts)
        assert received_texts == ["a", "b", None]


async def test_receive_returns_1006_and_send_raises_oserror_after_connection_loss(caplog):
    outcome = []

    async def run_asgi_app(scope, receive, send):
        await receive()
        await send(ACCEPT)
        outcome.append((await receive())["code"])
        try:
            await send({"type": "websocket.send", "text": "anyone?"})
        except OSError:
            outcome.append(scope["asgi"]["spec_version"])
            raise

    async with start_http_server(run_asgi_app, lifespan="off") as harness:
        client = await harness.connect()
        await client.ask(build_request("/", *HANDSHAKE))
        client.close()
        await wait_until(lambda: len(outcome) == 2)
        assert outcome == [1006, "2.4"]
    assert not get_error_records(caplog)


async def test_ping_timeout_closes_only_unresponsive_peer():
    app = EchoApp()
    options = {"ws_ping_interval": 0.02, "ws_ping_timeout": 0.5, "timeout_keep_alive": 0.05}
    async with start_http_server(app, **options) as harness, connect_websocket(harness) as responsive_client:
        unresponsive_client = await harness.connect()
        await unresponsive_client.ask(build_request("/", *HANDSHAKE))
        received = await unresponsive_client.read_until_eof()
        assert received.startswith(b"\x89")
        assert received.endswith(b"\x03\xf3keepalive ping timeout")
        await responsive_client.send("still here")
        assert await responsive_client.recv() == "still here"


@pytest.mark.parametrize("opcode", [Opcode.BINARY, Opcode.PING], ids=["app", "peer"])
async def test_reading_pauses_under_app_or_peer_backpressure(opcode):
    app = EchoApp()
    app.may_read.clear()
    async with start_http_server(app, timeout_graceful_shutdown=0) as harness:
        client = await harness.connect()
        await client.ask(build_request("/", *HANDSHAKE))
        client.send(build_frame(opcode, b"x" * 125) * 300_000)
        assert await wait_until_stable(client.writer.transport.get_write_buffer_size) > 10_000_000


async def test_compressed_input_is_inflated_only_as_app_reads():
    app = EchoApp()
    app.may_read.clear()
    async with start_http_server(app) as harness, connect_websocket(harness) as client:
        message = bytes(500_000)
        for _ in range(60):
            client.protocol.send_binary(message)
        data = b"".join(client.protocol.data_to_send())
        tracemalloc.start()
        try:
            client.transport.write(data)
            await wait_until(lambda: tracemalloc.get_traced_memory()[0] > 500_000)
            assert tracemalloc.get_traced_memory()[1] < 8_000_000
        finally:
            tracemalloc.stop()
        app.may_read.set()
        for _ in range(60):
            assert await client.recv() == message


async def test_shutdown_closes_with_1012():
    app = EchoApp()
    async with start_http_server(app) as harness, connect_websocket(harness) as client:
        await harness.shutdown()
        await client.wait_closed()
        assert client.close_code == app.disconnect[0] == 1012


async def test_app_serves_handshake_as_plain_request():
    async with start_http_server(create_echo_app()) as harness:
        assert (await harness.ask(build_request("/chat", *HANDSHAKE))).body == b"GET /chat "


async def test_missing_extra_logs_install_command(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "websockets", None)
    async with start_http_server(EchoApp()) as harness:
        assert (await harness.ask(build_request("/", *HANDSHAKE))).status == 501
    assert "pip install 'uvactor[websockets]'" in caplog.text


async def test_timed_out_sends_are_not_buffered():
    traced_bytes = asyncio.Queue()

    async def run_asgi_app(scope, receive, send):
        await send(ACCEPT)
        tracemalloc.start()
        for _ in range(300):
            with suppress(TimeoutError):
                await asyncio.wait_for(send({"type": "websocket.send", "bytes": bytes(200_000)}), 0.002)
        traced_bytes.put_nowait(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()

    async with start_http_server(run_asgi_app, lifespan="off") as harness:
        assert (await harness.ask(build_request("/", *HANDSHAKE))).status == 101
        assert await traced_bytes.get() < 5_000_000


async def test_concurrent_sends_under_backpressure_arrive_in_order():
    messages = [b"%5000d" % number for number in range(5000)]

    async def run_asgi_app(scope, receive, send):
        await send(ACCEPT)
        await asyncio.gather(*(send({"type": "websocket.send", "bytes": data}) for data in messages))

    async with (
        start_http_server(run_asgi_app, lifespan="off") as harness,
        connect_websocket(harness, compression=None) as client,
    ):
        assert [message async for message in client] == messages


async def test_control_frames_between_fragments_are_handled():
    app = EchoApp()
    async with start_http_server(app, ws_max_size=4) as harness:
        client = await open_raw_websocket(harness)
        client.send(build_frame(Opcode.TEXT, b"ab\xc3", fin=False) + build_frame(Opcode.PING, b"longer"))
        client.send(build_frame(Opcode.CONT, b"\xa9"))
        assert await client.read_exactly(14) == b"\x8a\x06longer\x81\x04ab\xc3\xa9"
        client.send(build_frame(Opcode.TEXT, b"half", fin=False) + build_frame(Opcode.CLOSE, b"\x03\xe8"))
        assert await client.read_until_eof() == b"\x88\x02\x03\xe8"
        await wait_until(lambda: app.disconnect == (1000, ""))


async def test_fragments_count_toward_message_limit():
    async with (
        start_http_server(EchoApp(), ws_max_size=1000) as harness,
        connect_websocket(harness) as client,
    ):
        with suppress(ConnectionClosed):
            await client.send([b"x" * 500, b"x" * 500, b"x"])
        await client.wait_closed()
        assert client.close_code == 1009


@pytest.mark.parametrize("chunk_size", [1, 7, 1000])
async def test_messages_are_independent_of_read_boundaries(chunk_size):
    payloads = [b"", b"a", b"b" * 126, b"c"]
    data = b"".join(build_frame(Opcode.BINARY, payload) for payload in payloads)
    expected = b"".join(Frame(Opcode.BINARY, payload).serialize(mask=False) for payload in payloads)
    async with start_http_server(EchoApp()) as harness:
        client = await open_raw_websocket(harness)
        for start in range(0, len(data), chunk_size):
            client.send(data[start : start + chunk_size])
            await asyncio.sleep(0.001)
        assert await client.read_exactly(len(expected)) == expected


async def test_all_messages_before_half_close_are_delivered_to_slow_app():
    received = []

    async def run_asgi_app(scope, receive, send):
        await receive()
        await send(ACCEPT)
        await asyncio.sleep(0.05)
        while (message := await receive())["type"] == "websocket.receive":
            received.append(message["text"])
        received.append(message["code"])

    async with start_http_server(run_asgi_app, lifespan="off") as harness:
        client = await open_raw_websocket(harness)
        client.send(build_frame(Opcode.TEXT, b"a") * 2000 + build_frame(Opcode.CLOSE, b"\x03\xe8"))
        client.half_close()
        await wait_until(lambda: received == ["a"] * 2000 + [1000])


@pytest.mark.parametrize("message_count", [0, 5000], ids=["reading", "reading paused"])
async def test_ping_timeout_applies_while_app_does_not_read(message_count):
    app = EchoApp()
    app.may_read.clear()
    async with start_http_server(app, ws_ping_interval=0.05, ws_ping_timeout=0.05) as harness:
        client = await open_raw_websocket(harness)
        client.send(build_frame(Opcode.TEXT, b"x" * 100) * message_count)
        assert (await client.read_until_eof()).endswith(b"keepalive ping timeout")
        app.may_read.set()


@pytest.mark.parametrize("message_count", [0, 400], ids=["empty queue", "full queue"])
async def test_socket_is_released_on_disconnect_while_app_does_not_read(message_count):
    app = EchoApp()
    app.may_read.clear()
    async with start_http_server(app, ws_ping_interval=0) as harness:
        client = await open_raw_websocket(harness)
        client.send(build_frame(Opcode.TEXT, b"x") * message_count)
        client.close()
        await wait_until(lambda: harness.server.open_connections == 0)
        app.may_read.set()


async def test_unanswered_close_frame_does_not_keep_connection_open():
    async with start_http_server(create_scripted_app(ACCEPT), timeout_write=0.1) as harness:
        client = await open_raw_websocket(harness)
        assert await client.read_until_eof() == b"\x88\x02\x03\xe8"


async def test_queued_messages_yield_to_event_loop():
    handled = []

    async def run_asgi_app(scope, receive, send):
        await receive()
        await send(ACCEPT)
        while (await receive())["type"] == "websocket.receive":
            handled.append(1)
            time.sleep(0.003)

    async with start_http_server(run_asgi_app, lifespan="off") as harness:
        client = await open_raw_websocket(harness)
        client.send(build_frame(Opcode.TEXT, b"x") * 100)
        max_per_iteration = 0
        while (previous_count := len(handled)) < 100:
            await asyncio.sleep(0)
            max_per_iteration = max(max_per_iteration, len(handled) - previous_count)
    assert max_per_iteration < 20
