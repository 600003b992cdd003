"""Starts, pins, meters and kills the processes under test."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

import psutil

from ._errors import BenchError, TargetFailed
from .load import Endpoint, LoadGenerator, Measurement, Traffic

HOST = "127.0.0.1"
type WireProtocol = Literal["echo", "http"]

_START_TIMEOUT = 30
_MAX_OUTPUT_SIZE = 65536
_MAX_GENERATORS_PER_SERVER_CORE = 2


@dataclass(frozen=True)
class CoreAssignment:
    """The cores of the server and of the load generator. Both are empty if they can't be separated."""

    server: tuple[int, ...] = ()
    generator: tuple[int, ...] = ()

    @classmethod
    def choose_cores(cls, server_core_count: int = 1) -> Self:
        """Assign the highest-numbered cores, because core 0 handles most interrupts.

        Hardware threads of one physical core are used together only if there is no alternative.
        """
        allowed = sorted(os.sched_getaffinity(0), reverse=True) if sys.platform == "linux" else []
        physical = list({_get_sibling_cpus(cpu): cpu for cpu in allowed}.values())
        cpus = physical if len(physical) >= 2 * server_core_count else allowed
        if len(cpus) < 2 * server_core_count:
            return cls()
        others = cpus[server_core_count:][: _MAX_GENERATORS_PER_SERVER_CORE * server_core_count]
        return cls(tuple(cpus[:server_core_count]), tuple(others))


def _get_sibling_cpus(cpu: int) -> str:
    path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return path.read_text() if path.exists() else str(cpu)


@contextmanager
def pin_to_cores(cores: Sequence[int]) -> Iterator[None]:
    """Restrict this thread, and the processes that it starts, to `cores`. Do nothing if it is empty."""
    if not cores or sys.platform != "linux":
        yield
        return
    previous_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, previous_cores)


@dataclass(frozen=True)
class Command:
    """A command line, with additional environment variables and a working directory."""

    arguments: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    directory: Path | None = None

    @classmethod
    def from_shell_line(cls, line: str) -> Self:
        """Wrap a user's server command, which must contain `{port}`."""
        if "{port}" not in line:
            raise BenchError(f"the command {line!r} must contain {{port}} in place of the server's port")
        return cls(["/bin/sh", "-c", line])

    def substitute_placeholder(self, name: str, value: object) -> Self:
        """Return a copy with `{name}` replaced by `value` in every argument."""
        return replace(self, arguments=[part.replace(f"{{{name}}}", str(value)) for part in self.arguments])

    def add_environment(self, variables: Mapping[str, str]) -> Self:
        return replace(self, environment={**self.environment, **variables})


