"""The Unix socket transport: its directory, framing and behaviour with a suspended peer."""

import asyncio
import os
import signal
import socket
import stat
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import pytest

from tests.runtime.remote.support import Echo, FunctionCaller, open_node, open_node_pair, suspend_process
from tests.runtime.support import wait_until
from uvactor import Actor
from uvactor.remote import NotDelivered, Unreachable
from uvactor.remote._ipc import directory
from uvactor.remote.lowlevel import start_remote_ask


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_package_imports_without_nats_py():
    program = """
import sys
sys.modules["nats"] = None
import uvactor, uvactor.remote, uvactor.remote.lowlevel
async def main():
    async with uvactor.ActorSystem() as system, uvactor.remote.connect(system):
        pass
try:
    uvactor.run(main())
except* ImportError as errors:
    print(*errors.exceptions)
"""
    assert "pip install 'uvactor[nats]'" in subprocess.check_output(
        [sys.executable, "-c", program], text=True
    )


async def test_directory_and_socket_are_private_and_the_socket_is_removed(socket_directory):
    previous_umask = os.umask(0)
    try:
        async with open_node(socket_directory) as node:
            await node.export_actor(Echo, "echo")
            assert (get_mode(socket_directory), get_mode(socket_directory / "echo.sock")) == (0o700, 0o600)
    finally:
        os.umask(previous_umask)
    assert list(socket_directory.iterdir()) == []


async def test_shared_directory_is_made_private_only_if_it_has_no_other_use(socket_directory):
    socket_directory.mkdir()
    socket_directory.chmod(0o775)
    async with open_node(socket_directory):
        assert get_mode(socket_directory) == 0o700
    socket_directory.chmod(0o775)
    (socket_directory / "data.txt").touch()
    with pytest.raises(PermissionError, match="has mode 0775"):
        async with open_node(socket_directory):
            pass
    assert get_mode(socket_directory) == 0o775


async def test_directory_of_another_user_is_rejected(socket_directory, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(PermissionError, match="belongs to uid"):
        async with open_node(socket_directory):
            pass


@pytest.mark.parametrize("platform", [sys.platform, "darwin"])
async def test_directory_may_have_a_long_path_and_several_aliases(tmp_path, monkeypatch, platform):
    monkeypatch.setattr(directory, "sys", SimpleNamespace(platform=platform))
    long_path = tmp_path / ("x" * 200) / ("y" * 200)
    (tmp_path / "link").symlink_to(long_path)
    async with open_node(long_path) as exporter, open_node(tmp_path / "link") as caller:
        await exporter.export_actor(Echo, "echo")
        assert await caller.cluster.ref("echo").ask(1) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="stale sockets are detected on Linux only")
async def test_only_sockets_of_dead_processes_are_removed(socket_directory, start_node):
    killed, suspended = [await start_node(str(socket_directory), name) for name in ("killed", "suspended")]
    suspend_process(suspended)
    killed.kill()
    await killed.wait()
    async with open_node(socket_directory):
        assert os.listdir(socket_directory) == ["suspended.sock"]


async def test_group_is_rejected(socket_directory):
    async with open_node(socket_directory) as node:
        with pytest.raises(ValueError, match="groups require NATS"):
            await node.export_actor(Echo, "pool", group=True)


async def test_calls_of_one_loop_iteration_share_a_write(socket_directory):
    async with open_node_pair(socket_directory) as (caller, exporter):
        await exporter.export_actor(Echo, "echo")
        echo = caller.cluster.ref("echo")
        await echo.ask(0)
        connection = caller.transport._client_connections["echo"]
        replies = [start_remote_ask(echo, number) for number in range(1000)]
        assert len(connection.unsent_entries) == 999  # the first is written immediately
        await asyncio.sleep(0)
        assert not connection.unsent_entries
        assert await asyncio.gather(*replies) == list(range(1000))


async def test_thousands_of_deferred_replies_complete_in_any_order(socket_directory):
    class Deferrer(Actor):
        def receive(self, number):
            deferred_replies.append((self.context.defer_reply(), number))

    async with open_node_pair(socket_directory) as (caller, exporter):
        deferred_replies = []
        await exporter.export_actor(Deferrer, "deferrer")
        replies = [start_remote_ask(caller.cluster.ref("deferrer"), number) for number in range(3000)]
        await wait_until(lambda: len(deferred_replies) == 3000)
        for deferred_reply, number in reversed(deferred_replies):
            deferred_reply.set_result(-number)
        assert await asyncio.gather(*replies) == [-number for number in range(3000)]


async def test_replies_are_flushed_when_the_actor_stops(socket_directory):
    async with open_node_pair(socket_directory) as (caller, exporter):
        actor = await exporter.export_actor(
            FunctionCaller, "zeros", lambda size: sizes.append(size) or bytes(size)
        )
        sizes = []
        reply = start_remote_ask(caller.cluster.ref("zeros"), 20_000_000)
        await wait_until(lambda: sizes)
        await actor.stop()
        assert len(await reply) == 20_000_000


async def test_calls_to_a_process_that_never_accepted_are_not_delivered(socket_directory, start_node):
    process = await start_node(str(socket_directory), "worker")
    suspend_process(process)
    async with open_node(socket_directory) as node:
        reply = start_remote_ask(node.cluster.ref("worker"), 1)
        await wait_until(lambda: not node.transport._connect_tasks)
        process.kill()
        with pytest.raises(NotDelivered):
            await reply


async def test_cancelled_calls_to_a_suspended_process_do_not_accumulate(socket_directory, start_node):
    process = await start_node(str(socket_directory), "worker")
    async with open_node(socket_directory) as node:
        worker = node.cluster.ref("worker")
        await worker.ask("pid")
        suspend_process(process)
        for number in range(200):
            reply = start_remote_ask(worker, [number, bytes(100_000)])
            await asyncio.sleep(0)
            reply.cancel()
        connection = node.transport._client_connections["worker"]
        assert connection._unsent_bytes + connection._transport.get_write_buffer_size() < 1_000_000
        process.send_signal(signal.SIGCONT)
        assert len(await worker.ask("numbers")) < 20


async def test_lost_connection_distinguishes_written_calls_from_buffered_ones(socket_directory, start_node):
    process = await start_node(str(socket_directory), "worker")
    async with open_node(socket_directory) as node:
        worker = node.cluster.ref("worker")
        await worker.ask("pid")
        suspend_process(process)
        replies = [start_remote_ask(worker, [number, bytes(1_000_000)]) for number in range(40)]
        await asyncio.sleep(0)
        process.kill()
        errors = await asyncio.gather(*replies, return_exceptions=True)
        assert type(errors[0]) is Unreachable
        assert all(isinstance(error, NotDelivered) for error in errors[10:])


@pytest.mark.parametrize("data", [b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\1\xc1"], ids=["length", "body"])
async def test_invalid_frame_closes_only_its_connection(socket_directory, monkeypatch, caplog, data):
    async with open_node(socket_directory) as node:
        await node.export_actor(Echo, "echo")
        monkeypatch.chdir(socket_directory)
        with socket.socket(socket.AF_UNIX) as client, suppress(ConnectionError):
            client.connect("echo.sock")
            client.sendall(data)
            await wait_until(lambda: "closing IPC connection after invalid data" in caplog.text)
        assert await node.cluster.ref("echo").ask(1) == 1
