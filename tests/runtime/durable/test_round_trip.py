"""A state is refused if any part of it, at any depth, would load with another type or value."""

import math
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass, field, make_dataclass
from datetime import datetime
from decimal import Decimal
from enum import IntEnum, StrEnum
from functools import cached_property
from typing import Any, NamedTuple, TypedDict
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pytest

from uvactor.durable import StateError
from uvactor.durable._encoding.state import StateCodec


class Color(StrEnum):
    RED = "red"


class Level(IntEnum):
    LOW = 1


class Point(NamedTuple):
    x: int


class Stack(list):
    pass


@dataclass
class DataclassBox[T]:
    item: T = field(compare=False)


class StructBox[T](msgspec.Struct):
    item: T


@attrs.define
class AttrsBox[T]:
    item: T


class TupleBox[T](NamedTuple):
    item: T


class DictBox[T](TypedDict):
    item: T


@dataclass
class Order:
    count: int = 1

    @cached_property
    def total(self):
        return self.count * 2


@dataclass
class Tally:
    counts: dict[str, int]

    def __post_init__(self):
        self.counts = Counter(self.counts)


def create_order(**attributes):
    order = Order()
    vars(order).update(attributes)
    return order


# Each maps an annotation and a value to those of a container, and to the path of the value in it.
CONTAINERS = {
    "none": lambda hint, value: (hint, value, ""),
    "list": lambda hint, value: (list[hint], [value], "[0]"),
    "tuple": lambda hint, value: (tuple[hint, ...], (value,), "[0]"),
    "dict": lambda hint, value: (dict[int, list[hint]], {7: [value]}, "[7][0]"),
    "dataclass": lambda hint, value: (DataclassBox[hint], DataclassBox[hint](value), ".item"),
    "struct": lambda hint, value: (StructBox[hint], StructBox(value), ".item"),
    "attrs": lambda hint, value: (AttrsBox[hint], AttrsBox(value), ".item"),
    "named_tuple": lambda hint, value: (TupleBox[hint], TupleBox(value), "[0]"),
    "typed_dict": lambda hint, value: (DictBox[hint], {"item": value}, "['item']"),
}
# These have the JSON of a valid value, so they must be found also if the JSON has not changed.
HIDDEN_BY_JSON = [
    (dict[str, int], defaultdict(int), " has the type defaultdict, and would load as dict"),
    (dict[str, int], Counter("a"), " has the type Counter"),
    (Any, OrderedDict(a=1), " has the type OrderedDict"),
    (list[int], Stack([1]), " has the type Stack"),
    (tuple[int], Point(1), " has the type Point"),
    (float | None, math.nan, " is nan, which would load as None"),
    (Order, create_order(cuont=2), ".cuont is not a field of Order"),
]
REFUSED = [
    *HIDDEN_BY_JSON,
    (str, Color.RED, " has the type Color, and would load as str"),
    (float, Level.LOW, " has the type Level"),
    (bytes, bytearray(b"a"), " has the type bytearray"),
    (set[int], frozenset([1]), " has the type frozenset"),
    (set[int], {Level.LOW}, "{<Level.LOW: 1>} has the type Level"),
    (dict[str, int], {Color.RED: 1}, "{<Color.RED: 'red'>} has the type Color"),
    (Point, (Level.LOW,), "[0] has the type Level"),
]
ACCEPTED = [
    (float, 1),
    (Color, "red"),
    (dict[Color, set[Level]], {Color.RED: {Level.LOW}}),
    (Point, (1,)),
    (frozenset[Point], frozenset([Point(1)])),
    (Decimal, Decimal("1.10")),
    (datetime, datetime(2026, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"))),
    (Order, create_order(total=2)),
    (Tally, Tally({"a": 1})),
]


def create_codec_and_state(hint, value):
    state_type = make_dataclass("State", [("value", hint if hint is Any else hint | None, None)])
    return StateCodec("Document", state_type, None), state_type(value)


@pytest.mark.parametrize("wrap", CONTAINERS.values(), ids=CONTAINERS)
def test_a_part_that_would_load_differently_is_refused_with_its_path(wrap):
    for case in REFUSED:
        hint, value, path = wrap(*case[:2])
        codec, state = create_codec_and_state(hint, value)
        with pytest.raises(StateError) as raised:
            codec.encode_if_changed(state, b"")
        assert f"state.value{path}{case[2]}" in str(raised.value)


@pytest.mark.parametrize("wrap", CONTAINERS.values(), ids=CONTAINERS)
def test_a_change_that_the_json_does_not_show_is_refused(wrap):
    for hint, value, _ in HIDDEN_BY_JSON:
        codec, state = create_codec_and_state(*wrap(hint, value)[:2])
        with pytest.raises(StateError):
            codec.encode_if_changed(state, msgspec.json.encode(state))


@pytest.mark.parametrize("wrap", CONTAINERS.values(), ids=CONTAINERS)
def test_a_value_that_loses_nothing_is_stored(wrap):
    for hint, value in ACCEPTED:
        codec, state = create_codec_and_state(*wrap(hint, value)[:2])
        encoded = codec.encode_if_changed(state, b"")
        assert encoded == msgspec.json.encode(state)
        assert codec.encode_if_changed(state, encoded) is None


def test_nesting_is_limited():
    value = 1
    for _ in range(200):
        value = [value]
    codec, state = create_codec_and_state(Any, value)
    assert codec.encode_if_changed(state, codec.encode_if_changed(state, b"")) is None
    state.value = [value]
    with pytest.raises(StateError, match="nested more than 200 levels"):
        codec.encode_if_changed(state, b"")