class Process:
    """A child process in its own process group. Exiting the context kills it and all its descendants."""

    def __init__(self, command: Command, cores: Sequence[int] = ()) -> None:
        # A file, because an unread pipe would block a server that logs.
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            with pin_to_cores(cores):
                self.popen = subprocess.Popen(
                    command.arguments,
                    stdin=subprocess.DEVNULL,
                    stdout=self._output,
                    stderr=self._output,
                    cwd=command.directory,
                    env={**os.environ, **command.environment},
                    start_new_session=True,
                )
        except OSError as error:
            self._output.close()
            raise TargetFailed(f"can't start {command.arguments[0]}: {error.strerror}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        process_tree = self.get_process_tree()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        for process in process_tree:  # a descendant may have its own process group
            with suppress(psutil.Error):
                process.kill()
        with self.popen, self._output:
            pass

    def get_process_tree(self) -> list[psutil.Process]:
        """Return the process and its descendants, or an empty list after it has exited."""
        if self.popen.poll() is not None:
            return []
        try:
            root = psutil.Process(self.popen.pid)
            return [root, *root.children(recursive=True)]
        except psutil.Error:
            return []

    def read_last_lines(self) -> list[str]:
        size = os.fstat(self._output.fileno()).st_size
        output = os.pread(self._output.fileno(), _MAX_OUTPUT_SIZE, max(0, size - _MAX_OUTPUT_SIZE))
        return output.decode(errors="replace").strip().splitlines()

    def create_error(self, cause: str) -> TargetFailed:
        """Return an error with `cause` and, if available, the exit status and the last output."""
        with suppress(subprocess.TimeoutExpired):
            cause += f"; the process exited with status {self.popen.wait(0.1)}"
        lines = [line[:300] for line in self.read_last_lines()[-12:]]
        return TargetFailed("\n".join([f"{cause}; last output:", *lines]) if lines else cause)


class Server(Process):
    """A server on a free loopback port, which replaces `{port}`. It is the `ResourceMeter` of its process tree."""

    def __init__(self, command: Command, cores: Sequence[int] = (), ca_file: Path | None = None) -> None:
        with socket.create_server((HOST, 0)) as listener:
            self.port: int = listener.getsockname()[1]
        super().__init__(command.substitute_placeholder("port", self.port), cores)
        self.endpoint = Endpoint(HOST, self.port, ca_file is not None, ca_file)
        self._metered_processes: list[psutil.Process] = []
        self._traffic: Traffic | None = None

    def wait_until_listening(self) -> None:
        deadline = time.monotonic() + _START_TIMEOUT
        while True:
            with socket.socket() as probe:
                probe.settimeout(1)
                # Connecting to a free port in the ephemeral range can connect the socket to itself.
                if probe.connect_ex((HOST, self.port)) == 0 and probe.getsockname()[1] != self.port:
                    return
            if self.popen.poll() is not None:
                raise self.create_error("the server never listened")
            if time.monotonic() > deadline:
                addresses = self._get_listening_addresses()
                raise self.create_error(
                    f"after {_START_TIMEOUT} s the server was not listening on {HOST}:{self.port}"
                    + (f", but on {', '.join(addresses)}" if addresses else "")
                )
            time.sleep(0.002)

    def _get_listening_addresses(self) -> list[str]:
        addresses = set()
        for process in self.get_process_tree():
            with suppress(psutil.Error):
                sockets = process.net_connections("tcp")
                addresses |= {entry.laddr for entry in sockets if entry.status == psutil.CONN_LISTEN}
        return sorted(f"{address[0]} port {address[1]}" for address in addresses if address)

    def detect_protocol(self, timeout: float) -> WireProtocol:
        """Send an HTTP request, and return "echo" if the reply starts like the request."""
        request = b"GET / HTTP/1.1\r\nHost: %b\r\nConnection: close\r\n\r\n" % HOST.encode()
        try:
            with socket.create_connection((HOST, self.port), timeout) as probe, probe.makefile("rb") as reply:
                probe.sendall(request)
                is_echo = reply.read(3) == request[:3]
                reply.read(len(request) - 3) if is_echo else reply.read1()
        except OSError as error:
            raise self.create_error(f"the server did not reply ({error})") from None
        return "echo" if is_echo else "http"

    @contextmanager
    def open_generator(
        self, traffic: Traffic, connection_count: int, timeout: float, process_count: int = 1
    ) -> Iterator[LoadGenerator]:
        with LoadGenerator(self.endpoint, traffic, connection_count, timeout, process_count) as generator:
            self._traffic = traffic
            self._metered_processes = self.get_process_tree()  # its workers have started by now
            yield generator

    def check_measurement(self, measurement: Measurement) -> Measurement:
        """Return `measurement`, or raise `TargetFailed` if it has errors."""
        if measurement.errors:
            cause = measurement.describe_errors()
            if cause.startswith(("status 404", "status 405")):
                cause += f"; the request was {self._traffic}, which --path and --method change"
            raise self.create_error(cause)
        return measurement

    def get_cpu_seconds(self) -> float:
        return sum(map(_get_cpu_seconds, self._metered_processes))

    def get_peak_memory_mb(self) -> float:
        return round(sum(map(_get_peak_memory, self._metered_processes)) / 1e6, 1)


def _get_cpu_seconds(process: psutil.Process) -> float:
    try:
        if sys.platform == "linux":
            # The clock id that clock_getcpuclockid(3) returns. psutil's resolution is only 10 ms.
            return time.clock_gettime(~process.pid << 3 | 2)
        return sum(process.cpu_times()[:2])
    except OSError, psutil.Error:
        return 0.0


def _get_peak_memory(process: psutil.Process) -> int:
    try:
        if sys.platform == "linux":
            status = Path(f"/proc/{process.pid}/status").read_bytes()
            return 1024 * int(status.partition(b"VmHWM:")[2].split()[0])
        return process.memory_info().rss
    except OSError, IndexError, psutil.Error:
        return 0
