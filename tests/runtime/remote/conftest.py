"""Fixtures that provide a broker, a socket directory and child processes."""

import asyncio
import os
import signal
import sys
from contextlib import suppress

import pytest

from tests.runtime.remote.support import ROOT, require_nats_server
from uvactor_bench.reference.remote.broker import NatsServer


@pytest.fixture
def broker():
    require_nats_server()
    with NatsServer() as server:
        yield server


@pytest.fixture
def socket_directory(tmp_path):
    return tmp_path / "sockets"


@pytest.fixture(params=["nats", "ipc"])
def address(request):
    """The URL of a broker or a socket directory. A test that uses this runs on both transports."""
    if request.param == "nats":
        return request.getfixturevalue("broker").url
    return str(request.getfixturevalue("socket_directory"))


@pytest.fixture
async def start_process():
    """Start a process with a stdout pipe. Its process group is killed after the test."""
    processes = []

    async def start_tracked_process(*command, **options):
        options |= {"stdout": asyncio.subprocess.PIPE, "start_new_session": True}
        processes.append(await asyncio.create_subprocess_exec(*command, **options))
        return processes[-1]

    yield start_tracked_process
    for process in processes:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        await process.communicate()


@pytest.fixture
def start_node(start_process):
    """Start a process that exports the `Worker` of node.py."""

    async def start_node_process(*arguments):
        process = await start_process(sys.executable, "-m", "tests.runtime.remote.node", *arguments, cwd=ROOT)
        assert await process.stdout.readline() == b"ready\n"
        return process

    return start_node_process
