"""PostgreSQL and NATS servers on free loopback ports, and a proxy that can cut one client's connection."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.runtime.remote.support import require_nats_server
from uvactor_bench.reference.remote.broker import NatsServer


def find_postgres_directory():
    """Return the directory of `initdb` and `postgres`. Without one, tests are skipped, or fail in CI."""
    search_path = [
        os.environ["PATH"],
        *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)),
    ]
    if initdb := shutil.which("initdb", path=os.pathsep.join(search_path)):
        return Path(initdb).resolve().parent
    return (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("PostgreSQL is not installed")


def create_nats_server():
    require_nats_server()
    return NatsServer()


class PostgresServer:
    def __init__(self):
        self._programs = find_postgres_directory()
        self._user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root

    def __enter__(self):
        self._directory = Path(tempfile.mkdtemp(prefix="uvactor-postgres-"))
        if self._user:
            shutil.chown(self._directory, self._user)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.url = f"postgresql://test@127.0.0.1:{self._port}/postgres"
        command = [
            self._programs / "initdb",
            "-D",
            ".",
            "-U",
            "test",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "--no-sync",
        ]
        subprocess.run(command, cwd=self._directory, user=self._user, check=True, capture_output=True)
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()
        shutil.rmtree(self._directory)

    def start(self):
        # Without fsync a commit still survives the server's crash, which is all that the tests cause.
        settings = ["-h", "127.0.0.1", "-p", str(self._port), "-k", "", "-F"]
        self._process = subprocess.Popen(
            [self._programs / "postgres", "-D", ".", *settings],
            cwd=self._directory,
            user=self._user,
            stderr=subprocess.DEVNULL,
        )
        while subprocess.run([self._programs / "pg_isready", "-q", "-d", self.url]).returncode:
            assert self._process.poll() is None, "PostgreSQL did not start"
            time.sleep(0.05)

    def kill(self):
        self._process.send_signal(signal.SIGQUIT)  # no checkpoint, so the next start runs crash recovery
        self._process.wait()


class TcpProxy:
    """Forwards connections to `target_url`. While partitioned, it holds all bytes, as a lost network does."""

    def __init__(self, target_url):
        self._target = urlsplit(target_url)
        self._is_connected = asyncio.Event()
        self._is_connected.set()
        self._writers = set()
        self.partition = self._is_connected.clear
        self.heal = self._is_connected.set

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._forward_connection, "127.0.0.1", 0)
        port = self._server.sockets[0].getsockname()[1]
        self.url = self._target.geturl().replace(f":{self._target.port}", f":{port}")
        return self

    async def __aexit__(self, *exception):
        self.heal()
        self._server.close()
        for writer in self._writers:
            writer.transport.abort()
        await self._server.wait_closed()

    async def _forward_connection(self, client_reader, client_writer):
        with suppress(OSError):
            server_reader, server_writer = await asyncio.open_connection("127.0.0.1", self._target.port)
            await asyncio.gather(
                self._copy(client_reader, server_writer), self._copy(server_reader, client_writer)
            )
        client_writer.close()

    async def _copy(self, reader, writer):
        self._writers.add(writer)
        try:
            with suppress(OSError):
                while chunk := await reader.read(65536):
                    await self._is_connected.wait()
                    if writer.is_closing():
                        break
                    writer.write(chunk)
                await self._is_connected.wait()
        finally:
            self._writers.remove(writer)
            writer.close()
