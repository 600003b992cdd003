"""`Request`: the argument of a handler. Each attribute is computed on first access."""

# Compiled by mypyc.

from collections.abc import AsyncIterator
from typing import Any, ClassVar
from urllib.parse import unquote

from .._errors import HTTPError
from .._http.headers import Headers, Query
from .._http.stream import HttpStream
from . import request_async


class Request:
    """An HTTP request."""

    __slots__ = (
        "_body",
        "_headers",
        "_is_body_claimed",
        "_params",
        "_partial_body",
        "_query",
        "_stream",
        "state",
    )

    def __init__(self, stream: HttpStream, params: dict[str, str] | None, state: object) -> None:
        self.state: Any = state
        """The value that the app's lifespan yielded."""
        self._stream = stream
        self._params = params
        self._query: Query | None = None
        self._headers: Headers | None = None
        self._body: bytes | None = None
        self._partial_body = b""  # what a cancelled `body()` had read
        self._is_body_claimed = False

    @property
    def method(self) -> str:
        """The request method, such as `"GET"`."""
        return self._stream.request.method

    @property
    def path(self) -> str:
        """The percent-decoded path, without the query."""
        return unquote(self._stream.request.get_raw_path())

    @property
    def params(self) -> dict[str, str]:
        """The values of the route's `{parameters}`."""
        if self._params is None:
            self._params = {}
        return self._params

    @property
    def query(self) -> Query:
        """The parameters of the query string."""
        if self._query is None:
            self._query = Query(self._stream.request.get_query_string())
        return self._query

    @property
    def headers(self) -> Headers:
        """The request headers, with case-insensitive names."""
        if self._headers is None:
            self._headers = Headers(self._stream.request.fields)
        return self._headers

    @property
    def trailers(self) -> Headers:
        """The trailer fields, which are available once the body has been read."""
        return Headers(self._stream.request.trailers)

    @property
    def peer(self) -> tuple[str, int] | None:
        """The client's address and port, as a trusted proxy reports them; None on a Unix socket."""
        return self._stream.get_client()

    @property
    def scheme(self) -> str:
        """`"http"` or `"https"`, as a trusted proxy reports it."""
        return "https" if self._stream.is_secure() else "http"

    body: ClassVar = request_async.read_body
    json: ClassVar = request_async.read_json

    def stream(self) -> AsyncIterator[bytes]:
        """Return an iterator over the body's chunks as they arrive, with no size limit. Call it only once."""
        if self._body is None:
            self._claim_body()
        return request_async.BodyIterator(self._stream, self._body or self._partial_body)

    def _claim_body(self) -> None:
        if self._is_body_claimed:
            raise RuntimeError("the request body has already been streamed, or is being read")
        self._is_body_claimed = True

    def _check_body_size(self) -> None:
        message, limit = self._stream.request, self._stream.service.limit_request_body
        if message.content_length > limit or message.received_size > limit:
            raise HTTPError(413, f"The body is larger than {limit} bytes")

    def _try_read_body(self) -> bytes | None:
        """Claim the body, and return it if it has been received completely."""
        if self._body is None:
            self._check_body_size()
            self._claim_body()
            if self._stream.request.is_complete:
                self._body = self._partial_body + self._stream.read_body()
        return self._body

    def __repr__(self) -> str:
        return f"<Request {self.method} {self.path!r}>"
