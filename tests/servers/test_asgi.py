"""ASGI's HTTP and lifespan protocols."""

import asyncio
import contextvars

import pytest

from tests.servers.wire import (
    build_request,
    get_error_records,
    over_both_versions,
    send_asgi_response,
    start_http_server,
    wait_until,
    wait_until_stable,
)
from uvactor import Actor, ActorSystem
from uvactor_servers import StartupError, serve


def start_asgi_server(app, **options):
    return start_http_server(app, lifespan="off", **options)


def build_start_message(status=200, headers=(), **extra):
    return {"type": "http.response.start", "status": status, "headers": headers, **extra}


def build_body_message(data=b"", more_body=False):
    return {"type": "http.response.body", "body": data, "more_body": more_body}


def create_scripted_app(*messages):
    async def run_asgi_app(scope, receive, send):
        for message in messages:
            if isinstance(message, BaseException):
                raise message
            await send(message)

    return run_asgi_app


async def test_messages_may_be_any_mapping_with_any_iterable_headers():
    start = build_start_message(headers=iter([[b"a", b"1"], iter([b"b", b"2"])]))
    app = create_scripted_app(frozendict(start), frozendict(build_body_message(b"body")))
    async with start_asgi_server(app) as harness:
        response = await harness.ask(build_request())
    assert (response.headers["a"], response.headers["b"], response.body) == ("1", "2", b"body")


async def test_request_task_is_created_by_the_task_factory():
    class CustomTask(asyncio.Task):
        pass

    async def run_asgi_app(scope, receive, send):
        await send_asgi_response(send, type(asyncio.current_task()).__name__.encode())

    loop = asyncio.get_running_loop()
    async with start_asgi_server(run_asgi_app) as harness:
        loop.set_task_factory(lambda loop, coroutine, **options: CustomTask(coroutine, loop=loop, **options))
        try:
            assert (await harness.ask(build_request())).body == b"CustomTask"
        finally:
            loop.set_task_factory(None)


async def test_scope_describes_request():
    scopes = []

    async def run_asgi_app(scope, receive, send):
        scopes.append(scope)
        await send_asgi_response(send)

    async with start_asgi_server(run_asgi_app, root_path="/api") as harness:
        client = await harness.connect()
        await client.ask(build_request("/a%20b?q=%20", "X-Tag: one ", "x-tag: two"))
        await client.ask(
            build_request("/", "X-Forwarded-For: 203.0.113.9", "X-Forwarded-Proto: https", version="1.0")
        )
        assert scopes[0] == {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": "1.1",
            "server": ("127.0.0.1", harness.server.port),
            "client": client.writer.get_extra_info("sockname"),
            "scheme": "http",
            "method": "GET",
            "root_path": "/api",
            "path": "/api/a b",
            "raw_path": b"/api/a%20b",
            "query_string": b"q=%20",
            "headers": [(b"host", b"test"), (b"x-tag", b"one"), (b"x-tag", b"two")],
            "state": {},
            "extensions": {"http.response.trailers": {}},
            "uvactor.system": harness.system,
        }
        proxied = scopes[1]
        assert (proxied["client"], proxied["scheme"], proxied["http_version"]) == (
            ("203.0.113.9", 0),
            "https",
            "1.0",
        )


@over_both_versions
async def test_each_request_has_own_task_and_context_variables():
    user = contextvars.ContextVar("user")
    user.set(b"server")
    tasks = set()

    async def run_asgi_app(scope, receive, send):
        tasks.add(asyncio.current_task())
        initial_value = user.get()
        user.set(b"leaked")
        await send_asgi_response(send, initial_value)

    async with start_asgi_server(run_asgi_app) as harness:
        client = await harness.connect()
        client.send(build_request() * 3)
        assert [(await client.read_response()).body for _ in range(3)] == [b"server"] * 3
        assert len(tasks) == 3


async def test_work_after_response_delays_shutdown_but_not_next_request():
    may_continue, finished = asyncio.Event(), []

    async def run_asgi_app(scope, receive, send):
        await send_asgi_response(send)
        await may_continue.wait()
        finished.append(await receive())

    async with start_asgi_server(run_asgi_app) as harness:
        client = await harness.connect()
        assert [(await client.ask(build_request())).status for _ in range(2)] == [200, 200]
        shutdown = asyncio.create_task(harness.shutdown())
        assert await client.read_until_eof() == b""
        assert not shutdown.done()
        may_continue.set()
        await shutdown
        assert finished == [{"type": "http.disconnect"}] * 2


