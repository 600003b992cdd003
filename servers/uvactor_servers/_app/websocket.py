"""`WebSocket`, the argument of a WebSocket handler, and the route that runs such a handler.

The connection's actor awaits the handler, and is therefore busy until it returns. `WebSocket.ref` is a second
actor, spawned on first use, that only forwards messages to the client.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Self

from uvactor import Actor, Ref, State, Terminated
from uvactor.extras import require
from uvactor.lowlevel import request_kill, request_stop

from .._errors import ClientDisconnected, HTTPError
from .._transport.protocol import log
from .._transport.protocol_async import drain
from .._websocket.origins import OriginPolicy
from .request import Request

if TYPE_CHECKING:
    from .._websocket.session import WebSocketSession

type WebSocketHandler = Callable[[WebSocket], Awaitable[object]]

# After a disconnect, a handler that reads messages has this long to process each one that remains.
_RECEIVE_GRACE_PERIOD = 1.0
# The sender never blocks, so its mailbox only has to hold a burst. `limit_output` bounds a slow client.
_SENDER_MAILBOX_SIZE = 100_000


class WebSocketSender(Actor[str | bytes, None]):
    """The actor behind `WebSocket.ref`. Sends each message to the client."""

    def __init__(self, session: WebSocketSession) -> None:
        self._session = session

    async def on_start(self) -> None:
        session = self._session
        while not session.is_accepted and not session.is_disconnected():
            await session.connection.wait_for_state_change()

    def receive(self, message: str | bytes) -> None:
        self._session.push_message(message)


class WebSocket:
    """One WebSocket connection. `async for` yields each message, and ends when the connection closes."""

    __slots__ = ("_handler_task", "_may_cancel_handler", "_ref", "_session", "request")

    def __init__(self, request: Request, session: WebSocketSession) -> None:
        self.request: Request = request
        """The handshake request."""
        self._session = session
        self._ref: Ref[str | bytes, None] | None = None
        self._handler_task = asyncio.current_task()
        self._may_cancel_handler = True  # until the handler returns, closes, or is told of the disconnect
        session.on_disconnect = self._handle_disconnect

    @property
    def ref(self) -> Ref[str | bytes, None]:
        """An actor that sends each message to the client. It terminates when the connection closes."""
        if self._ref is None:
            session = self._session
            self._ref = session.stream.service.actor_scope.spawn(
                WebSocketSender, session, on_failure="stop", mailbox=_SENDER_MAILBOX_SIZE
            )
            self._ref.add_watcher(self._handle_sender_termination)
            if session.is_disconnected():
                request_stop(self._ref)
        return self._ref

    async def accept(self, subprotocol: str | None = None) -> None:
        """Complete the handshake. The first `send` or `receive` does this implicitly.

        Raises `ValueError` if the client did not offer `subprotocol`, `RuntimeError` if the handshake is
        already complete, and `ClientDisconnected` if the client has disconnected.
        """
        session = self._session
        if session.is_accepted:
            raise RuntimeError("the WebSocket is already accepted")
        if subprotocol is not None and subprotocol not in session.subprotocols:
            raise ValueError(
                f"the client did not offer the subprotocol {subprotocol!r}, only {session.subprotocols!r}"
            )
        session.accept(subprotocol)

    async def send(self, message: str | bytes) -> None:
        """Send a `str` as a text message or `bytes` as a binary one, and wait under backpressure.

        Raises `ClientDisconnected` if the connection is closing.
        """
        session = self._session
        try:
            if not session.is_accepted:
                session.accept(None)
            if session.is_write_paused():
                await drain(session.connection)  # before writing, so that a cancelled send buffers nothing
            if session.send_message(message):
                await drain(session.connection)
        except ClientDisconnected:
            self._record_disconnect_delivery()
            raise

    async def receive(self) -> str | bytes:
        """Return the next message. Cancellation loses no message.

        Raises `ClientDisconnected` once the connection is closing and every message has been returned.
        """
        try:
            return await self.__anext__()
        except StopAsyncIteration:
            raise ClientDisconnected(
                f"the WebSocket was closed with code {self._session.close_code}"
            ) from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str | bytes:
        session = self._session
        if not session.is_accepted and not session.is_disconnected():
            session.accept(None)
        while (message := session.poll_message()) is None:
            if (waiter := session.wait_for_message()) is None:
                self._record_disconnect_delivery()
                raise StopAsyncIteration
            await waiter
        return message

    async def close(self, code: int = 1000, reason: str = "") -> None:
        """Send the messages queued for `ref`, then a close frame. Before `accept`, respond with 403.

        Does nothing if the connection is already closing. Raises `ValueError` if `code` is reserved or
        `reason` is longer than 123 bytes.
        """
        self._record_disconnect_delivery()
        if self._ref is not None and not self._session.is_disconnected() and self._session.is_accepted:
            self._ref.remove_watcher(self._handle_sender_termination)
            await self._ref.stop()
        self._session.close(code, reason)

    def __repr__(self) -> str:
        return f"<WebSocket {self.request.path!r}>"

    def _handle_sender_termination(self, terminated: Terminated) -> None:
        self._session.close(1011 if terminated.state is State.FAILED else 1000, "")

    def _record_disconnect_delivery(self) -> None:
        """Let the handler clean up without cancellation, unless only one of its subtasks was told."""
        if asyncio.current_task() is self._handler_task:
            self._may_cancel_handler = False

    def _handle_disconnect(self) -> None:
        if self._ref is not None:
            request_stop(self._ref)
        self._schedule_cancellation()

    def _schedule_cancellation(self) -> None:
        if self._may_cancel_handler:
            poll_count = self._session.poll_count
            delay = _RECEIVE_GRACE_PERIOD if poll_count else 0
            self._session.stream.service.loop.call_later(delay, self._cancel_idle_handler, poll_count)

    def _cancel_idle_handler(self, previous_poll_count: int) -> None:
        session = self._session
        if session.poll_count != previous_poll_count:
            self._schedule_cancellation()
        elif self._may_cancel_handler and session.connection.ref is not None:
            request_kill(session.connection.ref)


class WebSocketRoute:
    """Runs a WebSocket handler for each handshake request that it is called with."""

    def __init__(self, handler: WebSocketHandler, allowed_origins: Iterable[str]) -> None:
        require("websockets", "websockets")
        # Imported now, because no file descriptor may be free when the first handshake arrives.
        from .._websocket.handshake import create_session

        self._create_session = create_session
        self._handler = handler
        self._origin_policy = OriginPolicy(allowed_origins)

    async def __call__(self, request: Request) -> None:
        # The handler resumes for each message, which costs less in a plain task than in the actor's.
        await asyncio.create_task(self._run_handler(request), eager_start=True)

    async def _run_handler(self, request: Request) -> None:
        if not self._origin_policy.is_allowed(request.headers.get("origin"), request.headers["host"]):
            request._stream.fail_request(HTTPError(403, "The Origin is not allowed to open this WebSocket"))
            return
        session = self._create_session(request._stream)
        if session is None:
            return
        websocket = WebSocket(request, session)
        try:
            await self._handler(websocket)
            await websocket.close()
        except (Exception, SystemExit) as error:  # in a task, SystemExit would stop the event loop
            _report_exception(session, error)
        finally:
            websocket._may_cancel_handler = False
            if session.is_accepted:
                session.close(1011, "")  # does nothing unless the handler failed or was cancelled


def _report_exception(session: WebSocketSession, error: BaseException) -> None:
    """Log a handler's exception unless it is a rejection or a disconnect, and reject a pending handshake."""
    if isinstance(error, HTTPError) and not session.is_accepted:
        session.reject(error)
        return
    is_disconnect = BaseExceptionGroup("", [error]).split(ClientDisconnected)[1] is None
    if not (is_disconnect and session.is_disconnected()):
        log.error(
            "the WebSocket handler of %s failed", session.stream.request.format_for_log(), exc_info=error
        )
    if not session.is_accepted:
        session.reject(HTTPError(500))
