"""The HTTP server for `GET /metrics`."""

import inspect
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Unpack

from prometheus_client import REGISTRY, Metric, generate_latest, registry

from uvactor import ActorSystem

from .._app.app import App
from .._app.request import Request
from .._app.response import Response
from .._options import ServerOptions
from .._server import Server, serve
from ._collector import ApplicationCollector, Collector

_TEXT_FORMAT_HEADERS = {"content-type": "text/plain; version=0.0.4; charset=utf-8"}


def serve_metrics(
    system: ActorSystem, /, *servers: Server, **options: Unpack[ServerOptions]
) -> AbstractAsyncContextManager[Server]:
    """Serve `GET /metrics` inside an `async with` block. `options` are those of `serve`, and must include `port`.

    The page covers `system`, `servers`, and everything in prometheus_client's default registry.
    """
    if "port" not in options:
        raise TypeError("serve_metrics() requires the keyword argument `port`")
    return serve_metrics_page(system, _create_renderer(Collector(system, *servers)), **options)


def serve_metrics_page(
    system: ActorSystem, render_page: Callable[[], bytes | Awaitable[bytes]], **options: Unpack[ServerOptions]
) -> AbstractAsyncContextManager[Server]:
    """Serve the result of `render_page` at `GET /metrics` inside an `async with` block."""
    app = App()

    @app.get("/metrics")
    async def get_metrics(request: Request) -> Response:
        page = render_page()
        return Response(await page if inspect.isawaitable(page) else page, headers=_TEXT_FORMAT_HEADERS)

    return serve(system, app, **options)


def create_process_renderer(system: ActorSystem, servers: Iterable[Server]) -> Callable[[], bytes]:
    """Return a function that renders the metrics of a process that the command has started."""
    return _create_renderer(ApplicationCollector(system, *servers))


def render_families(families: list[Metric]) -> bytes:
    """Return `families` in Prometheus's text format."""
    return generate_latest(_StaticCollector(families))


def _create_renderer(collector: Collector) -> Callable[[], bytes]:
    return lambda: render_families([*collector.collect(), *REGISTRY.collect()])


@dataclass
class _StaticCollector(registry.Collector):
    """Adapts a list of families to the interface that `generate_latest` requires."""

    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families