@pytest.mark.parametrize("disconnect_method", ["close", "half_close", "reset"])
@pytest.mark.parametrize("length", [1, 2], ids=["after the body", "during the body"])
@over_both_versions
async def test_pending_receive_returns_disconnect_when_client_disconnects(disconnect_method, length, caplog):
    received_types = []

    async def run_asgi_app(scope, receive, send):
        received_types.append((await receive())["type"])
        received_types.extend(message["type"] for message in await asyncio.gather(receive(), receive()))

    async with start_asgi_server(run_asgi_app) as harness:
        client = await harness.connect()
        client.send(build_request("/", f"Content-Length: {length}", method="POST") + b"x")
        await wait_until(lambda: received_types)
        getattr(client, disconnect_method)()
        await wait_until(lambda: len(received_types) == 3 and harness.server.open_connections == 0)
        assert received_types == ["http.request", "http.disconnect", "http.disconnect"]
    assert not get_error_records(caplog)


@over_both_versions
async def test_send_applies_backpressure_and_yields_without_raising_after_disconnect(caplog):
    sent, stopped = [], []

    async def run_asgi_app(scope, receive, send):
        await receive()
        disconnect = asyncio.create_task(receive())
        await send(build_start_message())
        while not disconnect.done():
            await send(build_body_message(b"x" * 65536, more_body=True))
            sent.append(1)
        await send(build_body_message())
        stopped.append(True)

    async with start_asgi_server(run_asgi_app) as harness:
        client = await harness.connect()
        client.send(build_request())
        await client.read_head()
        assert await wait_until_stable(lambda: len(sent)) < 400
        client.reset()
        await wait_until(lambda: stopped)
    assert not get_error_records(caplog)


@over_both_versions
async def test_response_head_is_sent_before_delayed_body():
    may_continue = asyncio.Event()

    async def run_asgi_app(scope, receive, send):
        await send(build_start_message(headers=iter([[bytearray(b"X-A"), b"b"]])))
        await may_continue.wait()
        await send(build_body_message(memoryview(b"late")))

    async with start_asgi_server(run_asgi_app) as harness:
        client = await harness.connect()
        client.send(build_request())
        assert (await client.read_head()).headers["x-a"] == "b"
        may_continue.set()
        assert await client.read_chunk() == b"late"


@pytest.mark.parametrize(("method", "status"), [("HEAD", 200), ("GET", 204), ("GET", 304)])
async def test_head_204_and_304_omit_body_and_framing(method, status):
    app = create_scripted_app(
        build_start_message(status, [(b"transfer-encoding", b"chunked")]),
        build_body_message(b"a", more_body=True),
        build_body_message(b"b"),
    )
    async with start_asgi_server(app) as harness:
        client = await harness.connect()
        client.send(build_request(method=method))
        client.half_close()
        assert set((await client.read_head()).headers) == {"date"}
        assert await client.read_until_eof() == b""


async def test_trailers_are_sent_only_if_client_accepts_them():
    app = create_scripted_app(
        build_start_message(trailers=True),
        build_body_message(b"data"),
        {"type": "http.response.trailers", "headers": [(b"a", b"1")], "more_trailers": True},
        {"type": "http.response.trailers", "headers": [(b"b", b"2")]},
    )
    async with start_asgi_server(app) as harness:
        client = await harness.connect()
        assert (await client.ask(build_request("/", "TE: gzip, trailers"))).trailers == {"a": "1", "b": "2"}
        assert (await client.ask(build_request())).trailers == {}


@pytest.mark.parametrize(
    ("messages", "expected_log"),
    [
        ([KeyError("handler error")], "handler error"),
        ([SystemExit(3)], "SystemExit"),
        ([asyncio.CancelledError()], "CancelledError"),
        ([], "without completing"),
        ([build_body_message()], "expected the ASGI message 'http.response.start'"),
        ([build_start_message(headers=[(b"a", b"b\r\nInjected: 1")])], "control character"),
        ([build_start_message(headers=[(b"a\r\nInjected", b"1")])], "invalid header name"),
        ([build_start_message(headers=[("a", "b")])], "must be bytes"),
        (
            [build_start_message(headers=[(b"content-length", b"1"), (b"content-length", b"2")])],
            "two different",
        ),
        ([build_start_message(99)], "from 200 to 599"),
    ],
)
@over_both_versions
async def test_error_before_response_is_logged_and_returns_generic_500(messages, expected_log, caplog):
    async with start_asgi_server(create_scripted_app(*messages)) as harness:
        response = await harness.ask(build_request())
        assert (response.status, response.body) == (500, b"Internal Server Error")
        assert "injected" not in response.headers
    assert expected_log in caplog.text


