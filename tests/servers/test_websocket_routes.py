"""`@app.websocket` and `WebSocket`."""

import asyncio
import contextvars
import json
import sys
from contextlib import asynccontextmanager

import pytest
from websockets.exceptions import InvalidStatus
from websockets.frames import Opcode

from tests.servers.test_websocket import HANDSHAKE, build_frame, connect_websocket, open_raw_websocket
from tests.servers.wire import (
    build_request,
    get_error_records,
    start_http_server,
    wait_until,
    wait_until_stable,
)
from uvactor import State
from uvactor.extras import MissingExtra
from uvactor_servers import App, ClientDisconnected, HTTPError, Response


def create_websocket_app(handler, **options):
    app = App()
    app.websocket("/", **options)(handler)
    return app


async def echo_messages(websocket):
    async for message in websocket:
        await websocket.send(message)


async def test_text_and_binary_messages_round_trip(caplog):
    async with start_http_server(create_websocket_app(echo_messages)) as harness:
        async with connect_websocket(harness) as client:
            for message in ("é", "", b"", b"\xff" * 1_000_000):
                await client.send(message)
                assert await client.recv() == message
        await wait_until(lambda: not len(harness.system.snapshot()))
    assert not get_error_records(caplog)


async def test_request_has_parameters_query_headers_and_state():
    @asynccontextmanager
    async def run_lifespan(system):
        yield "state"

    app = App(lifespan=run_lifespan)

    @app.websocket("/rooms/{name}")
    async def describe_request(websocket):
        request = websocket.request
        await websocket.accept(subprotocol="b")
        await websocket.send(
            json.dumps([request.params, request.query["q"], request.headers["x-tag"], request.state])
        )

    options = {"subprotocols": ["a", "b"], "additional_headers": {"X-Tag": "t"}}
    async with (
        start_http_server(app) as harness,
        connect_websocket(harness, "/rooms/a%20b?q=1", **options) as client,
    ):
        assert client.subprotocol == "b"
        assert [json.loads(message) async for message in client] == [[{"name": "a b"}, "1", "t", "state"]]
        assert client.close_code == 1000


async def test_http_and_websocket_routes_share_a_path():
    app = create_websocket_app(echo_messages)
    app.get("/")(lambda request: Response("page"))
    app.websocket("/socket")(echo_messages)
    async with start_http_server(app) as harness, connect_websocket(harness):
        assert (await harness.ask(build_request())).body == b"page"
        assert (await harness.ask(build_request(method="POST"))).headers["allow"] == "GET, HEAD"
        response = await harness.ask(build_request("/socket"))
        assert (response.status, response.headers["upgrade"]) == (426, "websocket")
        assert (await harness.ask(build_request("/missing", *HANDSHAKE))).status == 404


async def raise_http_error(websocket):
    await asyncio.sleep(0)
    raise HTTPError(401, "no token")


async def raise_key_error(websocket):
    raise KeyError("secret")


async def close_immediately(websocket):
    await websocket.close()


async def return_immediately(websocket):
    pass


async def accept_unoffered_subprotocol(websocket):
    await websocket.accept("other")


@pytest.mark.parametrize(
    ("handler", "status", "body", "expected_log"),
    [
        (raise_http_error, 401, b"no token", ""),
        (close_immediately, 403, b"Forbidden", ""),
        (return_immediately, 403, b"Forbidden", ""),
        (raise_key_error, 500, b"Internal Server Error", "secret"),
        (
            accept_unoffered_subprotocol,
            500,
            b"Internal Server Error",
            "did not offer the subprotocol 'other'",
        ),
    ],
)
async def test_handler_can_reject_handshake(handler, status, body, expected_log, caplog):
    async with start_http_server(create_websocket_app(handler)) as harness:
        with pytest.raises(InvalidStatus) as raised:
            await connect_websocket(harness)
    assert (raised.value.response.status_code, raised.value.response.body) == (status, body)
    assert expected_log in caplog.text
    assert bool(get_error_records(caplog)) == bool(expected_log)


@pytest.mark.parametrize(
    ("host", "origin", "allowed_origins", "status"),
    [
        ("test", None, [], 101),
        ("test", "http://test", [], 101),
        ("TEST:443", "https://test", [], 101),
        ("[::1]:8000", "http://[::1]:8000", [], 101),
        ("test", "http://test:81", [], 403),
        ("test", "http://test.example", [], 403),
        ("test", "http://test@other", [], 403),
        ("test", "http://[", [], 403),
        ("test", "null", [], 403),
        ("test", "", [], 403),
        ("test", "https://other", ["https://Other:443/"], 101),
        ("test", "https://other", "https://other", 101),
        ("test", "http://other", ["https://other"], 403),
        ("test", "http://test", ["https://other"], 101),
        ("test", "null", ["*"], 101),
    ],
)
async def test_origin_must_match_host_or_be_allowed(host, origin, allowed_origins, status):
    request = build_request("/", *HANDSHAKE, *([] if origin is None else [f"Origin: {origin}"]))
    async with start_http_server(
        create_websocket_app(echo_messages, allowed_origins=allowed_origins)
    ) as harness:
        assert (await harness.ask(request.replace(b"Host: test", f"Host: {host}".encode()))).status == status


