"""Interprets a request head whose grammar httptools has validated, by the rules of RFC 9112 for servers."""

# Compiled by mypyc.

from typing import Final

from mypy_extensions import i64

from .._errors import HTTPError
from .._http.fields import create_section, find_next_line, get_field_value, has_field_name
from .._http.message import UNKNOWN_LENGTH, RequestMessage
from .._http.syntax import HOST_TABLE, has_token, parse_content_length

_SPACE: Final = 32
_HASH_SIGN: Final = 35
_SLASH: Final = 47
_QUESTION_MARK: Final = 63
_LOWER_CASE_BIT: Final = 32
# By character: whether it starts the name of a header that `parse_fields` interprets.
_SIGNIFICANT_INITIALS: Final = bytes([byte in b"cehtx" for byte in range(256)])
_VERSION_SIZE: Final = 11  # of " HTTP/1.1" and CRLF
_UNSUPPORTED_VERSION: Final = "Only HTTP/1.0 and HTTP/1.1 are supported"


def parse_request_line(request: RequestMessage, line: bytes) -> None:
    """Set the method, target and version of `request`. `line` includes its CRLF. Raises `HTTPError`."""
    if line.startswith(b"GET "):
        request.method = "GET"
    elif line.startswith(b"POST "):
        request.method = "POST"
    else:
        request.method = line.partition(b" ")[0].decode("ascii")
        # httptools accepts SOURCE with the protocol name ICE.
        if request.method == "CONNECT" or request.method == "SOURCE":
            raise HTTPError(501, f"{request.method} is not supported")
    if not line.endswith(b" HTTP/1.1\r\n"):
        if not line.endswith(b" HTTP/1.0\r\n"):
            raise HTTPError(505 if line.endswith(b" HTTP/2.0\r\n") else 400, _UNSUPPORTED_VERSION)
        request.http_version = "1.0"
    target = line[len(request.method) + 1 : len(line) - _VERSION_SIZE]
    request.target = target.strip() if _SPACE in target else target


def parse_fields(request: RequestMessage, section: str, max_count: i64) -> None:
    """Set the `fields` of `request`, and what they say about its framing and connection. Raises `HTTPError`."""
    request.fields = section
    field_count: i64 = 0
    host_count: i64 = 0
    connection_options = b""
    transfer_codings: bytes | None = None
    start: i64 = 0
    while start < len(section):
        field_count += 1
        if field_count > max_count:
            raise HTTPError(431, "The request has too many headers")
        end = find_next_line(section, start)
        initial: i64 = ord(section[start]) | _LOWER_CASE_BIT
        if not _SIGNIFICANT_INITIALS[initial]:
            pass
        elif has_field_name(section, start, b"host"):
            host_count += 1
            if 0 in _get_encoded_value(section, start, end).translate(HOST_TABLE):
                raise HTTPError(400, "The Host header is invalid")
        elif has_field_name(section, start, b"connection"):
            connection_options += b"," + _get_encoded_value(section, start, end)
        elif has_field_name(section, start, b"content-length"):  # httptools has rejected an invalid one
            request.content_length = parse_content_length(_get_encoded_value(section, start, end))
        elif has_field_name(section, start, b"transfer-encoding"):
            value = _get_encoded_value(section, start, end)
            transfer_codings = value if transfer_codings is None else transfer_codings + b"," + value
        elif has_field_name(section, start, b"expect"):
            request.expects_continue = has_token(_get_encoded_value(section, start, end), b"100-continue")
        elif _is_proxy_header(section, start):
            request.has_proxy_headers = True
        start = end

    request.keep_alive = not has_token(connection_options, b"close")
    is_http_10 = request.http_version == "1.0"
    if is_http_10:
        request.keep_alive = request.keep_alive and has_token(connection_options, b"keep-alive")
        request.expects_continue = False
    if host_count != 1 and (host_count > 1 or not is_http_10):
        raise HTTPError(400, "A request must have exactly one Host header")
    if transfer_codings is not None:
        _check_transfer_codings(request, transfer_codings)
        request.content_length = UNKNOWN_LENGTH


def _get_encoded_value(section: str, line_start: i64, line_end: i64) -> bytes:
    return get_field_value(section, line_start, line_end).encode("latin-1")


def _is_proxy_header(section: str, line_start: i64) -> bool:
    is_address = has_field_name(section, line_start, b"x-forwarded-for")
    return is_address or has_field_name(section, line_start, b"x-forwarded-proto")


def _check_transfer_codings(request: RequestMessage, header_value: bytes) -> None:
    codings = [coding.strip() for coding in header_value.lower().split(b",")]
    if request.http_version == "1.0" or codings[-1] != b"chunked" or request.content_length:
        raise HTTPError(400, "The length of the request body is ambiguous")
    if len(codings) > 1:
        raise HTTPError(501, "Only the chunked transfer coding is supported")


def normalize_target(request: RequestMessage) -> None:
    """Reduce any target except `*` to a path and a query, and locate the query. Raises `HTTPError`."""
    if _HASH_SIGN in request.target:
        request.target = request.target.partition(b"#")[0]
    is_path = len(request.target) > 0 and request.target[0] == _SLASH
    if not is_path and not (request.target == b"*" and request.method == "OPTIONS"):
        _convert_absolute_target(request)
    if _QUESTION_MARK in request.target:
        request.query_index = request.target.find(b"?")


def _convert_absolute_target(request: RequestMessage) -> None:
    scheme, _, remainder = request.target.partition(b"://")
    host = remainder.partition(b"/")[0].partition(b"?")[0]
    if scheme.lower() not in (b"http", b"https") or not host or 0 in host.translate(HOST_TABLE):
        raise HTTPError(400, "The request target is invalid")
    request.target = b"/" + remainder[len(host) :].removeprefix(b"/")
    # The target's host overrides the Host header (RFC 9112, section 3.2.2).
    other_fields = [part for pair in request.get_header_pairs() if pair[0] != b"host" for part in pair]
    request.fields = create_section([b"host", host, *other_fields])
