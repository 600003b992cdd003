"""`App`: a route table and a lifespan."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any

from uvactor import Scope

from .._options import Options
from .request import Request
from .response import Response
from .router import Router
from .service import AppService
from .websocket import WebSocketHandler, WebSocketRoute

type Handler = Callable[[Request], Response | Awaitable[Response]]


class App:
    """A minimal HTTP application. Handlers are `def` or `async def`, and both run on the event loop.

    `lifespan(system)` returns an async context manager that is entered while the app is served; the value
    that it yields is `request.state`. Each worker process has its own state, so the `uvactor` command
    rejects multiple workers unless `per_worker_state` is true.
    """

    def __init__(
        self,
        *,
        lifespan: Callable[[Any], AbstractAsyncContextManager[object]] | None = None,
        per_worker_state: bool = False,
    ) -> None:
        self.lifespan = lifespan
        self.per_worker_state = per_worker_state
        self._router = Router()
        self._websocket_router: Router | None = None

    def route[H: Handler](self, path: str, methods: Iterable[str] = ("GET",)) -> Callable[[H], H]:
        """Register the decorated handler for `path` and `methods`.

        In `path`, `{name}` matches one segment and a final `{name:path}` all remaining segments.
        """
        if not isinstance(path, str):
            raise TypeError('a route requires a path, as in @app.get("/")')
        method_names = [methods] if isinstance(methods, str) else list(methods)

        def register_handler(handler: H) -> H:
            for method in method_names:
                self._router.add_route(method.upper(), path, handler)
            return handler

        return register_handler

    def get[H: Handler](self, path: str) -> Callable[[H], H]:
        """Register the decorated handler for GET, and for HEAD unless HEAD has its own handler."""
        return self.route(path, ["GET"])

    def post[H: Handler](self, path: str) -> Callable[[H], H]:
        """Register the decorated handler for POST."""
        return self.route(path, ["POST"])

    def put[H: Handler](self, path: str) -> Callable[[H], H]:
        """Register the decorated handler for PUT."""
        return self.route(path, ["PUT"])

    def patch[H: Handler](self, path: str) -> Callable[[H], H]:
        """Register the decorated handler for PATCH."""
        return self.route(path, ["PATCH"])

    def delete[H: Handler](self, path: str) -> Callable[[H], H]:
        """Register the decorated handler for DELETE."""
        return self.route(path, ["DELETE"])

    def websocket[H: WebSocketHandler](
        self, path: str, *, allowed_origins: Iterable[str] = ()
    ) -> Callable[[H], H]:
        """Register the decorated `async def` handler for WebSocket handshakes on `path`.

        A handshake whose Origin is another host gets 403, unless `allowed_origins` contains that origin or
        `"*"`. Raises `MissingExtra` if the `websockets` extra is not installed.
        """
        if not isinstance(path, str):
            raise TypeError('a route requires a path, as in @app.websocket("/")')

        def register_handler(handler: H) -> H:
            self._websocket_router = self._websocket_router or Router()
            self._websocket_router.add_route("WebSocket", path, WebSocketRoute(handler, allowed_origins))
            return handler

        return register_handler

    @asynccontextmanager
    async def _run_service(self, system: Scope, options: Options) -> AsyncIterator[AppService]:
        lifespan = self.lifespan(system) if self.lifespan else nullcontext()
        if not hasattr(lifespan, "__aenter__"):
            raise TypeError("lifespan must return an async context manager: add @asynccontextmanager to it")
        async with lifespan as state:
            yield AppService(system, options, self._router, self._websocket_router, state)
