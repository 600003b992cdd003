"""Ordering, encoding and replies, on both transports."""

import asyncio
import math
from dataclasses import dataclass

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.runtime.remote.support import Echo, FunctionCaller, Recorder, open_node, open_node_pair
from uvactor import Actor, ActorError, Restart, fan_out
from uvactor.remote import BadMessage, NotDelivered, RemoteError
from uvactor.remote._protocol import decode_payload
from uvactor.remote.lowlevel import get_max_message_size


@dataclass
class Point:
    x: int
    y: int

    def __post_init__(self):
        if self.x == 13:
            raise LookupError("x is reserved")


class Put(msgspec.Struct, tag=True):
    point: Point


class Get(msgspec.Struct, tag=True):
    key: str


async def test_tell_send_and_ask_preserve_order(address):
    async with open_node_pair(address) as (caller, exporter):
        received = []
        await exporter.export_actor(Recorder, "log", received, message=int)
        log = caller.cluster.ref("log", reply=int)
        for number in range(0, 300, 3):
            log.tell(number)
            await log.send(number + 1)
            log.tell(number + 2)
        assert await log.ask(300) == 300
        assert received == list(range(301))
        assert caller.dead_letters == exporter.dead_letters == []


async def test_dataclasses_and_tagged_unions_round_trip(address):
    async with open_node_pair(address) as (caller, exporter):
        received = []
        await exporter.export_actor(Recorder, "store", received, message=Put | Get)
        store = caller.cluster.ref("store", reply=Put | Get)
        messages = [Put(Point(1, 2)), Get("é")]
        assert [await store.ask(message) for message in messages] == messages == received


async def test_fan_out_accepts_local_and_remote_references(address):
    async with open_node_pair(address) as (caller, exporter):
        await exporter.export_actor(FunctionCaller, "double", lambda number: 2 * number)
        await caller.export_actor(FunctionCaller, "negate", lambda number: -number)
        refs = [caller.cluster.ref("double"), caller.system.spawn(Echo), caller.cluster.ref("negate")]
        assert await fan_out(refs, 4) == [8, 4, -4]


class Accumulator(Actor):
    def __init__(self):
        self.items = []

    async def receive(self, item):
        if item == 0:
            await asyncio.sleep(0.05)  # the other messages queue up
        self.items.append(item)
        return self.items


async def accumulate_items(context):
    items = []
    await asyncio.sleep(0.05)
    async for item in context:
        items.append(item)
        context.reply(items)


@pytest.mark.parametrize("mailbox", [1, 100])
@pytest.mark.parametrize("factory", [Accumulator, accumulate_items])
async def test_reply_is_encoded_before_a_later_message_mutates_it(address, factory, mailbox):
    async with open_node_pair(address) as (caller, exporter):
        await exporter.export_actor(factory, "list", mailbox=mailbox)
        replies = await asyncio.gather(*map(caller.cluster.ref("list").ask, range(4)))
        assert replies == [[0], [0, 1], [0, 1, 2], [0, 1, 2, 3]]


async def test_handler_exception_keeps_its_type_name_and_text(address):
    async with open_node_pair(address) as (caller, exporter):
        await exporter.export_actor(FunctionCaller, "invert", lambda number: 1 / number)
        invert = caller.cluster.ref("invert")
        with pytest.raises(ActorError, match=r"^ZeroDivisionError: division by zero$") as raised:
            await invert.ask(0)
        assert type(raised.value) is RemoteError
        assert (raised.value.type_name, raised.value.text) == ("ZeroDivisionError", "division by zero")
        assert await invert.ask(2) == 0.5


