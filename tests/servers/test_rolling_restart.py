"""Rolling restarts, scaling and recycling of workers, none of which may fail a request."""

import asyncio
import itertools
import os
import signal
import tempfile
from collections import defaultdict
from contextlib import asynccontextmanager

import psutil
import pytest
from hyperframe.frame import GoAwayFrame

from tests.servers.command import APP_DIR_FLAGS, start_app, start_server
from tests.servers.http2_clients import FrameClient
from tests.servers.wire import build_request, wait_until

SOURCE = """
import os
from uvactor_servers import App, Response
app = App()
app.get("/")(lambda request: Response({version!r} + " " + os.environ["SETTING"]))
"""


@pytest.fixture(params=["tcp", "unix"])
def address_flag(request):
    with tempfile.TemporaryDirectory() as directory:  # pytest's paths are too long for a socket
        yield "--host=127.0.0.1" if request.param == "tcp" else f"--uds={directory}/app.sock"


@asynccontextmanager
async def generate_load(server, targets=("/",)):
    """Send requests without retries during the block, and yield the list of response bodies. Any failure raises.

    Some clients use one connection per request. The others keep theirs, with pauses that exceed the time that a
    normal shutdown waits for an idle connection.
    """
    bodies = []
    stop_event = asyncio.Event()
    target_cycle = itertools.cycle(targets)

    async def send_on_new_connections():
        while not stop_event.is_set():
            bodies.append(await server.fetch_text(next(target_cycle)))
            await asyncio.sleep(0.002)

    async def send_with_keep_alive(pause):
        while not stop_event.is_set():
            client = await server.connect()
            while not stop_event.is_set():
                await asyncio.sleep(pause)
                response = await client.ask(build_request(next(target_cycle)))
                assert response.status == 200, server.output
                bodies.append(response.body.decode())
                if response.headers.get("connection") == "close":
                    break
            client.close()

    async with asyncio.TaskGroup() as clients:
        for pause in (0.002, 0.002, 0.05, 0.3):
            clients.create_task(send_on_new_connections())
            clients.create_task(send_with_keep_alive(pause))
        await wait_until(lambda: len(bodies) > 50)
        yield bodies
        stop_event.set()


async def test_sighup_replaces_every_worker_without_a_failed_request(address_flag):
    async with start_app("app_with_lifespan", "--workers=2", address_flag) as server:
        descriptor_count = psutil.Process(server.pid).num_fds()
        async with generate_load(server):
            for count in (1, 2):
                previous_pids = server.get_worker_pids()
                os.killpg(server.pid, signal.SIGHUP)
                await server.wait_for_output("Restarted 2 workers", count)
                assert not server.get_worker_pids() & previous_pids
        assert await server.fetch_pids(40) == server.get_worker_pids()
        assert server.output.count("lifespan ended") == 4
        await wait_until(lambda: psutil.Process(server.pid).num_fds() <= descriptor_count)
        server.send_signal(signal.SIGTERM)
        assert await server.wait_for_exit() == 0
        assert "WARNING" not in server.output


async def test_sighup_completes_http2_streams_that_cross_the_goaway():
    async with start_app("app", "--workers=2", "--http2") as server:
        client = await FrameClient.connect(server)
        client.send_request(1, "/echo", method="POST", end_stream=False)
        server.send_signal(signal.SIGHUP)
        await client.read_frame(GoAwayFrame)
        client.send_request(3)  # as if it had been in transit
        assert (await client.read_response(3)).status == 200
        client.send_data(1, b"body", end_stream=True)
        assert (await client.read_response(1)).body == b"body"


async def test_connections_in_the_backlog_of_a_killed_worker_are_served():
    async with start_app("app", "--workers=2") as server:
        worker = server.get_workers()[0]
        worker.suspend()
        await wait_until(lambda: worker.status() == "stopped")
        clients = [await server.connect() for _ in range(40)]
        worker.kill()
        assert {(await client.ask(build_request())).status for client in clients} == {200}


async def test_sighup_loads_new_code_and_environment_and_keeps_the_workers_if_that_fails(tmp_path):
    (tmp_path / "main.py").write_text(SOURCE.format(version="first"))
    (tmp_path / "env").write_text("SETTING=a")
    async with start_server("http", "main:app", "--workers=2", "--env-file=env", cwd=tmp_path) as server:
        pids = server.get_worker_pids()
        async with generate_load(server) as bodies:
            (tmp_path / "main.py").write_text("def invalid(:")
            server.send_signal(signal.SIGHUP)
            await server.wait_for_output("(?s)SyntaxError.*Aborted the restart")
            assert (set(bodies), server.get_worker_pids()) == ({"first a"}, pids)
        (tmp_path / "main.py").write_text(SOURCE.format(version="second"))
        (tmp_path / "env").write_text("SETTING=b")
        server.send_signal(signal.SIGHUP)
        await server.wait_for_output("Restarted 2 workers")
        assert {await server.fetch_text() for _ in range(20)} == {"second b"}


