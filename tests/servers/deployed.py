"""Applications that the command's tests serve."""

import asyncio
import gc
import os
import re
import signal
import sys
import threading
import time
from contextlib import asynccontextmanager
from pathlib import Path

from uvactor import Actor, ActorSystem, get_current_system
from uvactor_servers import App, Response


def create_app(**options):
    app = App(**options)
    app.get("/")(lambda request: Response(str(os.getpid())))
    app.get("/frozen")(lambda request: Response(str(gc.get_freeze_count())))
    app.get("/warning-options")(lambda request: Response(" ".join(sys.warnoptions)))
    app.get("/modules")(lambda request: Response(" ".join(sys.modules)))
    app.get("/loop")(lambda request: Response(type(asyncio.get_running_loop()).__module__))
    app.get("/env/{name}")(lambda request: Response(os.environ.get(request.params["name"], "unset")))

    @app.post("/echo")
    async def echo_body(request):
        print("handler started", flush=True)
        return Response(await request.body())

    @app.get("/sleep")
    async def sleep_asynchronously(request):
        await asyncio.sleep(float(request.query["seconds"]))
        return Response("done")

    @app.get("/block")
    def block_loop(request):
        print("handler started in", os.getpid(), flush=True)
        time.sleep(600)

    @app.get("/signal-other-thread")
    def block_with_pending_signal(request):
        signal.raise_signal(signal.SIGTERM)
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        time.sleep(600)

    @app.get("/backtrack")
    def hold_gil(request):
        print("handler started in", os.getpid(), flush=True)
        re.fullmatch("(a+)+b", "a" * 64)

    @app.get("/raise")
    def raise_error(request):
        if "reconfigure" in request.query:
            import logging.config

            logging.config.dictConfig({"version": 1})
        raise ValueError("error in the handler")

    @app.get("/fork")
    def terminate_forked_child(request):
        import multiprocessing  # not at module level: another test checks that the server does not import it

        context = multiprocessing.get_context("fork")
        start_event = context.Event()
        child = context.Process(target=lambda: (start_event.set(), time.sleep(10)))
        child.start()
        start_event.wait()
        child.terminate()
        child.join()
        return Response(str(child.exitcode))

    return app


class Sleeper(Actor):
    async def receive(self, seconds):
        await asyncio.sleep(seconds)


@asynccontextmanager
async def report_lifespan(system):
    """Fail or hang at start-up if the file named by $STARTUP_MODE_FILE says so, and print a line at shutdown."""
    mode_path = Path(os.environ.get("STARTUP_MODE_FILE", "/nonexistent"))
    if mode_path.exists():
        if mode_path.read_text() == "hang":
            await asyncio.Event().wait()
        raise RuntimeError("the database is unavailable")
    yield
    print("lifespan ended", flush=True)


@asynccontextmanager
async def hang_at_startup(system):
    print("start-up began", flush=True)
    await asyncio.Event().wait()
    yield


@asynccontextmanager
async def spawn_busy_actor(system):
    system.spawn(Sleeper, name="sleeper").tell(600)
    yield


@asynccontextmanager
async def spawn_idle_actor(system):
    get_current_system().spawn(Sleeper, name="sleeper")
    yield


@asynccontextmanager
async def open_own_system(system):
    async with ActorSystem() as own_system:
        own_system.spawn(Sleeper, name="sleeper")
        yield


def create_asgi_app(lifespan):
    """Return an ASGI application that runs `lifespan` and describes each request's scope."""

    async def handle_scope(scope, receive, send):
        if scope["type"] == "lifespan":
            await receive()
            async with lifespan(scope["uvactor.system"]):
                await send({"type": "lifespan.startup.complete"})
                await receive()
            await send({"type": "lifespan.shutdown.complete"})
        else:
            await send({"type": "http.response.start", "status": 200})
            body = f"{scope['scheme']} {scope['client'][0]} {scope['root_path']} {scope['path']}"
            await send({"type": "http.response.body", "body": body.encode()})

    return handle_scope


def wsgi_app(environ, start_response):
    return []


app = create_app()
app_with_lifespan = create_app(lifespan=report_lifespan)
app_with_actor = create_app(lifespan=spawn_idle_actor)
app_with_declared_actor = create_app(lifespan=spawn_idle_actor, per_worker_state=True)
app_with_busy_actor = create_app(lifespan=spawn_busy_actor)
hanging_app = create_app(lifespan=hang_at_startup)
asgi_app = create_asgi_app(report_lifespan)
asgi_app_with_actor = create_asgi_app(spawn_idle_actor)
asgi_app_with_own_system = create_asgi_app(open_own_system)