class UnprintableError(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize("error", [ValueError("x" * 2_000_000), ValueError("\udc80"), UnprintableError()])
async def test_exception_with_unencodable_text_reaches_the_caller(address, error):
    def raise_error(message):
        raise error

    async with open_node_pair(address) as (caller, exporter):
        await exporter.export_actor(FunctionCaller, "fail", raise_error)
        with pytest.raises(RemoteError, match=type(error).__name__):
            await caller.cluster.ref("fail").ask(0)


@pytest.mark.parametrize(
    ("message", "cause", "is_reported_by_sender"),
    [
        ("text", "Expected `object`, got `str`", False),
        ({"x": 1}, "missing required field `y`", False),
        ({"x": 13, "y": 0}, "x is reserved", False),
        (Ellipsis, "cannot be encoded", True),
        (2**64, "cannot be encoded", True),
    ],
    ids=["wrong type", "missing field", "post_init", "unencodable", "oversized integer"],
)
async def test_invalid_message_raises_or_becomes_one_dead_letter(
    address, message, cause, is_reported_by_sender
):
    async with open_node_pair(address) as (caller, exporter):
        received = []
        await exporter.export_actor(Recorder, "points", received, message=Point)
        points = caller.cluster.ref("points", reply=Point)
        for call in (points.ask, points.send):
            with pytest.raises(BadMessage, match=cause) as raised:
                await call(message)
            assert isinstance(raised.value, NotDelivered)
        points.tell(message)
        assert [await points.ask(Point(1, 2))] == received
        dead_letter_counts = len(caller.dead_letters), len(exporter.dead_letters)
        assert dead_letter_counts == ((1, 0) if is_reported_by_sender else (0, 1))


async def test_size_limit_is_exact_for_messages_and_replies(address):
    async with open_node_pair(address) as (caller, exporter):
        await exporter.export_actor(FunctionCaller, "length", len)
        await exporter.export_actor(FunctionCaller, "zeros", bytes)
        length, zeros = caller.cluster.ref("length"), caller.cluster.ref("zeros")
        max_length = get_max_message_size(caller.cluster) - 5  # the MessagePack header of a large `bytes`
        assert max_length >= (2**26 if address.startswith("/") else 2**20 - 6)
        assert await length.ask(bytes(max_length)) == max_length
        assert len(await zeros.ask(max_length)) == max_length
        with pytest.raises(NotDelivered, match=r"the message .* exceeds max_payload"):
            await length.ask(bytes(max_length + 1))
        with pytest.raises(BadMessage, match=r"the reply .* exceeds max_payload"):
            await zeros.ask(max_length + 1)


@pytest.mark.parametrize(("reply", "cause"), [("text", "Expected `int`"), (Ellipsis, "cannot be encoded")])
async def test_invalid_reply_raises_in_the_caller(address, reply, cause):
    async with open_node_pair(address) as (caller, exporter):
        await exporter.export_actor(FunctionCaller, "items", [reply, 7].__getitem__)
        items = caller.cluster.ref("items", reply=int)
        with pytest.raises(BadMessage, match=f"the reply .*{cause}") as raised:
            await items.ask(0)
        assert not isinstance(raised.value, NotDelivered)
        assert await items.ask(1) == 7


async def test_export_survives_a_restart_of_its_actor(address):
    async with open_node_pair(address) as (caller, exporter):
        await exporter.export_actor(FunctionCaller, "invert", lambda number: 1 / number, on_failure=Restart())
        invert = caller.cluster.ref("invert")
        invert.tell(0)
        assert await invert.ask(4) == 0.25


async def test_tell_from_another_thread_names_the_alternative(address):
    async with open_node(address) as node:
        with pytest.raises(RuntimeError, match="call_soon_threadsafe"):
            await asyncio.to_thread(node.cluster.ref("any").tell, 1)


async def test_nan_timeout_is_rejected(address):
    async with open_node(address) as node:
        with pytest.raises(ValueError, match="not NaN"):
            await node.cluster.ref("any").ask(1, timeout=math.nan)


@given(st.binary())
def test_arbitrary_bytes_decode_or_raise_bad_message(payload):
    try:
        outcome = decode_payload(msgspec.msgpack.Decoder(Put | Get), payload, "the message")
    except BadMessage as error:
        outcome = error
    assert isinstance(outcome, Put | Get | BadMessage)
