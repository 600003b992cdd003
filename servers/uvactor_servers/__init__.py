"""TCP and HTTP servers in which every connection is an actor."""

lazy from ._app.app import App
lazy from ._app.request import Request
lazy from ._app.response import HeadersLike, Response
lazy from ._app.websocket import WebSocket
lazy from ._asgi.types import ASGIApp
lazy from ._errors import ClientDisconnected, HTTPError, StartupError
lazy from ._http.headers import Headers, Query
lazy from ._options import Options, ServerOptions
lazy from ._server import Server, listen, serve
lazy from ._tcp.connection import Connection, LineConnection
lazy from ._transport.sockets import bind
lazy from .echo import Echo

__all__ = [
    "ASGIApp",
    "App",
    "ClientDisconnected",
    "Connection",
    "Echo",
    "HTTPError",
    "Headers",
    "HeadersLike",
    "LineConnection",
    "Options",
    "Query",
    "Request",
    "Response",
    "Server",
    "ServerOptions",
    "StartupError",
    "WebSocket",
    "bind",
    "listen",
    "serve",
]
