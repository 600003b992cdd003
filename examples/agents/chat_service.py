"""A chat service with one durable conversation for each user. A turn resumes after a crash.

Set OPENAI_BASE_URL and OPENAI_MODEL, then run: uvactor http chat_service:app --workers 2

    curl -N localhost:8000/chats/ada/events
    curl localhost:8000/chats/ada -d 'Order a pizza.'
    curl -X DELETE localhost:8000/chats/ada/turns/TURN_ID
"""

import os

import msgspec

from uvactor.agents import AgentEntity, AgentError, Model, Profile
from uvactor.durable import open_entities
from uvactor_servers import App, Request, Response

model = Model(os.environ["OPENAI_MODEL"])


def place_order(item: str) -> str:
    """Order an item for the user."""
    with open("orders.log", "a") as orders:
        print(repr(item), file=orders)
    return f"ordered {item}"


class Chat(AgentEntity):
    def create_profile(self) -> Profile:
        return Profile(model, "You take orders.", [place_order])


app = App(lifespan=lambda system: open_entities(system, [Chat], store="chats.db"))


@app.post("/chats/{user}")
async def send_prompt(request: Request) -> Response:
    chat = request.state.get_proxy(Chat, request.params["user"], request.headers.get("idempotency-key"))
    try:
        return Response.text(await chat.send_prompt((await request.body()).decode()))
    except (AgentError, ValueError) as error:  # ValueError: invalid UTF-8, or a reused idempotency key.
        return Response.text(str(error), status=502 if isinstance(error, AgentError) else 400)


@app.delete("/chats/{user}/turns/{turn_id}")
async def cancel_turn(request: Request) -> Response:
    await Chat.cancel_turn(request.state, request.params["user"], request.params["turn_id"])
    return Response(status=202)


@app.get("/chats/{user}")
async def read_messages(request: Request) -> Response:
    return Response.json(await request.state.get_proxy(Chat, request.params["user"]).read_messages())


@app.get("/chats/{user}/events")
def stream_events(request: Request) -> Response:
    async def encode_events():
        async with request.state.subscribe_events(Chat, request.params["user"]) as events:
            yield b": subscribed\n\n"
            async for event in events:
                yield b"data: %b\n\n" % msgspec.json.encode(event)

    return Response.stream(encode_events(), headers={"content-type": "text/event-stream"})
