# Compiled by mypyc.
"""The loop that runs a batch of calls on a worker thread or in a child process."""

import time
from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

from .._core.execution.handler_task import is_coroutine
from .._core.execution.isolated_cell import Call

_get_time: Final = time.perf_counter


@final
class BatchRunner:
    """Runs the calls of a batch in order, and reports their outcomes.

    Args:
        take_token: Takes the token that permits one call. Returns False if the cell has revoked it.
        report_reply: Called with the index and the result of an ask that is not the batch's last call.
        report_end: Called once per batch with the number of calls that ran, the result and the exception
            of the last of them, and the seconds that they took.
    """

    def __init__(
        self,
        take_token: Callable[[], bool],
        report_reply: Callable[[int, object], None],
        report_end: Callable[[int, object, BaseException | None, float], None],
    ) -> None:
        self._take_token = take_token
        self._report_reply = report_reply
        self._report_end = report_end
        self._calls: list[Call] = []
        self._started_count: i64 = 0
        self._start_time = 0.0
        self.current_call: Call | None = None

    def start_batch(self, calls: list[Call]) -> object:
        """Run `calls`. Return None once the batch has ended, or the first coroutine that a call returns.

        After a coroutine, the caller must call `resume_batch` with its outcome, or `end_batch`.
        """
        self._calls = calls
        self._started_count = 0
        self._start_time = _get_time()
        return self.resume_batch(None, None)

    def resume_batch(self, result: object, error: BaseException | None) -> object:
        """Continue after a call that ended with `result` or `error`. Returns as `start_batch` does."""
        # An exception ends the batch, because the failure policy decides whether the next call may run.
        while error is None and self._started_count < len(self._calls):
            previous_call = self.current_call
            if previous_call is not None and previous_call.is_ask:
                # Report it before the next call starts, since that one may block or crash the process.
                self._report_reply(self._started_count - 1, result)
            if not self._take_token():
                break
            call = self.current_call = self._calls[self._started_count]
            self._started_count += 1
            try:
                result = call.run()
            except BaseException as raised:
                result, error = None, raised
            if result is not None and is_coroutine(result):
                return result
        self.end_batch(result, error)
        return None

    def end_batch(self, result: object, error: BaseException | None) -> None:
        """Report `result` or `error` as the outcome of the current call, and skip the remaining calls."""
        self._report_end(self._started_count, result, error, _get_time() - self._start_time)
        self._calls = []
        self.current_call = None
