"""The private directory that contains one listening socket per export."""

import hashlib
import os
import socket
import stat
import sys
import tempfile
from contextlib import ExitStack, suppress
from typing import Final
from urllib.parse import quote
from uuid import uuid4

_SOCKET_SUFFIX: Final = ".sock"
_MAX_STEM_LENGTH: Final = 64
LISTEN_BACKLOG: Final = 1024


class SocketDirectory:
    """Binds and connects sockets by export name.

    A socket address holds only about 100 bytes, and the directory's path may be longer. Sockets are
    therefore addressed through a short alias of the directory: its descriptor under /proc on Linux, and a
    temporary symbolic link elsewhere.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.path.abspath(path)
        os.makedirs(self._path, mode=0o700, exist_ok=True)
        with ExitStack() as resources:
            self._descriptor = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY)
            resources.callback(os.close, self._descriptor)
            self._restrict_access()
            if sys.platform == "linux":
                self._alias = f"/proc/self/fd/{self._descriptor}"
                # Only here does ECONNREFUSED prove that no process listens; on BSD a full backlog gives it too.
                self._remove_stale_sockets()
            else:
                self._alias = resources.enter_context(tempfile.TemporaryDirectory(dir="/tmp")) + "/d"
                os.symlink(self._path, self._alias)
            self._resources = resources.pop_all()

    def close(self) -> None:
        """Release the directory's descriptor and alias. The directory itself remains."""
        self._resources.close()

    def connect_socket(self, name: str) -> socket.socket:
        """Return a non-blocking socket connected to the export `name`, or raise `OSError` without waiting."""
        return self._connect_file(_get_filename(name))

    def create_listener(self, name: str) -> socket.socket:
        """Return a socket that listens for `name`. Raise `ValueError` if another process listens for it."""
        filename = _get_filename(name)
        if self._has_listener(filename):
            raise ValueError(f"{name!r} is already exported in directory {self._path!r}")
        # The socket gets its final name only when it is private and listening, so it never appears stale.
        temporary_path = f"{self._alias}/{uuid4().hex}.tmp"
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.bind(temporary_path)
            os.chmod(temporary_path, 0o600)
            listener.listen(LISTEN_BACKLOG)
            os.rename(temporary_path, f"{self._alias}/{filename}")
        except BaseException:
            listener.close()
            with suppress(FileNotFoundError):
                os.unlink(temporary_path)
            raise
        return listener

    def remove_socket(self, name: str) -> None:
        """Remove the socket file of the export `name`, if it exists."""
        with suppress(FileNotFoundError):
            os.unlink(_get_filename(name), dir_fd=self._descriptor)

    def _connect_file(self, filename: str) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.setblocking(False)
            connection.connect(f"{self._alias}/{filename}")
        except BaseException:
            connection.close()
            raise
        return connection

    def _has_listener(self, filename: str) -> bool:
        try:
            self._connect_file(filename).close()
        except FileNotFoundError, ConnectionRefusedError:
            return False
        except BlockingIOError:  # the listener's backlog is full
            pass
        return True

    def _restrict_access(self) -> None:
        status = os.fstat(self._descriptor)
        if status.st_uid != os.geteuid():
            raise PermissionError(
                f"socket directory {self._path!r} belongs to uid {status.st_uid}, not to uid {os.geteuid()}"
            )
        if status.st_mode & 0o077:
            # A copied or remounted socket directory is repaired. One that serves another purpose is not.
            if status.st_mode & stat.S_ISVTX or any(
                not filename.endswith((_SOCKET_SUFFIX, ".tmp")) for filename in os.listdir(self._descriptor)
            ):
                raise PermissionError(
                    f"socket directory {self._path!r} has mode {stat.S_IMODE(status.st_mode):04o} and other "
                    "uses; pass a dedicated directory, or set its mode to 0700"
                )
            os.fchmod(self._descriptor, 0o700)

    def _remove_stale_sockets(self) -> None:
        """Remove the sockets of processes that were killed."""
        for filename in os.listdir(self._descriptor):
            path = f"{self._alias}/{filename}"
            with suppress(OSError):  # another process may be removing the same files
                is_socket = filename.endswith(_SOCKET_SUFFIX) and stat.S_ISSOCK(os.lstat(path).st_mode)
                if is_socket and not self._has_listener(filename):
                    os.unlink(path)


def _get_filename(name: str) -> str:
    stem = quote(name, safe="")
    if len(stem) > _MAX_STEM_LENGTH:
        stem = "@" + hashlib.sha256(name.encode()).hexdigest()[:40]  # `quote` never produces "@"
    return stem + _SOCKET_SUFFIX
