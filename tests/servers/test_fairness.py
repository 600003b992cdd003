"""One connection cannot occupy the event loop for longer than its time slice."""

import asyncio
import itertools
import time
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from tests.servers.wire import build_request, create_single_route_app, start_http_server, start_tcp_server
from uvactor_servers import LineConnection, Response

CALL_COUNT = 20


@asynccontextmanager
async def expect_few_calls_per_iteration():
    """Yield a function that blocks for over a time slice, and check its calls per event loop iteration."""
    calls_by_iteration = Counter()
    iteration = 0

    async def count_iterations():
        nonlocal iteration
        for iteration in itertools.count():  # noqa: B007
            await asyncio.sleep(0)

    def block_loop():
        calls_by_iteration[iteration] += 1
        time.sleep(0.002)

    task = asyncio.create_task(count_iterations())
    try:
        yield block_loop
    finally:
        task.cancel()
    assert calls_by_iteration.total() == CALL_COUNT
    assert max(calls_by_iteration.values()) <= 4


async def test_pipelined_requests_yield_to_the_loop():
    async with expect_few_calls_per_iteration() as block_loop:
        app = create_single_route_app(lambda request: block_loop() or Response())
        async with start_http_server(app) as harness:
            client = await harness.connect()
            assert (await client.ask(build_request("/missing"))).status == 404  # the actor is idle now
            client.send(build_request() * CALL_COUNT)
            for _ in range(CALL_COUNT):
                assert (await client.read_response()).status == 200


async def test_lines_yield_to_the_loop():
    async with expect_few_calls_per_iteration() as block_loop:

        class Blocking(LineConnection):
            def on_start(self):
                self.write(b">")

            def on_line(self, line):
                block_loop()
                self.write(line)

        async with start_tcp_server(Blocking) as harness:
            client = await harness.connect()
            await client.read_exactly(1)
            client.send(b"x\n" * CALL_COUNT)
            assert await client.read_exactly(CALL_COUNT) == b"x" * CALL_COUNT


@pytest.mark.parametrize("interface", ["App", "ASGI"])
async def test_streamed_body_yields_to_the_loop(interface):
    async with expect_few_calls_per_iteration() as block_loop:

        async def generate_chunks():
            for _ in range(CALL_COUNT):
                block_loop()
                yield b"x"

        async def asgi_app(scope, receive, send):
            await send({"type": "http.response.start", "status": 200})
            async for chunk in generate_chunks():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})

        app = create_single_route_app(lambda request: Response.stream(generate_chunks()))
        async with start_http_server(app if interface == "App" else asgi_app, lifespan="off") as harness:
            assert (await harness.ask(build_request())).body == b"x" * CALL_COUNT


async def test_upload_yields_to_the_loop():
    async with expect_few_calls_per_iteration() as block_loop:

        async def read_upload(request):
            chunks = request.stream()
            for _ in range(CALL_COUNT):
                await anext(chunks)
                block_loop()
            async for _ in chunks:
                pass
            return Response()

        async with start_http_server(create_single_route_app(read_upload)) as harness:
            assert (await harness.ask(build_request(body=bytes(CALL_COUNT * 512 * 1024)))).status == 200
