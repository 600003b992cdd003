"""Stored data is never silently dropped or made unreadable."""

import asyncio
import math
import os
import sqlite3
import uuid
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, TypedDict

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.runtime.durable.support import Counter, Store
from uvactor.durable import Entity, StateError
from uvactor.testing import run_virtual


@dataclass(eq=False)
class Item:
    name: str = ""


class Address(TypedDict):
    city: str


class Tag(msgspec.Struct, frozen=True, rename="camel"):
    tag_name: str


@dataclass
class DocumentState:
    count: int = 0
    ratio: float | None = None
    items: list[Item] = field(default_factory=list)
    by_number: dict[int, Item] = field(default_factory=dict)
    tags: set[Tag] = field(default_factory=set)
    address: Address | None = None
    extra: Any = field(default=None, compare=False)


class Document(Entity[DocumentState]):
    async def assign(self, name: str) -> None:
        self.state.count += 1
        setattr(self.state, name, self.dependencies[name])

    async def get_state(self) -> DocumentState:
        return self.state


async def insert_state(store, key, state):
    await store.run_sql(f"INSERT INTO uvactor_entities VALUES ('Document', '{key}', 1, '{state}')")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("count", "1", "Expected `int`, got `str`"),
        ("ratio", math.nan, r"state\.ratio is nan, which would load as None"),
        ("ratio", math.inf, r"state\.ratio is inf"),
        ("items", [object()], "type object is unsupported"),
        ("items", [{"name": "a", "size": 1}], r"state\.items\[0\] is \{"),
        ("extra", {"at": datetime(2027, 1, 1, tzinfo=UTC)}, r"state\.extra\['at'\] is datetime"),
        ("extra", {1: 2}, r"would load as \{'1': 2\}"),
        ("extra", "\ud800", "surrogates not allowed"),
        ("extra", "x" * 2**23, "the limit is 8388608"),
        (
            "by_number",
            defaultdict(Item),
            r"state\.by_number has the type defaultdict, and would load as dict",
        ),
        ("extra", {"a": [defaultdict(list)]}, r"state\.extra\['a'\]\[0\] has the type defaultdict"),
        ("cuont", 1, r"state\.cuont is not a field of DocumentState"),
    ],
    ids=lambda value: repr(value)[:20],
)
async def test_a_value_that_would_not_load_back_fails_the_call(name, value, message):
    async with Store(":memory:").open_node(Document, dependencies={name: value}) as entities:
        document = entities.get_proxy(Document, "a")
        with pytest.raises(StateError, match=message):
            await document.assign(name)
        assert await document.get_state() == DocumentState()


json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text() | st.binary(),
    lambda children: (
        st.lists(children) | st.tuples(children) | st.dictionaries(st.text() | st.integers(), children)
    ),
    max_leaves=8,
)


@settings(max_examples=60)
@given(json_values)
def test_any_value_either_loads_back_equal_or_is_refused(value):
    async def store_and_reload():
        async with Store(":memory:").open_node(
            Document, dependencies={"extra": value}, idle_timeout=1
        ) as entities:
            document = entities.get_proxy(Document, "a")
            try:
                await document.assign("extra")
                expected = value
            except StateError:
                expected = None
            await asyncio.sleep(2)
            assert (await document.get_state()).extra == expected

    run_virtual(store_and_reload())


async def test_unusual_text_and_large_state_are_stored_whole(store):
    value = {"z": "\0\"'\\😀", "a": "x" * (2**23 - 1000), "n": 2**62}
    async with store.open_node(Document, dependencies={"extra": value, "count": 1}) as entities:
        await entities.get_proxy(Document, "a").assign("extra")
    async with store.open_node(Document, dependencies={"count": 1}) as entities:
        await entities.get_proxy(Document, "a").assign("count")
    [(stored,)] = await store.run_sql("SELECT state FROM uvactor_entities")
    assert list(msgspec.json.decode(stored)["extra"].items()) == list(value.items())


