"""Binding the sockets of a server, and socket-level operations that transports lack."""

import errno
import fcntl
import os
import resource
import socket
import stat
import struct
import sys
import termios
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from .._errors import StartupError
from .._options import Options

Address = tuple[str, int]

# macOS reports no hard limit on descriptors, but rejects a soft limit above this.
_MACOS_OPEN_MAX = 10240
if sys.platform == "darwin":
    _TCP_KEEPIDLE = socket.TCP_KEEPALIVE
else:
    _TCP_KEEPIDLE = socket.TCP_KEEPIDLE
# An unreachable peer is detected after two minutes. The kernel's defaults take over two hours.
_KEEPALIVE_OPTIONS = {_TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 6}
# Lets a proxy that runs as another user connect. The mode of the directory controls access.
_DEFAULT_UNIX_SOCKET_MODE = 0o666


@contextmanager
def bind(options: Options) -> Iterator[list[socket.socket]]:
    """Bind the address in `options` and yield its sockets, which are not listening yet.

    On exit, close them and remove a Unix socket's file. Raises `StartupError` if binding fails.
    """
    with ExitStack() as stack:
        try:
            if isinstance(options.sock, socket.socket):
                sockets = [stack.enter_context(options.sock)]
            elif options.sock is not None:
                sockets = [stack.enter_context(sock) for sock in options.sock]
            elif options.uds is not None:
                sockets = [_bind_unix(os.fspath(options.uds), stack)]
            else:
                sockets = _bind_tcp(options, stack)
        except (OSError, UnicodeError) as error:
            raise create_listen_error(options, error) from error
        yield sockets


def create_listen_error(options: Options, error: Exception) -> StartupError:
    address = options.sock or options.uds or format_address(options.host, options.port)
    return StartupError(f"cannot listen on {address}: {getattr(error, 'strerror', None) or error}")


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def raise_descriptor_limit() -> None:
    """Raise the soft limit on open files, often 1024, to the hard limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    target_limit = _MACOS_OPEN_MAX if hard == resource.RLIM_INFINITY else hard
    if soft != resource.RLIM_INFINITY and soft < target_limit:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (target_limit, hard))


def get_send_queue_size(sock: socket.socket) -> int:
    """Return the number of unacknowledged bytes in the kernel's send queue, or 0 if it is unavailable."""
    try:
        return int.from_bytes(fcntl.ioctl(sock.fileno(), termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    except OSError, ValueError:
        return 0


def configure_listening_socket(sock: socket.socket) -> None:
    """Set the options that accepted TCP sockets inherit. Without keep-alive, an unreachable peer leaks."""
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        for option, value in _KEEPALIVE_OPTIONS.items():
            sock.setsockopt(socket.IPPROTO_TCP, option, value)


def set_reset_on_close(sock: socket.socket, is_enabled: bool) -> None:
    """Set whether closing `sock` sends RST instead of FIN."""
    with suppress(OSError):  # the transport has already closed the socket
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", is_enabled, 0))


def shut_down_socket(sock: socket.socket, how: int) -> None:
    with suppress(OSError):  # the peer has already disconnected
        sock.shutdown(how)


def _bind_tcp(options: Options, stack: ExitStack) -> list[socket.socket]:
    addresses = socket.getaddrinfo(options.host or None, 0, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    sockets: list[socket.socket] = []
    port = options.port
    last_error = OSError("the host name has no address")
    for family, kind, protocol, _, address in dict.fromkeys(addresses):
        try:
            sock = stack.enter_context(socket.socket(family, kind, protocol))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            if options.reuse_port:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
            if family == socket.AF_INET6:
                sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, True)
            sock.bind((address[0], port, *address[2:]))
        except OSError as error:
            # "localhost" resolves to ::1 even if IPv6 is disabled.
            if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                raise
            last_error = error
        else:
            port = sock.getsockname()[1]
            sockets.append(sock)
    if not sockets:
        raise last_error
    return sockets


def _bind_unix(path: str, stack: ExitStack) -> socket.socket:
    """Bind `path`. If this replaces a stale socket file, keep that file's mode, group and owner."""
    replaced = os.stat(path) if _is_stale_socket(path) else None
    if replaced is not None:
        os.unlink(path)
    sock = stack.enter_context(socket.socket(socket.AF_UNIX))
    sock.bind(path)
    stack.callback(_remove_socket_file, path, os.stat(path))
    mode = _DEFAULT_UNIX_SOCKET_MODE
    if replaced is not None:
        mode = stat.S_IMODE(replaced.st_mode)
        try:
            os.chown(path, replaced.st_uid if os.geteuid() == 0 else -1, replaced.st_gid)
        except PermissionError:
            mode &= ~stat.S_IRWXG  # those permissions were granted to another group
    os.chmod(path, mode)
    return sock


def _is_stale_socket(path: str) -> bool:
    """Return True if `path` is a socket file on which no process listens."""
    if not os.path.exists(path) or not stat.S_ISSOCK(os.stat(path).st_mode):
        return False
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(path) == errno.ECONNREFUSED


def _remove_socket_file(path: str, bound_status: os.stat_result) -> None:
    with suppress(FileNotFoundError):
        status = os.stat(path)
        # A new server may have bound the path during the graceful shutdown of this one.
        if (status.st_ino, status.st_mtime_ns) == (bound_status.st_ino, bound_status.st_mtime_ns):
            os.unlink(path)
