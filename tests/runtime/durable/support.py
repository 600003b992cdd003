"""Entity classes and helpers that the tests of durable entities share."""

import asyncio
import os
import sqlite3
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass, field
from typing import Any

import asyncpg

from uvactor import ActorSystem
from uvactor.durable import Entity, open_entities
from uvactor.remote import connect

TIMEOUT = 30


@dataclass
class Store:
    """Where a test's entities are stored, and how its nodes reach each other."""

    location: str
    nats_url: str | None = None

    @asynccontextmanager
    async def open_node(self, *entity_types, **options):
        """Yield the `Entities` of a new node, which has an actor system of its own."""
        async with ActorSystem() as system, AsyncExitStack() as stack:
            if self.nats_url:
                options["cluster"] = await stack.enter_async_context(connect(system, self.nats_url))
            async with open_entities(system, entity_types, store=self.location, **options) as entities:
                entities.system = system
                yield entities

    async def run_sql(self, sql):
        """Run `sql` on a connection of its own, as an operator would, and return the rows."""
        if not self.nats_url:
            with closing(sqlite3.connect(self.location, autocommit=True)) as connection:
                return connection.execute(sql).fetchall()
        connection = await asyncpg.connect(self.location)
        try:
            return [tuple(row) for row in await connection.fetch(sql)]
        finally:
            await connection.close()

    @asynccontextmanager
    async def block_commits(self):
        """Keep commits waiting for the length of the block, with a lock that doesn't stop reads."""
        if not self.nats_url:
            with closing(sqlite3.connect(self.location, autocommit=True)) as connection:
                connection.execute("BEGIN IMMEDIATE")
                yield
            return
        connection = await asyncpg.connect(self.location)
        try:
            await connection.execute("BEGIN; LOCK TABLE uvactor_entities IN EXCLUSIVE MODE")
            yield
        finally:
            await connection.close()

    async def wait_until_balanced(self, type_name, node_count):
        sql = f"SELECT count(*) FROM uvactor_shards WHERE type = '{type_name}' GROUP BY node_id"
        async with asyncio.timeout(TIMEOUT):
            while len(counts := await self.run_sql(sql)) != node_count or max(counts)[0] - min(counts)[0] > 1:
                await asyncio.sleep(0.02)


class Rejected(Exception):
    def __init__(self, limit, *, hint=""):
        super().__init__(f"over {limit}")
        self.limit = limit
        self.hint = hint


@dataclass
class CounterState:
    count: int = 0
    fired_alarms: list[str] = field(default_factory=list)


class Counter(Entity[CounterState]):
    async def add(self, amount: int = 1) -> int:
        self.state.count += amount
        self.publish_event(self.state.count)
        return self.state.count

    async def add_and_raise(self) -> None:
        self.state.count += 1
        self.set_alarm("rolled back", 0)
        self.publish_event("rolled back")
        raise Rejected(7, hint="bid less")

    async def add_slowly(self, delay: float) -> int:
        count = self.state.count
        await asyncio.sleep(delay)
        self.state.count = count + 1
        return self.state.count

    async def get_state(self) -> CounterState:
        return self.state

    async def get_count(self) -> int:
        return self.state.count

    async def get_owner(self) -> Any:
        return self.dependencies or os.getpid()

    async def start_alarm(self, name: str, delay: float) -> None:
        self.set_alarm(name, delay)

    async def on_alarm(self, name: str) -> None:
        self.state.fired_alarms.append(name)
        self.publish_event(name)


class Scripted(Entity[CounterState]):
    """Runs the function that the test has put under `name` in the node's dependencies."""

    async def run(self, name: str = "run") -> Any:
        return await self.dependencies[name](self)

    async def get_count(self) -> int:
        return self.state.count

    async def on_alarm(self, name: str) -> None:
        await self.dependencies["on_alarm"](self, name)


async def find_key(entities, owner):
    """Return a key of `Counter` that is hosted by the node with `owner` as its dependencies or process id."""
    async with asyncio.timeout(TIMEOUT):
        for index in range(10**9):
            if await entities.get_proxy(Counter, f"key-{index}").get_owner() == owner:
                return f"key-{index}"
    raise AssertionError
