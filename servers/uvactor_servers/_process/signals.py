"""Signal handling of every process of the command, such that only SIGKILL or a crash ends it abruptly."""

import asyncio
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NoReturn

log = logging.getLogger("uvactor.servers")


def _get_signals(*names: str) -> tuple[signal.Signals, ...]:
    return tuple(signal.Signals[name] for name in names if name in signal.Signals.__members__)


# The first of these starts a graceful shutdown, and a second one forces the exit.
_TERMINATION_SIGNALS = _get_signals("SIGINT", "SIGTERM", "SIGQUIT")
# These announce the end of the process and are often repeated, so they never force the exit.
_WARNING_SIGNALS = _get_signals("SIGXCPU", "SIGPWR")
# These would terminate the process by default. They have no effect unless the application handles them.
_UNUSED_SIGNALS = (
    *_get_signals("SIGUSR1", "SIGUSR2", "SIGALRM", "SIGVTALRM", "SIGPROF", "SIGIO", "SIGSTKFLT"),
    *(range(signal.SIGRTMIN, signal.SIGRTMAX + 1) if sys.platform == "linux" else ()),
)
# Interrupts a blocking call of the main thread. It is harmless to any handler that the application installs.
_WAKE_SIGNAL = signal.SIGWINCH
_WAKE_INTERVAL = 1.0
_SCALING_SIGNALS = (signal.SIGTTIN, signal.SIGTTOU)
HANDLED_SIGNALS = (
    *_TERMINATION_SIGNALS,
    *_WARNING_SIGNALS,
    *_UNUSED_SIGNALS,
    *_SCALING_SIGNALS,
    signal.SIGHUP,
)

# A wrapper such as timeout(1) or a shell script forwards a signal that its process group has already received.
_DUPLICATE_SIGNAL_INTERVAL = 0.1


class ShutdownController:
    """Turns signals into a shutdown request, and ends the process if shutdown takes over `timeout` seconds.

    A second SIGINT, SIGTERM or SIGQUIT calls `on_forced_exit` with its number. SIGHUP requests shutdown if
    `stops_on_hangup` is true, unless the process was started with that signal ignored, as nohup(1) does.

    The handlers are installed with `signal.signal` rather than on the event loop, so that they also run during
    the import of the application and while a request handler blocks the loop.
    """

    def __init__(
        self, timeout: float, on_forced_exit: Callable[[int], object], stops_on_hangup: bool
    ) -> None:
        self.is_requested = False
        self.is_retiring = False  # other workers continue to serve after this one has shut down
        self._timeout = timeout
        self._on_forced_exit = on_forced_exit
        self._is_interruptible = False
        self._first_signal: tuple[int, float] | None = None  # number and time of arrival
        self._loop: asyncio.AbstractEventLoop | None = None
        self._callback: Callable[[], object] = lambda: None

        handlers = dict.fromkeys((*_UNUSED_SIGNALS, _WAKE_SIGNAL, signal.SIGHUP), _ignore_signal)
        for number in (*_WARNING_SIGNALS, *([signal.SIGHUP] if stops_on_hangup else [])):
            handlers[number] = self._on_stop_signal
        for number, handler in handlers.items():
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, handler)
        for number in _TERMINATION_SIGNALS:
            signal.signal(number, self._on_termination_signal)
        for number in _SCALING_SIGNALS:
            # Not a handler: terminal I/O in the background would raise the signal and be retried without end.
            signal.signal(number, signal.SIG_IGN)
        os.register_at_fork(after_in_child=self._restore_default_handlers)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED_SIGNALS)  # a worker starts with them blocked

    @contextmanager
    def allow_interruption(self) -> Iterator[None]:
        """Raise `SystemExit(0)` inside the block at a shutdown signal. For blocking work before the loop runs."""
        self._is_interruptible = True
        try:
            if self.is_requested:
                raise SystemExit(0)
            yield
        finally:
            self._is_interruptible = False

    def set_callback(self, callback: Callable[[], object]) -> None:
        """Call `callback` on the running loop when shutdown is requested, instead of any earlier callback."""
        self._callback = callback
        self._loop = asyncio.get_running_loop()
        if self.is_requested:
            callback()

    def request_shutdown(self) -> None:
        """Start a graceful shutdown and its timeout. Idempotent, and safe from any thread."""
        if self.is_requested:
            return
        self.is_requested = True
        with suppress(RuntimeError):  # the interpreter is already exiting
            threading.Thread(target=self._enforce_timeout, name="uvactor-shutdown", daemon=True).start()
        if self._loop is not None:
            with suppress(RuntimeError):  # the loop is already closed
                self._loop.call_soon_threadsafe(lambda: self._callback())

    def _on_termination_signal(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if self._first_signal is None:
            self._first_signal = number, now
        elif number != self._first_signal[0] or now - self._first_signal[1] > _DUPLICATE_SIGNAL_INTERVAL:
            self._on_forced_exit(number)
        self._on_stop_signal(number, frame)

    def _on_stop_signal(self, number: int, frame: FrameType | None) -> None:
        self.request_shutdown()
        if self._is_interruptible:
            self._is_interruptible = False
            raise SystemExit(0)

    def _enforce_timeout(self) -> None:
        """Exit when the timeout expires. Until then, wake the main thread periodically.

        The kernel may deliver a signal that closely follows the first one to another thread. Its Python handler
        then stays pending for as long as the main thread is in a blocking call.
        """
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            time.sleep(_WAKE_INTERVAL)
            signal.pthread_kill(threading.main_thread().ident or 0, _WAKE_SIGNAL)
        log.error("process %d did not finish its shutdown within %g s; exiting", os.getpid(), self._timeout)
        os._exit(1)

    def _restore_default_handlers(self) -> None:
        """Remove this object's handlers in a process that the application forked, which has no server to stop."""
        own_handlers = (_ignore_signal, self._on_stop_signal, self._on_termination_signal)
        for number in (*HANDLED_SIGNALS, _WAKE_SIGNAL):
            if signal.getsignal(number) in own_handlers:
                signal.signal(
                    number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
                )


@contextmanager
def block_signals() -> Iterator[None]:
    """Block `HANDLED_SIGNALS` inside the block. A thread or process that is started there inherits the mask."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def exit_immediately(signal_number: int) -> NoReturn:
    """Exit with the conventional status for `signal_number`, without clean-up."""
    # The signal's default action would have no effect on process 1 of a container.
    os._exit(128 + signal_number)


def _ignore_signal(number: int, frame: FrameType | None) -> None:
    """Do nothing. Unlike `SIG_IGN`, a handler is not inherited by the programs that the application runs."""
