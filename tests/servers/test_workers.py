"""`--workers`: distribution of connections, failures and health checks of workers, and per-worker state."""

import asyncio
import os
import re
import signal
import socket
import sys
import tempfile
from collections import Counter
from urllib.parse import urlsplit

import pytest

from tests.servers.command import (
    APP_DIR_FLAGS,
    UVACTOR,
    get_startup_error,
    is_alive,
    start_app,
    start_process,
    start_server,
)
from tests.servers.wire import (
    TIMEOUT,
    build_request,
    has_ipv6,
    start_tcp_server,
    wait_until,
    wait_until_stable,
)
from uvactor_servers import Echo
from uvactor_servers._workers.accept_balancer import AcceptBalancer, BalancedSocket, create_counter_file


@pytest.mark.parametrize("address", ["--host=127.0.0.1", "--host=localhost", "--uds={}/app.sock"])
async def test_a_burst_of_connections_is_distributed_evenly(address):
    with tempfile.TemporaryDirectory() as directory:
        async with start_app("app", "--workers=3", address.format(directory)) as server:
            clients = await asyncio.gather(*(server.connect() for _ in range(300)))
            counts = Counter([int((await client.ask(build_request())).body) for client in clients])
            assert set(counts) == server.get_worker_pids()
            assert min(counts.values()) > 50, counts


@pytest.mark.parametrize("address", ["--host=127.0.0.1", "--uds={}/app.sock"])
async def test_an_unresponsive_worker_gets_no_connections_until_it_recovers(address):
    with tempfile.TemporaryDirectory() as directory:
        async with start_app("app", "--workers=2", address.format(directory)) as server:
            suspended_worker, other_worker = server.get_workers()
            suspended_worker.suspend()
            await wait_until(lambda: suspended_worker.status() == "stopped")
            assert await server.fetch_pids(40) == {other_worker.pid}
            suspended_worker.resume()
            async with asyncio.timeout(TIMEOUT):
                while int(await server.fetch_text()) != suspended_worker.pid:
                    pass
            assert "killed" not in server.output


@pytest.mark.parametrize(
    ("target", "function_name"),
    [
        ("/block", "block_loop"),
        pytest.param(
            "/backtrack", "hold_gil", marks=pytest.mark.skipif(sys.platform != "linux", reason="/proc")
        ),
    ],
)
async def test_a_blocked_worker_is_replaced_and_its_stack_is_logged(target, function_name):
    async with start_app("app", "--workers=2", "--timeout-worker-healthcheck=2") as server:
        (await server.connect()).send(build_request(target))
        blocked_pid = int((await server.wait_for_output(r"handler started in (\d+)\n"))[1])
        assert blocked_pid not in await server.fetch_pids(20)
        await server.wait_for_output(
            rf"(?s)killed worker . \(process {blocked_pid}\).*deployed.py.*{function_name}"
        )
        await server.wait_for_output("is now process")
        assert len(await server.fetch_pids(40)) == 2


async def test_a_suspended_process_group_does_not_fail_the_health_check():
    async with start_app("app", "--workers=2", "--timeout-worker-healthcheck=2") as server:
        pids = server.get_worker_pids()
        os.killpg(server.pid, signal.SIGSTOP)
        await asyncio.sleep(2.5)
        os.killpg(server.pid, signal.SIGCONT)
        await server.fetch_text("/sleep?seconds=0.6")
        assert await server.fetch_pids(40) == pids


async def test_echo_has_workers_and_its_port_is_refused_to_a_second_command():
    async with start_server("echo", "--workers=2") as server:
        assert "already in use" in get_startup_error("--workers=2", "--port", urlsplit(server.url).port)
        client = await server.connect()
        client.send(b"hello")
        assert await client.read_exactly(5) == b"hello"
        assert len(server.get_workers()) == 2


async def test_a_dead_worker_is_replaced_with_backoff_while_the_other_serves():
    async with start_app("app", "--workers=2") as server:
        killed_pid, other_pid = map(int, re.search(r"processes (\d+), (\d+)", server.output).groups())
        for count, delay in enumerate((0.1, 0.2), 1):
            os.kill(killed_pid, signal.SIGKILL)
            await server.wait_for_output(
                rf"{killed_pid}\) was terminated by signal 9; replacing it in {delay} s"
            )
            assert killed_pid not in await server.fetch_pids(10)
            killed_pid = int((await server.wait_for_output(r"is now process (\d+)\n", count))[1])
        assert await server.fetch_pids(60) == {killed_pid, other_pid}


async def test_a_worker_that_is_shutting_down_gets_no_new_connections():
    async with start_app("app", "--workers=2") as server:
        client = await server.connect()
        stopping_pid = int((await client.ask(build_request())).body)
        client.send(build_request("/echo", method="POST", body=b"body")[:-2])
        await server.wait_for_output("handler started")
        os.kill(stopping_pid, signal.SIGTERM)
        await server.fetch_text("/sleep?seconds=0.2")
        assert await server.fetch_pids(20) == server.get_worker_pids() - {stopping_pid}
        assert (await client.ask(b"dy")).body == b"body"
        await server.wait_for_output("is now process")


