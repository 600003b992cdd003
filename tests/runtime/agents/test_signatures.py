"""Tools from function signatures, with deferred annotations and with string annotations."""

import enum
import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal, Optional

import msgspec
import pydantic
import pytest
from pydantic import Field

from tests.runtime.agents.support import run_tool_calls
from uvactor.agents import Tool, ToolError
from uvactor_servers.scripted_model import Call

if TYPE_CHECKING:
    from sqlite3 import Connection, Row


class Size(enum.Enum):
    SMALL = "small"


@dataclass
class Point:
    x: int
    size: Size = Size.SMALL


class Route(pydantic.BaseModel):
    stops: list[Point]


async def call_tool(function, **arguments):
    return await Tool(function)._bind_arguments(arguments)()


def get_schema(function):
    return msgspec.json.decode(Tool(function)._definition)["function"]["parameters"]


async def test_methods_wrappers_and_callable_objects_receive_converted_arguments():
    class Planner:
        def plan_route(self, route: Route, start: Optional[Point] = None, by: Literal["bus"] = "bus"):  # noqa: UP045
            return route.stops, start, by

        __call__ = plan_route

    for function in (
        Planner().plan_route,
        Planner(),
        functools.wraps(Planner().plan_route)(lambda **k: Planner()(**k)),
    ):
        result = await call_tool(function, route={"stops": [{"x": "1"}]}, start={"x": 2, "size": "small"})
        assert result == ([Point(1)], Point(2), "bus")


async def test_types_of_results_and_fixed_parameters_may_be_undefined():
    def run_query(database: Connection, sql: str, *, log: Connection) -> list[Row]:
        return [database, sql, log]

    assert await call_tool(functools.partial(run_query, "db", log="log"), sql="q") == ["db", "q", "log"]
    with pytest.raises(TypeError, match=r"'database' of tool run_query.*'Connection' is not defined"):
        Tool(run_query)


async def test_builtin_method_is_a_tool():
    assert await call_tool({"a": 1}.get, key="a") == 1


async def test_quoted_name_inside_a_generic_type_is_resolved():
    def get_first(points):
        return points[0]

    get_first.__annotations__ = {"points": list["Point"]}
    assert await call_tool(get_first, points=[{"x": 1}]) == Point(1)


async def test_default_is_the_original_object_even_if_it_is_not_serializable():
    notes, missing = [], object()

    def add_note(text: str, into: list[str] = notes, tag: str = missing):
        into.append(text)
        return tag

    assert await call_tool(add_note, text="kept") is missing
    assert notes == ["kept"]


async def test_field_describes_and_constrains_a_parameter():
    def search_text(
        text: Annotated[str, Field(description="What for.")],
        words: list[str] = Field(default_factory=list),  # noqa: B008
        limit: int = Field(5, le=10, description="How many."),
    ):
        return text, words, limit

    assert await call_tool(search_text, text="a") == ("a", [], 5)
    assert get_schema(search_text)["required"] == ["text"]
    assert get_schema(search_text)["properties"]["text"]["description"] == "What for."
    assert get_schema(search_text)["properties"]["limit"] == {
        "type": "integer",
        "default": 5,
        "maximum": 10,
        "description": "How many.",
    }


def test_generator_function_is_rejected():
    async def generate_lines():
        yield "never run"

    with pytest.raises(TypeError, match="must return"):
        Tool(generate_lines)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("café".encode(), "café"),
        (b"\xff\x00", "[2 bytes of binary data, which can't be shown as text]"),
        ({"data": b"\xff"}, '{"data":"_w=="}'),
        (["caf\udce9"], "['caf\\udce9']"),
    ],
)
async def test_any_result_is_converted_to_text(value, expected):
    assert await run_tool_calls(Call("get_value"), Tool(lambda: value, name="get_value")) == [expected]


async def test_local_nested_aliased_and_generic_types_are_resolved():
    def use_local(value: LocalPoint) -> Row | None:
        return value.x

    def use_alias(value: PointAlias) -> functools.Undefined[int]:
        return value.x

    def use_type_parameter[Item: Point](value: Item) -> Row:
        return value.x

    class Service:
        @dataclass
        class NestedPoint:
            x: int

        def use_nested(self, value: NestedPoint, database: Connection) -> dict[str, Row]:
            return value.x

        @classmethod
        def use_quoted(cls, value: NestedPoint):
            return value.x

    @functools.wraps(use_local)
    def wrap_call(*args, **kwargs):
        return use_local(*args, **kwargs)

    @dataclass
    class LocalPoint:
        x: int

    type PointAlias = Point

    nested = functools.partial(Service().use_nested, database=None)
    for function in (use_local, use_alias, use_type_parameter, nested, Service.use_quoted, wrap_call):
        assert await call_tool(function, value={"x": "7"}) == 7


def test_undefined_type_inside_an_alias_or_a_class_is_reported():
    type Rows = list[Row]

    @dataclass
    class Query:
        database: Connection

    def use_alias(rows: Rows): ...
    def use_class(query: Query): ...
    def use_union(row: list[Row] | None): ...

    for function in (use_alias, use_class, use_union):
        with pytest.raises(TypeError, match=f"tool {function.__name__}"):
            Tool(function)


async def test_tool_from_a_schema_validates_arguments_and_passes_them_as_keywords():
    parameters = {"type": "object", "properties": {"user-id": {"type": "integer"}}, "required": ["user-id"]}
    tool = Tool.from_schema("find_user", "Find a user.", parameters, lambda **arguments: arguments)
    function = msgspec.json.decode(tool._definition)["function"]
    assert function == {"name": "find_user", "description": "Find a user.", "parameters": parameters}
    assert await run_tool_calls(Call("find_user", {"user-id": 1}), tool) == ['{"user-id":1}']
    with pytest.raises(ToolError, match="user-id: 'x' is not of type 'integer'"):
        tool._bind_arguments({"user-id": "x"})


@pytest.mark.parametrize("parameters", [{"type": "string"}, {"properties": {"a": {"type": "int"}}}])
def test_invalid_schema_is_rejected(parameters):
    with pytest.raises(ValueError, match="parameters of tool find_user"):
        Tool.from_schema("find_user", "", parameters, print)
