"""The entry point of a worker process, and its side of the channel to the parent.

A retiring worker must not fail a request, although HTTP/1.1 has no safe way to close an idle connection: the
client may be sending at that moment. So it stops accepting, answers each further request with
`connection: close`, and closes only the connections that stay idle for `RETIREMENT_DRAIN_TIMEOUT`.
"""

import asyncio
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

from uvactor import ActorSystem
from uvactor.extras import MissingExtra

from .._errors import StartupError
from .._process.config import RETIREMENT_DRAIN_TIMEOUT
from .._process.environment import reload_env_file, replace_address
from .._process.logs import configure_logging
from .._process.runner import run_server
from .._process.signals import ShutdownController
from .._server import Server
from .._transport.listener import Listener
from . import channel
from .accept_balancer import AcceptBalancer, BalancedSocket
lazy from ..metrics._endpoint import create_process_renderer


def main() -> None:
    """Serve as the parent directs. The only command-line argument is the channel's descriptor."""
    with socket.socket(fileno=int(sys.argv[1])) as parent_channel:
        parent_channel.setblocking(True)
        start, _ = channel.receive_parent_message(parent_channel)
        assert isinstance(start, channel.StartWorker)
        sys.exit(_Worker(parent_channel, start).run_until_shutdown())


class _Worker:
    """The state of a worker. A thread reads the channel; all writes to it are made on the main thread."""

    def __init__(self, parent_channel: socket.socket, start: channel.StartWorker) -> None:
        self._channel = parent_channel
        self._config = start.config
        self._balancer: AcceptBalancer | None = None
        if start.counter_descriptor is not None:
            self._balancer = AcceptBalancer(start.counter_descriptor, start.counter_index)
            os.close(start.counter_descriptor)
        self._sockets = [
            BalancedSocket(descriptor, self._balancer) if self._balancer else socket.socket(fileno=descriptor)
            for descriptor in start.socket_descriptors
        ]
        for sock in (parent_channel, *self._sockets):
            sock.set_inheritable(False)  # otherwise a subprocess of the application would keep the port open
        self._borrowed_listeners: dict[int, list[Listener]] = {}  # by slot index
        self._loop: asyncio.AbstractEventLoop | None = None  # set when the worker is ready
        self._server: Server | None = None  # set while it accepts connections
        self._render_metrics: Callable[[], bytes] = bytes
        # A terminal or service manager signals the whole process group, and the parent forwards the signal too.
        # So only the parent acts on a second signal, and on SIGHUP.
        self._shutdown = ShutdownController(
            self._config.max_shutdown_duration, on_forced_exit=lambda number: None, stops_on_hangup=False
        )

    def run_until_shutdown(self) -> int:
        """Start the application, serve it, and return the exit status."""
        # A thread notices the parent's exit also during a slow import and while the loop is blocked.
        threading.Thread(target=self._read_messages, name="uvactor-parent-channel", daemon=True).start()
        try:
            reload_env_file(self._config)
            configure_logging(self._config)
            run_server(
                self._config,
                replace_address(self._config.options, self._sockets),
                self._shutdown,
                self._report_status,
                lambda limit: self._send_message(channel.RequestLimitReached(limit)),
            )
        except Exception as error:
            if self._loop is not None:
                raise
            # The parent prints the error once for all workers.
            is_traceback = not isinstance(error, StartupError | MissingExtra)
            text = traceback.format_exc().rstrip() if is_traceback else str(error)
            self._send_message(channel.StartupFailed(text, is_traceback))
            return 1
        return 0

    @asynccontextmanager
    async def _report_status(self, system: ActorSystem, server: Server) -> AsyncIterator[None]:
        if self._config.metrics_port is not None:
            self._render_metrics = create_process_renderer(system, [server])
        if self._balancer is not None:
            self._balancer.join_rotation()
        self._loop, self._server = asyncio.get_running_loop(), server
        self._send_message(channel.Ready(server.url))
        try:
            yield
        finally:
            self._server = None
            self._send_message(channel.Stopping())
            if self._balancer is not None:
                self._balancer.leave_rotation()
        if self._shutdown.is_retiring:
            await server._drain_connections(RETIREMENT_DRAIN_TIMEOUT)

    def _read_messages(self) -> None:
        """Pass each message to the event loop, and shut down when the parent has exited."""
        with suppress(EOFError, OSError):
            while True:
                message, descriptors = channel.receive_parent_message(self._channel)
                if isinstance(message, channel.Retire):
                    self._shutdown.is_retiring = True
                    self._shutdown.request_shutdown()
                elif self._loop is not None:
                    with suppress(RuntimeError):  # the loop is already closed
                        self._loop.call_soon_threadsafe(partial(self._handle_message, message, descriptors))
        self._shutdown.request_shutdown()
        if self._loop is None:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)  # interrupts an import

    def _handle_message(self, message: channel.ParentMessage, descriptors: list[int]) -> None:
        match message:
            case channel.Ping():
                self._send_message(channel.Pong())
            case channel.GetMetrics():
                self._send_metrics()
            case channel.BorrowSockets(slot_index) if self._server is not None:
                sockets = [socket.socket(fileno=descriptor) for descriptor in descriptors]
                self._borrowed_listeners[slot_index] = [self._server._add_listener(sock) for sock in sockets]
            case channel.ReturnSockets(slot_index) if self._server is not None:
                for listener in self._borrowed_listeners.pop(slot_index, []):
                    self._server._remove_listener(listener)
            case _:
                for descriptor in descriptors:  # lent after shutdown began
                    os.close(descriptor)

    def _send_metrics(self) -> None:
        text = ""
        try:
            text = self._render_metrics().decode()
        finally:
            # The parent sends no other request until it has an answer.
            self._send_message(channel.Metrics(text))

    def _send_message(self, message: channel.WorkerMessage) -> None:
        with suppress(ConnectionError):  # the parent has exited, which `_read_messages` handles
            channel.send_message(self._channel, message)
