"""The WebSocket routes of the reference application, as a uvactor `App`."""

from uvactor_servers import App, WebSocket

app = App()
subscribers: set[WebSocket] = set()


@app.websocket("/echo")
async def echo_messages(websocket: WebSocket) -> None:
    async for message in websocket:
        await websocket.send(message)


@app.websocket("/broadcast")
async def broadcast_messages(websocket: WebSocket) -> None:
    subscribers.add(websocket)
    try:
        async for message in websocket:
            for subscriber in subscribers:
                subscriber.ref.tell(message)
    finally:
        subscribers.remove(websocket)
