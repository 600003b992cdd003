"""Describes the load: the server's address, and the messages that each connection sends."""

import re
import ssl
import string
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from random import randrange
from urllib.parse import quote

from .._errors import BenchError

_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_RANDOM_PLACEHOLDER = re.compile(rb"\{random:([^{}]{0,40})\}")
# RFC 9113, section 8.2.2.
_HTTP1_ONLY_HEADERS = {b"connection", b"keep-alive", b"proxy-connection", b"upgrade"}


@dataclass(frozen=True)
class Endpoint:
    """A server's address. With `tls`, its certificate is verified against `ca_file` or the system's CAs."""

    host: str
    port: int
    tls: bool = False
    ca_file: Path | None = None

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def create_tls_context(self, alpn_protocol: str) -> ssl.SSLContext | None:
        """Return a verifying client context, or None without `tls`."""
        if not self.tls:
            return None
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
        except OSError as error:
            raise BenchError(f"can't load CA certificates from {self.ca_file}: {error.strerror}") from None
        context.set_alpn_protocols([alpn_protocol])
        return context


class Template:
    """Bytes in which each `{random:N}` is replaced by an integer from 0 to N - 1."""

    def __init__(self, text: bytes) -> None:
        parts = _RANDOM_PLACEHOLDER.split(text)
        for bound in parts[1::2]:
            if not bound.isdigit() or not int(bound):
                raise BenchError(f"N in {{random:N}} must be a positive integer, not {repr(bound)[1:]}")
        self._text = text
        self._format = b"%d".join(literal.replace(b"%", b"%%") for literal in parts[::2])
        self._bounds = [int(bound) for bound in parts[1::2]]
        self.is_constant = not self._bounds

    def render(self) -> bytes:
        return self._text if self.is_constant else self._format % tuple(map(randrange, self._bounds))


@dataclass(frozen=True)
class Echo:
    """TCP messages of `size` bytes, which the server must return unchanged.

    With `stream_seconds`, a client writes for that long without waiting for the echo, then reconnects.
    """

    size: int = 1024
    stream_seconds: float = 0.0

    def __str__(self) -> str:
        return f"{self.size:,} B"


@dataclass(frozen=True)
class WebSocketEcho:
    """Binary WebSocket messages of `size` bytes, which the server must return unchanged.

    With `broadcast`, one connection sends each message and every connection must receive it.
    """

    path: str = "/"
    size: int = 1024
    headers: tuple[str, ...] = ()
    broadcast: bool = False

    def __post_init__(self) -> None:
        _validate_request_head(self.path, self.headers)

    def __str__(self) -> str:
        return f"WebSocket {self.path.partition('?')[0]}, {self.size:,} B"


@dataclass(frozen=True)
class Http:
    """An HTTP request. A valid reply has a status below 400 and, if it is given, `expected_body`.

    `pipeline` requests are sent together: in one write, or with `http2` as concurrent streams. With
    `reconnect`, each request uses a new connection. With `probe_count`, only that many clients reconnect, and
    latency is recorded only for them; the others keep the server saturated.
    """

    path: str = "/"
    method: str = "GET"
    headers: tuple[str, ...] = ()
    body: bytes = b""
    expected_body: bytes | None = None
    pipeline: int = 1
    reconnect: bool = False
    http2: bool = False
    probe_count: int = 0

    def __post_init__(self) -> None:
        _validate_request_head(self.path, self.headers)
        if not _TOKEN.fullmatch(self.method):
            raise BenchError(f"{self.method!r} is not an HTTP method")
        if self.pipeline > 1 and (self.reconnect or self.method == "HEAD"):
            raise BenchError("--pipeline can't be combined with --reconnect or --method HEAD")
        Template(self.body)  # validates the placeholders

    def __str__(self) -> str:
        return f"{self.method} {self.path.partition('?')[0]}"  # the query may contain a secret

    def create_http1_encoder(self, authority: str) -> Callable[[], bytes]:
        """Return a function that encodes one batch of `pipeline` HTTP/1.1 requests."""
        lines = [" HTTP/1.1"]
        if not any(header.lower().startswith("host:") for header in self.headers):
            lines.append(f"Host: {authority}")
        lines += [*self.headers, *["Connection: close"] * self.reconnect, ""]
        method, head = f"{self.method} ".encode(), "\r\n".join(lines).encode(errors="surrogateescape")
        target, body = Template(encode_target(self.path)), Template(self.body)
        has_length = self._has_content_length()

        def encode_request() -> bytes:
            content = body.render()
            length = b"Content-Length: %d\r\n" % len(content) if has_length else b""
            return b"".join((method, target.render(), head, length, b"\r\n", content))

        if target.is_constant and body.is_constant:
            batch = encode_request() * self.pipeline
            return lambda: batch
        return lambda: b"".join([encode_request() for _ in range(self.pipeline)])

    def create_http2_encoder(
        self, endpoint: Endpoint
    ) -> Callable[[], tuple[list[tuple[bytes, bytes]], bytes]]:
        """Return a function that gives the header list and the body of one HTTP/2 request."""
        fields = [
            (name.lower().encode(), value.encode(errors="surrogateescape"))
            for name, value in split_headers(self.headers)
        ]
        common = [
            (b":method", self.method.encode()),
            (b":scheme", b"https" if endpoint.tls else b"http"),
            (b":authority", dict(fields).get(b"host", endpoint.authority.encode())),
            *(field for field in fields if field[0] != b"host" and field[0] not in _HTTP1_ONLY_HEADERS),
        ]
        target, body = Template(encode_target(self.path)), Template(self.body)
        has_length = self._has_content_length()

        def encode_request() -> tuple[list[tuple[bytes, bytes]], bytes]:
            headers, content = [(b":path", target.render()), *common], body.render()
            if has_length:
                headers.append((b"content-length", b"%d" % len(content)))
            return headers, content

        return encode_request

    def _has_content_length(self) -> bool:
        return bool(self.body) or self.method in ("POST", "PUT", "PATCH")


Traffic = Echo | Http | WebSocketEcho


def encode_target(path: str) -> bytes:
    """Percent-encode the spaces and non-ASCII characters of a path and query."""
    return quote(path, safe=string.punctuation, errors="surrogateescape").encode()


def split_headers(headers: tuple[str, ...]) -> list[tuple[str, str]]:
    """Split each `Name: value` line into a pair."""
    return [(name, value.strip()) for name, _, value in (header.partition(":") for header in headers)]


def _validate_request_head(path: str, headers: tuple[str, ...]) -> None:
    if not path.startswith("/"):
        raise BenchError(f"the path {path!r} must start with /")
    Template(encode_target(path))  # validates the placeholders
    for header in headers:
        name, colon, value = header.partition(":")
        if not (colon and _TOKEN.fullmatch(name)) or re.search(r"[\r\n\0]", value):
            raise BenchError(f"the header {header!r} must be one line of the form 'Name: value'")
        if name.lower() in ("content-length", "transfer-encoding"):
            raise BenchError(f"remove the {name} header: the length is computed from the body")
