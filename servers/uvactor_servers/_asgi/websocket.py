"""Translates between ASGI's `websocket.*` messages and a `WebSocketSession`."""

from .._errors import ClientDisconnected, HTTPError
from .._http.stream import HttpStream
from .._transport.protocol import log
from .._transport.protocol_async import drain
from .._websocket.handshake import create_session
from .._websocket.session import WebSocketSession
from .http import HttpCall, add_message_headers, convert_to_dict
from .types import AsgiMessage, AsgiScope


def create_websocket_call(stream: HttpStream, scope: AsgiScope) -> WebSocketCall | None:
    """Return the call for a handshake and complete its `scope`. Return None if the handshake was invalid."""
    session = create_session(stream)
    if session is None:
        return None
    scope["subprotocols"] = session.subprotocols
    return WebSocketCall(session)


class WebSocketCall:
    """The `receive` and `send` callables of one WebSocket."""

    __slots__ = ("_is_connect_delivered", "_rejection", "_session")

    def __init__(self, session: WebSocketSession) -> None:
        self._session = session
        self._is_connect_delivered = False
        self._rejection: HttpCall | None = None  # sends the response of the websocket.http.response extension

    async def receive(self) -> AsgiMessage:
        """Return `websocket.connect`, then each message, then `websocket.disconnect`."""
        if not self._is_connect_delivered:
            self._is_connect_delivered = True
            return {"type": "websocket.connect"}
        session = self._session
        while (message := session.poll_message()) is None:
            if (waiter := session.wait_for_message()) is None:
                return {
                    "type": "websocket.disconnect",
                    "code": session.close_code,
                    "reason": session.close_reason,
                }
            await waiter
        return {"type": "websocket.receive", "text" if type(message) is str else "bytes": message}

    async def send(self, message: AsgiMessage) -> None:
        """Apply `message`, and wait under backpressure. Raises `ClientDisconnected` after a disconnect."""
        session, message_type = self._session, message["type"]
        if not session.is_accepted:
            await self._answer_handshake(message_type, message)
        elif message_type == "websocket.send":
            if session.is_write_paused():
                await drain(session.connection)  # before writing, so that a cancelled send buffers nothing
            data = message.get("bytes")
            if session.send_message(message["text"] if data is None else data):
                await drain(session.connection)
        elif message_type == "websocket.close":
            session.close(message.get("code") or 1000, message.get("reason") or "")
        else:
            raise RuntimeError(f"expected 'websocket.send' or 'websocket.close', not {message_type!r}")

    async def _answer_handshake(self, message_type: str, message: AsgiMessage) -> None:
        session = self._session
        if session.is_disconnected():
            raise ClientDisconnected
        if message_type.startswith("websocket.http.response.") or self._rejection is not None:
            self._rejection = self._rejection or HttpCall(session.stream)
            await self._rejection.send({**message, "type": message_type.removeprefix("websocket.")})
        elif message_type == "websocket.accept":
            add_message_headers(session.response_headers, convert_to_dict(message))
            session.accept(message.get("subprotocol"))
        elif message_type == "websocket.close":
            session.reject(HTTPError(403))
        else:
            raise RuntimeError(f"expected 'websocket.accept' or 'websocket.close', not {message_type!r}")

    def is_disconnected(self) -> bool:
        return self._session.is_disconnected()

    def on_return(self) -> None:
        if self._session.is_accepted:
            self._session.close(1000, "")
        elif not self._session.is_disconnected() and not self._session.connection.is_eof:
            log.error("the ASGI application returned without answering a WebSocket handshake")
            self.on_error()

    def on_error(self) -> None:
        if self._session.is_accepted:
            self._session.close(1011, "")
        else:
            self._session.reject(HTTPError(500))
