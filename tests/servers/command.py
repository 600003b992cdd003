"""Runs the `uvactor` command, or an example, as a real process."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from tests.servers.wire import TIMEOUT, Client, build_request, wait_until

UVACTOR = [sys.executable, "-W", "error", "-P", "-c", "from uvactor_servers.cli import main; main()"]
ROOT = Path(__file__).parents[2]
APP_DIR_FLAGS = ["--app-dir", str(Path(__file__).parent)]


class ServerProcess:
    """A running process, its combined output, and the client connections made to it."""

    def __init__(self, popen, output_path):
        self.popen = popen
        self.pid = popen.pid
        self.send_signal = popen.send_signal
        self.url = None
        self.clients = []
        self._output_path = output_path

    @property
    def output(self):
        """Standard output and standard error so far."""
        return self._output_path.read_text()

    async def wait_for_output(self, pattern, count=1):
        """Wait until `pattern` has matched `count` times in the output, and return that match."""

        def find_matches():
            return list(re.finditer(pattern, self.output))

        with suppress(TimeoutError):
            await wait_until(lambda: self.popen.poll() is not None or len(find_matches()) >= count)
        assert len(find_matches()) >= count, self.output
        return find_matches()[count - 1]

    async def wait_until_listening(self):
        self.url = (await self.wait_for_output(r"Listening on ([^\s\"]+)[\s\"]"))[1]

    async def wait_for_exit(self):
        """Wait until the process exits, and return its exit status."""
        await wait_until(lambda: self.popen.poll() is not None)
        return self.popen.returncode

    def get_workers(self):
        return [child for child in psutil.Process(self.pid).children() if is_alive(child)]

    def get_worker_pids(self):
        return {worker.pid for worker in self.get_workers()}

    async def connect(self, **options):
        """Return a new connection, which is aborted at the end of the test."""
        self.clients.append(await self.open_client(**options))
        return self.clients[-1]

    async def open_client(self, **options):
        """Return a new connection, which the caller closes."""
        address = urlsplit(self.url)
        if address.scheme == "unix":
            return Client(*await asyncio.open_unix_connection(address.path, **options))
        return Client(*await asyncio.open_connection(address.hostname, address.port, **options))

    async def fetch_text(self, target="/", **options):
        """Send a GET request on a new connection, and return the body of its 200 response."""
        client = await self.open_client(**options)
        try:
            response = await client.ask(build_request(target))
        finally:
            client.close()
        assert response.status == 200, self.output
        return response.body.decode()

    async def fetch_pids(self, request_count):
        """Return the ids of the processes that answer `request_count` requests to an app from `deployed`."""
        return {int(await self.fetch_text()) for _ in range(request_count)}


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@asynccontextmanager
async def start_process(*command, **options):
    """Start a process in a new process group, and kill that group when the block exits."""
    with tempfile.NamedTemporaryFile("ab") as output_file:
        popen = subprocess.Popen(
            list(map(str, command)),
            **{"stdin": subprocess.DEVNULL, "stdout": output_file, "stderr": output_file, **options},
            start_new_session=True,
        )
        process = ServerProcess(popen, Path(output_file.name))
        try:
            yield process
        finally:
            for client in process.clients:
                client.writer.transport.abort()
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(popen.pid, signal.SIGKILL)
            popen.wait(TIMEOUT)


@asynccontextmanager
async def start_server(subcommand, *arguments, **options):
    """Run `uvactor SUBCOMMAND ARGUMENTS` on a free port, and enter the block when it listens."""
    async with start_process(*UVACTOR, subcommand, "--port", 0, *arguments, **options) as process:
        await process.wait_until_listening()
        yield process


def start_app(name, *arguments, **options):
    """Serve the application `name` of the module `deployed`."""
    return start_server("http", f"deployed:{name}", *APP_DIR_FLAGS, *arguments, **options)


def get_startup_error(*arguments, **options):
    """Run `uvactor http ARGUMENTS`, which must fail, and return its standard error."""
    command = [*UVACTOR, "http", "--port", "0", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, **options)
    assert (result.returncode, result.stdout) == (1, "")
    return result.stderr
