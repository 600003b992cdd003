"""Listening addresses, TLS, connection acceptance and option validation."""

import asyncio
import gc
import os
import resource
import socket
import ssl
import sys
import tempfile
import time
from dataclasses import fields
from pathlib import Path

import pytest
import trustme

from tests.servers.wire import (
    build_request,
    create_echo_app,
    create_single_route_app,
    echo_asgi_app,
    get_error_records,
    has_ipv6,
    start_http_server,
    start_tcp_server,
    wait_until,
)
from uvactor_servers import Connection, Echo, Options, Response, StartupError


@pytest.fixture(scope="module")
def tls():
    authority = trustme.CA()
    server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(client)
    return server, client


@pytest.fixture
def socket_path():
    with tempfile.TemporaryDirectory() as directory:  # tmp_path can be too long for a socket
        yield Path(directory, "s")


peer_info_app = create_single_route_app(
    lambda request: Response(f"{request.scheme} {request.peer and request.peer[0]}")
)


@pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6 loopback")
async def test_ipv6_is_served():
    async with start_http_server(peer_info_app, host="::1") as harness:
        assert harness.url == f"http://[::1]:{harness.server.port}"
        assert (await harness.ask(build_request())).body == b"http ::1"


async def test_host_name_is_resolved():
    async with start_http_server(peer_info_app, host="localhost") as harness:
        assert (await harness.ask(build_request())).status == 200


async def test_bound_socket_is_served_and_closed():
    sock = socket.create_server(("127.0.0.1", 0))
    async with start_http_server(peer_info_app, sock=sock) as harness:
        assert harness.server.port == sock.getsockname()[1]
        assert (await harness.ask(build_request())).body == b"http 127.0.0.1"
    assert sock.fileno() == -1


async def test_unix_socket_replaces_stale_socket_and_is_removed_on_exit(socket_path):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(socket_path))
    async with start_http_server(peer_info_app, uds=socket_path) as harness:
        assert (await harness.ask(build_request())).body == b"http None"
        with pytest.raises(StartupError, match="already in use"):
            async with start_http_server(peer_info_app, uds=socket_path):
                pass
        assert (await harness.ask(build_request())).status == 200
    assert not socket_path.exists()


async def test_regular_file_at_unix_socket_path_is_preserved(socket_path):
    socket_path.write_text("user data")
    with pytest.raises(StartupError, match="cannot listen on"):
        async with start_http_server(peer_info_app, uds=socket_path):
            pass
    assert socket_path.read_text() == "user data"


async def test_port_in_use_is_reported_unless_reuse_port_is_set():
    async with start_tcp_server(Echo, reuse_port=True) as harness:
        port = harness.server.port
        with pytest.raises(
            StartupError, match=rf"cannot listen on 127\.0\.0\.1:{port}: Address already in use"
        ):
            async with start_tcp_server(Echo, port=port):
                pass
        async with start_tcp_server(Echo, port=port, reuse_port=True) as second:
            assert second.server.port == port


async def test_tls_serves_http_after_plaintext_client_fails_handshake(tls, caplog):
    async with start_http_server(peer_info_app, ssl=tls[0]) as harness:
        plain = await harness.connect()
        plain.send(build_request())
        assert b"HTTP" not in await plain.read_until_eof()
        await wait_until(lambda: harness.server.open_connections == 0)
        assert (await (await harness.connect(ssl=tls[1])).ask(build_request())).body == b"https 127.0.0.1"
    assert not get_error_records(caplog)


async def test_large_echo_round_trips_over_tls(tls):
    data = os.urandom(10_000_000)
    async with start_tcp_server(Echo, ssl=tls[0]) as harness:
        client = await harness.connect(ssl=tls[1])
        client.send(data)
        assert await client.read_exactly(len(data)) == data


@pytest.mark.parametrize("use_tls", [False, True], ids=["plain", "TLS"])
async def test_slow_reader_receives_complete_final_response(use_tls, tls):
    app = create_single_route_app(lambda request: Response(b"x" * 20_000_000))
    async with start_http_server(app, ssl=tls[0] if use_tls else None, timeout_write=0.6) as harness:
        client = await harness.connect(ssl=tls[1] if use_tls else None)
        client.send(build_request("/", "Connection: close"))
        await client.read_head()
        for _ in range(20):
            await asyncio.sleep(0.04)
            await client.read_exactly(1_000_000)
        assert await client.read_until_eof() == b""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports a socket's send queue size")
async def test_slow_reader_does_not_trigger_write_timeout():
    app = create_single_route_app(lambda request: Response(b"x" * 20_000_000))
    async with start_http_server(app, timeout_write=0.5) as harness:
        with socket.socket() as sock:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            sock.connect(("127.0.0.1", harness.server.port))
            sock.sendall(build_request())
            sock.setblocking(False)
            for _ in range(50):
                await asyncio.get_running_loop().sock_recv(sock, 8192)
                await asyncio.sleep(0.02)
            assert harness.server.open_connections == 1


async def test_tls_upload_is_complete_when_sender_closes_while_reading_is_paused(tls):
    received, may_continue = [], asyncio.Event()

    class Sink(Connection):
        async def on_data(self, data):
            await may_continue.wait()
            received.append(len(data))

    def send_upload(port):
        with tls[1].wrap_socket(
            socket.create_connection(("127.0.0.1", port)), server_hostname="127.0.0.1"
        ) as sock:
            for _ in range(4):
                sock.sendall(b"x" * 40_000)
                time.sleep(0.02)
            sock.shutdown(socket.SHUT_WR)
            time.sleep(0.05)
            loop.call_soon_threadsafe(may_continue.set)
            while sock.recv(4096):
                pass

    loop = asyncio.get_running_loop()
    async with start_tcp_server(Sink, ssl=tls[0]) as harness:
        await asyncio.to_thread(send_upload, harness.server.port)
    assert sum(received) == 160_000


