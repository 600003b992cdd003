"""The options of a server: names, defaults, help texts and validation."""

# ruff: noqa: RUF009 (_define_option returns a dataclass field)

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from ssl import SSLContext
from typing import Literal, TypedDict

from ._http.proxy_headers import TrustedProxies
from ._http.response_headers import encode_extra_headers

KIB = 1024
MIB = 1024 * KIB


def _define_option[T](default: T, help: str) -> T:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True, kw_only=True)
class Options:
    """The validated keyword arguments of `listen` and `serve`. Sizes are in bytes and times in seconds.

    Each field's `metadata["help"]` describes it. An invalid value raises `ValueError`.
    """

    host: str = _define_option(
        "127.0.0.1", "Address or host name to bind; all addresses of a name are bound."
    )
    port: int = _define_option(8000, "Port to bind; 0 selects a free port.")
    uds: str | os.PathLike[str] | None = _define_option(None, "Unix socket to bind instead of host and port.")
    sock: socket.socket | Sequence[socket.socket] | None = _define_option(
        None, "Bound socket, or sockets, to listen on instead; closed at shutdown."
    )
    reuse_port: bool = _define_option(False, "Let other processes bind the same port (SO_REUSEPORT).")
    ssl: SSLContext | None = _define_option(None, "Server context for TLS.")
    backlog: int = _define_option(4096, "Maximum length of the accept queue.")
    limit_concurrency: int | None = _define_option(
        None, "Maximum number of connections, or of running ASGI calls; above it, 503 (TCP: closed)."
    )

    limit_output: int = _define_option(
        16 * MIB, "Maximum unsent output that other actors may queue for a peer."
    )
    limit_line: int = _define_option(64 * KIB, "Maximum line length of a LineConnection.")
    limit_request_line: int = _define_option(16 * KIB, "Maximum request line length; above it, 414.")
    limit_request_head: int = _define_option(
        64 * KIB, "Maximum size of a request head or trailers; above it, 431."
    )
    limit_request_fields: int = _define_option(200, "Maximum number of headers or trailers; above it, 431.")
    limit_request_body: int = _define_option(
        64 * MIB, "Maximum body size for body() and json(); above it, 413."
    )

    timeout_head: float = _define_option(60.0, "Timeout for a request head (408) or a TLS handshake.")
    timeout_body: float = _define_option(60.0, "Timeout between two reads of a request body (408).")
    timeout_unread_body: float = _define_option(
        600.0, "Timeout for an upload that is blocked because the application does not read it (503)."
    )
    timeout_write: float = _define_option(60.0, "Timeout for a peer that reads none of its pending output.")
    timeout_keep_alive: float = _define_option(75.0, "Timeout for an idle HTTP connection.")
    timeout_graceful_shutdown: float = _define_option(
        30.0, "Timeout for graceful shutdown; remaining handlers are then cancelled."
    )

    root_path: str = _define_option("", "ASGI root_path: the prefix that a proxy strips from each path.")
    proxy_headers: bool = _define_option(
        True, "Use X-Forwarded-For and X-Forwarded-Proto from trusted proxies."
    )
    forwarded_allow_ips: str | Sequence[str] = _define_option(
        "127.0.0.1,::1", "Trusted proxies: addresses and networks separated by commas, or *."
    )
    headers: Sequence[tuple[str, str]] = _define_option((), "Headers to add to every HTTP response.")
    http2: bool = _define_option(False, "Also serve HTTP/2: by ALPN under TLS, by prior knowledge without.")
    access_log: bool = _define_option(False, "Log each response to the uvactor.access logger.")
    lifespan: Literal["auto", "on", "off"] = _define_option(
        "auto", "ASGI lifespan: auto uses it if the application supports it, on requires it, off skips it."
    )

    ws_max_size: int = _define_option(16 * MIB, "Maximum WebSocket message size; above it, close code 1009.")
    ws_ping_interval: float | None = _define_option(
        20.0, "Interval between WebSocket pings; 0 disables them."
    )
    ws_ping_timeout: float | None = _define_option(20.0, "Timeout for a WebSocket pong; 0 disables it.")
    ws_per_message_deflate: bool = _define_option(
        True, "Compress WebSocket messages if the client supports it."
    )

    def __post_init__(self) -> None:
        for option in fields(self):
            name, value = option.name, getattr(self, option.name)
            if value is None and option.default is None:
                continue
            if name.startswith("limit_") or name in ("backlog", "ws_max_size"):
                self._check_option(name, type(value) is int and value > 0, "a positive integer")
            elif name.startswith("ws_ping_") or name == "timeout_graceful_shutdown":
                is_disabled = value is None and name.startswith("ws_ping_")
                is_valid = is_disabled or (type(value) in (int, float) and value >= 0)
                self._check_option(name, is_valid, "0 or more seconds")
            elif name.startswith("timeout_"):
                self._check_option(name, type(value) in (int, float) and value > 0, "more than 0 seconds")
            elif isinstance(option.default, bool):
                self._check_option(name, isinstance(value, bool), "True or False")
        self._check_address()
        self._check_option("backlog", self.backlog < 2**31, "under 2147483648")
        self._check_option("ssl", self.ssl is None or isinstance(self.ssl, SSLContext), "an ssl.SSLContext")
        self._check_option("lifespan", self.lifespan in ("auto", "on", "off"), "auto, on or off")
        is_absolute_path = isinstance(self.root_path, str) and self.root_path[:1] in ("", "/")
        self._check_option("root_path", is_absolute_path, "a path such as /api")
        object.__setattr__(self, "root_path", self.root_path.rstrip("/"))
        TrustedProxies(self.forwarded_allow_ips)
        encode_extra_headers(self.headers)

    def _check_address(self) -> None:
        self._check_option("host", isinstance(self.host, str), "an address or a host name")
        self._check_option("port", type(self.port) is int and 0 <= self.port <= 65535, "from 0 to 65535")
        is_path = isinstance(self.uds, str | os.PathLike) and self.uds != ""
        self._check_option("uds", self.uds is None or is_path, "a path")
        sockets = self.sock if isinstance(self.sock, Sequence) and self.sock else [self.sock]
        are_sockets = all(isinstance(sock, socket.socket) for sock in sockets)
        self._check_option("sock", self.sock is None or are_sockets, "a socket or a list of sockets")
        if self.uds is not None and self.sock is not None:
            raise ValueError("pass uds or sock, not both")

    def _check_option(self, name: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise ValueError(f"{name} must be {expected}, not {getattr(self, name)!r}")


class ServerOptions(TypedDict, total=False):
    """The fields of `Options` as keyword arguments, for type checkers. A test keeps the two identical."""

    host: str
    port: int
    uds: str | os.PathLike[str] | None
    sock: socket.socket | Sequence[socket.socket] | None
    reuse_port: bool
    ssl: SSLContext | None
    backlog: int
    limit_concurrency: int | None
    limit_output: int
    limit_line: int
    limit_request_line: int
    limit_request_head: int
    limit_request_fields: int
    limit_request_body: int
    timeout_head: float
    timeout_body: float
    timeout_unread_body: float
    timeout_write: float
    timeout_keep_alive: float
    timeout_graceful_shutdown: float
    root_path: str
    proxy_headers: bool
    forwarded_allow_ips: str | Sequence[str]
    headers: Sequence[tuple[str, str]]
    http2: bool
    access_log: bool
    lifespan: Literal["auto", "on", "off"]
    ws_max_size: int
    ws_ping_interval: float | None
    ws_ping_timeout: float | None
    ws_per_message_deflate: bool
