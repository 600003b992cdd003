"""Calls an ASGI application for each request: builds the scope and tracks the task."""

# Compiled by mypyc.

import asyncio
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import partial
from typing import Final, final
from urllib.parse import quote, unquote

from uvactor import Scope
from uvactor.extras import MissingExtra, require

from .._errors import HTTPError
from .._http.service import HttpService
from .._http.stream import HttpStream
from .._options import Options
from .._transport.protocol import log
from .http import HttpCall
from .service_async import run_call
from .types import ASGIApp, AsgiCall, AsgiScope

# Under 2.4, send() raises after a disconnect, and frameworks stop polling receive() for it.
_HTTP_SPEC_VERSION: Final = "2.3"
_WEBSOCKET_SPEC_VERSION: Final = "2.4"
_PERCENT_SIGN: Final = 37

_create_task: Final[Callable[..., asyncio.Task[None]]] = asyncio.Task
_copy_context: Final[Callable[[Context], Context]] = Context.copy


@final
class AsgiService(HttpService):
    """Serves an ASGI application. Each call runs in its own task, which may outlive its connection."""

    def __init__(self, actor_scope: Scope, options: Options, app: ASGIApp, state: dict[str, object]) -> None:
        super().__init__(actor_scope, options, None, supports_websocket=True)
        self.app = app
        self._state = state
        self._context = copy_context()
        self._get_task_factory = self.loop.get_task_factory
        self._tasks: dict[HttpStream, asyncio.Task[None]] = {}
        self._create_websocket_call = _load_websocket_factory()
        self._root_path = options.root_path
        self._raw_root_path = quote(options.root_path).encode()
        # Copying a dict is much faster than building one. `_build_scope` sets only the values that differ.
        self._scope_template: AsgiScope = {
            "type": "http",
            "asgi": None,
            "http_version": "1.1",
            "server": None,
            "client": None,
            "scheme": "http",
            "method": "GET",
            "root_path": options.root_path,
            "path": "",
            "raw_path": b"",
            "query_string": b"",
            "headers": None,
            "state": None,
            "extensions": None,
            "uvactor.system": actor_scope,
        }

    def handle_request(self, stream: HttpStream) -> object:
        if 0 < self.limit_concurrency <= len(self._tasks):
            stream.fail_request(HTTPError(503))
            return None
        stream.connection.get_local_address()  # cached now, because the socket may close before the task starts
        # Outside a read, the caller may be another request's `send`, which must not wait for this request.
        is_eager = stream.connection.is_in_read
        # Without a task factory, `loop.create_task` only adds the cost of forwarding its arguments.
        create_task = _create_task if self._get_task_factory() is None else self.loop.create_task
        task = create_task(run_call(self, stream), context=_copy_context(self._context), eager_start=is_eager)
        if not task.done():
            self._tasks[stream] = task
        return None

    def create_call(self, stream: HttpStream) -> tuple[AsgiCall | None, AsgiScope]:
        """Return the call, or None if a WebSocket handshake was rejected, and the scope."""
        scope = self._build_scope(stream)
        if stream.request.is_websocket:
            return self._create_websocket_call(stream, scope), scope
        return HttpCall(stream), scope

    def _build_scope(self, stream: HttpStream) -> AsgiScope:
        request = stream.request
        scope = self._scope_template.copy()
        raw_path = request.get_raw_path()
        path = raw_path.decode("utf-8", "replace")
        if request.http_version != "1.1":
            scope["http_version"] = request.http_version
        scope["server"] = stream.connection.get_local_address()
        scope["client"] = stream.get_client()
        scope["path"] = self._root_path + (unquote(path) if _PERCENT_SIGN in raw_path else path)
        scope["raw_path"] = self._raw_root_path + raw_path
        if request.query_index >= 0:
            scope["query_string"] = request.get_query_string()
        scope["headers"] = request.get_header_pairs()
        scope["state"] = self._state.copy()
        if request.is_websocket:
            del scope["method"]
            scope["type"] = "websocket"
            scope["asgi"] = {"version": "3.0", "spec_version": _WEBSOCKET_SPEC_VERSION}
            scope["scheme"] = "wss" if stream.is_secure() else "ws"
            scope["extensions"] = {"websocket.http.response": {}}
        else:
            if request.method != "GET":
                scope["method"] = request.method
            if stream.is_secure():
                scope["scheme"] = "https"
            scope["asgi"] = {"version": "3.0", "spec_version": _HTTP_SPEC_VERSION}
            scope["extensions"] = {"http.response.trailers": {}}
        return scope

    def remove_task(self, stream: HttpStream) -> None:
        if stream in self._tasks:  # absent if the task has never suspended
            del self._tasks[stream]
        stream.on_handler_finished()
        self.notify_if_drained()

    def count_unfinished(self) -> int:
        return len(self.connections) + len(self._tasks)

    def kill_connections(self) -> None:
        super().kill_connections()
        # Deferred until every task has started: one that is cancelled earlier never calls `remove_task`.
        self.loop.call_soon(self._cancel_tasks)

    def _cancel_tasks(self) -> None:
        for task in list(self._tasks.values()):
            task.cancel()


def _load_websocket_factory() -> Callable[[HttpStream, AsgiScope], AsgiCall | None]:
    """Import WebSocket support at startup, because no file descriptor may be free at the first handshake."""
    try:
        require("websockets", "websockets")
    except MissingExtra as error:
        return partial(_reject_websocket, error)
    from .websocket import create_websocket_call

    return create_websocket_call


def _reject_websocket(error: MissingExtra, stream: HttpStream, scope: AsgiScope) -> AsgiCall | None:
    log.error("cannot accept a WebSocket: %s", error)
    stream.fail_request(HTTPError(501, "WebSocket is not available"))
    return None
