"""Handler execution in an App: exceptions, context variables and the lifespan."""

import asyncio
import contextvars
from contextlib import asynccontextmanager

import pytest

from tests.servers.wire import (
    build_request,
    create_single_route_app,
    get_error_records,
    over_both_versions,
    start_http_server,
    wait_until,
)
from uvactor import Actor, ActorSystem
from uvactor_servers import App, HTTPError, Response, serve


def create_failing_handler(error):
    def handle_request(request):
        raise error

    return handle_request


async def raise_after_suspending(request):
    await asyncio.sleep(0)
    raise KeyError("secret")


@pytest.mark.parametrize(
    ("handler", "expected_log"),
    [
        (create_failing_handler(KeyError("secret")), "secret"),
        (create_failing_handler(StopIteration()), "StopIteration"),
        (raise_after_suspending, "secret"),
        (lambda request: {"a": 1}, "must return a Response, not dict"),
        (lambda request: Response(headers={"X": "a\r\nInjected: 1"}), "control character"),
        (lambda request: Response(b"abc", headers={"Content-Length": "2"}), "content-length is 2"),
    ],
)
@over_both_versions
async def test_handler_exception_is_logged_and_returns_generic_500(handler, expected_log, caplog):
    async with start_http_server(create_single_route_app(handler)) as harness:
        client = await harness.connect()
        for _ in range(2):
            response = await client.ask(build_request())
            assert (response.status, response.body) == (500, b"Internal Server Error")
            assert set(response.headers) == {"date", "content-type", "content-length"}
    assert expected_log in caplog.text


@over_both_versions
async def test_cancelled_error_from_handler_returns_500():
    async def raise_cancelled_error(request):
        raise asyncio.CancelledError

    async with start_http_server(create_single_route_app(raise_cancelled_error)) as harness:
        assert (await harness.ask(build_request())).status == 500


@over_both_versions
async def test_http_error_sets_status_and_body(caplog):
    async with start_http_server(
        create_single_route_app(create_failing_handler(HTTPError(403, "<b>no</b>")))
    ) as harness:
        response = await harness.ask(build_request())
        assert (response.status, response.body) == (403, b"<b>no</b>")
        assert response.headers["content-type"].startswith("text/plain")
    assert not get_error_records(caplog)


@over_both_versions
async def test_handler_completes_after_client_disconnects():
    steps = asyncio.Queue()

    async def handle_request(request):
        steps.put_nowait("started")
        await wait_until(lambda: harness.server.open_connections == 0)
        steps.put_nowait("finished")
        return Response()

    async with start_http_server(create_single_route_app(handle_request)) as harness:
        client = await harness.connect()
        client.send(build_request())
        await steps.get()
        client.reset()
        assert await steps.get() == "finished"


@over_both_versions
async def test_each_request_starts_with_server_context_variables():
    user = contextvars.ContextVar("user")
    user.set("server")

    def handle_request(request):
        initial_value = user.get()
        user.set("leaked")
        return Response(initial_value)

    async with start_http_server(create_single_route_app(handle_request)) as harness:
        client = await harness.connect()
        assert [(await client.ask(build_request())).body for _ in range(2)] == [b"server", b"server"]


@over_both_versions
async def test_lifespan_spawns_actors_and_provides_state():
    class Counter(Actor):
        total = 0

        def receive(self, amount):
            self.total += amount
            return self.total

    totals = []

    @asynccontextmanager
    async def run_lifespan(system):
        counter = system.spawn(Counter)
        yield counter
        totals.append(await counter.ask(0))

    app = App(lifespan=run_lifespan)

    @app.get("/")
    async def increment_counter(request):
        async with asyncio.timeout(20):
            return Response.json(await request.state.ask(1))

    async with start_http_server(app) as harness:
        assert [(await harness.ask(build_request())).body for _ in range(2)] == [b"1", b"2"]
    assert totals == [2]


async def test_exception_in_serve_block_cancels_requests_immediately():
    has_started = asyncio.Event()

    async def block_indefinitely(request):
        has_started.set()
        await asyncio.sleep(600)

    async with ActorSystem() as system:
        with pytest.raises(KeyError):  # noqa: PT012
            async with serve(system, create_single_route_app(block_indefinitely), port=0) as server:
                reader, writer = await asyncio.open_connection(server.host, server.port)
                writer.write(build_request())
                await has_started.wait()
                raise KeyError
        assert (await reader.read(), len(system.snapshot())) == (b"", 0)
        writer.close()
