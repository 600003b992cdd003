"""uvicorn's flags that select something fixed in uvactor.

Each is a hidden flag with its `UVICORN_*` variable. A value that describes what uvactor does anyway is
accepted. Any other value is an error that names the alternative, so that no setting is ignored.
"""

from dataclasses import dataclass

import click
from click import Context, Parameter


@dataclass(frozen=True)
class FixedSetting:
    """One of uvicorn's settings, the values that match uvactor's behaviour, and the error for other values."""

    name: str
    accepted_values: tuple[str | bool, ...]
    remedy: str
    is_switch: bool = False  # has the forms --name and --no-name

    def validate_value(self, context: Context, parameter: Parameter, value: str | bool | None) -> None:
        """Raise `click.BadParameter` unless `value` is absent or one of `accepted_values`."""
        if value is not None and value not in self.accepted_values:
            raise click.BadParameter(f"{value!r} is not supported; {self.remedy}", context, parameter)


FIXED_SETTINGS = (
    FixedSetting(
        "interface",
        ("auto", "asgi3"),
        "wrap a WSGI application in asgiref.wsgi.WsgiToAsgi, or use the framework's ASGI entry point",
    ),
    FixedSetting("http", ("auto", "httptools"), "the HTTP/1.1 parser is always httptools"),
    FixedSetting(
        "ws", ("auto", "websockets", "websockets-sansio"), "WebSocket always uses the websockets library"
    ),
    FixedSetting("ssl_version", ("17",), "the protocol is always ssl.PROTOCOL_TLS_SERVER (17)"),
    FixedSetting("ws_max_queue", (), "reading pauses while the application has unread messages"),
    FixedSetting("h11_max_incomplete_event_size", (), "use --limit-request-head"),
    FixedSetting("limit_connection_max_age", (), "set a maximum connection age in the proxy"),
    FixedSetting("server_header", (False,), "use --header server:NAME", is_switch=True),
    FixedSetting("date_header", (True,), "every response has a Date header", is_switch=True),
    FixedSetting("use_colors", (False,), "set a colour formatter with --log-config", is_switch=True),
    FixedSetting(
        "reset_contextvars", (False,), "each request already runs in its own context copy", is_switch=True
    ),
)
