"""Backpressure for producers: the coroutine that waits until output can be written."""

import asyncio
from typing import Protocol

from .._errors import ClientDisconnected


class Writer(Protocol):
    """A flow-controlled destination: a `BaseProtocol` or an `HttpStream`."""

    @property
    def is_closing(self) -> bool: ...

    @property
    def is_write_paused(self) -> bool: ...

    def flush(self) -> None: ...

    def wait_for_state_change(self) -> asyncio.Future[None]: ...


async def drain(writer: Writer) -> None:
    """Yield to the event loop, and wait while `writer` is paused.

    Raises `ClientDisconnected` if `writer` is closing.
    """
    writer.flush()
    if not writer.is_write_paused:
        await asyncio.sleep(0)
    while writer.is_write_paused:
        await writer.wait_for_state_change()
    if writer.is_closing:
        raise ClientDisconnected
