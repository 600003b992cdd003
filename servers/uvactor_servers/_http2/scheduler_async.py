"""The coroutine of a `StreamActor`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .scheduler import StreamActor


async def await_handler(actor: StreamActor, coroutine: Any) -> None:
    """Await a handler, then release `actor`. An exception terminates the actor instead."""
    await coroutine
    actor.finish_stream()
