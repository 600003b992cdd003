"""The exceptions that the servers raise."""

from http import HTTPStatus

_REASON_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class StartupError(Exception):
    """A server could not start: its address cannot be bound, or the application's startup failed."""


class ClientDisconnected(ConnectionError):
    """The client disconnected during a read from, or a write to, its connection."""

    def __init__(self, message: str = "the client has disconnected") -> None:
        super().__init__(message)


class HTTPError(Exception):
    """Raise this in a handler to respond with `status` and a plain-text `message`.

    `message` defaults to the reason phrase of `status`.
    """

    def __init__(self, status: int, message: str = "") -> None:
        if not 400 <= status <= 599:
            raise ValueError(f"HTTPError status must be from 400 to 599, not {status}")
        if not isinstance(message, str):
            raise TypeError(f"HTTPError message must be str, not {type(message).__name__}")
        super().__init__(status, message)
        self.status = status
        self.message = message or get_reason_phrase(status)

    def __str__(self) -> str:
        return f"{self.status} {self.message}"


def get_reason_phrase(status: int) -> str:
    """Return the standard reason phrase of `status`, or "" if it has none."""
    return _REASON_PHRASES.get(status, "")
