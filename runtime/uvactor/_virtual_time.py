"""An event loop whose clock advances to the next timer whenever no callback is ready."""

import asyncio
import selectors
from collections.abc import Callable
from concurrent.futures import Executor


class _VirtualTimeSelector(selectors.DefaultSelector):
    """Advances `now` by the timeout instead of sleeping, unless another thread or a process actor is working."""

    now = 0.0
    pause_count = 0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None or (timeout > 0 and self.pause_count):
            return super().select(None)
        events = super().select(0)
        if not events:
            self.now += timeout
        return events


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """The event loop of `uvactor.testing.run_virtual`."""

    def __init__(self) -> None:
        self._clock = _VirtualTimeSelector()
        super().__init__(self._clock)
        # asyncio's default of 1 ns is lost to rounding once the clock has advanced by months.
        self._clock_resolution = 1e-6

    def time(self) -> float:
        return self._clock.now

    def run_in_executor[T, *Args](
        self, executor: Executor | None, func: Callable[[*Args], T], *args: *Args
    ) -> asyncio.Future[T]:
        future = super().run_in_executor(executor, func, *args)
        self.pause_clock()
        future.add_done_callback(lambda _: self.resume_clock())
        return future

    def pause_clock(self) -> None:
        """Keep the clock from advancing until the matching `resume_clock`."""
        self._clock.pause_count += 1

    def resume_clock(self) -> None:
        self._clock.pause_count -= 1
