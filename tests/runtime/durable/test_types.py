"""Arguments, results, events and exceptions are copied and checked, and unusable classes are refused."""

import enum
import functools
import os
import subprocess
import sys
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest

import uvactor
from tests.runtime.durable.support import Counter, CounterState, Scripted, Store
from uvactor import ActorSystem
from uvactor.durable import Entity, open_entities
from uvactor.remote import RemoteError
from uvactor_servers import HTTPError

MEMORY = Store(":memory:")


class Color(enum.Enum):
    RED = "red"


@dataclass
class Point:
    x: int
    color: Color = Color.RED


@dataclass
class Point3D(Point):
    z: int = 0


class Shapes(Entity[CounterState]):
    async def move(self, points: list[Point], offset: int = 1) -> list[Point]:
        for point in points:
            point.x += offset
        return points

    async def describe(
        self, first: int, /, *rest: Color, scale: Decimal = Decimal(1), **labels: bytes
    ) -> str:
        return repr((first, rest, scale, labels))

    async def return_wrong_type(self) -> int:
        self.state.count += 1
        return "one"

    async def create_bytes(self, size: int, padding: bytes = b"") -> bytes:
        self.state.count += 1
        return bytes(size)

    async def get_count(self) -> int:
        return self.state.count

    def get_label(self):
        return "not a call"


async def test_arguments_and_results_are_copies_of_their_annotated_types():
    async with MEMORY.open_node(Shapes) as entities:
        shapes = entities.get_proxy(Shapes, "a")
        points = [Point(1)]
        assert await shapes.move(points) == [Point(2)]
        assert await shapes.move(offset=5, points=points) == [Point(6)]
        assert points == [Point(1)]
        assert await shapes.describe(1, Color.RED, name=b"x") == repr(
            (1, (Color.RED,), Decimal(1), {"name": b"x"})
        )


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        (([Point("1")],), {}, r"Expected `int`, got `str` - at `points\[0\]\.x`"),
        (([],), {"offset": True}, "got `bool` - at `offset`"),
        (([Point3D(1)],), {}, r"no field for `points\[0\]\.z`"),
        (([object()],), {}, "type object is unsupported"),
        ((), {}, "missing a required argument: 'points'"),
        (([],), {"scale": 2}, "unexpected keyword argument 'scale'"),
    ],
)
async def test_invalid_arguments_are_refused_by_name(args, kwargs, message):
    async with MEMORY.open_node(Shapes) as entities:
        with pytest.raises(TypeError, match=rf"invalid arguments for Shapes\.move: .*{message}"):
            await entities.get_proxy(Shapes, "a").move(*args, **kwargs)


async def test_a_result_that_cannot_be_delivered_rolls_the_call_back(store):
    async with store.open_node(Shapes) as entities:
        shapes = entities.get_proxy(Shapes, "a")
        with pytest.raises(TypeError, match=r"invalid result of Shapes\.return_wrong_type"):
            await shapes.return_wrong_type()
        with pytest.raises(ValueError, match=r"the result has \d+ bytes"):
            await shapes.create_bytes(17 * 2**20)
        with pytest.raises(ValueError, match=r"the argument list has \d+ bytes"):
            await shapes.create_bytes(0, bytes(17 * 2**20))
        assert await shapes.get_count() == 0


@dataclass
class DataclassError(Exception):
    point: Point


