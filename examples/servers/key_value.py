"""A key-value service that keeps its state in actors, with a feed of its changes.

uvactor http key_value:app --app-dir examples/servers
curl -N localhost:8000/events
curl -X PUT localhost:8000/keys/colour -d '"green"'
curl localhost:8000/keys/colour
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import msgspec

from uvactor import Actor, ActorSystem, Ref
from uvactor_servers import App, HTTPError, Request, Response

SHARD_COUNT = 4
MAX_UNREAD_EVENTS = 1000


@dataclass(frozen=True)
class Entry:
    key: str
    value: object
    version: int


@dataclass
class Get:
    key: str


@dataclass
class Put:
    key: str
    value: object


@dataclass
class Delete:
    key: str


@dataclass
class Subscribe:
    events: asyncio.Queue[bytes | None]


@dataclass
class Unsubscribe:
    events: asyncio.Queue[bytes | None]


class Shard(Actor):
    """Stores one partition of the keys. It handles one message at a time, so it needs no lock."""

    def __init__(self, feed: Ref) -> None:
        self.feed = feed
        self.entries: dict[str, Entry] = {}

    def receive(self, message: Get | Put | Delete) -> Entry | None:
        entry = self.entries.get(message.key)
        match message:
            case Put(key, value):
                entry = Entry(key, value, entry.version + 1 if entry else 1)
                self.publish_event(b"put", entry)
                self.entries[key] = entry
            case Delete(key) if entry:
                self.publish_event(b"delete", entry)
                del self.entries[key]
        return entry

    def publish_event(self, event: bytes, entry: Entry) -> None:
        self.feed.tell(b"event: %b\ndata: %b\n\n" % (event, msgspec.json.encode(entry)))


class Feed(Actor):
    """Sends each change to every subscriber. Disconnects one that has MAX_UNREAD_EVENTS queued."""

    def __init__(self) -> None:
        self.subscribers: set[asyncio.Queue[bytes | None]] = set()

    def receive(self, message: Subscribe | Unsubscribe | bytes) -> None:
        match message:
            case Subscribe(events):
                self.subscribers.add(events)
            case Unsubscribe(events):
                self.subscribers.discard(events)
            case event:
                for events in list(self.subscribers):
                    events.put_nowait(event)
                    if events.qsize() >= MAX_UNREAD_EVENTS:
                        events.put_nowait(None)
                        self.subscribers.remove(events)


@dataclass
class AppState:
    store: Ref
    feed: Ref


@asynccontextmanager
async def lifespan(system: ActorSystem) -> AsyncIterator[AppState]:
    feed = system.spawn(Feed, name="feed")
    store = system.pool(Shard, feed, size=SHARD_COUNT, key=lambda message: message.key, name="store")
    yield AppState(store, feed)


app = App(lifespan=lifespan)


async def ask_store(request: Request, message: Get | Put | Delete) -> Response:
    entry = await request.state.store.ask(message)
    if entry is None:
        raise HTTPError(404, "No such key")
    return Response.json(entry)


@app.get("/keys/{key}")
async def get_entry(request: Request) -> Response:
    return await ask_store(request, Get(request.params["key"]))


@app.put("/keys/{key}")
async def put_entry(request: Request) -> Response:
    return await ask_store(request, Put(request.params["key"], await request.json()))


@app.delete("/keys/{key}")
async def delete_entry(request: Request) -> Response:
    return await ask_store(request, Delete(request.params["key"]))


@app.get("/events")
def stream_changes(request: Request) -> Response:
    async def generate_events() -> AsyncIterator[bytes]:
        events: asyncio.Queue[bytes | None] = asyncio.Queue()
        request.state.feed.tell(Subscribe(events))
        try:
            yield b": subscribed\n\n"
            while event := await events.get():
                yield event
        finally:  # also runs when the client disconnects
            request.state.feed.tell(Unsubscribe(events))

    return Response.stream(generate_events(), headers={"content-type": "text/event-stream"})
