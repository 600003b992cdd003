"""ASGI's lifespan protocol: startup before the first request, shutdown after the last."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from uvactor import Scope

from .._errors import StartupError
from .._options import Options
from .._transport.protocol import log
from .service import AsgiService
from .types import ASGIApp, AsgiMessage, AsgiScope


@asynccontextmanager
async def run_asgi_service(system: Scope, options: Options, app: ASGIApp) -> AsyncIterator[AsgiService]:
    """Yield the service for `app`, between the startup and the shutdown of its lifespan.

    If the lifespan fails in between, its resources are gone. The block is then cancelled, as a `TaskGroup` in
    the lifespan of an `App` would do, and `RuntimeError` is raised.
    """
    state: dict[str, object] = {}
    if options.lifespan == "off":
        yield AsgiService(system, options, app, state)
        return
    scope = {
        "type": "lifespan",
        "asgi": {"version": "3.0", "spec_version": "2.0"},
        "state": state,
        "uvactor.system": system,
    }
    lifespan = _Lifespan(app, scope)
    try:
        await lifespan.run_startup(is_required=options.lifespan == "on")
        try:
            async with lifespan.cancel_on_failure():
                yield AsgiService(system, options, app, state)
        finally:
            await lifespan.run_shutdown()
    finally:
        await lifespan.cancel_task()


class _Lifespan:
    """The task that calls the application with the lifespan scope, and the messages exchanged with it."""

    def __init__(self, app: ASGIApp, scope: AsgiScope) -> None:
        self._events: asyncio.Queue[AsgiMessage] = asyncio.Queue()
        self._replies: asyncio.Queue[AsgiMessage | None] = asyncio.Queue()  # None: the call has ended
        self._error: BaseException | None = None
        self._is_running = False  # from startup.complete until the next message from the application
        self._is_shutting_down = False
        self._has_failed = False
        self._cancel_scope: asyncio.Timeout | None = None
        self._task = asyncio.create_task(self._call_app(app, scope))

    async def run_startup(self, is_required: bool) -> None:
        reply = await self._send_event("lifespan.startup")
        if reply is None:
            if is_required and self._error is not None:
                raise StartupError(f"the application's lifespan failed: {self._error!r}") from self._error
            log.info("the application doesn't use the ASGI lifespan protocol (%r)", self._error)
        elif reply["type"] != "lifespan.startup.complete":
            raise StartupError(
                f"the application failed to start: {_get_failure_reason(reply)}"
            ) from self._error

    @asynccontextmanager
    async def cancel_on_failure(self) -> AsyncIterator[None]:
        """Cancel the block and raise `RuntimeError` if the lifespan fails, or has failed since its startup."""
        cancel_scope = asyncio.timeout(0 if self._has_failed else None)
        try:
            async with cancel_scope as self._cancel_scope:
                yield
        except TimeoutError:
            if not cancel_scope.expired():
                raise
            raise RuntimeError(
                "the server stopped because the application's lifespan failed"
            ) from self._error
        finally:
            self._cancel_scope = None

    async def run_shutdown(self) -> None:
        self._is_shutting_down = True
        if self._is_running:
            await self._send_event("lifespan.shutdown")

    async def cancel_task(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _send_event(self, event_type: str) -> AsgiMessage | None:
        """Send an event to the application and return its reply, or None if the call has ended."""
        self._events.put_nowait({"type": event_type})
        return await self._replies.get()

    async def _call_app(self, app: ASGIApp, scope: AsgiScope) -> None:
        try:
            await app(scope, self._events.get, self._handle_reply)
        except (Exception, SystemExit) as error:
            self._error = error
            if self._is_running:
                log.exception("the application's lifespan failed")
                self._record_failure()
        finally:
            self._replies.put_nowait(None)

    async def _handle_reply(self, message: AsgiMessage) -> None:
        # An application that ignores scope["type"] responds as if this were a request.
        message_type = message["type"]
        if not message_type.startswith("lifespan."):
            raise RuntimeError(f"unexpected ASGI message {message_type!r} in the lifespan")
        # Starlette also sends shutdown.failed when a task of its lifespan crashes, at any time.
        if self._is_running and message_type != "lifespan.shutdown.complete":
            failure = " failed to shut down" if self._is_shutting_down else "'s lifespan failed"
            log.error("the application%s: %s", failure, _get_failure_reason(message))
            self._record_failure()
        self._is_running = message_type == "lifespan.startup.complete"
        self._replies.put_nowait(message)

    def _record_failure(self) -> None:
        self._has_failed = True
        if self._cancel_scope is not None and not self._cancel_scope.expired():
            self._cancel_scope.reschedule(0)


def _get_failure_reason(reply: AsgiMessage) -> str:
    return str(reply.get("message") or reply["type"]).strip()
