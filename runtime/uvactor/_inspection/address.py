"""What the endpoint and the client agree on: the socket's address, who may connect, and the protocol's constants."""

import os
import signal
import socket
import struct
import sys
from typing import Literal
lazy import tempfile

IS_LINUX = sys.platform == "linux"
ACKNOWLEDGEMENT = b"\n"
# Its default action is to ignore it, so it is harmless to a process that has no handler.
THREAD_DUMP_SIGNAL = signal.SIGURG
# The dump goes to an unlinked file, which the client finds in /proc/PID/fd. This directory is writable even in a
# container with a read-only root, and `os.memfd_create` is missing from portable builds of Python.
THREAD_DUMP_PATH_PREFIX = "/dev/shm/uvactor-thread-dump-"
THREAD_NAME = "uvactor-inspect"

_CREDENTIALS = struct.Struct("iII")  # struct ucred: pid, uid, gid


def get_socket_address(pid: int, service: Literal["inspect", "stack"] = "inspect") -> str:
    """Return the address at which process `pid` serves its report, or the stack of its process actor.

    On Linux it is in the abstract namespace, which needs no writable directory and leaves no file after a crash.
    Containers that share a network namespace can have equal process ids, so it includes the PID namespace.
    """
    if IS_LINUX:
        return f"\0uvactor-{service}-{os.stat('/proc/self/ns/pid').st_ino}-{pid}"
    return os.path.join(tempfile.gettempdir(), f"uvactor-{service}-{pid}.sock")


def is_trusted_peer(connection: socket.socket, expected_pid: int | None = None) -> bool:
    """Return whether the peer of `connection` runs as the current user, and is `expected_pid` if that is given.

    An abstract socket has no permissions, so both sides check. Elsewhere the mode of the socket file does this.
    """
    if sys.platform != "linux":
        return True
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(credentials)
    return uid == os.geteuid() and expected_pid in (None, pid)