@pytest.mark.parametrize(
    ("messages", "expected_log"),
    [
        (
            [build_start_message(), build_body_message(b"a", more_body=True), KeyError("handler error")],
            "handler error",
        ),
        ([build_start_message(), build_body_message(b"a", more_body=True)], "without completing"),
        ([build_start_message(), build_start_message()], "expected the ASGI message 'http.response.body'"),
        ([build_start_message(headers=[(b"content-length", b"2")]), build_body_message(b"a")], "shorter"),
        ([build_start_message(headers=[(b"content-length", b"2")]), build_body_message(b"abc")], "longer"),
    ],
)
@over_both_versions
async def test_error_during_response_truncates_it(messages, expected_log, caplog):
    async with start_asgi_server(create_scripted_app(*messages)) as harness:
        with pytest.raises(asyncio.IncompleteReadError):
            await harness.ask(build_request())
    assert expected_log in caplog.text


@over_both_versions
async def test_message_after_response_does_not_affect_next_response(caplog):
    async with start_asgi_server(
        create_scripted_app(build_start_message(), build_body_message(b"a"), build_body_message(b"extra"))
    ) as harness:
        client = await harness.connect()
        client.send(build_request() * 2)
        assert [(await client.read_response()).body for _ in range(2)] == [b"a", b"a"]
    assert "after the response was complete" in caplog.text


@over_both_versions
async def test_limit_concurrency_counts_calls_that_outlive_their_responses():
    may_continue = asyncio.Event()

    async def run_asgi_app(scope, receive, send):
        await send_asgi_response(send)
        await may_continue.wait()

    async with start_asgi_server(run_asgi_app, limit_concurrency=2) as harness:
        client = await harness.connect()
        assert [(await client.ask(build_request())).status for _ in range(3)] == [200, 200, 503]
        may_continue.set()


@over_both_versions
async def test_lifespan_encloses_requests_and_each_gets_copy_of_state():
    class Doubler(Actor):
        def receive(self, data):
            return data * 2

    events = []

    async def run_asgi_app(scope, receive, send):
        if scope["type"] == "http":
            events.append("request")
            await send_asgi_response(send, await scope["state"].pop("doubler").ask(b"a"))
            return
        scope["state"]["doubler"] = scope["uvactor.system"].spawn(Doubler)
        for _ in range(2):
            events.append((await receive())["type"])
            await send({"type": f"{events[-1]}.complete"})

    async with start_http_server(run_asgi_app) as harness:
        assert [(await harness.ask(build_request())).body for _ in range(2)] == [b"aa", b"aa"]
    assert events == ["lifespan.startup", "request", "request", "lifespan.shutdown"]


async def test_startup_failure_raises_with_its_message():
    with pytest.raises(StartupError, match="failed to start: no database"):
        async with start_http_server(
            create_scripted_app({"type": "lifespan.startup.failed", "message": "no database"})
        ):
            pass


async def test_shutdown_failure_is_logged(caplog):
    async def run_asgi_app(scope, receive, send):
        await receive()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await send({"type": "lifespan.shutdown.failed", "message": "disk full"})

    async with start_http_server(run_asgi_app):
        pass
    assert "failed to shut down: disk full" in caplog.text


async def test_app_without_lifespan_support_is_served_unless_lifespan_is_required(caplog):
    app = create_scripted_app(build_start_message(), build_body_message(b"hello"))
    async with start_http_server(app) as harness:
        assert (await harness.ask(build_request())).body == b"hello"
    assert not get_error_records(caplog)
    with pytest.raises(StartupError, match="lifespan failed"):
        async with start_http_server(app, lifespan="on"):
            pass


@pytest.mark.parametrize(
    "sends_failed_message", [True, False], ids=["failed message and exception", "exception only"]
)
async def test_lifespan_failure_while_serving_is_logged_once_and_stops_the_server(
    sends_failed_message, caplog
):
    async def run_asgi_app(scope, receive, send):
        await receive()
        await send({"type": "lifespan.startup.complete"})
        await asyncio.sleep(0.01)
        if sends_failed_message:
            await send({"type": "lifespan.shutdown.failed", "message": "the consumer failed"})
        raise KeyError("the consumer failed")

    with pytest.raises(RuntimeError, match="lifespan failed"):
        async with ActorSystem() as system, serve(system, run_asgi_app, port=0):
            await asyncio.Event().wait()
    assert "the consumer failed" in caplog.text
    [record] = get_error_records(caplog)
    assert "lifespan failed" in record.getMessage()


async def test_disconnect_is_received_while_pipelined_request_is_queued():
    received_types = []

    async def run_asgi_app(scope, receive, send):
        received_types.extend([(await receive())["type"] for _ in range(2)])

    async with start_asgi_server(run_asgi_app) as harness:
        client = await harness.connect()
        client.send(build_request() * 2)
        client.close()
        await wait_until(lambda: received_types == ["http.request", "http.disconnect"])
