"""Detection of handlers that block the event loop.

A thread samples which actor is executing, so handlers pay nothing but a counter increment.
"""

import logging
import signal
import sys
import threading
import time
from typing import TYPE_CHECKING

from .stacks import get_thread_stack

if TYPE_CHECKING:
    from .cell import Cell
    from .dispatcher import Dispatcher

BLOCKING_THRESHOLD = 1.0
_SAMPLE_INTERVAL = 0.2


class Watchdog:
    """Logs, once, each handler that runs for more than `BLOCKING_THRESHOLD` seconds without suspending."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_sampling_loop, name="uvactor-watchdog", daemon=True)
        self._observed_step = -1
        self._step_start_time = 0.0

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stop_event.set()
        self._thread.join()

    def get_blocked_seconds(self) -> float:
        """Return for how long the executing handler has run without suspending, to within one sample."""
        if self._dispatcher.step_count != self._observed_step:
            return 0.0
        return time.monotonic() - self._step_start_time

    def _run_sampling_loop(self) -> None:
        # A signal delivered to this thread would not interrupt a blocking call on the main thread.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        dispatcher = self._dispatcher
        reported_step = -1
        while not dispatcher.loop.is_closed():
            previous_time, previous_cpu_time = time.monotonic(), time.process_time()
            if self._stop_event.wait(_SAMPLE_INTERVAL):
                return
            step, cell = dispatcher.step_count, dispatcher.current
            if cell is None or step == reported_step:
                continue
            if step != self._observed_step:
                # A C call that holds the GIL, such as a slow regular expression, keeps this thread from
                # sampling until it returns. That shows as a late sample in a process that was using CPU.
                elapsed = time.monotonic() - previous_time
                held_gil = time.process_time() - previous_cpu_time > 2 * _SAMPLE_INTERVAL
                self._step_start_time = time.monotonic() - (elapsed - _SAMPLE_INTERVAL if held_gil else 0.0)
                self._observed_step = step
            if self.get_blocked_seconds() >= BLOCKING_THRESHOLD:
                reported_step = step
                self._log_blocking_handler(cell)

    def _log_blocking_handler(self, cell: Cell) -> None:
        stack = get_thread_stack(sys._current_frames().get(self._dispatcher.thread_id))
        cell.system.write_log(
            logging.WARNING,
            f"actor {cell.get_name()!r} has blocked the event loop for more than {BLOCKING_THRESHOLD:g} s; "
            "await instead of blocking, or spawn it with thread=True. Stack (most recent call last):"
            + "".join(f"\n  {frame}" for frame in stack),
        )
