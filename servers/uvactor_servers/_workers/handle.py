"""The parent's handle on one worker process: its state, as reported over the channel, and its termination."""

import asyncio
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from .._errors import StartupError
from .._process.config import WorkerStartupError
from .._process.signals import block_signals
from . import channel

# A new interpreter, because `fork` is unsafe on macOS and with threads. With -P, only --app-dir extends the path.
_WORKER_COMMAND = [
    sys.executable,
    *subprocess._args_from_interpreter_flags(),  # type: ignore[attr-defined]
    *("-P", "-c", f"from {__package__}.worker import main; main()"),
]
# A worker exits by itself when its shutdown times out. The parent kills one that is unable to, this much later.
KILL_MARGIN = 1.0
_FINAL_READ_TIMEOUT = 0.1


class WorkerHandle:
    """Starts a worker process with the message `start`, and calls `on_change` whenever its state changes."""

    def __init__(self, start: channel.StartWorker, on_change: Callable[[], object]) -> None:
        loop = asyncio.get_running_loop()
        self._config = start.config
        self._on_change = on_change
        self._channel, worker_channel = socket.socketpair()
        with worker_channel:
            try:
                self._process = _spawn_worker(worker_channel.fileno(), start)
            except OSError:
                self._channel.close()
                raise
            channel.send_message(self._channel, start)
        self._channel.setblocking(False)

        self.pid = self._process.pid
        self.counter_index = start.counter_index
        self.start_time = time.monotonic()
        self.url: str | None = None  # set when the worker is ready
        self.is_stopping = False
        self.unanswered_seconds = 0.0  # how long the outstanding `Ping` has had no answer
        self.borrowed_slots: set[int] = set()
        self.exit_task = loop.create_task(self._monitor_process())  # its result is the exit status
        self.request_limit: asyncio.Future[int] = loop.create_future()  # done when the worker reaches it
        self.stop_request: asyncio.Future[None] = loop.create_future()  # done when `stop` is called
        self._is_ping_outstanding = False
        self._startup_error: Exception | None = None
        self._startup_finished = asyncio.Event()
        self._metrics: asyncio.Future[str] | None = None

    @property
    def is_serving(self) -> bool:
        """Whether the worker has started and has not begun to stop. Its event loop may be blocked."""
        return self.url is not None and not self.is_stopping

    async def wait_until_ready(self) -> None:
        """Wait until the worker serves. Raises `StartupError` or `WorkerStartupError` if it fails to start."""
        await self._startup_finished.wait()
        if self.url is None:
            raise self._startup_error or WorkerStartupError(
                f"Error: a worker {await self.wait_for_exit()} during start-up"
            )

    async def wait_for_exit(self) -> str:
        """Wait until the process exits, and return a description of its exit status."""
        status = await asyncio.shield(self.exit_task)
        return f"exited with status {status}" if status >= 0 else f"was terminated by signal {-status}"

    async def stop(self, *, is_retiring: bool = False) -> bool:
        """Shut the worker down gracefully, or kill it after the timeout. Return False if its shutdown failed.

        `is_retiring` means that other workers continue to serve, so its clients can be moved over to them.
        """
        if not self.stop_request.done():
            self.stop_request.set_result(None)
        if self.exit_task.done():
            return True
        if not (is_retiring and self.is_serving and self.send_message(channel.Retire())):
            self._process.terminate()
        self._set_stopping()
        await asyncio.wait([self.exit_task], timeout=self._config.max_shutdown_duration + KILL_MARGIN)
        self.kill()
        # SIGTERM kills a worker only if it was already exiting, after Python removed its signal handlers.
        return await asyncio.shield(self.exit_task) in (0, -signal.SIGTERM) or self.url is None

    def kill(self) -> None:
        """Send SIGKILL, unless the process has exited."""
        self._process.kill()

    def send_message(self, message: channel.ParentMessage, descriptors: Sequence[int] = ()) -> bool:
        """Send `message` without blocking. Return False if the channel is closed or full."""
        try:
            channel.send_message(self._channel, message, descriptors)
        except OSError:
            return False
        return True

    def send_ping(self, interval: float) -> None:
        """Send a `Ping`, or add `interval` to `unanswered_seconds` if the previous one has no answer yet.

        Counting intervals instead of reading the clock excludes time in which the parent itself was suspended.
        """
        if self._is_ping_outstanding:
            self.unanswered_seconds += interval
        else:
            self._is_ping_outstanding = self.send_message(channel.Ping())

    async def fetch_metrics(self) -> str:
        """Return the worker's metrics in Prometheus's text format. Waits indefinitely for a blocked worker."""
        if self._metrics is None:
            if not self.send_message(channel.GetMetrics()):
                return ""
            self._metrics = asyncio.get_running_loop().create_future()
        return await asyncio.shield(self._metrics)

    async def _monitor_process(self) -> int:
        reader, writer = await asyncio.open_unix_connection(sock=self._channel.dup())
        reader_task = asyncio.create_task(self._read_messages(reader))
        with self._channel, ThreadPoolExecutor(max_workers=1) as executor:
            status = await asyncio.get_running_loop().run_in_executor(executor, self._process.wait)
            with suppress(OSError):
                # A process that the worker forked may keep the channel open. Written data remains readable.
                await asyncio.wait([reader_task], timeout=_FINAL_READ_TIMEOUT)
                self._channel.shutdown(socket.SHUT_RD)
            await reader_task
        writer.close()
        self._startup_finished.set()
        self._set_stopping()
        return status

    async def _read_messages(self, reader: asyncio.StreamReader) -> None:
        with suppress(EOFError, ConnectionError):
            while True:
                self._handle_message(await channel.receive_worker_message(reader))

    def _handle_message(self, message: channel.WorkerMessage) -> None:
        match message:
            case channel.Ready(url):
                self.url = url
                self._startup_finished.set()
                self._on_change()
            case channel.StartupFailed(text, is_traceback):
                self._startup_error = WorkerStartupError(text) if is_traceback else StartupError(text)
                self._startup_finished.set()
            case channel.Pong():
                self._is_ping_outstanding = False
                self.unanswered_seconds = 0.0
            case channel.Metrics(text) if self._metrics is not None:
                self._metrics.set_result(text)
                self._metrics = None
            case channel.RequestLimitReached(limit):
                self.request_limit.set_result(limit)
            case channel.Stopping():
                self._set_stopping()

    def _set_stopping(self) -> None:
        self.is_stopping = True
        self._on_change()


def _spawn_worker(channel_descriptor: int, start: channel.StartWorker) -> subprocess.Popen[bytes]:
    descriptors = [channel_descriptor, *start.socket_descriptors]
    if start.counter_descriptor is not None:
        descriptors.append(start.counter_descriptor)
    # The worker inherits the signal mask, so a signal stays pending until it has installed its handlers.
    with block_signals():
        return subprocess.Popen([*_WORKER_COMMAND, str(channel_descriptor)], pass_fds=descriptors)
