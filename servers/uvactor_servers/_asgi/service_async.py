"""The coroutine of each ASGI call's task. It must be interpreted, because anyio inspects a task's coroutine."""

import asyncio
from typing import TYPE_CHECKING

from .._errors import ClientDisconnected
from .._http.stream import HttpStream
from .._transport.protocol import log

if TYPE_CHECKING:
    from .service import AsgiService


async def run_call(service: AsgiService, stream: HttpStream) -> None:
    """Call the application for `stream`, and log its exception unless a disconnect caused it."""
    call = None
    try:
        call, scope = service.create_call(stream)
        if call is not None:
            await service.app(scope, call.receive, call.send)
            call.on_return()
    except KeyboardInterrupt, GeneratorExit:
        raise
    except BaseException as error:
        if call is None:
            stream.abort_response()
            raise
        if not (isinstance(error, asyncio.CancelledError | ClientDisconnected) and call.is_disconnected()):
            log.exception("the ASGI application failed on %s", stream.request.format_for_log())
        call.on_error()
    finally:
        service.remove_task(stream)
