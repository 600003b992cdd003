"""The parent's handle on the child process of one actor instance."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable

from .channel import Frame, FrameReader, FrameWriter

# A new interpreter, because `fork` is unsafe in a process with threads or a running event loop.
_BOOTSTRAP_CODE = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    f"from {__spec__.parent}.child_main import run_child; run_child(*map(int, sys.argv[1:4]))"
)
_SOCKET_BUFFER_SIZE = 1024 * 1024  # Fewer context switches for a large message. The kernel may cap it.

_liveness_writers: set[int] = set()


class ChildProcess:
    """A child process and the three connections to it.

    - A socket carries the frames.
    - The token pipe holds one byte for each call that the child may still start. A read from a pipe is
      atomic, so each token goes either to the child or, in `revoke_tokens`, back to the parent. That
      stays true if the child is killed, which no lock in shared memory would survive.
    - The liveness pipe is never written to. It closes when the parent exits, which kills the child.

    `on_exit` is called with the return code after the last frame, once the child has been reaped.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        on_frame: Callable[[Frame], None],
        on_exit: Callable[[int], None],
    ) -> None:
        self._loop = loop
        self._on_exit = on_exit
        self._kill_timer: asyncio.TimerHandle | None = None
        self.was_killed = False
        with contextlib.ExitStack() as resources, contextlib.ExitStack() as child_ends:
            self._socket, child_socket = socket.socketpair()
            resources.enter_context(self._socket)
            child_ends.enter_context(child_socket)
            for sock in (self._socket, child_socket):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_SIZE)
            self._socket.setblocking(False)
            self._token_reader, self._token_writer = _open_pipe(resources, resources)
            os.set_blocking(self._token_reader, False)
            liveness_reader, liveness_writer = _open_pipe(child_ends, resources)
            _liveness_writers.add(liveness_writer)
            resources.callback(_liveness_writers.discard, liveness_writer)
            self._process = _start_interpreter([child_socket.fileno(), self._token_reader, liveness_reader])
            resources.callback(self._reap_process)
            threading.Thread(target=self._wait_for_exit, name=f"uvactor-wait-{self.pid}", daemon=True).start()
            self._resources = resources.pop_all()
        self._writer = FrameWriter(self._socket)
        self._reader = FrameReader(self._socket, on_frame)
        loop.add_reader(self._socket.fileno(), self._read_frames)

    @property
    def pid(self) -> int:
        return self._process.pid

    def send_frame(self, frame: Frame) -> None:
        if not self._writer.write_frame(frame):
            self._loop.add_writer(self._socket.fileno(), self._flush_frames)

    def grant_tokens(self, token_count: int) -> None:
        os.write(self._token_writer, bytes(token_count))

    def revoke_tokens(self, max_count: int) -> int:
        """Take back the tokens that the child has not taken, and return their number."""
        try:
            return len(os.read(self._token_reader, max_count))
        except BlockingIOError:
            return 0

    def schedule_kill(self, delay: float) -> None:
        """Send SIGKILL after `delay` seconds, unless a kill is already scheduled."""
        if self._kill_timer is None:
            self._kill_timer = self._loop.call_later(delay, self._kill_process_group)

    def schedule_kill_if_unresponsive(self, delay: float) -> None:
        """Send SIGKILL after `delay` seconds if the child has not started its call by then."""

        def check_token() -> None:
            self._kill_timer = None
            if self.revoke_tokens(1):
                self._kill_process_group()

        self.cancel_kill()
        self._kill_timer = self._loop.call_later(delay, check_token)

    def cancel_kill(self) -> None:
        if self._kill_timer is not None:
            self._kill_timer.cancel()
            self._kill_timer = None

    def _kill_process_group(self) -> None:
        self.was_killed = True
        self._send_sigkill()

    def _send_sigkill(self) -> None:
        # macOS raises PermissionError for a group that has only zombies.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def _reap_process(self) -> None:
        """Kill the subprocesses that the actor left running, then release the child's process id."""
        if self._process.returncode is None:
            self._send_sigkill()
            self._process.wait()

    def _flush_frames(self) -> None:
        if self._writer.flush():
            self._loop.remove_writer(self._socket.fileno())

    def _read_frames(self) -> None:
        self._reader.read_chunk()
        if self._reader.at_eof:
            self._loop.remove_reader(self._socket.fileno())

    def _wait_for_exit(self) -> None:
        """Block until the child exits. End of file is no substitute: a grandchild may hold the socket."""
        # WNOWAIT leaves a zombie, so the process id can't be reused while the loop may still signal it.
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        try:
            self._loop.call_soon_threadsafe(self._handle_exit)
        except RuntimeError:  # The loop was closed while the system was running.
            self._resources.close()

    def _handle_exit(self) -> None:
        with self._resources:
            self._reap_process()
            while self._reader.read_chunk():
                pass
            self.cancel_kill()
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._on_exit(self._process.wait())


def _release_liveness_pipes() -> None:
    """Keep a process that the application forked from holding the pipes open after the parent's death."""
    while _liveness_writers:
        # The descriptor is replaced and not closed, since the inherited `ChildProcess` may still close it.
        with open(os.devnull, "wb") as null_device:
            os.dup2(null_device.fileno(), _liveness_writers.pop(), inheritable=False)


os.register_at_fork(after_in_child=_release_liveness_pipes)


def _open_pipe(reader_owner: contextlib.ExitStack, writer_owner: contextlib.ExitStack) -> tuple[int, int]:
    reader, writer = os.pipe()
    reader_owner.callback(os.close, reader)
    writer_owner.callback(os.close, writer)
    return reader, writer


def _start_interpreter(descriptors: list[int]) -> subprocess.Popen[bytes]:
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return subprocess.Popen(
        [sys.executable, *flags, "-c", _BOOTSTRAP_CODE, *map(str, descriptors), *map(str, sys.path)],
        stdin=subprocess.DEVNULL,
        pass_fds=descriptors,
        start_new_session=True,  # Ctrl-C reaches only the parent, which then terminates its actors in order.
    )