def test_invalid_route_is_rejected_at_registration():
    for origin in ("example.com", "https://example.com/page", "https://*.example.com"):
        with pytest.raises(ValueError, match="allowed_origins"):
            create_websocket_app(echo_messages, allowed_origins=[origin])
    with pytest.raises(TypeError, match="path"):
        App().websocket(echo_messages)


def test_missing_extra_fails_at_registration(monkeypatch):
    monkeypatch.setitem(sys.modules, "websockets", None)
    with pytest.raises(MissingExtra, match=r"uvactor\[websockets\]"):
        create_websocket_app(echo_messages)


@pytest.mark.parametrize(
    ("action", "code", "reason"),
    [
        (lambda websocket: websocket.close(4000, "done"), 4000, "done"),
        (lambda websocket: websocket.close(1006), 1011, ""),
        (lambda websocket: websocket.close(1000, "x" * 124), 1011, ""),
        (lambda websocket: websocket.send({"not": "text"}), 1011, ""),
        (lambda websocket: websocket.accept(), 1011, ""),
        (lambda websocket: websocket.ref.stop(), 1000, ""),
        (lambda websocket: sys.exit(1), 1011, ""),
        (raise_http_error, 1011, ""),
    ],
)
async def test_close_code_reflects_how_handler_exits(action, code, reason, caplog):
    async def handle_websocket(websocket):
        await websocket.send(bytearray(b"first"))
        await action(websocket)

    async with (
        start_http_server(create_websocket_app(handle_websocket)) as harness,
        connect_websocket(harness) as client,
    ):
        assert await client.recv() == b"first"
        await client.wait_closed()
        assert (client.close_code, client.close_reason) == (code, reason)
    assert bool(get_error_records(caplog)) == (code == 1011)


async def test_ref_broadcasts_while_handlers_wait_and_terminates_with_connection():
    refs, terminations = [], []

    async def handle_websocket(websocket):
        refs.append(websocket.ref)
        websocket.ref.add_watcher(terminations.append)
        await websocket.accept()
        await asyncio.Event().wait()

    async with start_http_server(create_websocket_app(handle_websocket)) as harness:
        clients = [await connect_websocket(harness, compression=name) for name in (None, "deflate") * 2]
        messages = ["text", b"text", "text", "é" * 1000]
        for message in messages:
            for ref in refs:
                ref.tell(message)
        for client in clients:
            assert [await client.recv() for _ in messages] == messages
            await client.close()
        await wait_until(lambda: len(terminations) == 4)
    assert {termination.state for termination in terminations} == {State.COMPLETED}


async def test_message_told_before_accept_is_sent_after_it():
    async def handle_websocket(websocket):
        websocket.ref.tell("early")
        await asyncio.sleep(0.02)
        await websocket.accept()
        websocket.ref.tell("last")

    async with (
        start_http_server(create_websocket_app(handle_websocket)) as harness,
        connect_websocket(harness) as client,
    ):
        assert [message async for message in client] == ["early", "last"]


async def test_told_messages_over_limit_output_close_connection(caplog):
    async def handle_websocket(websocket):
        await websocket.accept()
        while websocket.ref.try_tell(bytes(100_000)):
            await asyncio.sleep(0)

    async with start_http_server(create_websocket_app(handle_websocket), limit_output=1_000_000) as harness:
        await open_raw_websocket(harness)
        await wait_until(lambda: harness.server.open_connections == 0)
    assert caplog.text.count("limit_output=1000000") == 1


async def test_send_waits_under_backpressure():
    sent = []

    async def handle_websocket(websocket):
        while True:
            await websocket.send(bytes(65536))
            sent.append(1)

    async with start_http_server(create_websocket_app(handle_websocket)) as harness:
        client = await open_raw_websocket(harness)
        assert await wait_until_stable(lambda: len(sent)) < 400
        await client.read_exactly(30_000_000)


@pytest.mark.parametrize("disconnect_method", ["close", "reset"])
@pytest.mark.parametrize("stage", ["handshake", "accepted", "received"])
async def test_handler_waiting_elsewhere_is_cancelled_on_disconnect(stage, disconnect_method, caplog):
    events = []

    async def handle_websocket(websocket):
        if stage != "handshake":
            await (websocket.accept() if stage == "accepted" else websocket.receive())
        events.append("waiting")
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            events.append("cancelled")
            raise

    async with start_http_server(create_websocket_app(handle_websocket)) as harness:
        client = await harness.connect()
        client.send(build_request("/", *HANDSHAKE) + build_frame(Opcode.TEXT, b"a"))
        await wait_until(lambda: events)
        getattr(client, disconnect_method)()
        await wait_until(lambda: events == ["waiting", "cancelled"] and not len(harness.system.snapshot()))
    assert not get_error_records(caplog)


