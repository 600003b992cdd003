"""The `async with` protocol of scopes. Its logic is in `ScopeBlock`, which is compiled."""

import asyncio
from types import TracebackType
from typing import Self

from ._core.supervision.scope_block import ScopeBlock
from ._core.supervision.scope_node import ScopeNode


class ScopeManager:
    """The base class of scopes that last for one `async with` block."""

    _block: ScopeBlock | None = None

    def _enter_block(self) -> ScopeBlock:
        raise NotImplementedError

    def _get_node(self) -> ScopeNode:
        if self._block is None:
            raise RuntimeError("this scope has not been entered; use it in `async with`")
        return self._block.node

    async def __aenter__(self) -> Self:
        if self._block is not None:
            raise RuntimeError("a scope can be entered only once; create a new one")
        self._block = self._enter_block()
        return self

    async def __aexit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        block = self._block
        if block is None or not block.begin_exit(error):
            return
        while True:
            try:
                while (awaitable := block.advance_exit()) is not None:
                    await awaitable
                break
            except (asyncio.CancelledError, SystemExit, KeyboardInterrupt) as interruption:
                block.interrupt_exit(interruption)  # the last two come from a signal handler
        if (exit_error := block.finish_exit(error)) is not None:
            raise exit_error
