"""ASGI 3 on top of `HttpStream`: HTTP, WebSocket and lifespan."""
