"""The main function of a serving process, which is either the only process or one worker."""

import asyncio
import gc
import logging
import random
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any

from uvactor import ActorSystem

from .._server import Server, listen, serve
from ..echo import Echo
from .actor_state import check_actor_state
from .config import Config
from .environment import create_server_options
from .loader import create_app, import_app, import_loop_factory
from .logs import keep_loggers_enabled
from .signals import ShutdownController, block_signals, exit_immediately
from .tls import create_tls_context
lazy from ..metrics._endpoint import create_process_renderer, serve_metrics_page

log = logging.getLogger("uvactor.servers")

# Entered when the server is listening, and exited when shutdown begins.
type ServingContext = Callable[[ActorSystem, Server], AbstractAsyncContextManager[object]]

# The request count is polled, so that `--limit-max-requests` costs nothing per request.
_REQUEST_COUNT_INTERVAL = 0.05
_MIN_ACTOR_SHUTDOWN_TIMEOUT = 1.0
_DEFAULT_GC_THRESHOLD = 2000
_GC_THRESHOLD = 20_000


def run_single_process(config: Config) -> None:
    """Serve in this process until a signal or the request limit stops it."""
    options = create_server_options(config)
    shutdown = ShutdownController(config.max_shutdown_duration, exit_immediately, stops_on_hangup=True)

    @asynccontextmanager
    async def report_status(system: ActorSystem, server: Server) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            if config.metrics_port is not None:
                render_page = create_process_renderer(system, [server])
                page = serve_metrics_page(
                    system, render_page, host=config.metrics_host, port=config.metrics_port
                )
                log.info("Metrics on %s/metrics", (await stack.enter_async_context(page)).url)
            log.info("Listening on %s", server.url)
            yield
            log.info("Shutting down; send the signal again to exit immediately")

    def on_request_limit(limit: int) -> None:
        log.info("Reached the limit of %d requests", limit)
        shutdown.request_shutdown()

    run_server(config, options, shutdown, report_status, on_request_limit)


def run_server(
    config: Config,
    options: dict[str, Any],
    shutdown: ShutdownController,
    serving_context: ServingContext,
    on_request_limit: Callable[[int], object],
) -> None:
    """Load the application and serve it with `options` until `shutdown` is requested.

    `on_request_limit` is called once, with the limit, when `config.limit_max_requests` plus jitter is reached.
    """
    options = {**options, "ssl": create_tls_context(config)}
    # The import precedes the loop, because a module may call `asyncio.run`. A factory is called on the loop.
    with shutdown.allow_interruption():
        imported = import_app(config)
        loop_factory = import_loop_factory(config)
    keep_loggers_enabled()

    @asynccontextmanager
    async def open_server(system: ActorSystem) -> AsyncIterator[Server]:
        app = create_app(imported, config)
        is_echo = config.command == "echo"
        async with listen(system, Echo, **options) if is_echo else serve(system, app, **options) as server:
            # No loop iteration has run since the server began to listen, so it has accepted no connection yet.
            check_actor_state(app, config)
            keep_loggers_enabled()
            _tune_garbage_collector()
            async with serving_context(system, server):
                limit_watcher = asyncio.create_task(_watch_request_count(server, config, on_request_limit))
                try:
                    yield server
                finally:
                    limit_watcher.cancel()

    asyncio.run(_serve_until_shutdown(open_server, config, shutdown), loop_factory=loop_factory)


async def _serve_until_shutdown(
    open_server: Callable[[ActorSystem], AbstractAsyncContextManager[Server]],
    config: Config,
    shutdown: ShutdownController,
) -> None:
    """Run the three phases of a process, which differ in what ends them.

    A shutdown request cancels the start-up, and ends the serving phase gracefully. In the last phase the actors
    get `timeout_graceful_shutdown` to become idle. One `asyncio.timeout` cancels both the first and the last.
    """
    stop_event = asyncio.Event()
    actor_timeout = max(config.timeout_graceful_shutdown, _MIN_ACTOR_SHUTDOWN_TIMEOUT)
    try:
        async with asyncio.timeout(None) as deadline, AsyncExitStack() as stack:
            # A system starts threads. A signal that one of them received would not interrupt a blocked loop.
            with block_signals():
                system = await stack.enter_async_context(ActorSystem())
            shutdown.set_callback(lambda: None if deadline.expired() else deadline.reschedule(0))
            async with open_server(system) as server:
                deadline.reschedule(None)
                shutdown.set_callback(stop_event.set)
                try:
                    await stop_event.wait()
                finally:
                    shutdown.request_shutdown()  # after a failure too, the clean-up has a time limit
                if config.timeout_lame_duck and not shutdown.is_retiring:
                    server._disable_keep_alive()
                    await asyncio.sleep(config.timeout_lame_duck)
            deadline.reschedule(asyncio.get_running_loop().time() + actor_timeout)
    except TimeoutError:
        if not deadline.expired():
            raise
        if stop_event.is_set():
            log.warning("killed the actors that were still busy %g s after the last request", actor_timeout)
    finally:
        shutdown.set_callback(stop_event.set)  # `deadline` can no longer be rescheduled


def _tune_garbage_collector() -> None:
    """Keep collections from scanning the objects of start-up, and those of the requests in flight."""
    gc.collect()
    gc.freeze()
    # A few hundred suspended requests exceed the default threshold, and none of their objects is garbage.
    if gc.get_threshold()[0] == _DEFAULT_GC_THRESHOLD:  # otherwise the application has chosen its own
        gc.set_threshold(_GC_THRESHOLD)


async def _watch_request_count(server: Server, config: Config, on_limit: Callable[[int], object]) -> None:
    if config.limit_max_requests is not None:
        # Not the global generator: an application that seeds it would give all workers the same limit.
        limit = config.limit_max_requests + random.SystemRandom().randint(0, config.limit_max_requests_jitter)
        while sum(server.requests.values()) < limit:
            await asyncio.sleep(_REQUEST_COUNT_INTERVAL)
        on_limit(limit)
