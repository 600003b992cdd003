"""Converts between HTTP/2 header lists and `RequestMessage` or `ResponseHeaders` (RFC 9113, section 8).

ngh2 has already rejected what that section calls malformed: invalid or upper-case names, invalid values,
missing or misplaced pseudo-headers, connection-specific headers, and a Content-Length that is not a number.
"""

# Compiled by mypyc.

from typing import Final

from .._errors import HTTPError
from .._http.fields import create_section
from .._http.message import UNKNOWN_LENGTH, RequestMessage
from .._http.syntax import HOST_TABLE, has_token, parse_content_length
from .._options import Options

Field = tuple[bytes, bytes]

_COLON: Final = 58
_HASH_SIGN: Final = 35
_QUESTION_MARK: Final = 63
# Sizes are counted as in HTTP/1.1, so that a limit has the same meaning in both versions.
_REQUEST_LINE_OVERHEAD: Final = len("  HTTP/1.1")
_FIELD_OVERHEAD: Final = len(": \r\n")
# `ResponseHeaders` has already removed Connection and Transfer-Encoding.
_CONNECTION_SPECIFIC_NAMES: Final = frozenset([b"keep-alive", b"proxy-connection", b"te", b"upgrade"])


def parse_request(header_list: tuple[Field, ...], has_body: bool, options: Options) -> RequestMessage:
    """Return the request that `header_list` describes. If it cannot be served, its `error` is set."""
    request = RequestMessage()
    request.http_version = "2"
    request.is_complete = not has_body
    request.content_length = UNKNOWN_LENGTH if has_body else 0
    fields = [b"host", b""]
    scheme = host = b""
    has_host_conflict = False
    cookies: list[bytes] | None = None
    head_size = 0
    for name, value in header_list:
        head_size += len(name) + len(value) + _FIELD_OVERHEAD
        if name[0] == _COLON:
            if name == b":path":
                request.target = value.partition(b"#")[0] if _HASH_SIGN in value else value
            elif name == b":method":
                request.method = value.decode("ascii")
            elif name == b":scheme":
                scheme = value
            else:
                host = value
        elif name == b"host":
            has_host_conflict = len(host) > 0 and host.lower() != value.lower()
            host = value
        elif name == b"cookie":  # a client may split this header to compress it better
            cookies = cookies or []
            cookies.append(value)
        else:
            fields.append(name)
            fields.append(value)
            _inspect_header(request, name, value)
    fields[1] = host
    if cookies is not None:
        fields.append(b"cookie")
        fields.append(b"; ".join(cookies))
    request.fields = create_section(fields)
    if _QUESTION_MARK in request.target:
        request.query_index = request.target.find(b"?")

    if request.method == "CONNECT":
        request.error = HTTPError(501, "CONNECT is not supported")
    elif has_host_conflict or 0 in host.translate(HOST_TABLE):
        request.error = HTTPError(400, "The :authority or Host header is invalid")
    elif scheme != b"https" and scheme != b"http":
        request.error = HTTPError(400, "The :scheme must be http or https")
    elif len(request.method) + len(request.target) + _REQUEST_LINE_OVERHEAD > options.limit_request_line:
        request.error = HTTPError(414, "The request line is too long")
    else:
        request.error = _check_limits(head_size, len(fields) // 2, options)
    return request


def _inspect_header(request: RequestMessage, name: bytes, value: bytes) -> None:
    if name == b"content-length":
        request.content_length = parse_content_length(value)
    elif name == b"expect":
        request.expects_continue = not request.is_complete and has_token(value, b"100-continue")
    elif name == b"x-forwarded-for" or name == b"x-forwarded-proto":
        request.has_proxy_headers = True


def parse_trailers(
    request: RequestMessage, header_list: tuple[Field, ...], options: Options
) -> HTTPError | None:
    """Set the `trailers` of `request`. Return an error if they exceed a limit."""
    request.trailers = create_section([part for field in header_list for part in field])
    return _check_limits(len(request.trailers), len(header_list), options)


def _check_limits(size: int, field_count: int, options: Options) -> HTTPError | None:
    if size > options.limit_request_head:
        return HTTPError(431, "The request head is too large")
    if field_count > options.limit_request_fields:
        return HTTPError(431, "The request has too many headers")
    return None


def append_response_fields(header_list: list[Field], fields: list[bytes]) -> None:
    """Append the `ResponseHeaders.fields` that HTTP/2 permits to `header_list`."""
    for index in range(0, len(fields), 2):
        name, value = fields[index], fields[index + 1]
        if name not in _CONNECTION_SPECIFIC_NAMES:
            if len(value) and (value[0] <= 32 or value[-1] <= 32):
                value = value.strip(b" \t")  # HTTP/1 ignores this whitespace, but here it is an error
            header_list.append((name, value))
