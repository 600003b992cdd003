"""The servers of the soak test, in one process: an App and an ASGI application, with and without HTTP/2,
and a TCP service.

Their responses are pseudo-random bytes that the client also derives, so it detects any wrong byte.
"""

import asyncio
import gc
import json
import logging
import resource
import signal
import sys
from contextlib import AsyncExitStack, suppress

import uvactor
from tests.soak.payload import generate_chunks, generate_payload
from uvactor_servers import App, LineConnection, Response, listen, serve


class InjectedError(Exception):
    """A handler failure that a client requested."""


app = App()


@app.get("/bytes/{seed}/{size}")
def get_bytes(request):
    return Response(generate_payload(request.params["seed"], int(request.params["size"])))


@app.get("/stream/{seed}/{size}")
def get_stream(request):
    async def generate_body():
        for chunk in generate_chunks(request.params["seed"], int(request.params["size"])):
            yield chunk

    return Response.stream(generate_body())


@app.post("/echo")
async def echo_body(request):
    return Response(await request.body())


@app.get("/crash")
def raise_error(request):
    raise InjectedError


@app.get("/crash-in-body")
def raise_error_in_body(request):
    async def generate_body():
        yield b"partial"
        raise InjectedError

    return Response.stream(generate_body())


def generate_replies(message):
    """Return the replies to a WebSocket message: bytes are echoed, and text is "crash" or a byte count."""
    if message == "crash":
        raise InjectedError
    return [message] if isinstance(message, bytes) else generate_chunks(0, int(message))


@app.websocket("/websocket")
async def answer_messages(websocket):
    async for message in websocket:
        for reply in generate_replies(message):
            await websocket.send(reply)


async def answer_asgi_messages(receive, send):
    await receive()
    await send({"type": "websocket.accept"})
    with suppress(OSError):  # `send` raises it after a disconnection
        while (event := await receive())["type"] == "websocket.receive":
            for reply in generate_replies(event.get("text") or event["bytes"]):
                await send({"type": "websocket.send", "bytes": reply})


async def asgi_app(scope, receive, send):
    """Serve the same routes as `app`."""
    if scope["type"] == "websocket":
        await answer_asgi_messages(receive, send)
        return
    route, *arguments = scope["path"][1:].split("/")
    if route == "crash":
        raise InjectedError
    chunks, headers = [b"partial"], []
    if route == "echo":
        chunks, message = [], {"more_body": True}
        while message["more_body"]:
            message = await receive()
            if message["type"] == "http.disconnect":
                return
            chunks.append(message["body"])
    elif arguments:
        chunks = generate_chunks(arguments[0], int(arguments[1]))
        if route == "bytes":
            headers = [(b"content-length", arguments[1].encode())]

    async def wait_for_disconnect():
        while (await receive())["type"] != "http.disconnect":
            pass

    await send({"type": "http.response.start", "status": 200, "headers": headers})
    disconnect_task = asyncio.create_task(wait_for_disconnect())
    try:
        for chunk in chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            if disconnect_task.done():
                return
    finally:
        disconnect_task.cancel()
    if route == "crash-in-body":
        raise InjectedError
    await send({"type": "http.response.body"})


class PayloadConnection(LineConnection):
    def on_line(self, line):
        if line == b"crash":
            raise InjectedError
        seed, size = line.decode().split()
        self.write(generate_payload(seed, int(size)))


def is_unexpected_record(record):
    return not (record.exc_info and isinstance(record.exc_info[1], InjectedError))


def print_allocated_blocks():
    gc.collect()
    print("Blocks", sys.getallocatedblocks(), flush=True)


async def main(timeout, descriptor_limit):
    stop_event = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop_event.set)
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, print_allocated_blocks)
    options = {"port": 0, "timeout_write": timeout, "timeout_head": timeout, "timeout_body": timeout}
    async with uvactor.ActorSystem() as system, AsyncExitStack() as stack:
        servers = {
            "app": await stack.enter_async_context(serve(system, app, **options)),
            "asgi": await stack.enter_async_context(serve(system, asgi_app, lifespan="off", **options)),
            "app-http2": await stack.enter_async_context(serve(system, app, http2=True, **options)),
            "asgi-http2": await stack.enter_async_context(
                serve(system, asgi_app, http2=True, lifespan="off", **options)
            ),
            "tcp": await stack.enter_async_context(listen(system, PayloadConnection, **options)),
        }
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptor_limit, descriptor_limit))
        print("Ports", json.dumps({name: server.port for name, server in servers.items()}), flush=True)
        await stop_event.wait()
        await stack.aclose()
        await system.settle()
        print("Actors left:", len(system.snapshot()), flush=True)


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING, format="%(levelname)s: %(message)s")
    logging.getLogger().handlers[0].addFilter(is_unexpected_record)
    uvactor.run(main(float(sys.argv[1]), int(sys.argv[2])))
