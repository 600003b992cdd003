"""Response: buffered and streaming bodies, headers and validation."""

import asyncio
from http import HTTPStatus

import pytest

from tests.servers.wire import (
    build_chunked_request,
    build_request,
    create_single_route_app,
    get_error_records,
    over_both_versions,
    start_http_server,
    wait_until,
    wait_until_stable,
)
from uvactor_servers import HTTPError, Response


@pytest.mark.parametrize(
    "arguments",
    [
        {"headers": {"a\r\nb": "c"}},
        {"headers": {"a b": "c"}},
        {"headers": {"": "c"}},
        {"headers": {"a": "b\nc"}},
        {"headers": {"a": "b\rc"}},
        {"headers": {"a": "b\0"}},
        {"headers": {"a": "€"}},
        {"headers": {"a": 1}},
        {"headers": {"content-length": "-1"}},
        {"headers": {"transfer-encoding": "gzip"}},
        {"status": 101},
        {"status": 600},
        {"status": "200"},
        {"body": {"a": 1}},
        {"body": 5},
    ],
    ids=repr,
)
def test_invalid_response_arguments_are_rejected(arguments):
    with pytest.raises((ValueError, TypeError)):
        Response(**arguments)


async def test_response_headers_can_repeat_override_defaults_and_close_connection():
    headers = [("Set-Cookie", "a"), ("Set-Cookie", "b"), ("Content-Type", "text/html"), ("Date", "now")]
    shared_response = Response.text("é", headers=[*headers, ("Connection", "close")])
    assert shared_response.headers.get_all("set-cookie") == ["a", "b"]
    async with start_http_server(create_single_route_app(lambda request: shared_response)) as harness:
        for client in (await harness.connect(), await harness.connect()):
            response = await client.ask(build_request())
            assert response.headers == {
                "set-cookie": "a\nb",
                "content-type": "text/html",
                "date": "now",
                "content-length": "2",
                "connection": "close",
            }
            assert (response.body, await client.read_until_eof()) == ("é".encode(), b"")


@over_both_versions
async def test_response_can_be_subclassed():
    class Redirect(Response):
        def __init__(self, location):
            super().__init__(bytearray(b"moved"), 302, {"Location": location})

    async with start_http_server(create_single_route_app(lambda request: Redirect("/b"))) as harness:
        response = await harness.ask(build_request())
        assert (response.status, response.headers["location"], response.body) == (302, "/b", b"moved")


async def generate_chunks(*items):
    for item in items:
        if isinstance(item, Exception):
            raise item
        yield item


@pytest.mark.parametrize(("method", "status"), [("HEAD", 200), ("GET", 204), ("GET", 304)])
async def test_head_204_and_304_omit_body_and_chunk_framing(method, status):
    responses = [Response(b"body", status), Response.stream(generate_chunks(b"body"), status)]
    async with start_http_server(create_single_route_app(lambda request: responses.pop())) as harness:
        client = await harness.connect()
        client.send(build_request(method=method) + build_request("/", "Connection: close", method=method))
        streamed, buffered = await client.read_head(), await client.read_head()
        assert set(streamed.headers) == {"date"}
        assert buffered.headers.get("content-length") == ("4" if method == "HEAD" else None)
        assert await client.read_until_eof() == b""


async def test_stream_is_chunked_except_for_http_10():
    async with start_http_server(
        create_single_route_app(lambda request: Response.stream(generate_chunks(b"a", b"", "é")))
    ) as harness:
        http11_response = await harness.ask(build_request())
        http10_response = await harness.ask(build_request("/", "Connection: keep-alive", version="1.0"))
        assert http11_response.body == http10_response.body == "aé".encode()
        assert http11_response.headers["transfer-encoding"] == "chunked"
        assert set(http10_response.headers) == {"date", "connection"}


@pytest.mark.parametrize("version", ["1.1", "1.0"])
@over_both_versions
async def test_stream_failure_is_detectable_by_client(version, caplog):
    async with start_http_server(
        create_single_route_app(
            lambda request: Response.stream(generate_chunks(b"a", KeyError("stream error")))
        )
    ) as harness:
        with pytest.raises((asyncio.IncompleteReadError, ConnectionResetError)):
            await harness.ask(build_request(version=version))
    assert "stream error" in caplog.text


@over_both_versions
async def test_request_stream_can_be_response_body():
    async with start_http_server(
        create_single_route_app(lambda request: Response.stream(request.stream()))
    ) as harness:
        client = await harness.connect()
        client.send(build_chunked_request("/", b"one", end=b""))
        await client.read_head()
        assert await client.read_chunk() == b"one"
        client.send(b"3\r\ntwo\r\n0\r\n\r\n")
        assert (await client.read_chunk(), await client.read_chunk()) == (b"two", b"")


