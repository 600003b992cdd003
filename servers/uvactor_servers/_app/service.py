"""Routes each request of an `App` and calls its handler."""

# Compiled by mypyc.

from contextvars import copy_context
from typing import final

from uvactor import Scope

from .._http.service import HttpService
from .._http.stream import HttpStream
from .._options import Options
from .request import Request
from .response import Response
from .router import Route, Router, split_path
from .send import send_exception, try_send_response
from .send_async import send_result


@final
class AppService(HttpService):
    """Serves an `App`. A handler runs as the actor that its stream was delivered to."""

    def __init__(
        self,
        actor_scope: Scope,
        options: Options,
        router: Router,
        websocket_router: Router | None,
        state: object,
    ) -> None:
        super().__init__(
            actor_scope, options, copy_context(), supports_websocket=websocket_router is not None
        )
        self._websocket_router = websocket_router
        self._router = router
        self._state = state

    def handle_request(self, stream: HttpStream) -> object:
        method, raw_path = stream.request.method, stream.request.get_raw_path()
        params = None
        try:
            if stream.request.is_websocket:
                # The parser has stopped, even if no WebSocket route matches.
                stream.request.keep_alive = False
                segments = split_path(raw_path)
                route = self._find_websocket_route(segments)
                if route is not None:
                    return route.handler(Request(stream, route.extract_params(segments), self._state))
            route = self._router.find_static_route(method, raw_path)
            if route is None:
                segments = split_path(raw_path)
                route = self._router.find_route(method, segments)
                if route is None:
                    try_send_response(stream, self._create_no_route_response(segments))
                    return None
                params = route.extract_params(segments)
            result = route.handler(Request(stream, params, self._state))
            if not try_send_response(stream, result):
                return send_result(stream, result)
        except Exception as error:
            send_exception(stream, error)
        return None

    def _find_websocket_route(self, segments: list[str]) -> Route | None:
        router = self._websocket_router
        return None if router is None else router.find_route("WebSocket", segments)

    def _create_no_route_response(self, segments: list[str]) -> Response:
        allowed_methods = self._router.get_allowed_methods(segments)
        if allowed_methods:
            return Response.text("Method Not Allowed", 405, {"allow": ", ".join(allowed_methods)})
        if self._find_websocket_route(segments) is not None:
            return Response.text("This path requires a WebSocket handshake", 426, {"upgrade": "websocket"})
        return Response.text("Not Found", 404)
