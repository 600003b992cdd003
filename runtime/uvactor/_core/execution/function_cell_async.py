"""The coroutine behind `Context.receive`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .handler_task_async import PAUSE

if TYPE_CHECKING:
    from .function_cell import FunctionCell


async def receive_message(
    cell: FunctionCell, timeout: float | None, where: Callable[..., object] | None, is_iterating: bool
) -> object:
    """Return the next message that `where` accepts. `is_iterating` selects how a stop is signalled."""
    awaitable: Any = cell.begin_receive(timeout, where, is_iterating)
    while awaitable is not None:
        try:
            await awaitable
        finally:
            if awaitable is not PAUSE:
                cell.end_wait(awaitable)
        awaitable = cell.continue_receive(timeout, where, is_iterating)
    return cell.message