async def test_messages_before_close_are_processed_and_cleanup_is_not_cancelled(caplog):
    events = []

    async def handle_websocket(websocket):
        async for message in websocket:
            await asyncio.sleep(0.01)
            events.append(message)
        await asyncio.sleep(1.2)
        for call in (websocket.receive, lambda: websocket.send("late")):
            with pytest.raises(ClientDisconnected):
                await call()
        await websocket.close()
        events.append("cleaned up")

    async with start_http_server(create_websocket_app(handle_websocket)) as harness:
        client = await open_raw_websocket(harness)
        client.send(
            build_frame(Opcode.TEXT, b"a") + build_frame(Opcode.TEXT, b"b") + build_frame(Opcode.CLOSE)
        )
        await wait_until(lambda: events == ["a", "b", "cleaned up"])
    assert not get_error_records(caplog)


async def test_cancelled_receive_loses_no_message():
    async def handle_websocket(websocket):
        for _ in range(3):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(websocket.receive(), 0.001)
        await websocket.send("ready")
        await echo_messages(websocket)

    async with (
        start_http_server(create_websocket_app(handle_websocket)) as harness,
        connect_websocket(harness) as client,
    ):
        assert await client.recv() == "ready"
        await client.send("a")
        assert await client.recv() == "a"


async def test_disconnect_inside_task_group_is_not_logged(caplog):
    async def send_forever(websocket):
        while True:
            await websocket.send("tick")
            await asyncio.sleep(0.001)

    async def handle_websocket(websocket):
        async with asyncio.TaskGroup() as group:
            group.create_task(send_forever(websocket))
            group.create_task(websocket.receive())

    async with (
        start_http_server(create_websocket_app(handle_websocket)) as harness,
        connect_websocket(harness) as client,
    ):
        assert await client.recv() == "tick"
    assert not get_error_records(caplog)


async def test_shutdown_closes_with_1012_and_cancels_waiting_handler(caplog):
    async def handle_websocket(websocket):
        await websocket.accept()
        await asyncio.Event().wait()

    async with (
        start_http_server(create_websocket_app(handle_websocket)) as harness,
        connect_websocket(harness) as client,
    ):
        await harness.shutdown()
        await client.wait_closed()
        assert client.close_code == 1012
    assert not caplog.records


async def test_each_handler_starts_with_server_context_variables():
    user = contextvars.ContextVar("user")
    user.set("server")

    async def handle_websocket(websocket):
        await websocket.send(user.get())
        user.set("leaked")

    async with start_http_server(create_websocket_app(handle_websocket)) as harness:
        for _ in range(2):
            async with connect_websocket(harness) as client:
                assert await client.recv() == "server"


async def test_concurrent_receivers_resume_in_their_own_task_and_context(caplog):
    receiver_name = contextvars.ContextVar("receiver_name")

    async def reply_once(websocket, name):
        receiver_name.set(name)
        message = await websocket.receive()
        await websocket.send(f"{message} {receiver_name.get()} {asyncio.current_task().get_name()}")

    async def start_receivers(websocket):
        async with asyncio.TaskGroup() as group:
            for name in ("a", "b"):
                group.create_task(reply_once(websocket, name), name=name)

    async with (
        start_http_server(create_websocket_app(start_receivers)) as harness,
        connect_websocket(harness) as client,
    ):
        for message, expected in [("1", "1 a a"), ("2", "2 b b")]:
            await client.send(message)
            assert await client.recv() == expected
    assert not get_error_records(caplog)


async def test_receiver_can_cancel_another_that_waits_for_the_same_read(caplog):
    async def receive_and_cancel(websocket, tasks):
        message = await websocket.receive()
        tasks[1].cancel()
        await websocket.send(message)

    async def start_receivers(websocket):
        tasks = []
        async with asyncio.TaskGroup() as group:
            tasks.append(group.create_task(receive_and_cancel(websocket, tasks)))
            tasks.append(group.create_task(websocket.receive()))
        await echo_messages(websocket)

    async with start_http_server(create_websocket_app(start_receivers)) as harness:
        client = await open_raw_websocket(harness)
        client.send(build_frame(Opcode.TEXT, b"1") + build_frame(Opcode.TEXT, b"2"))
        assert await client.read_exactly(6) == b"\x81\x011\x81\x012"
    assert not get_error_records(caplog)
