"""Input and configuration that must not widen trust, escape a directory or crash the interpreter."""

import socket
import stat
import subprocess
import sys

import pytest

from tests.servers.wire import build_request, create_single_route_app, start_http_server
from uvactor_servers import Options, Response, bind
from uvactor_servers._http1.parser import RequestParser


@pytest.mark.parametrize(
    ("pattern", "rejected", "accepted"),
    [
        (
            "/{name}",
            ["/..", "/.", "/%2e%2E", "/..%2Fx", "/x%2F..", "/%2Fetc", "/a%00"],
            ["a..b", ".env", "..."],
        ),
        (
            "/{name:path}",
            ["/../x", "/a/./b", "/a/..", "//etc", "/a/%2e%2e%2fb"],
            ["a/b.txt", "a//b", "a/", ""],
        ),
    ],
)
async def test_route_parameter_cannot_escape_a_directory(pattern, rejected, accepted):
    app = create_single_route_app(lambda request: Response(request.params["name"]), pattern)
    async with start_http_server(app) as harness:
        client = await harness.connect()
        assert [(await client.ask(build_request(path))).status for path in rejected] == [400] * len(rejected)
        assert [(await client.ask(build_request(f"/{name}"))).body.decode() for name in accepted] == accepted


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("10.0.0.1,*", "either \\* or a list"),
        (["*", "::1"], "either \\* or a list"),
        ("127.0.0.9/8", "use 127.0.0.9 for one address or 127.0.0.0/8"),
        ("2001:db8::1/32", "host bits set"),
    ],
)
def test_ambiguous_proxy_list_is_rejected(value, message):
    with pytest.raises(ValueError, match=message):
        Options(forwarded_allow_ips=value)


async def test_empty_proxy_list_trusts_no_peer():
    app = create_single_route_app(lambda request: Response(f"{request.scheme} {request.peer[0]}"))
    async with start_http_server(app, forwarded_allow_ips="") as harness:
        response = await harness.ask(
            build_request("/", "X-Forwarded-For: 10.0.0.1", "X-Forwarded-Proto: https")
        )
    assert response.body == b"http 127.0.0.1"


@pytest.mark.parametrize("mode", [0o600, 0o660])
def test_replacing_a_stale_socket_file_keeps_its_mode(mode, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "app.sock"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(path.name)
    path.chmod(mode)
    with bind(Options(uds=path.name)):
        assert stat.S_IMODE(path.stat().st_mode) == mode


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"GET / RTSP/1.0\r\n\r\n", [400]),
        (b"\r\nOPTIONS * RTSP/1.1\r\nHost: x\r\n\r\n", [400]),
        (build_request() + b"GET / RTSP/1.1\r\nHost: x\r\n\r\n", [None, 400]),
        (b"SOURCE / ICE/1.0\r\n\r\n", [501]),
        (b"GET / HTTP/1.1\r\nUser-Agent: RTSP/1.0 client RTSP/\r\nHost: x\r\n\r\n", [None]),
        (build_request(method="POST", body=b"GET / RTSP/1.0\r\n\r\n") + build_request(), [None, None]),
    ],
)
def test_only_http_request_lines_are_accepted_at_any_chunk_size(data, expected):
    for size in range(1, len(data) + 1):
        parser, requests = RequestParser(Options(), False), []
        for start in range(0, len(data), size):
            if not parser.is_stopped:
                parser.feed_data(data[start : start + size], requests)
        assert [request.error and request.error.status for request in requests] == expected


def test_response_keeps_many_headers_in_order():
    headers = [("set-cookie", f"n={number}") for number in range(200_000)]
    assert Response(headers=headers).headers.pairs() == headers


MISUSE_PROGRAM = """
import contextlib, copy, pickle
from uvactor_servers import Headers, Query, Request, Response

class Uninitialised(Response):
    def __init__(self):
        pass

factories = [Response, Uninitialised, lambda: Headers("a"), lambda: Query(b"a=b")]
for cls in (Response, Request, Headers, Query):
    factories += [lambda cls=cls: cls.__new__(cls), lambda cls=cls: object.__new__(cls)]
for create in factories:
    with contextlib.suppress(Exception):
        for name in dir(create()):
            instance = create()
            for action in (getattr, delattr, getattr, lambda *args: setattr(*args, None), getattr):
                with contextlib.suppress(Exception):
                    action(instance, name)
            for action in (repr, len, copy.copy, pickle.dumps):
                with contextlib.suppress(Exception):
                    action(instance)
"""


def test_misuse_of_public_classes_does_not_crash_the_interpreter():
    assert subprocess.run([sys.executable, "-c", MISUSE_PROGRAM], timeout=60).returncode == 0
