# Compiled by mypyc.
"""Reusable generators through which coroutines are stepped.

A call holds a trampoline only while it is in progress. So an idle actor has none, and consecutive calls of
different actors use the same one, which stays in the CPU cache.
"""

from typing import Any, Final, final

from mypy_extensions import i64

from .handler_task_async import run_trampoline

_MAX_POOL_SIZE: Final = 4096


@final
class Trampoline:
    """A started `run_trampoline` generator, and the outcome of the last coroutine that it ran."""

    def __init__(self) -> None:
        self.result: object = None
        self.error: BaseException | None = None
        self.generator: Any = run_trampoline(self)
        self.send: object = self.generator.send
        self.next_in_pool: Trampoline | None = None
        next(self.generator)


@final
class TrampolinePool:
    """The unused trampolines of one event loop, as a stack."""

    def __init__(self) -> None:
        self._top: Trampoline | None = None
        self._size: i64 = 0

    def acquire_trampoline(self) -> Trampoline:
        trampoline = self._top
        if trampoline is None:
            return Trampoline()
        self._top = trampoline.next_in_pool
        self._size -= 1
        trampoline.next_in_pool = None
        return trampoline

    def release_trampoline(self, trampoline: Trampoline) -> None:
        """Take back a `trampoline` whose coroutine has finished, and clear its outcome."""
        trampoline.result = trampoline.error = None
        if self._size < _MAX_POOL_SIZE:
            trampoline.next_in_pool = self._top
            self._top = trampoline
            self._size += 1
