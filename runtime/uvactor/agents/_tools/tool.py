"""`Tool`: a function that a model can call, with its name, description and parameter schema."""

import copy
import inspect
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Self, cast

lazy import jsonschema  # type: ignore[import-untyped]
lazy import referencing

from uvactor.agents._events import JsonObject
from uvactor.agents._model.response import MAX_TOOL_NAME_LENGTH, normalize_tool_name
from uvactor.agents._threads import run_in_thread
from uvactor.agents._tools.schema import (
    BoundArguments,
    SignatureSchema,
    create_validation_error,
    encode_definition,
    unwrap_partial,
)


class Tool:
    """A function that a model can call. `Profile` wraps plain functions in this class.

    The name, the description and the parameter schema default to the function's name, docstring and
    annotations. With `ask_first=False`, `Profile.approve` is called only if the function awaits
    `require_approval()`.
    """

    def __init__(
        self,
        function: Callable[..., object],
        *,
        name: str | None = None,
        description: str | None = None,
        ask_first: bool = True,
    ) -> None:
        original = unwrap_partial(function)
        self._set_function(
            name or str(getattr(original, "__name__", type(original).__name__)), function, ask_first
        )
        schema = SignatureSchema(self.name, function)
        description = description or inspect.getdoc(original) or ""
        self._definition = encode_definition(self.name, description, schema.json_schema)
        self._convert_arguments: Callable[[JsonObject], BoundArguments] = schema.convert_arguments

    @classmethod
    def from_schema(
        cls,
        name: str,
        description: str,
        parameters: Mapping[str, object],
        function: Callable[..., object],
        *,
        ask_first: bool = True,
    ) -> Self:
        """Create a tool whose `parameters` are a JSON Schema of type `object`.

        The model's arguments are validated against the schema, and passed to `function` as keyword arguments.
        Raises ValueError if the schema is invalid.
        """
        schema = copy.deepcopy(dict(parameters))
        if schema.get("type", "object") != "object":
            raise ValueError(f"parameters of tool {name} must have the type 'object', not {schema['type']!r}")
        validator_class = jsonschema.validators.validator_for(schema)
        try:
            validator_class.check_schema(schema)
        except jsonschema.SchemaError as error:
            raise ValueError(
                f"parameters of tool {name} is not a valid JSON Schema: {error.message}"
            ) from None
        # With an empty registry, a `$ref` to a URL is an error instead of a network request.
        validator = validator_class(schema, registry=referencing.Registry())

        def validate_arguments(arguments: JsonObject) -> BoundArguments:
            if errors := list(validator.iter_errors(arguments)):
                raise create_validation_error((error.absolute_path, error.message) for error in errors)
            return [], copy.deepcopy(arguments)

        tool = cls._create_unvalidated(name, description, schema, function, ask_first)
        tool._convert_arguments = validate_arguments
        return tool

    @classmethod
    def _create_unvalidated(
        cls, name: str, description: str, schema: JsonObject, function: Callable[..., object], ask_first: bool
    ) -> Self:
        """Create a tool that passes any arguments to `function` as keywords, for it to validate."""
        tool = cls.__new__(cls)
        tool._set_function(name, function, ask_first)
        # Some servers reject a schema without these two keys.
        tool._definition = encode_definition(name, description, {"type": "object", "properties": {}} | schema)
        tool._convert_arguments = lambda arguments: ([], copy.deepcopy(arguments))
        return tool

    def _set_function(self, name: str, function: Callable[..., object], ask_first: bool) -> None:
        if name != normalize_tool_name(name):
            raise ValueError(
                f"invalid tool name {name!r}: pass a name of 1 to {MAX_TOOL_NAME_LENGTH} characters "
                "from a-z, A-Z, 0-9, _ and -"
            )
        if not callable(function):
            raise TypeError(f"the function of tool {name} must be callable, not {type(function).__name__}")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"tool {name} is a generator function, but a tool must return its result")
        self.name: str = name
        self.ask_first: bool = ask_first
        self._function = function
        self._is_async = inspect.iscoroutinefunction(function)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    def _bind_arguments(self, arguments: JsonObject) -> Callable[[], Awaitable[object]]:
        """Validate the model's `arguments`, and return a function that makes the call. Raises `ToolError`."""
        positional, keywords = self._convert_arguments(arguments)
        call = partial(self._function, *positional, **keywords)
        return (
            cast(Callable[[], Awaitable[object]], call) if self._is_async else partial(_call_in_thread, call)
        )


async def _call_in_thread(call: Callable[[], object]) -> object:
    result = await run_in_thread(call)
    return await result if inspect.isawaitable(result) else result  # A `def` may wrap an `async def`.
