"""Output capture and process-group cleanup, for commands and MCP servers."""

import asyncio
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_READ_SIZE = 2**20


@contextmanager
def read_pipe(descriptor: int, on_data: Callable[[bytes], object]) -> Iterator[None]:
    """Pass everything that arrives on a pipe to `on_data` during the block, so its writer never blocks."""
    loop = asyncio.get_running_loop()

    def read_chunk() -> None:
        with suppress(BlockingIOError):
            if chunk := os.read(descriptor, _READ_SIZE):
                on_data(chunk)
            else:
                loop.remove_reader(descriptor)

    os.set_blocking(descriptor, False)
    loop.add_reader(descriptor, read_chunk)
    try:
        yield
    finally:
        # One read empties the pipe's buffer. Waiting for EOF would hang if a daemon inherited the pipe.
        read_chunk()
        loop.remove_reader(descriptor)


def call_on_exit(pid: int, callback: Callable[[], object]) -> None:
    """Call `callback` on the running loop once the child process `pid` has exited. The child is not reaped."""
    loop = asyncio.get_running_loop()

    def wait_for_exit() -> None:
        with suppress(ChildProcessError):  # The loop has already reaped it.
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        with suppress(RuntimeError):  # The loop is closed.
            loop.call_soon_threadsafe(callback)

    threading.Thread(target=wait_for_exit, name=f"uvactor-wait-{pid}", daemon=True).start()


@contextmanager
def supervise_process_group(group_id: int) -> Iterator[None]:
    """Kill a process group when the block exits, or when this process dies, even by SIGKILL.

    A watchdog process covers the second case: its standard input reaches EOF when this process dies.
    """
    try:
        with subprocess.Popen(
            ["/bin/sh", "-c", f"read _; kill -s KILL -- -{group_id}"],
            env={},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        ) as watchdog:
            try:
                yield
            finally:
                watchdog.kill()
    finally:
        with suppress(ProcessLookupError, PermissionError):  # macOS raises PermissionError for zombies.
            os.killpg(group_id, signal.SIGKILL)
