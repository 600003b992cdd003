"""The TCP echo client, and the payloads that it shares with the WebSocket client."""

# Compiled by mypyc.

import os
from typing import Final

from ._client import MAX_READ_SIZE, UNSOLICITED_DATA, Client, ClientError, ClientGroup, format_excerpt

PAYLOAD_COUNT: Final = 7


class Payloads:
    """Random messages used in rotation, so that a stale or misrouted echo is detected."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.messages = [os.urandom(size) for _ in range(PAYLOAD_COUNT)]
        self.period = size * PAYLOAD_COUNT
        # The concatenated messages, repeated so that every valid read is a slice of it.
        self.stream = b"".join(self.messages) * (2 + 2 * MAX_READ_SIZE // self.period)


def create_mismatch_error(group: ClientGroup, received: bytes, expected: bytes) -> ClientError:
    """Record where `received` first differs from `expected`, and return the error to raise."""
    index = 0
    while index < min(len(received), len(expected)) and received[index] == expected[index]:
        index += 1
    group.record_invalid_reply(
        f"{format_excerpt(received[index : index + 32])}, expected {format_excerpt(expected[index : index + 32])}"
    )
    return ClientError("wrong bytes: the echo differs from the message sent")


class EchoClient(Client):
    """Sends messages, and compares every received byte with the byte that was sent."""

    def __init__(self, group: ClientGroup, payloads: Payloads, client_index: int) -> None:
        super().__init__(group)
        self.payloads = payloads
        self.message_index = client_index % PAYLOAD_COUNT  # of the next message
        self.last_message = b""
        self.stream_offset = self.message_index * payloads.size  # of the next expected byte
        self.pending_size = 0
        self.has_received_data = False  # on the current connection; maintained by the streaming driver
        self.read_size = min(payloads.size + 1, MAX_READ_SIZE)  # the extra byte detects unsolicited data

    def send_request(self) -> None:
        message = self.last_message = self.payloads.messages[self.message_index]
        self.message_index = (self.message_index + 1) % PAYLOAD_COUNT
        self.pending_count += 1
        self.pending_size += len(message)
        self.write(message)

    def on_data(self, data: bytes) -> int:
        payloads = self.payloads
        if len(data) > self.pending_size:
            self.group.record_invalid_reply(format_excerpt(data))
            raise ClientError(UNSOLICITED_DATA)
        # A round trip usually arrives in one read. Checking it takes one memcmp, and no division.
        if self.pending_size == payloads.size and data == self.last_message:
            self.stream_offset = self.message_index * payloads.size
            self.pending_size = self.pending_count = 0
            return 1
        offset = self.stream_offset
        if not payloads.stream.startswith(data, offset):
            raise create_mismatch_error(self.group, data, payloads.stream[offset : offset + len(data)])
        self.stream_offset = (offset + len(data)) % payloads.period
        self.pending_size -= len(data)
        previous_count = self.pending_count
        self.pending_count = (self.pending_size + payloads.size - 1) // payloads.size
        return previous_count - self.pending_count