UNLOADABLE_STATES = {
    '{"total": 1}': r"no field for state\.total",
    '{"items": [{"name": "a", "size": 1}]}': r"state\.items\[0\]\.size",
    '{"by_number": {"1": {"size": 1}}}': r"state\.by_number\['1'\]\.size",
    '{"tags": [{"tagName": "a", "size": 1}]}': r"state\.tags\[\.\.\.\]\.size",
    '{"address": {"city": "a", "zip": 1}}': r"state\.address\['zip'\]",
    '{"tags": [{"tagName": "a"}, {"tagName": "a"}]}': r"the duplicates in state\.tags",
    '{"count": "1"}': "Expected `int`",
    '{"count": 1': "truncated",
}


async def test_state_that_the_class_cannot_hold_fails_its_key_and_stays_untouched(store):
    async with store.open_node(Document, dependencies={"count": 5}) as entities:
        await insert_state(store, "valid", '{"count": 3, "tags": [{"tagName": "a"}], "by_number": {"1": {}}}')
        for index, (state, message) in enumerate(UNLOADABLE_STATES.items()):
            await insert_state(store, index, state)
            with pytest.raises(StateError, match=f"Document '{index}' can't be loaded: .*{message}"):
                await entities.get_proxy(Document, str(index)).assign("count")
        assert (await entities.get_proxy(Document, "valid").get_state()).tags == {Tag("a")}
    rows = await store.run_sql(
        "SELECT version, state FROM uvactor_entities WHERE key != 'valid' ORDER BY key"
    )
    assert rows == [(1, state) for state in UNLOADABLE_STATES]


async def test_migrate_state_converts_what_a_renamed_class_stored(store):
    class Renamed(Document):
        type_name = "Document"

        @staticmethod
        def migrate_state(stored):
            if "total" in stored:
                stored["count"] = stored.pop("total")
            return stored

    async with store.open_node(Renamed, dependencies={"ratio": 0.5}) as entities:
        await insert_state(store, "a", '{"total": 7}')
        await entities.get_proxy(Renamed, "a").assign("ratio")
    async with store.open_node(Document) as entities:
        assert await entities.get_proxy(Document, "a").get_state() == DocumentState(8, 0.5)


async def test_a_generated_default_is_stored_once_a_call_has_seen_it(sqlite_store):
    class SessionState(msgspec.Struct):
        token: uuid.UUID = msgspec.field(default_factory=uuid.uuid4)

    class Session(Entity[SessionState]):
        async def get_token(self) -> uuid.UUID:
            return self.state.token

    tokens = []
    for _ in range(2):
        async with sqlite_store.open_node(Session) as entities:
            await sqlite_store.run_sql(
                "INSERT OR IGNORE INTO uvactor_entities VALUES ('Session', 'old', 1, '{}')"
            )
            tokens.append([await entities.get_proxy(Session, key).get_token() for key in ("new", "old")])
    assert tokens[0] == tokens[1]


async def test_a_newer_format_is_refused(store):
    async with store.open_node(Counter):
        await store.run_sql("UPDATE uvactor_metadata SET format_version = 2")
    with pytest.raises(StateError, match="has format version 2, but this release of uvactor reads version 1"):
        async with store.open_node(Counter):
            pass


@pytest.mark.parametrize("kind", ["text", "foreign", "truncated"])
async def test_a_foreign_or_damaged_file_is_refused_by_name_and_left_unchanged(tmp_path, kind):
    path = tmp_path / "data.db"
    if kind == "text":
        path.write_text("name,count\n" * 100)
    elif kind == "foreign":
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("CREATE TABLE users (name)")
    else:
        async with Store(str(path)).open_node(Counter):
            pass
        os.truncate(path, 5000)
    content = path.read_bytes()
    with pytest.raises(StateError, match=r"data\.db"):
        async with Store(str(path)).open_node(Counter):
            pass
    assert path.read_bytes() == content


async def test_a_failed_connection_is_reported_without_the_password(postgres_store):
    location = postgres_store.location.replace("test@", "test:secret@").replace("/postgres?", "/missing?")
    with pytest.raises(StateError, match='database "missing" does not exist') as raised:
        async with Store(location, postgres_store.nats_url).open_node(Counter):
            pass
    assert "secret" not in str(raised.value)
