"""Errors that the command prints as a message, without a traceback."""


class BenchError(Exception):
    """The requested operation is invalid or impossible. The message names the cause."""


class EmptyWindow(BenchError):
    """No request was sent in a measurement's window, because the replies or the rate are too slow for it."""


class TargetFailed(BenchError):
    """A server or program under test crashed, did not start, or returned an invalid reply."""