@pytest.mark.parametrize(
    "error",
    [
        KeyError("name"),
        FileNotFoundError(2, "No such file", "a.txt"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
        HTTPError(409, "conflict"),
        DataclassError(Point(3)),
        ValueError((1, 2), Decimal("1.5"), Color.RED),
    ],
    ids=repr,
)
async def test_an_exception_keeps_its_class_arguments_and_attributes(error):
    async def run_script(entity):
        raise error

    async with MEMORY.open_node(Scripted, dependencies={"run": run_script}) as entities:
        with pytest.raises(type(error)) as raised:
            await entities.get_proxy(Scripted, "a").run()
    assert raised.value is not error
    assert (str(raised.value), raised.value.args, vars(raised.value)) == (str(error), error.args, vars(error))


async def test_an_exception_group_keeps_its_members():
    async def run_script(entity):
        raise ExceptionGroup("two failed", [KeyError("a"), ExceptionGroup("nested", [OSError()])])

    async with MEMORY.open_node(Scripted, dependencies={"run": run_script}) as entities:
        with pytest.RaisesGroup(KeyError, pytest.RaisesGroup(OSError), match="two failed"):
            await entities.get_proxy(Scripted, "a").run()


async def test_a_datetime_keeps_its_offset():
    @dataclass
    class CalendarState:
        start: datetime | None = None

    class Calendar(Entity[CalendarState]):
        async def move(self, start: datetime) -> list[datetime]:
            self.state.start = start.astimezone(ZoneInfo("Europe/Paris"))
            self.publish_event(self.state)
            return [start]

    start = datetime.fromisoformat("2027-10-31T02:30+01:00")  # in the repeated hour
    async with MEMORY.open_node(Calendar) as entities, entities.subscribe_events(Calendar, "a") as events:
        [result] = await entities.get_proxy(Calendar, "a").move(start)
        assert result.isoformat() == (await anext(events)).start.isoformat() == start.isoformat()


async def test_an_idempotent_repeat_survives_new_defaults_in_the_signature(sqlite_store):
    @dataclass
    class NewPoint(Point):
        labels: list[str] = field(default_factory=list)

    class NewShapes(Entity[CounterState]):
        type_name = "Shapes"

        async def move(self, points: list[NewPoint], offset: int = 1, scale: int = 1) -> list[Point]:
            raise AssertionError("the call was repeated")

    for cls, point in ((Shapes, Point(1)), (NewShapes, NewPoint(1))):
        async with sqlite_store.open_node(cls) as entities:
            assert await entities.get_proxy(cls, "a", "order-1").move([point]) == [Point(2)]


async def test_decorated_methods_are_calls():
    def decorate_synchronously(function):
        return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))

    def decorate_without_wraps(function):
        async def call_function(*args, **kwargs):
            return await function(*args, **kwargs)

        return call_function

    class Decorated(Counter):
        add = decorate_synchronously(Counter.add)
        add_slowly = decorate_without_wraps(Counter.add_slowly)

    async with MEMORY.open_node(Decorated) as entities:
        counter = entities.get_proxy(Decorated, "a")
        assert [await counter.add(2), await counter.add_slowly(0)] == [2, 3]


async def test_an_exception_that_cannot_be_copied_is_a_remote_error():
    async def run_script(entity):
        pydantic.TypeAdapter(int).validate_python("one")

    async with MEMORY.open_node(Scripted, dependencies={"run": run_script}) as entities:
        with pytest.raises(RemoteError, match="ValidationError: 1 validation error"):
            await entities.get_proxy(Scripted, "a").run()


async def test_events_keep_their_class_and_are_copied_when_published():
    published = [Point(1), Color.RED, datetime(2027, 1, 1, tzinfo=UTC), (1, "a"), {"x": [1]}, b"\0", None]

    async def run_script(entity):
        for event in published:
            entity.publish_event(event)
        published[0].x = 2
        with pytest.raises(TypeError, match="type object"):
            entity.publish_event(object())

    async with (
        MEMORY.open_node(Scripted, dependencies={"run": run_script}) as entities,
        entities.subscribe_events(Scripted, "a") as events,
    ):
        await entities.get_proxy(Scripted, "a").run()
        assert [await anext(events) for _ in published] == [Point(1), *published[1:]]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (7, "must be a str"),
        ("", "1 to 512 bytes"),
        ("é" * 300, "not 600"),
        ("a\0", "NUL"),
        ("\ud800", "surrogate"),
    ],
)
async def test_invalid_keys_are_refused(key, message):
    async with MEMORY.open_node(Counter) as entities:
        with pytest.raises((TypeError, ValueError), match=message):
            entities.get_proxy(Counter, key)


