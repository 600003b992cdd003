"""Shutdown of the command, and its response to each signal."""

import asyncio
import os
import signal

import pytest

from tests.servers.command import APP_DIR_FLAGS, UVACTOR, is_alive, start_app, start_process
from tests.servers.wire import TIMEOUT, build_request, wait_until

with_and_without_workers = pytest.mark.parametrize("workers", ["--workers=1", "--workers=2"])


async def wait_until_refused(server):
    async with asyncio.timeout(TIMEOUT):
        while True:
            try:
                (await server.connect()).close()
            except ConnectionRefusedError:
                return
            except ConnectionResetError:
                pass
            await asyncio.sleep(0.01)


async def start_partial_request(server):
    """Return a client whose POST request lacks the final bytes `b"dy"` of its body."""
    client = await server.connect()
    client.send(build_request("/echo", method="POST", body=b"body")[:-2])
    await server.wait_for_output("handler started")
    return client


@pytest.mark.parametrize(
    ("signal_number", "worker_count"),
    [
        (signal.SIGTERM, 1),
        (signal.SIGTERM, 2),
        (signal.SIGINT, 1),
        (signal.SIGINT, 2),
        (signal.SIGQUIT, 2),
        (signal.SIGHUP, 1),
        (signal.SIGXCPU, 1),
    ],
)
async def test_a_signal_to_the_process_group_completes_requests_and_exits_0(signal_number, worker_count):
    async with start_app("app_with_lifespan", "--workers", worker_count) as server:
        idle_client = await server.connect()
        await idle_client.ask(build_request())
        busy_client = await start_partial_request(server)
        os.killpg(server.pid, signal_number)  # as a terminal or systemd does
        assert await idle_client.read_until_eof() == b""
        await wait_until_refused(server)
        response = await busy_client.ask(b"dy")
        assert (response.body, response.headers["connection"]) == (b"body", "close")
        busy_client.close()
        assert await server.wait_for_exit() == 0
        assert server.output.count("lifespan ended") == worker_count
        assert "Traceback" not in server.output


@with_and_without_workers
async def test_signals_without_a_meaning_leave_the_server_running(workers):
    signal_numbers = [signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGPROF, signal.SIGPIPE]
    async with start_app("app", workers) as server:
        pids = server.get_worker_pids() or {server.pid}
        for signal_number in signal_numbers:
            os.killpg(server.pid, signal_number)
        for pid in pids:
            os.kill(pid, signal.SIGTTIN)
            os.kill(pid, signal.SIGTTOU)
        assert await server.fetch_pids(40) == pids
        server.send_signal(signal.SIGTERM)
        assert await server.wait_for_exit() == 0


async def test_sighup_is_ignored_under_nohup():
    async with start_process("nohup", *UVACTOR, "http", "--port=0") as server:
        await server.wait_until_listening()
        server.send_signal(signal.SIGHUP)
        assert [await server.fetch_text() for _ in range(5)] == [""] * 5
        assert "Shutting down" not in server.output


async def test_sighup_during_shutdown_does_not_force_the_exit():
    async with start_app("app") as server:
        client = await start_partial_request(server)
        server.send_signal(signal.SIGTERM)
        await wait_until_refused(server)
        server.send_signal(signal.SIGHUP)  # as systemd's SendSIGHUP does
        assert (await client.ask(b"dy")).body == b"body"
        assert await server.wait_for_exit() == 0


@with_and_without_workers
async def test_sigterm_under_load_loses_no_request(workers):
    bodies = []

    async def send_requests(client, seconds):
        while True:
            response = await client.ask(build_request(f"/sleep?seconds={seconds}"))
            bodies.append(response.body)
            if response.headers.get("connection") == "close":
                return client.close()

    async with start_app("app", workers) as server:
        clients = [await server.connect() for _ in range(60)]
        load = asyncio.gather(
            *(send_requests(client, index % 3 * 0.02) for index, client in enumerate(clients))
        )
        await wait_until(lambda: len(bodies) > 500)
        server.send_signal(signal.SIGTERM)
        await load  # raises if a request has no response
        assert set(bodies) == {b"done"}
        assert await server.wait_for_exit() == 0