async def test_a_replacement_that_hangs_at_startup_is_stopped(tmp_path):
    env = {**os.environ, "STARTUP_MODE_FILE": str(tmp_path / "mode")}
    async with start_app(
        "app_with_lifespan", "--workers=2", "--timeout-worker-healthcheck=2", env=env
    ) as server:
        pids = server.get_worker_pids()
        (tmp_path / "mode").write_text("hang")
        server.send_signal(signal.SIGHUP)
        await server.wait_for_output("was not ready within .*\nAborted the restart")
        assert await server.fetch_pids(40) == server.get_worker_pids() == pids


async def test_a_new_worker_is_supervised_while_its_predecessor_still_drains():
    async with start_app("app", "--workers=2", "--timeout-lame-duck=600") as server:
        for _ in range(40):  # some of these keep the first worker from exiting
            (await server.connect()).send(build_request("/echo", method="POST", body=b"body")[:-1])
        await server.wait_for_output("handler started", count=40)
        server.send_signal(signal.SIGHUP)
        os.kill(int((await server.wait_for_output(r"worker 0 is now process (\d+)\n"))[1]), signal.SIGKILL)
        await server.wait_for_output("worker 0 is now process", count=2)
        for client in server.clients:
            assert (await client.ask(b"y")).body == b"body"
            client.close()
        await server.wait_for_output("Restarted 2 workers")


async def test_sigterm_during_a_restart_stops_old_and_new_workers():
    async with start_app("app", "--workers=2") as server:
        server.send_signal(signal.SIGHUP)
        await wait_until(lambda: len(server.get_workers()) == 3)
        workers = server.get_workers()
        server.send_signal(signal.SIGTERM)
        assert await server.wait_for_exit() == 0
        assert not any(worker.is_running() for worker in workers)
        assert "Traceback" not in server.output


async def test_sigttin_and_sigttou_change_the_worker_count_without_a_failed_request(address_flag):
    steps = [(signal.SIGTTIN, 3), (signal.SIGTTOU, 2), (signal.SIGTTOU, 1), (signal.SIGTTIN, 2)]
    async with start_app("app", "--workers=2", address_flag) as server, generate_load(server) as bodies:
        for step_count, (signal_number, expected_count) in enumerate(steps, 1):
            server.send_signal(signal_number)
            await server.wait_for_output("the worker count is now", step_count)
            assert len(server.get_workers()) == expected_count
            await wait_until(lambda: set(map(int, bodies[-100:])) == server.get_worker_pids())
            if expected_count == 1:
                server.send_signal(signal.SIGTTOU)
                await server.wait_for_output("ignored SIGTTOU")


async def test_workers_are_recycled_at_their_request_limit_without_a_failed_request(address_flag):
    flags = ["--workers=2", "--limit-max-requests=50", "--limit-max-requests-jitter=20", address_flag]
    async with start_app("app", *flags) as server:
        async with generate_load(server) as bodies:
            await wait_until(lambda: len(set(bodies)) >= 6)
        assert 50 <= int((await server.wait_for_output(r"reached the limit of (\d+) requests"))[1]) <= 70
        assert "WARNING" not in server.output


async def test_no_entity_call_fails_or_repeats_while_workers_change(tmp_path):
    flags = [*APP_DIR_FLAGS, "--workers=2", "--limit-max-requests=500"]
    async with start_server("http", "deployed_entities:app", *flags, cwd=tmp_path) as server:
        async with generate_load(server, [f"/key{index}" for index in range(20)]) as bodies:
            for signal_number, message in [
                (signal.SIGHUP, "Restarted 2 workers"),
                (signal.SIGTTIN, "count is now 3"),
                (signal.SIGTTOU, "count is now 2"),
            ]:
                server.send_signal(signal_number)
                await server.wait_for_output(message)
            await server.wait_for_output("reached the limit")
        server.send_signal(signal.SIGTERM)
        assert await server.wait_for_exit() == 0
        assert {line.partition(":")[0] for line in server.output.splitlines()} == {"INFO"}, server.output
    counts_by_key = defaultdict(list)
    for key, count in map(str.split, bodies):
        counts_by_key[key].append(int(count))
    assert len(counts_by_key) == 20
    for counts in counts_by_key.values():
        assert sorted(counts) == list(range(1, len(counts) + 1))