async def test_stalled_tls_handshake_is_closed(tls):
    async with start_http_server(peer_info_app, ssl=tls[0], timeout_head=0.05) as harness:
        assert await (await harness.connect()).read_until_eof() == b""


async def test_shutdown_does_not_wait_for_unresponsive_tls_clients(tls, caplog):
    async with start_http_server(peer_info_app, ssl=tls[0], timeout_graceful_shutdown=20) as harness:
        await harness.connect()
        idle = await harness.connect(ssl=tls[1])
        await idle.ask(build_request())
        idle.writer.transport.pause_reading()
        await harness.shutdown()
        assert harness.server.open_connections == 0
    assert not caplog.records


async def test_all_pending_connections_are_accepted_in_one_loop_iteration():
    async with start_tcp_server(Echo) as harness:
        clients = [socket.create_connection(("127.0.0.1", harness.server.port)) for _ in range(120)]
        while not harness.server.total_connections:
            await asyncio.sleep(0)
        accepted = harness.server.total_connections
        for client in clients:
            client.close()
    assert accepted == 120


async def test_soft_descriptor_limit_is_raised_and_exhaustion_is_logged_and_recovered(caplog):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    async with start_tcp_server(Echo) as harness:
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        assert limits[0] > 256
        sock = socket.create_connection(("127.0.0.1", harness.server.port))
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, hard))
        try:
            await wait_until(lambda: "cannot accept connections: Too many open files" in caplog.text)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        reader, writer = await asyncio.open_connection(sock=sock)
        writer.write(b"x")
        assert await reader.read(1) == b"x"
        writer.close()


@pytest.mark.parametrize("kind", ["TCP", "App", "ASGI"])
async def test_closed_connection_is_freed_without_cycle_collector(kind):
    def count_protocols():
        return sum(type(instance).__name__ in ("TcpLink", "HttpLink") for instance in gc.get_objects())

    gc.collect()
    previous_count = count_protocols()
    gc.disable()
    try:
        server_context = (
            start_tcp_server(Echo)
            if kind == "TCP"
            else start_http_server(create_echo_app() if kind == "App" else echo_asgi_app)
        )
        async with server_context as harness:
            for _ in range(10):
                client = await harness.connect()
                client.send(build_request())
                client.half_close()
                await client.read_until_eof()
            await wait_until(lambda: not len(harness.system.snapshot()))
            assert count_protocols() <= previous_count
    finally:
        gc.enable()


def test_servers_run_on_default_asyncio_loop():
    async def run_scenario():
        async with start_http_server(create_echo_app()) as harness:
            return await harness.ask(build_request("/", method="POST", body=b"x" * 1_000_000))

    assert len(asyncio.run(run_scenario()).body) == 1_000_007


async def test_importing_servers_imports_no_optional_library():
    code = "import sys, uvactor_servers; print(*{'websockets', 'click', 'email'} & set(sys.modules), end='')"
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", code, stdout=asyncio.subprocess.PIPE)
    assert ((await process.communicate())[0], process.returncode) == (b"", 0)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("port", 70000),
        ("port", "80"),
        ("host", None),
        ("backlog", 0),
        ("limit_concurrency", 0),
        ("limit_request_body", 1.5),
        ("timeout_head", 0),
        ("timeout_keep_alive", float("nan")),
        ("timeout_graceful_shutdown", -1),
        ("ws_ping_interval", "20"),
        ("access_log", "no"),
        ("ssl", True),
        ("lifespan", "yes"),
        ("forwarded_allow_ips", "10.0.0.300"),
    ],
)
def test_invalid_option_is_rejected_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        Options(**{name: value})


def test_every_option_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "servers.md").read_text()
    assert [option.name for option in fields(Options) if f"`{option.name}`" not in page] == []


async def test_listening_socket_enables_tcp_keepalive():
    sock = socket.create_server(("127.0.0.1", 0))
    async with start_tcp_server(Echo, sock=sock):
        assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


@pytest.mark.parametrize("use_tls", [False, True])
async def test_batched_input_keeps_its_order_and_precedes_end_of_file(use_tls, tls):
    inputs = []

    class RecordingEcho(Connection):
        received = b""

        def on_data(self, data):
            self.received += data
            if self.received == b"p" * len(self.received):
                self.write(data)

        def on_stop(self):
            inputs.append(self.received)

    parts = [b"a", b"b" * 5000, b"c", b"d"]
    async with start_tcp_server(RecordingEcho, ssl=tls[0] if use_tls else None) as harness:
        clients = [await harness.connect(ssl=tls[1] if use_tls else None) for _ in range(50)]
        for _ in range(4):  # simultaneous replies make the server batch its reads
            for client in clients:
                client.send(b"p")
            await asyncio.gather(*(client.read_exactly(1) for client in clients))
        for client in clients:
            for part in parts:
                client.send(part)
            client.close()
        await wait_until(lambda: len(inputs) == len(clients))
    assert set(inputs) == {b"pppp" + b"".join(parts)}