async def test_a_failing_replacement_ends_the_command_only_when_no_worker_is_left(tmp_path):
    env = {**os.environ, "STARTUP_MODE_FILE": str(tmp_path / "mode")}
    async with start_app("app_with_lifespan", "--workers=2", env=env) as server:
        first_worker, second_worker = server.get_workers()
        (tmp_path / "mode").write_text("fail")
        first_worker.kill()
        await server.wait_for_output("the database is unavailable")
        assert await server.fetch_pids(20) == {second_worker.pid}
        second_worker.kill()
        assert await server.wait_for_exit() == 1


@pytest.mark.parametrize(("source", "status"), [("raise SystemExit(3)", 3), ("import os; os._exit(0)", 0)])
def test_a_worker_that_exits_during_startup_ends_the_command(source, status, tmp_path):
    (tmp_path / "main.py").write_text(source)
    output = get_startup_error("main:app", "--workers=2", cwd=tmp_path)
    assert output == f"Error: a worker exited with status {status} during start-up\n"


@pytest.mark.parametrize("app", ["app_with_actor", "asgi_app_with_actor", "asgi_app_with_own_system"])
def test_several_workers_are_refused_if_startup_leaves_actors_running(app):
    [line] = get_startup_error(f"deployed:{app}", *APP_DIR_FLAGS, "--workers=2").splitlines()
    assert "spawns actors at start-up ('sleeper')" in line
    assert line.endswith("--per-worker-state")
    assert ("App(per_worker_state=True)" in line) == (app == "app_with_actor")


@pytest.mark.parametrize("arguments", ["app_with_declared_actor", "asgi_app_with_actor --per-worker-state"])
async def test_declared_per_worker_state_allows_several_workers(arguments):
    async with start_app(*arguments.split(), "--workers=2") as server:
        assert await server.fetch_text()
        assert len(server.get_workers()) == 2


async def test_workers_complete_their_requests_and_exit_when_the_parent_is_killed():
    async with start_app("app", "--workers=2") as server:
        workers, client = server.get_workers(), await server.connect()
        client.send(build_request("/echo", method="POST", body=b"body")[:-2])
        await server.wait_for_output("handler started")
        server.send_signal(signal.SIGKILL)
        await wait_until(lambda: not all(map(is_alive, workers)))
        assert (await client.ask(b"dy")).body == b"body"
        await wait_until(lambda: not any(map(is_alive, workers)))


async def test_workers_that_are_still_importing_exit_when_the_parent_is_killed(tmp_path):
    (tmp_path / "slow.py").write_text("import time\nprint('start-up began', flush=True)\ntime.sleep(600)")
    async with start_process(*UVACTOR, "http", "slow:app", "--port=0", "--workers=2", cwd=tmp_path) as server:
        await server.wait_for_output("start-up began", count=2)
        workers = server.get_workers()
        server.send_signal(signal.SIGKILL)
        await wait_until(lambda: not any(map(is_alive, workers)))


async def test_a_worker_with_a_high_accept_count_leaves_new_connections_to_the_others(monkeypatch):
    monkeypatch.setattr("uvactor_servers._workers.accept_balancer._ACCEPT_TIMEOUT", 600)
    with create_counter_file() as file:
        balancer, other_balancer = (AcceptBalancer(file.fileno(), index) for index in (1, 2))
    balancer.join_rotation()
    other_balancer.join_rotation()
    sock = BalancedSocket(socket.create_server(("127.0.0.1", 0)).detach(), balancer)
    async with start_tcp_server(Echo, sock=sock) as site:
        for _ in range(20):
            await site.connect()
        assert await wait_until_stable(lambda: site.server.total_connections) < 10
        other_balancer.leave_rotation()
        await wait_until(lambda: site.server.total_connections == 20)


@pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6 loopback")
async def test_workers_serve_every_address_of_a_host_name():
    # `localhost` has two addresses on most machines, but not on all.
    program = f"""
import socket
resolve = socket.getaddrinfo
socket.getaddrinfo = lambda _, *args, **kwargs: resolve("127.0.0.1", *args, **kwargs) + resolve("::1", *args, **kwargs)
{UVACTOR[-1]}"""
    async with start_process(*UVACTOR[:-1], program, "http", "--port=0", "--workers=2") as server:
        await server.wait_until_listening()
        assert await server.fetch_text() == ""
        server.url = server.url.replace("127.0.0.1", "[::1]")
        assert await server.fetch_text() == ""


async def test_workers_inherit_the_interpreter_flags():
    async with start_app("app", "--workers=2") as server:  # `UVACTOR` has the flag `-W error`.
        assert "error" in await server.fetch_text("/warning-options")
