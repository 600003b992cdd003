"""FastAPI, Starlette and Django applications that do not import uvactor."""

import asyncio
import contextvars
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import BackgroundTasks, Depends, FastAPI, Request, WebSocket
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import FileResponse, RedirectResponse, Response, StreamingResponse
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route


class Item(BaseModel):
    name: str
    price: float


def create_fastapi_app(events):
    @asynccontextmanager
    async def run_lifespan(app):
        events.append("started")
        yield {"greeting": "hello"}
        events.append("stopped")

    app = FastAPI(lifespan=run_lifespan)
    app.add_middleware(GZipMiddleware)
    tag = contextvars.ContextVar("tag")

    @app.middleware("http")
    async def add_header(request, call_next):
        tag.set(request.headers.get("x-tag"))
        response = await call_next(request)
        response.headers["x-middleware"] = "yes"
        return response

    def get_greeting(request: Request):
        yield request.state.greeting

    @app.get("/items/{name}")
    def get_item(
        name: str, request: Request, greeting: Annotated[str, Depends(get_greeting)], count: int = 1
    ):
        return [greeting, name, count, tag.get(), str(request.url), request.client.host, request.cookies]

    @app.post("/items", status_code=201)
    async def create_item(item: Item, tasks: BackgroundTasks):
        tasks.add_task(events.append, item.name)
        return item

    @app.post("/echo")
    async def echo_body(request: Request):
        return Response(await request.body())

    @app.delete("/items/{name}", status_code=204)
    async def delete_item(name: str):
        pass

    @app.api_route("/file", methods=["GET", "HEAD"])
    async def get_file():
        return FileResponse(__file__)

    @app.get("/login")
    async def log_in():
        response = RedirectResponse("/items/a")
        response.set_cookie("a", "1")
        response.set_cookie("b", "2")
        return response

    @app.get("/fail")
    async def raise_error():
        raise KeyError("handler error")

    @app.get("/events")
    async def stream_events(unbounded: bool = False):
        async def generate_events():
            try:
                for number in range(3):
                    yield f"data: {number}\n\n"
                await asyncio.sleep(600 if unbounded else 0)
            finally:
                events.append("stream closed")

        return StreamingResponse(generate_events(), media_type="text/event-stream")

    @app.websocket("/uppercase")
    async def echo_uppercase(socket: WebSocket):
        await socket.accept()
        async for text in socket.iter_text():
            await socket.send_json({"text": text.upper()})
        events.append("socket closed")

    return app


def create_starlette_app(events):
    async def wait_for_disconnect(request):
        events.append("waiting")
        while not await request.is_disconnected():
            await asyncio.sleep(0.005)
        events.append("disconnected")
        return PlainTextResponse("too late")

    return Starlette(routes=[Route("/", wait_for_disconnect)])


urlpatterns = []


def create_django_app():
    from django.conf import settings
    from django.core.asgi import get_asgi_application
    from django.http import JsonResponse
    from django.urls import path

    def submit_form(request, name):
        uploads = {key: len(upload.read()) for key, upload in request.FILES.items()}
        return JsonResponse({"name": name, "form": request.POST.dict(), "uploads": uploads})

    if not settings.configured:
        settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["127.0.0.1"], LOGGING_CONFIG=None)
        urlpatterns.append(path("form/<str:name>", submit_form))
    return get_asgi_application()