@with_and_without_workers
async def test_lame_duck_period_accepts_connections_and_disables_keep_alive(workers):
    async with start_app("app", workers, "--timeout-lame-duck=600") as server:
        client = await server.connect()
        server.send_signal(signal.SIGTERM)
        async with asyncio.timeout(TIMEOUT):
            while "connection" not in (await client.ask(build_request())).headers:
                pass
        assert await server.fetch_pids(40) == (server.get_worker_pids() or {server.pid})


@with_and_without_workers
async def test_a_second_signal_ends_a_blocked_server_immediately(workers):
    async with start_app("app", workers, "--timeout-graceful-shutdown=600") as server:
        children = server.get_workers()
        (await server.connect()).send(build_request("/block"))
        await server.wait_for_output("handler started")
        server.send_signal(signal.SIGTERM)
        server.send_signal(signal.SIGINT)
        assert await server.wait_for_exit() in (128 + signal.SIGINT, 128 + signal.SIGTERM)
        await wait_until(lambda: not any(map(is_alive, children)))


async def test_a_second_signal_takes_effect_if_another_thread_receives_it():
    async with start_app("app", "--timeout-graceful-shutdown=600") as server:
        (await server.connect()).send(build_request("/signal-other-thread"))
        assert await server.wait_for_exit() == 128 + signal.SIGINT


async def test_a_request_that_exceeds_the_graceful_timeout_is_cancelled_and_logged():
    async with start_app("app", "--timeout-graceful-shutdown=0.2") as server:
        await start_partial_request(server)
        server.send_signal(signal.SIGTERM)
        assert await server.wait_for_exit() == 0
        assert "cancelling 1 connection" in server.output


async def test_an_actor_that_is_never_idle_does_not_prevent_the_exit():
    async with start_app("app_with_busy_actor", "--timeout-graceful-shutdown=0.2") as server:
        server.send_signal(signal.SIGTERM)
        assert await server.wait_for_exit() == 0
        assert "killed the actors" in server.output


@with_and_without_workers
@pytest.mark.parametrize("app", ["deployed:hanging_app", "slow:app"])
async def test_a_signal_ends_a_startup_that_hangs(workers, app, tmp_path):
    (tmp_path / "slow.py").write_text("import time\nprint('start-up began', flush=True)\ntime.sleep(600)")
    directory = tmp_path if app == "slow:app" else APP_DIR_FLAGS[1]
    async with start_process(*UVACTOR, "http", app, "--app-dir", directory, "--port=0", workers) as server:
        await server.wait_for_output("start-up began")
        server.send_signal(signal.SIGINT)
        assert await server.wait_for_exit() == 0
        assert "Traceback" not in server.output


@with_and_without_workers
async def test_the_graceful_timeout_may_be_infinite(workers):
    async with start_app("app", workers, "--timeout-graceful-shutdown=inf") as server:
        client = await start_partial_request(server)
        server.send_signal(signal.SIGTERM)
        await wait_until_refused(server)
        assert (await client.ask(b"dy")).body == b"body"
        assert await server.wait_for_exit() == 0
        assert "Traceback" not in server.output


@with_and_without_workers
async def test_sigterm_ends_a_process_forked_by_the_application_and_not_the_server(workers):
    # Python warns that the process has threads, which -W error would turn into an exception.
    command = [UVACTOR[0], *UVACTOR[3:], "http", "deployed:app", *APP_DIR_FLAGS, "--port=0", workers]
    async with start_process(*command) as server:
        await server.wait_until_listening()
        client = await server.connect()
        for _ in range(2):
            assert int((await client.ask(build_request("/fork"))).body) == -signal.SIGTERM
