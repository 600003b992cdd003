"""Disconnects that the transport does not report, truncated messages, and work that outlives its client."""

import asyncio

import pytest

from tests.servers.wire import (
    TIMEOUT,
    build_request,
    create_single_route_app,
    get_error_records,
    send_asgi_response,
    start_http_server,
    start_tcp_server,
    wait_until,
    wait_until_stable,
)
from uvactor_servers import Connection, LineConnection, Response

EVENT_STREAM = [(b"content-type", b"text/event-stream; charset=utf-8")]


class GatedHandler:
    """An application that reads no body, and responds once `gate` is set."""

    def __init__(self, interface):
        self.gate = asyncio.Event()
        self.call_count = 0
        self.app = create_single_route_app(self.handle) if interface == "App" else self.handle_asgi

    async def handle(self, request):
        self.call_count += 1
        await self.gate.wait()
        return Response("done")

    async def handle_asgi(self, scope, receive, send):
        if scope["type"] == "http":
            await send_asgi_response(send, (await self.handle(None)).body)


@pytest.fixture(params=["App", "ASGI"])
def handler(request):
    return GatedHandler(request.param)


async def test_socket_is_released_when_client_closes_during_handler(handler):
    async with start_http_server(handler.app) as harness:
        client = await harness.connect()
        client.send(build_request())
        await wait_until(lambda: handler.call_count)
        client.close()
        await wait_until(lambda: harness.server.open_connections == 0)
        handler.gate.set()


async def test_probed_half_closed_client_receives_intact_responses(handler):
    async with start_http_server(handler.app, timeout_body=0.2) as harness:
        client = await harness.connect()
        client.send(build_request() * 2)
        client.half_close()
        first_byte = await client.read_exactly(1)
        handler.gate.set()
        output = first_byte + await client.read_until_eof()
    assert output.startswith(b"HTTP/1.1 200 OK\r\n")
    assert output.count(b"\r\n\r\ndoneHTTP/1.1 200 OK\r\n") == 1
    assert output.endswith(b"\r\n\r\ndone")


async def test_half_closed_connection_without_response_is_reset_after_timeout(handler):
    async with start_http_server(handler.app, timeout_keep_alive=0.1) as harness:
        client = await harness.connect()
        client.send(build_request())
        client.half_close()
        with pytest.raises(ConnectionResetError):
            await client.read_until_eof()
        handler.gate.set()


async def test_disconnect_is_detected_while_upload_is_paused(handler):
    async with start_http_server(handler.app, timeout_body=0.1) as harness:
        client = await harness.connect()
        client.send(build_request("/", "Content-Length: 1000000", method="POST") + bytes(100_000))
        await wait_until(lambda: handler.call_count)
        client.close()
        await wait_until(lambda: harness.server.open_connections == 0)
        handler.gate.set()


async def test_handlers_of_disconnected_clients_count_against_limit_concurrency(handler):
    async with start_http_server(handler.app, limit_concurrency=2) as harness:
        for expected_count in (1, 2):
            client = await harness.connect()
            client.send(build_request())
            await wait_until(lambda count=expected_count: handler.call_count == count)
            client.reset()
            await wait_until(lambda: harness.server.open_connections == 0)
        assert (await harness.ask(build_request())).status == 503
        handler.gate.set()
        async with asyncio.timeout(TIMEOUT):
            while (await harness.ask(build_request())).status != 200:
                await asyncio.sleep(0.01)


async def test_tcp_handlers_of_disconnected_peers_count_against_limit_concurrency():
    gate, received = asyncio.Event(), []

    class Gated(Connection):
        async def on_data(self, data):
            received.append(data)
            await gate.wait()

    async with start_tcp_server(Gated, limit_concurrency=1) as harness:
        client = await harness.connect()
        client.send(b"x")
        await wait_until(lambda: received)
        client.reset()
        await wait_until(lambda: harness.server.open_connections == 0)
        assert await (await harness.connect()).read_until_eof() == b""
        gate.set()


async def test_unterminated_line_is_not_delivered_as_a_line(caplog):
    lines = []

    class Recorder(LineConnection):
        def on_line(self, line):
            lines.append(line)

    async with start_tcp_server(Recorder) as harness:
        client = await harness.connect()
        client.send(b"SET a 1000\nSET b 10")
        client.half_close()
        await client.read_until_eof()
    assert lines == [b"SET a 1000"]
    assert "dropping 8 bytes" in caplog.text


@pytest.mark.parametrize("cause", ["half-close", "exception", "shutdown timeout"])
async def test_truncated_close_delimited_response_ends_with_reset(cause):
    gate = asyncio.Event()

    async def run_asgi_app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"row 0;", "more_body": True})
        if cause == "half-close":
            while (await receive())["type"] != "http.disconnect":
                pass
        else:
            await gate.wait()
            raise ValueError("the database is unavailable")

    async with start_http_server(run_asgi_app, lifespan="off", timeout_graceful_shutdown=0) as harness:
        client = await harness.connect()
        client.send(build_request(version="1.0"))
        assert (await client.read_head()).status == 200
        if cause == "half-close":
            client.half_close()
        elif cause == "exception":
            gate.set()
        else:
            await harness.shutdown()
        with pytest.raises(ConnectionResetError):
            await client.read_until_eof()


async def test_close_delimited_response_cut_by_write_timeout_ends_with_reset():
    async def generate_chunks():
        yield bytes(32 * 1024 * 1024)

    app = create_single_route_app(lambda request: Response.stream(generate_chunks()))
    async with start_http_server(app, timeout_write=0.1) as harness:
        client = await harness.connect()
        client.send(build_request(version="1.0"))
        await client.read_head()
        await wait_until(lambda: harness.server.open_connections == 0)
        with pytest.raises(ConnectionResetError):
            await client.read_until_eof()


@pytest.mark.parametrize("interface", ["App", "ASGI"])
async def test_shutdown_disconnects_open_event_streams(interface, caplog):
    cleanups = []

    async def generate_events():
        try:
            yield "data: 1\n\n"
            await asyncio.Event().wait()
        finally:
            cleanups.append("closed")

    async def asgi_app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_STREAM})
        await send({"type": "http.response.body", "body": b"data: 1\n\n", "more_body": True})
        while (await receive())["type"] != "http.disconnect":
            pass
        cleanups.append("closed")

    headers = {"Content-Type": "text/event-stream"}
    app = create_single_route_app(lambda request: Response.stream(generate_events(), headers=headers))
    async with start_http_server(app if interface == "App" else asgi_app, lifespan="off") as harness:
        client = await harness.connect()
        client.send(build_request())
        await client.read_head()
        assert await client.read_chunk() == b"data: 1\n\n"
        shutdown = asyncio.create_task(harness.shutdown())
        assert await client.read_until_eof() == b""  # no last chunk: the stream is visibly incomplete
        client.close()
        await shutdown
    assert await wait_until_stable(lambda: cleanups) == ["closed"]
    assert "timeout_graceful_shutdown" not in caplog.text
    assert not get_error_records(caplog)
