"""Starts a private nats-server on loopback."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Self

from uvactor_bench.suite import Unavailable

_START_TIMEOUT = 30.0


def find_nats_server() -> str:
    # Debian puts it in /usr/sbin, which only root has on PATH.
    found = shutil.which("nats-server") or shutil.which("nats-server", path="/usr/sbin")
    if found is None:
        raise Unavailable(
            "nats-server is not installed; run: apt install nats-server, or brew install nats-server"
        )
    return found


class NatsServer:
    """A nats-server process. It listens on a free port, and reuses that port after a restart."""

    def __init__(self, *flags: str) -> None:
        self._flags = flags
        self._port = "-1"

    def start(self) -> None:
        """Start the server and wait until it listens at `url`. `route` is its cluster address, if any."""
        with tempfile.TemporaryDirectory() as directory:
            command = [find_nats_server(), "--addr", "127.0.0.1", "--port", self._port, *self._flags]
            self.process = subprocess.Popen([*command, "--ports_file_dir", directory, "--log", os.devnull])
            deadline = time.monotonic() + _START_TIMEOUT
            while not (ports := "".join(file.read_text() for file in Path(directory).iterdir())):
                if self.process.poll() is not None or time.monotonic() > deadline:
                    self.kill()
                    raise RuntimeError(f"nats-server did not start: {' '.join(command)}")
                time.sleep(0.005)
        listeners: dict[str, list[str]] = json.loads(ports)
        self.url = listeners["nats"][0]
        self.route = listeners.get("cluster", [""])[0]
        self._port = self.url.rpartition(":")[2]

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.kill()
