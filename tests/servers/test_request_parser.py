"""Compares `RequestParser`, which reads heads itself, with what httptools reports through its callbacks.

If the two disagreed on where a request ends, a client could smuggle a request past the validation.
"""

from itertools import pairwise

import httptools
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from uvactor_servers import Headers, Options
from uvactor_servers._http1.parser import RequestParser

FIELD_LINES = [
    b"Accept: */*",
    b"Empty:",
    b"Blank: \t ",
    b"X-Host: host: y",
    b"Hos:t: z",
    b"COOKIE:a=\xe9 \t",
    b"connection: Keep-Alive",
    b"Connection: a,\tCLOSE",
    b"Content-Length-X: 3",
]
BODY_PARTS = [b"\r", b"\n", b"\r\n", b"\r\n\r\n", b"0", b"x", b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"]
MUTATIONS = [b"", b" ", b"\t", b"\r", b"\n", b"\r\n", b"\r\n ", b":", b"0", b"\0", b"\r\nContent-Length: 1"]


class CallbackRecorder:
    """Records the method, target, fields and body of each complete request."""

    def __init__(self, data):
        self.requests = []
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_keep_alive=True)
        self.is_valid = True
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self.is_valid = False

    def on_message_begin(self):
        self.target, self.fields, self.body = b"", [], b""

    def on_url(self, url):
        self.target += url

    def on_header(self, name, value):
        self.fields.append((name.lower().decode(), value.strip(b" \t").decode("latin-1")))

    def on_body(self, body):
        self.body += body

    def on_message_complete(self):
        self.requests.append((self.parser.get_method().decode(), self.target, self.fields, self.body))


@st.composite
def generate_request(draw):
    lines = [b"Host: x", *draw(st.lists(st.sampled_from(FIELD_LINES), max_size=3))]
    parts = draw(st.lists(st.sampled_from(BODY_PARTS), max_size=4))
    if draw(st.booleans()):
        lines.append(b"Transfer-Encoding: Chunked")
        trailers = draw(st.lists(st.sampled_from(FIELD_LINES), max_size=2))
        chunks = [b"%x\r\n%b\r\n" % (len(part), part) for part in parts]
        body = b"".join([*chunks, b"0\r\n", *(line + b"\r\n" for line in trailers), b"\r\n"])
    elif body := b"".join(parts):
        lines.append(b"content-LENGTH:  0%d " % len(body))
    request_line = draw(
        st.sampled_from([b"GET / HTTP/1.1", b"\r\nPOST  /a?b  HTTP/1.1", b"\nPUT /c HTTP/1.1"])
    )
    return b"\r\n".join([request_line, *draw(st.permutations(lines)), b"", body])


def parse_requests(data, split_offsets=()):
    parser, requests = RequestParser(Options(), False), []
    offsets = sorted({0, len(data), *(offset % len(data) for offset in split_offsets)})
    for start, end in pairwise(offsets):
        parser.feed_data(data[start:end], requests)
    return requests


def describe_complete_requests(requests):
    return [
        (
            request.method,
            request.target,
            Headers(request.fields + request.trailers).pairs(),
            request.take_body(),
        )
        for request in requests
        if request.is_complete and request.error is None
    ]


pipelines = st.lists(generate_request(), min_size=1, max_size=3).map(b"".join)
split_offsets = st.lists(st.integers(0, 1000), max_size=20) | st.just(range(1000))


@settings(max_examples=300)
@given(pipelines, split_offsets)
def test_valid_requests_match_callbacks_at_any_split(data, split_offsets):
    recorder = CallbackRecorder(data)
    assert recorder.is_valid
    assert describe_complete_requests(parse_requests(data, split_offsets)) == recorder.requests


@settings(max_examples=500)
@given(pipelines, st.integers(0, 1000), st.integers(0, 2), st.sampled_from(MUTATIONS), split_offsets)
def test_mutated_requests_match_callbacks_or_are_rejected(data, offset, size, replacement, split_offsets):
    offset %= len(data)
    data = data[:offset] + replacement + data[offset + size :]
    recorder = CallbackRecorder(data)
    requests = parse_requests(data, split_offsets)
    accepted = describe_complete_requests(requests)
    assert accepted == recorder.requests[: len(accepted)]
    assert recorder.is_valid or requests[-1].error is not None


@pytest.mark.parametrize(
    "framing", [b"Content-Length: 2\r\n\r\nab", b"Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n0\r\n\r\n"]
)
def test_declined_upgrade_keeps_body_and_next_request_is_validated(framing):
    upgrade = b"POST / HTTP/1.1\r\nHost: x\r\nConnection: upgrade\r\nUpgrade: h2c\r\n" + framing
    first, second = parse_requests(upgrade + b"G\0T / HTTP/1.1\r\nHost: x\r\n\r\n")
    assert (first.take_body(), first.is_complete, second.error.status) == (b"ab", True, 400)


@pytest.mark.parametrize("name", ["", "a", "b: 1\r\nc", "\0", "b\0", "c: 2"])
def test_header_lookup_matches_only_whole_names(name):
    headers = Headers("ab: 0\r\nB: 1\r\nc: 2:\r\n")
    assert (headers.get(name), headers.get_all(name), headers["b"]) == (None, [], "1")