class EventFeed:
    """An App that streams the items of a queue as server-sent events."""

    def __init__(self):
        self.queue = asyncio.Queue()
        self.closed = False
        self.app = create_single_route_app(
            lambda _: Response.stream(self.generate_events(), 200, {"content-type": "text/event-stream"})
        )

    async def generate_events(self):
        try:
            while (event := await self.queue.get()) is not None:
                yield f"data: {event}\n\n"
        finally:
            await asyncio.sleep(0)
            self.closed = True


@pytest.mark.parametrize("disconnect_method", ["close", "reset"])
@over_both_versions
async def test_events_are_flushed_individually_and_idle_stream_closes_on_disconnect(
    disconnect_method, caplog
):
    feed = EventFeed()
    async with start_http_server(feed.app) as harness:
        client = await harness.connect()
        client.send(build_request())
        assert (await client.read_head()).headers["content-type"] == "text/event-stream"
        for number in range(2):
            feed.queue.put_nowait(number)
            assert await client.read_chunk() == b"data: %d\n\n" % number
        getattr(client, disconnect_method)()
        await wait_until(lambda: feed.closed)
    assert not get_error_records(caplog)


async def test_half_closed_client_receives_complete_slow_stream():
    feed = EventFeed()
    async with start_http_server(feed.app, timeout_head=0.2) as harness:
        client = await harness.connect()
        client.send(build_request())
        client.half_close()
        await client.read_head()
        assert await client.read_exactly(1) == b"0"  # the probe, a leading zero
        feed.queue.put_nowait("late")
        feed.queue.put_nowait(None)
        assert (await client.read_chunk(), await client.read_chunk()) == (b"data: late\n\n", b"")


async def test_unbounded_stream_applies_backpressure_and_closes_on_disconnect(caplog):
    produced, closed = [], []

    async def generate_unbounded_body():
        try:
            while True:
                produced.append(1)
                yield b"x" * 65536
        finally:
            await asyncio.sleep(0)
            closed.append(True)

    async with start_http_server(
        create_single_route_app(lambda request: Response.stream(generate_unbounded_body()))
    ) as harness:
        client = await harness.connect()
        client.send(build_request())
        await client.read_head()
        assert await wait_until_stable(lambda: len(produced)) < 400
        await client.read_exactly(30_000_000)
        client.reset()
        await wait_until(lambda: closed)
    assert not get_error_records(caplog)


@over_both_versions
async def test_status_and_body_are_validated_on_assignment():
    shared_response = Response()
    shared_response.status, shared_response.body = HTTPStatus.CREATED, "é"
    with pytest.raises(ValueError, match="from 200 to 599"):
        shared_response.status = 100
    with pytest.raises(TypeError, match="bytes or str"):
        shared_response.body = {}
    async with start_http_server(create_single_route_app(lambda request: shared_response)) as harness:
        response = await harness.ask(build_request())
        assert (response.status, response.body) == (201, "é".encode())


@over_both_versions
async def test_json_accepts_any_mapping_and_str_subclass():
    class Markup(str):
        pass

    app = create_single_route_app(
        lambda request: Response.json([request.query, request.headers, Markup("é")])
    )
    async with start_http_server(app) as harness:
        assert (await harness.ask(build_request("/?a=1"))).body.decode() == '[{"a":"1"},{"host":"test"},"é"]'
    with pytest.raises(TypeError, match="cannot encode object"):
        Response.json(object())


def test_invalid_header_or_error_message_names_cause():
    with pytest.raises(ValueError, match="'X-Price' has a character outside Latin-1"):
        Response(headers={"X-Price": "5 €"})
    with pytest.raises(TypeError, match="must be str, not dict"):
        HTTPError(400, {"field": "name"})


@pytest.mark.parametrize(
    ("pipelined_count", "disconnect_method"), [(1, "close"), (1, "reset"), (20_000, "reset")]
)
async def test_idle_stream_closes_on_disconnect_with_pipelined_requests_queued(
    pipelined_count, disconnect_method
):
    feed = EventFeed()
    async with start_http_server(feed.app) as harness:
        client = await harness.connect()
        client.send(build_request())
        await client.read_head()
        client.send(build_request() * pipelined_count)
        await asyncio.sleep(0.05)
        getattr(client, disconnect_method)()
        await wait_until(lambda: feed.closed and harness.server.open_connections == 0)
