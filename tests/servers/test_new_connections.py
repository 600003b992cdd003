"""The first read of a connection, and its handover from the initial transport to the event loop's."""

import asyncio
import contextvars
import os
import socket
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.servers.wire import (
    build_request,
    create_single_route_app,
    get_error_records,
    start_http_server,
    start_tcp_server,
    wait_until,
)
from uvactor_servers import Connection, Echo, Response

LARGE_PAYLOAD = os.urandom(8 * 1024 * 1024)


@pytest.fixture(params=[True, False], ids=["uvloop", "asyncio"])
def anyio_backend(request):
    return "asyncio", {"use_uvloop": request.param}


@pytest.mark.parametrize("half_close", [False, True])
async def test_first_response_larger_than_socket_buffer_arrives_intact(half_close, caplog):
    app = create_single_route_app(lambda request: Response(LARGE_PAYLOAD))
    async with start_http_server(app) as harness:
        client = await harness.connect()
        client.send(build_request("/", "Connection: close"))
        if half_close:
            client.half_close()
        assert (await client.read_response()).body == LARGE_PAYLOAD
        assert await client.read_until_eof() == b""
    assert not get_error_records(caplog)


@pytest.mark.parametrize("size", [20_000, 200_000])
async def test_close_after_partial_first_write_sends_all_output(size):
    class Greeter(Connection):
        def on_start(self):
            self.write(LARGE_PAYLOAD[:size])
            self.close()

    sock = socket.create_server(("127.0.0.1", 0))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    async with start_tcp_server(Greeter, sock=sock) as harness:
        assert await (await harness.connect()).read_until_eof() == LARGE_PAYLOAD[:size]


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.sampled_from([1, 1000, 70_000, 600_000]), st.integers(0, 3)), max_size=5),
    st.booleans(),
)
async def test_echo_is_intact_and_released_however_writes_overlap_the_handover(writes, is_reset):
    async with start_tcp_server(Echo) as harness:
        client = await harness.connect()
        offset = 0
        for size, iteration_count in writes:
            client.send(LARGE_PAYLOAD[offset : offset + size])
            offset += size
            for _ in range(iteration_count):
                await asyncio.sleep(0)
        if is_reset:
            client.reset()
        else:
            client.half_close()
            assert await client.read_until_eof() == LARGE_PAYLOAD[:offset]
        await wait_until(lambda: harness.server.total_connections and not harness.server.open_connections)


async def test_context_variables_of_a_request_do_not_reach_other_connections():
    user = contextvars.ContextVar("user", default=b"-")

    class Greeter(Connection):
        def on_start(self):
            self.write(user.get())

        def on_data(self, data):
            user.set(data)
            self.write(LARGE_PAYLOAD)

    async with start_tcp_server(Greeter) as harness:
        for _ in range(2):
            client = await harness.connect()
            assert await client.read_exactly(1) == b"-"
            client.send(b"a")
            await client.read_exactly(len(LARGE_PAYLOAD))


async def test_new_connection_is_served_before_the_busy_iteration_ends():
    order, new_sockets = [], []

    async def run_asgi_app(scope, receive, send):
        order.append(scope["path"])
        if scope["path"] == "/busy":
            if not new_sockets:
                new_sockets.append(socket.create_connection(scope["server"]))
                new_sockets[0].sendall(build_request("/new"))
            time.sleep(0.002)
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    async with start_http_server(run_asgi_app, lifespan="off") as harness:
        clients = [await harness.connect() for _ in range(20)]
        for client in clients * 3:
            await client.ask(build_request())
        order.clear()
        await asyncio.gather(*[client.ask(build_request("/busy")) for client in clients])
        with new_sockets[0]:
            await wait_until(lambda: "/new" in order)
    assert order.index("/new") < 10