async def test_any_other_text_is_a_key(store):
    keys = sorted(["'; DROP TABLE x; --", "{rows} $1 ?", "a\nb", "😀" * 128, " ", "A", "a", "1", "01", '"\\'])
    async with store.open_node(Counter) as entities:
        for key in keys:
            await entities.get_proxy(Counter, key, idempotency_key=key).add(len(key))
            await entities.get_proxy(Counter, key).start_alarm(key, 3600)
    async with store.open_node(Counter) as entities:
        assert [key async for key in entities.list_keys(Counter)] == keys
        assert [await entities.get_proxy(Counter, key).get_count() for key in keys] == list(map(len, keys))


async def test_only_public_async_methods_of_known_types_are_calls():
    async with MEMORY.open_node(Shapes) as entities:
        for name in ("get_label", "state", "on_alarm", "save_state"):
            with pytest.raises(AttributeError, match="only public `async def` methods"):
                getattr(entities.get_proxy(Shapes, "a"), name)
        with pytest.raises(ValueError, match="no process hosts Counter"):
            entities.get_proxy(Counter, "a")


class Opaque:
    pass


@dataclass
class StateWithoutDefault:
    count: int


class StateWithOpaqueField(msgspec.Struct):
    items: list[Opaque] = []


async def take_opaque(self, value: Opaque) -> None: ...


async def take_unresolved(self, value: Missing) -> None: ...  # noqa: F821


@pytest.mark.parametrize(
    ("base", "members", "message"),
    [
        (Entity, {}, "must name its state class"),
        (Entity[dict], {}, "must be a dataclass or a msgspec.Struct"),
        (Entity[StateWithoutDefault], {}, "must have a default"),
        (Entity[StateWithOpaqueField], {}, "has the type Opaque"),
        (
            Entity[CounterState],
            {"take": take_opaque},
            "parameter 'value' of Invalid.take has the type Opaque",
        ),
        (Entity[CounterState], {"take": take_unresolved}, "'Missing' is not defined"),
        (Entity[CounterState], {"on_alarm": lambda self, name: None}, "must be an `async def`"),
        (Entity[CounterState], {"set_alarm": Counter.get_count}, "hides a member of Entity"),
    ],
)
async def test_an_unusable_class_is_refused_when_the_store_opens(base, members, message):
    class Invalid(base):
        vars().update(members)

    with pytest.raises(TypeError, match=message):
        async with MEMORY.open_node(Invalid):
            pass


async def test_generic_bases_and_companion_types():
    class Base[S](Entity[S]):
        async def get_states(self) -> list[S]:
            return [self.state]

    class Derived(Base[CounterState]):
        companion_types = (Counter,)

    async with MEMORY.open_node(Derived) as entities:
        assert await entities.get_proxy(Derived, "a").get_states() == [CounterState()]
        assert await entities.get_proxy(Counter, "a").add() == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"store": "postgresql://127.0.0.1/db"}, "needs cluster="),
        ({"store": "mysql://user:secret@127.0.0.1/db"}, "not a mysql:// URL$"),
        ({"store": ""}, "not an empty string"),
        ({"client_only": True}, "client_only=True needs a store"),
        ({"max_active": 0}, "max_active"),
        ({"idle_timeout": float("nan")}, "idle_timeout"),
    ],
)
async def test_invalid_options_are_refused(options, message):
    async with ActorSystem() as system:
        with pytest.raises(ValueError, match=message):
            async with open_entities(system, [Counter], **{"store": ":memory:", **options}):
                pass


def test_mypy_checks_calls_through_a_proxy(tmp_path):
    (tmp_path / "program.py").write_text(
        "from uvactor.durable import Entities, Entity\n"
        "class Counter(Entity[int]):\n"
        "    async def add(self, amount: int) -> int: return self.state\n"
        "async def call(entities: Entities) -> str:\n"
        "    return await entities.get_proxy(Counter, 'a').add('one')\n"
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "--no-error-summary", "program.py"]
    environment = (
        {**os.environ, "MYPYPATH": str(Path(uvactor.__file__).parents[1])} if not uvactor.COMPILED else None
    )
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert sorted(line.rpartition(" ")[2] for line in output.splitlines()) == ["[arg-type]", "[return-value]"]
