"""The inspected side: the registry of open systems, and the thread that answers clients while there are any."""

import asyncio
import faulthandler
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING
lazy import json

from . import address
lazy from .collector import create_encoded_report

if TYPE_CHECKING:
    from .._core.execution.stacks import StackFrame
    from .._snapshot import Snapshot
    from .._system import ActorSystem

log = logging.getLogger("uvactor")

_CLIENT_TIMEOUT = 10.0
_JOIN_TIMEOUT = 1.0
_ACCEPT_RETRY_DELAY = 0.5
_MAX_REQUEST_SIZE = 32


@dataclass(frozen=True)
class OpenSystem:
    """Where a system runs, and a function that takes its snapshot from any thread."""

    loop: asyncio.AbstractEventLoop
    thread_id: int
    capture_snapshot: Callable[[], Snapshot]


class _Endpoint:
    """The listening socket and its thread. The constructor raises `OSError` or `RuntimeError` if either fails."""

    def __init__(self, socket_address: str, answer_client: Callable[[socket.socket], None]) -> None:
        self._is_closed = False
        self._address = socket_address
        self._answer_client = answer_client
        with ExitStack() as stack:
            self._listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            self._remove_socket_file()  # left by a crashed process with the same id
            self._listener.bind(self._address)
            if not address.IS_LINUX:
                os.chmod(self._address, 0o600)
            self._listener.listen()
            self._thread = threading.Thread(target=self._serve_clients, name=address.THREAD_NAME, daemon=True)
            self._thread.start()
            self.resources = stack.pop_all()

    def close(self) -> None:
        """Close the socket and wait for the thread to exit."""
        self._is_closed = True
        if address.IS_LINUX:
            # This interrupts `accept` and keeps the descriptor, whose number the thread may be about to use.
            self._listener.shutdown(socket.SHUT_RDWR)
        else:
            self._listener.close()
        self._thread.join(_JOIN_TIMEOUT)
        self.resources.close()
        self._remove_socket_file()

    def _remove_socket_file(self) -> None:
        if not address.IS_LINUX:
            with suppress(FileNotFoundError):
                os.unlink(self._address)

    def _serve_clients(self) -> None:
        # A signal delivered to this thread would not interrupt a blocking call on the main thread.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while not self._is_closed:
            try:
                connection, _ = self._listener.accept()
            except TimeoutError:
                continue  # the application called `socket.setdefaulttimeout`
            except OSError:
                if not self._is_closed:
                    time.sleep(_ACCEPT_RETRY_DELAY)  # the process is out of descriptors
                continue
            with connection:
                try:
                    if address.is_trusted_peer(connection):
                        connection.settimeout(_CLIENT_TIMEOUT)
                        self._answer_client(connection)
                except Exception:
                    log.debug("failed to answer an inspection request", exc_info=True)


def _send_report(connection: socket.socket) -> None:
    connection.sendall(address.ACKNOWLEDGEMENT)
    with connection.makefile("rb") as reader:
        max_actors = int(reader.readline(_MAX_REQUEST_SIZE))
    connection.sendall(create_encoded_report(list(_open_systems.values()), max_actors))


@contextmanager
def open_stack_endpoint(get_stack: Callable[[], tuple[StackFrame, ...]]) -> Iterator[None]:
    """In the child of a process actor, send the result of `get_stack` as JSON to each client."""

    def send_stack(connection: socket.socket) -> None:
        connection.sendall(json.dumps([asdict(frame) for frame in get_stack()]).encode())

    with ExitStack() as stack:
        with suppress(OSError, RuntimeError):  # the actor works without it
            stack.callback(_Endpoint(address.get_socket_address(os.getpid(), "stack"), send_stack).close)
        yield


def _register_thread_dump(stack: ExitStack) -> None:
    """Make `THREAD_DUMP_SIGNAL` write all stacks to an anonymous file, unless the application handles the signal."""

    def is_signal_unused() -> bool:
        return signal.getsignal(address.THREAD_DUMP_SIGNAL) == signal.SIG_DFL  # `faulthandler` does not count

    def unregister_handler() -> None:
        # The check preserves a handler that the application has installed since.
        if is_signal_unused():
            faulthandler.unregister(address.THREAD_DUMP_SIGNAL)

    if is_signal_unused():
        path = address.THREAD_DUMP_PATH_PREFIX + os.urandom(8).hex()
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        stack.callback(os.close, descriptor)
        os.unlink(path)
        faulthandler.register(address.THREAD_DUMP_SIGNAL, descriptor, all_threads=True)
        stack.callback(unregister_handler)


_lock = threading.Lock()  # systems on different threads open and close concurrently
_open_systems: dict[ActorSystem, OpenSystem] = {}
_endpoint: _Endpoint | None = None


def register_system(system: ActorSystem, capture_snapshot: Callable[[], Snapshot]) -> None:
    """Record that `system` is open on the running loop, and open the endpoint if it is the first system."""
    global _endpoint
    with _lock:
        _open_systems[system] = OpenSystem(
            asyncio.get_running_loop(), threading.get_ident(), capture_snapshot
        )
        if _endpoint is None:
            try:
                _endpoint = _Endpoint(address.get_socket_address(os.getpid()), _send_report)
                if address.IS_LINUX:
                    with suppress(OSError):  # the endpoint is useful without it
                        _register_thread_dump(_endpoint.resources)
            except (OSError, RuntimeError) as error:
                log.debug("`uvactor inspect` is unavailable for this process: %r", error)


def unregister_system(system: ActorSystem) -> None:
    """Record that `system` has closed, and close the endpoint if it was the last system."""
    global _endpoint
    with _lock:
        _open_systems.pop(system, None)
        if _endpoint is not None and not _open_systems:
            endpoint, _endpoint = _endpoint, None
            endpoint.close()


def get_open_systems() -> list[ActorSystem]:
    """Return the systems that are open on the running event loop, oldest first."""
    loop = asyncio.get_running_loop()
    return [system for system, entry in list(_open_systems.items()) if entry.loop is loop]


def _reset_after_fork() -> None:
    """Release the parent's endpoint in a forked child, which inherits its descriptors but not its thread."""
    global _lock, _endpoint
    if _endpoint is not None:
        _endpoint.resources.close()
    _lock, _endpoint = threading.Lock(), None
    _open_systems.clear()


os.register_at_fork(after_in_child=_reset_after_fork)
