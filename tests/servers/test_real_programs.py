"""Compatibility with third-party ASGI frameworks and HTTP clients."""

import asyncio
import re
import shutil
import socket
from contextlib import asynccontextmanager

import aiohttp
import httpx
import pytest
import uvicorn
from websockets.asyncio.client import connect

from tests.servers.frameworks import create_django_app, create_fastapi_app, create_starlette_app
from tests.servers.wire import (
    build_request,
    create_echo_app,
    get_error_records,
    start_http_server,
    wait_until,
)


def create_http_client(url):
    return httpx.AsyncClient(base_url=url, trust_env=False, verify=False, timeout=20)


@asynccontextmanager
async def start_uvicorn(app, **options):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", **options))
    with socket.create_server(("127.0.0.1", 0)) as sock:
        task = asyncio.create_task(server.serve([sock]))
        await wait_until(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{sock.getsockname()[1]}"
        finally:
            server.should_exit = True
            await task


async def request_all_routes(url):
    """Request each FastAPI route and return the status, headers and body of every response."""
    proxy_headers = {"x-forwarded-for": "203.0.113.9", "x-forwarded-proto": "https", "x-tag": "t"}
    async with create_http_client(url) as client:
        client.headers["host"] = "shop.test"
        responses = [
            await client.get("/items/caf%C3%A9?count=2", headers=proxy_headers),
            await client.get("/items/a?count=many"),
            await client.get("/items/a/"),
            await client.post("/items", json={"name": "pen", "price": 1.5}),
            await client.post("/items", content=b"{", headers={"content-type": "application/json"}),
            await client.post("/echo", content=b"x" * 1_000_000),
            await client.delete("/items/a"),
            await client.put("/items"),
            await client.get("/file"),
            await client.get("/file", headers={"range": "bytes=3-10"}),
            await client.head("/file"),
            await client.get("/login", follow_redirects=True),
            await client.get("/events"),
            await client.get("/openapi.json"),
            await client.get("/missing"),
            await client.get("/fail"),
        ]
    return [
        (
            response.status_code,
            sorted(pair for pair in response.headers.multi_items() if pair[0] not in ("date", "server")),
            response.content,
        )
        for response in responses
    ]


@pytest.mark.filterwarnings("ignore:Duplicate Operation ID")
async def test_fastapi_responses_match_uvicorn():
    uvactor_events, uvicorn_events = [], []
    async with start_http_server(create_fastapi_app(uvactor_events), root_path="/api") as harness:
        actual_responses = await request_all_routes(harness.url)
    async with start_uvicorn(create_fastapi_app(uvicorn_events), root_path="/api") as url:
        assert actual_responses == await request_all_routes(url)
    assert [status for status, _, _ in actual_responses[:4]] == [200, 422, 307, 201]
    assert uvactor_events == uvicorn_events == ["started", "pen", "stream closed", "stopped"]


async def test_fastapi_detects_stream_and_websocket_disconnects(caplog):
    events = []
    async with start_http_server(create_fastapi_app(events)) as harness:
        async with (
            create_http_client(harness.url) as client,
            client.stream("GET", "/events?unbounded=1") as response,
        ):
            lines = response.aiter_lines()
            assert await anext(lines) == "data: 0"
            await lines.aclose()
        await wait_until(lambda: "stream closed" in events)
        async with connect(f"ws://127.0.0.1:{harness.server.port}/uppercase", proxy=None) as websocket:
            await websocket.send("hi")
            assert await websocket.recv() == '{"text":"HI"}'
        await wait_until(lambda: "socket closed" in events)
    assert not get_error_records(caplog)


async def test_starlette_can_poll_for_disconnect():
    events = []
    async with start_http_server(create_starlette_app(events)) as harness:
        client = await harness.connect()
        client.send(build_request())
        await wait_until(lambda: events)
        await asyncio.sleep(0.03)
        assert events == ["waiting"]
        client.close()
        await wait_until(lambda: events == ["waiting", "disconnected"])


async def test_django_accepts_form_with_upload(caplog):
    async with start_http_server(create_django_app()) as harness, create_http_client(harness.url) as client:
        response = await client.post("/form/é", data={"a": "b"}, files={"file": b"x" * 1_000_000})
        assert response.json() == {"name": "é", "form": {"a": "b"}, "uploads": {"file": 1_000_000}}
    assert not get_error_records(caplog)


async def test_aiohttp_uploads_chunks_after_100_continue():
    async def generate_chunks():
        yield b"one "
        yield b"two"

    async with (
        start_http_server(create_echo_app()) as harness,
        aiohttp.ClientSession() as session,
        session.post(harness.url, data=generate_chunks(), expect100=True) as response,
    ):
        assert await response.text() == "POST / one two"


async def run_program(program, *arguments, stdin=b""):
    if shutil.which(program) is None:
        pytest.skip(f"{program} is not installed")
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(program, *arguments, stdin=pipe, stdout=pipe)
    output, _ = await process.communicate(stdin)
    assert process.returncode == 0
    return output.decode()


@pytest.mark.parametrize(
    "flags", [[], ["--http1.0"], ["--http2"], ["-H", "Transfer-Encoding: chunked"]], ids=str
)
async def test_curl_uploads_large_body(flags):
    if flags == ["--http2"] and "HTTP2" not in await run_program("curl", "--version"):
        pytest.skip("this curl has no HTTP/2")
    async with start_http_server(create_echo_app()) as harness:
        arguments = ["-q", "-sS", "--noproxy", "*", *flags, "--data-binary", "@-", harness.url]
        assert await run_program("curl", *arguments, stdin=b"x" * 2_000_000) == "POST / " + "x" * 2_000_000


@pytest.mark.parametrize("flags", [[], ["-k"]], ids=str)
async def test_ab_completes_every_request(flags):
    async with start_http_server(create_echo_app()) as harness:
        report = await run_program("ab", "-q", "-n", "200", "-c", "10", *flags, f"{harness.url}/")
        assert re.search(r"Complete requests: +200\nFailed requests: +0\n", report)
        assert (harness.server.total_connections < 100) == bool(flags)


async def test_node_fetch_posts_and_reads_stream():
    script = """
        const url = process.argv[1];
        console.log(await (await fetch(`${url}/echo`, {method: "POST", body: "é"})).text());
        console.log((await (await fetch(`${url}/events`)).text()).split("\\n\\n").length);
    """
    async with start_http_server(create_fastapi_app([])) as harness:
        assert await run_program("node", "--input-type=module", "-e", script, harness.url) == "é\n4\n"
