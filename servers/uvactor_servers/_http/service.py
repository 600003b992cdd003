"""`HttpService`: the base class of `App` and ASGI servers, as the protocols see them."""

# Compiled by mypyc.

from contextvars import Context
from time import gmtime
from typing import TYPE_CHECKING, Final

from uvactor import Ref, Scope
from uvactor.lowlevel import Port

from .._options import Options
from .._transport.connection_manager import ConnectionManager
from .actor import HttpConnection
from .proxy_headers import TrustedProxies
from .response_headers import encode_extra_headers

if TYPE_CHECKING:
    from .stream import HttpStream

_DAYS: Final = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_MONTHS: Final = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")


class HttpService(ConnectionManager):
    """The connections of one HTTP server. A subclass implements `handle_request` for its application.

    If `handler_context` is set, a request occupies an actor until its handler returns, and runs in a copy of
    that context. A protocol then needs one actor for each concurrent stream, and delivers the stream to the
    actor's `create_port`. If it is None, `handle_request` starts a task of its own and returns None, so a
    protocol may call it directly.
    """

    def __init__(
        self, actor_scope: Scope, options: Options, handler_context: Context | None, supports_websocket: bool
    ) -> None:
        super().__init__(actor_scope, options)
        self.handler_context = handler_context
        self.supports_websocket = supports_websocket
        self.has_access_log = options.access_log
        self.limit_request_body = options.limit_request_body
        self.trusted_proxies = TrustedProxies(options.forwarded_allow_ips) if options.proxy_headers else None
        self.extra_fields = encode_extra_headers(options.headers)  # added to every response
        self.date = _format_current_date()  # the value of the Date header

    def handle_request(self, stream: HttpStream) -> object:
        """Respond on `stream`, or start to. Returns None, or a coroutine for the actor to await."""
        raise NotImplementedError

    def spawn_actor(self) -> Ref[object, None]:
        """Spawn an actor to handle requests, one at a time."""
        return self.actor_scope.spawn(HttpConnection, on_failure="stop")

    def create_port(self, ref: Ref[object, None]) -> Port:
        """Return a port that runs `handle_request` as the actor `ref` for each stream delivered to it."""
        return Port(ref, self.handle_request, self.handler_context)

    def check_timeouts(self) -> None:
        self.date = _format_current_date()
        super().check_timeouts()


def _format_current_date() -> bytes:
    # email.utils.formatdate does this too, but importing it loads most of the email package.
    year, month, day, hour, minute, second, weekday = gmtime()[:7]
    time_of_day = f"{hour:02}:{minute:02}:{second:02}"
    return f"{_DAYS[weekday]}, {day:02} {_MONTHS[month - 1]} {year} {time_of_day} GMT".encode()
