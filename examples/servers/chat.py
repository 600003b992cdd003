"""A TCP chat with rooms. Each client is an actor, and so is each room.

    python examples/servers/chat.py 7000
    nc localhost 7000

Type a name, then messages. `/join ROOM` changes room, `/who` lists its members, and `/quit` disconnects.
"""

import asyncio
import sys
from contextlib import suppress
from dataclasses import dataclass

import uvactor
from uvactor import Actor, ActorSystem, Ref, Terminated
from uvactor_servers import LineConnection, listen


@dataclass
class Join:
    client: Ref
    name: str


@dataclass
class Leave:
    client: Ref


@dataclass
class Broadcast:
    client: Ref
    text: str


@dataclass
class ListMembers:
    client: Ref


class Room(Actor):
    def __init__(self, room_name: str) -> None:
        self.room_name = room_name
        self.members: dict[Ref, str] = {}

    def receive(self, message: Join | Leave | Broadcast | ListMembers) -> None:
        match message:
            case Join(client, name):
                self.members[client] = name
                self.send_to_members(f"* {name} joined {self.room_name}")
            case Leave(client):
                self.send_to_members(f"* {self.members.pop(client)} left {self.room_name}")
            case Broadcast(client, text):
                self.send_to_members(f"{self.members[client]}: {text}")
            case ListMembers(client):
                client.try_tell(f"* in {self.room_name}: {', '.join(sorted(self.members.values()))}")

    def send_to_members(self, line: str) -> None:
        for member in self.members:
            member.try_tell(line)  # a stopped member or a full mailbox must not block the room


@dataclass
class ChangeRoom:
    client: Ref
    name: str
    room_name: str


class Directory(Actor):
    """Tracks each client's room. Spawns a room for its first member and stops it when it is empty."""

    def __init__(self) -> None:
        self.rooms: dict[str, tuple[Ref, set[Ref]]] = {}
        self.room_names: dict[Ref, str] = {}

    async def receive(self, message: ChangeRoom | Terminated) -> Ref | None:
        if isinstance(message, Terminated):
            await self.remove_client(message.ref)
            return None
        if message.client in self.room_names:
            await self.remove_client(message.client)
        else:
            self.context.watch(message.client)  # delivers Terminated when the connection closes
        if message.room_name not in self.rooms:
            self.rooms[message.room_name] = self.context.spawn(Room, message.room_name), set()
        room, members = self.rooms[message.room_name]
        members.add(message.client)
        self.room_names[message.client] = message.room_name
        await room.send(Join(message.client, message.name))
        return room

    async def remove_client(self, client: Ref) -> None:
        room_name = self.room_names.pop(client)
        room, members = self.rooms[room_name]
        members.remove(client)
        await room.send(Leave(client))
        if not members:
            del self.rooms[room_name]
            await room.stop()


class ChatConnection(LineConnection):
    def __init__(self, directory: Ref) -> None:
        self.directory = directory
        self.name = ""
        self.receive("* What is your name?")

    async def on_line(self, line: bytes) -> None:
        # Drop control characters, so that a client cannot send escape sequences to other terminals.
        text = "".join(filter(str.isprintable, line.decode(errors="replace").expandtabs(1))).strip()
        client = self.context.ref
        match text.split(maxsplit=1):
            case []:
                pass
            case ["/quit"]:
                self.close()
            case _ if not self.name:
                self.name = text
                self.room = await self.directory.ask(ChangeRoom(client, self.name, "lobby"))
            case ["/join", room_name]:
                self.room = await self.directory.ask(ChangeRoom(client, self.name, room_name))
            case ["/who"]:
                await self.room.ask(ListMembers(client))
            case _ if text.startswith("/"):
                self.receive("* The commands are /join ROOM, /who and /quit")
            case _:
                await self.room.ask(Broadcast(client, text))  # ask applies backpressure to the sender

    def receive(self, line: str) -> None:
        self.write(f"{line}\n".encode())


async def main(port: int) -> None:
    async with (
        ActorSystem() as system,
        listen(system, ChatConnection, system.spawn(Directory), port=port) as server,
    ):
        print(f"Listening on {server.url}", flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        uvactor.run(main(int(sys.argv[1]) if sys.argv[1:] else 7000))
