"""What a process inherits: standard streams, environment variables and listening sockets."""

import io
import os
import socket
import sys
from collections.abc import Iterable
from typing import Any

lazy import dotenv
lazy from dotenv.parser import parse_stream

from uvactor.extras import require

from .._errors import StartupError
from .config import Config

_FIRST_SYSTEMD_DESCRIPTOR = 3  # SD_LISTEN_FDS_START in sd_listen_fds(3)


def open_standard_streams() -> None:
    """Open /dev/null on each of the descriptors 0, 1 and 2 that is closed.

    Otherwise a socket would get that number: `print` would write to a client, and libuv aborts the process
    when it closes such a descriptor.
    """
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            # `open` returns the lowest free descriptor, which is this one.
            setattr(sys, name, open(os.devnull, "w" if descriptor else "r"))  # noqa: SIM115
            os.set_inheritable(descriptor, True)


def load_env_file(path: str) -> tuple[str, ...]:
    """Add the variables in the file at `path` to the environment, and return the names of those added.

    A variable that is already set keeps its value. Raises `StartupError` if the file is unreadable or invalid.
    """
    require("dotenv", "dotenv")
    previous_names = set(os.environ)
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read()
        _check_env_syntax(path, text)
        dotenv.load_dotenv(stream=io.StringIO(text))
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read --env-file {path!r} as UTF-8 text: {error}") from error
    return tuple(os.environ.keys() - previous_names)


def _check_env_syntax(path: str, text: str) -> None:
    """Raise `StartupError` for a statement in `text` that `load_dotenv` would skip.

    The message omits the statement, because it may contain a secret.
    """
    for binding in parse_stream(io.StringIO(text)):
        if binding.error:
            statement, line_number = binding.original  # includes the blank lines that precede the statement
            line_number += statement.removesuffix(statement.lstrip()).count("\n")
            raise StartupError(
                f"invalid --env-file {path!r}: line {line_number} is not NAME=VALUE with balanced quotes"
            )


def reload_env_file(config: Config) -> None:
    """Replace the variables that a worker inherited from `config.env_file` with the file's current contents."""
    if config.env_file is not None and os.path.isfile(config.env_file):  # a pipe can be read only once
        for name in config.env_file_variables:
            os.environ.pop(name, None)
        load_env_file(config.env_file)


def add_app_dir_to_path(config: Config) -> None:
    """Make the modules in `config.app_dir` importable. Symbolic links are resolved only at import."""
    directory = os.path.abspath(config.app_dir)
    if sys.path[:1] != [directory]:
        sys.path.insert(0, directory)


def get_systemd_descriptors() -> tuple[int, ...]:
    """Return the descriptors that systemd's socket activation passed to this process, if any.

    Removes the `LISTEN_*` variables, so that the application and its subprocesses do not use the sockets too.
    """
    if os.environ.get("LISTEN_PID") != str(os.getpid()):
        return ()
    count = os.environ.get("LISTEN_FDS", "0")
    if not count.isdecimal() or int(count) > os.sysconf("SC_OPEN_MAX"):
        raise ValueError(f"LISTEN_FDS must be a number of descriptors, not {count!r}")
    for name in ("LISTEN_PID", "LISTEN_PIDFDID", "LISTEN_FDS", "LISTEN_FDNAMES"):
        os.environ.pop(name, None)
    return tuple(range(_FIRST_SYSTEMD_DESCRIPTOR, _FIRST_SYSTEMD_DESCRIPTOR + int(count)))


def create_server_options(config: Config) -> dict[str, Any]:
    """Return `config.options`, with the inherited sockets in place of the address if there are any.

    Call it before the process opens other descriptors, which could get the number of a missing one.
    """
    sockets = [_adopt_socket(descriptor) for descriptor in config.descriptors]
    return replace_address(config.options, sockets) if sockets else config.options


def replace_address(options: dict[str, Any], sockets: Iterable[socket.socket]) -> dict[str, Any]:
    """Return a copy of the server `options` that listens on the bound `sockets`."""
    return {**options, "uds": None, "sock": list(sockets)}


def _adopt_socket(descriptor: int) -> socket.socket:
    """Take ownership of an inherited descriptor. Raises `StartupError` unless it is a bound stream socket."""
    try:
        sock = socket.socket(fileno=descriptor)
    except OSError as error:
        raise StartupError(f"cannot listen on descriptor {descriptor}: {error.strerror}") from error
    address = sock.getsockname()
    if sock.type != socket.SOCK_STREAM or not (address[1] if isinstance(address, tuple) else address):
        sock.detach()
        raise StartupError(f"cannot listen on descriptor {descriptor}: it is not a bound stream socket")
    if descriptor < _FIRST_SYSTEMD_DESCRIPTOR:
        # inetd passes the socket as standard input, a descriptor that libuv refuses to close.
        original, sock = sock, sock.dup()
        with open(os.devnull, "r+b") as null:
            os.dup2(null.fileno(), original.detach())
    sock.set_inheritable(False)
    return sock
