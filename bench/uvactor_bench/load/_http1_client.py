"""The HTTP/1.1 client, on httptools."""

# Compiled by mypyc.

import re
from collections.abc import Callable
from typing import Any, Final

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from ._client import CLOSED_BY_SERVER, UNSOLICITED_DATA, Client, ClientError, ClientGroup, format_excerpt
from ._http_response import ResponseValidator
from ._traffic import Http

_FRAMING_HEADER: Final = re.compile(rb"\n(content-length|transfer-encoding):", re.IGNORECASE)
_MAX_HEAD_SIZE: Final = 1 << 20


class Http1Client(Client):
    """Sends batches of requests and parses each response. The parser calls the `on_message_*` methods."""

    def __init__(self, group: ClientGroup, traffic: Http, encode_batch: Callable[[], bytes]) -> None:
        super().__init__(group)
        self.encode_batch = encode_batch
        self.batch_size = traffic.pipeline
        self.reconnect = traffic.reconnect
        self.is_head_request = traffic.method == "HEAD"
        self.validator = ResponseValidator(group, traffic.expected_body)
        self.parser = _create_parser(self)
        self.head = b""
        self.is_in_response = False
        self.is_in_body = False
        self.keep_alive = True
        self.valid_count = 0  # responses completed by the current read

    def send_request(self) -> None:
        self.pending_count = self.batch_size
        self.write(self.encode_batch())

    def on_data(self, data: bytes) -> int:
        group = self.group
        self.valid_count = 0
        if self.pending_count == 0:
            raise self._create_error(UNSOLICITED_DATA, data)
        if self.is_in_response or self.pending_count < self.batch_size:
            self._parse_responses(data)
        elif data == group.verified_reply:  # usually true until the Date header changes
            self.valid_count, self.pending_count = self.batch_size, 0
            group.status_counts[group.verified_status] += self.batch_size
        else:
            # Cached only if every response has the status of the cached batch, to keep the counts exact.
            previous_count = group.status_counts[group.verified_status]
            self._parse_responses(data)
            is_uniform = group.status_counts[group.verified_status] - previous_count == self.batch_size
            if self.valid_count == self.batch_size and self.keep_alive:
                group.verified_reply = data if is_uniform else b""
                group.verified_status = self.validator.status
        if self.pending_count == 0:
            self._finish_batch()
        return self.valid_count

    def on_eof(self) -> int:
        """Complete a response that has no framing header. Any other end of the connection is an error."""
        head = self.head.partition(b"\r\n\r\n")[0]
        if not self.is_in_body or self.pending_count > 1 or _FRAMING_HEADER.search(head):
            raise ClientError(CLOSED_BY_SERVER)
        self.valid_count = 0
        self.on_message_complete()
        self._finish_batch()
        return self.valid_count

    def on_message_begin(self) -> None:
        self.is_in_response = True

    def on_headers_complete(self) -> None:
        self.is_in_body = True
        self.keep_alive = self.parser.should_keep_alive()

    def on_body(self, body: bytes) -> None:
        self.validator.add_body_chunk(body)

    def on_message_complete(self) -> None:
        status: int = self.parser.get_status_code()
        self.head = b""
        self.is_in_response = self.is_in_body = False
        if status >= 200:
            self.pending_count -= 1
            self.validator.status = status
            if self.validator.finish_response():
                self.valid_count += 1

    def _parse_responses(self, data: bytes) -> None:
        if not self.is_in_body:
            self.head = self.head + data if self.head else data
            if len(self.head) > _MAX_HEAD_SIZE:
                raise self._create_error("wrong bytes: the response head exceeds 1 MiB", self.head)
        try:
            self.parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade) as error:
            raise self._create_error(f"wrong bytes: not an HTTP response ({error})", data) from None
        if self.is_head_request and self.is_in_body:  # httptools has no option to skip the body
            self.on_message_complete()
            self.parser = _create_parser(self)
        if self.pending_count < 0 or (self.pending_count == 0 and self.is_in_response):
            raise self._create_error(UNSOLICITED_DATA, data)

    def _finish_batch(self) -> None:
        if self.reconnect or not self.keep_alive:
            if not self.reconnect:
                self.group.reconnect_count += 1
            self.close(reset=True)
            self.keep_alive = True
            self.parser = _create_parser(self)

    def _create_error(self, cause: str, data: bytes) -> ClientError:
        self.group.record_invalid_reply(format_excerpt(data))
        return ClientError(cause)


def _create_parser(callbacks: Any) -> HttpResponseParser:
    return HttpResponseParser(callbacks)
