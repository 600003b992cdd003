"""Validation of an HTTP response's status and body, for both protocol versions."""

# Compiled by mypyc.

from ._client import EXCERPT_SIZE, ClientGroup, format_excerpt


class ResponseValidator:
    """Compares a body with `expected_body` as it arrives. Reusable after `finish_response`."""

    def __init__(self, group: ClientGroup, expected_body: bytes | None) -> None:
        self.group = group
        self.expected_body = expected_body
        self.status = 0
        self.body_size = 0
        self.body_prefix = b""
        self.has_mismatch = False

    def add_body_chunk(self, chunk: bytes) -> None:
        if self.expected_body is not None and not self.expected_body.startswith(chunk, self.body_size):
            self.has_mismatch = True
        if self.body_size <= EXCERPT_SIZE:
            self.body_prefix += chunk[: EXCERPT_SIZE + 1]
        self.body_size += len(chunk)

    def finish_response(self) -> bool:
        """Count the response by `status`, record an error if it is invalid, and return True if it is valid."""
        group, cause = self.group, ""
        group.status_counts[self.status] += 1
        if self.status >= 400:
            cause = f"status {self.status}"
        elif self.expected_body is not None and (
            self.has_mismatch or self.body_size != len(self.expected_body)
        ):
            cause = "wrong bytes: the body differs from the expected body"
        if cause:
            group.record_error(cause)
            group.record_invalid_reply(
                f"status {self.status} with the {self.body_size}-byte body {format_excerpt(self.body_prefix)}"
            )
        self.body_size = 0
        self.body_prefix = b""
        self.has_mismatch = False
        return not cause
