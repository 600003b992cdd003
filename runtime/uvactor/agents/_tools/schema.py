"""JSON Schemas of tools: generation from a function's signature, and validation of arguments."""

import annotationlib
import inspect
import typing
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any

import msgspec
import pydantic
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from uvactor.agents._errors import ToolError
from uvactor.agents._events import JsonObject

type BoundArguments = tuple[list[object], dict[str, object]]


class SignatureSchema:
    """The parameters of a function that a model supplies, as a JSON Schema and a converter of arguments."""

    def __init__(self, tool_name: str, function: Callable[..., object]) -> None:
        # The return type and the types of fixed parameters may be imported for type checkers only, so
        # annotations are read as forward references and resolved one at a time.
        signature = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
        fixed_names = function.keywords if isinstance(function, partial) else {}
        self._parameters = [each for each in signature.parameters.values() if each.name not in fixed_names]
        fields: JsonObject = {}
        for index, parameter in enumerate(self._parameters):
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise TypeError(
                    f"tool {tool_name} has the variadic parameter {parameter.name!r}, but a model can supply only "
                    "named parameters; use Tool.from_schema"
                )
            annotation = _resolve_annotation(tool_name, function, parameter)
            default = ... if parameter.default is parameter.empty else parameter.default
            # With an alias, a parameter can have a name that pydantic reserves, such as `json`.
            fields[f"p{index}"] = (Annotated[annotation, pydantic.Field(alias=parameter.name)], default)
        try:
            self._model = pydantic.create_model(
                tool_name, __config__=pydantic.ConfigDict(extra="forbid"), **fields
            )
            self.json_schema = generate_schema(self._model)
        except (NameError, pydantic.PydanticUserError) as error:
            reason = str(error).partition("\n")[0]
            raise TypeError(
                f"can't generate a JSON Schema for the parameters of tool {tool_name}: {reason}"
            ) from None

    def convert_arguments(self, arguments: JsonObject) -> BoundArguments:
        """Return the positional and keyword arguments of the call. Raises `ToolError` if any is invalid."""
        values = parse_model(self._model, msgspec.json.encode(arguments))
        positional, keywords = [], {}
        for parameter, (field_name, value) in zip(self._parameters, values.__dict__.items(), strict=True):
            if field_name not in values.model_fields_set and not isinstance(parameter.default, FieldInfo):
                # The default object itself, since pydantic supplies a copy.
                value = value if parameter.default is parameter.empty else parameter.default
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(value)
            else:
                keywords[parameter.name] = value
        return positional, keywords


def unwrap_partial(function: Callable[..., object]) -> Callable[..., object]:
    """Return the callable inside any number of `functools.partial` objects."""
    return unwrap_partial(function.func) if isinstance(function, partial) else function


def _resolve_annotation(
    tool_name: str, function: Callable[..., object], parameter: inspect.Parameter
) -> object:
    """Evaluate the strings and forward references in the annotation of `parameter`."""
    if parameter.annotation is parameter.empty:
        return Any
    function = inspect.unwrap(unwrap_partial(function))
    module_names = getattr(function, "__globals__", None) or getattr(
        inspect.getmodule(function), "__dict__", {}
    )
    # A quoted annotation may refer to a type parameter, or to a type that is nested in a method's class.
    owner = getattr(function, "__self__", function)
    classes = (owner if isinstance(owner, type) else type(owner)).__mro__
    local_names = {
        name: value
        for each in reversed(classes)
        for name, value in vars(each).items()
        if isinstance(value, type)
    }
    for generic in (classes[0], function):
        if isinstance(type_parameters := getattr(generic, "__type_params__", ()), tuple):
            local_names |= {each.__name__: each for each in type_parameters}
    try:
        holder = SimpleNamespace(__annotations__={parameter.name: parameter.annotation})
        return typing.get_type_hints(holder, module_names, local_names, include_extras=True)[parameter.name]
    except (NameError, AttributeError) as error:
        raise TypeError(
            f"can't evaluate the annotation of parameter {parameter.name!r} of tool {tool_name}: {error}; "
            "define or import the type at run time, before the tool is created"
        ) from None


class _SchemaWithoutTitles(GenerateJsonSchema):
    """Omits the titles of fields, which repeat their names and cost tokens in every request."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def generate_schema(model: type[pydantic.BaseModel]) -> JsonObject:
    """Return the JSON Schema of `model`, with an object type at the top level."""
    schema = model.model_json_schema(schema_generator=_SchemaWithoutTitles)
    schema.pop("title", None)
    if "$ref" in schema:  # The schema of a recursive model is a reference to its definition.
        schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
    return schema


def encode_definition(name: str, description: str, parameters: Mapping[str, object]) -> msgspec.Raw:
    """Encode a tool's entry in the `tools` list of a request."""
    function = {"name": name, "description": description, "parameters": parameters}
    return msgspec.Raw(msgspec.json.encode({"type": "function", "function": function}))


def parse_model[Parsed: pydantic.BaseModel](model: type[Parsed], source: str | bytes) -> Parsed:
    """Parse the JSON in `source` as `model`. Raises `ToolError`."""
    try:
        return model.model_validate_json(source)
    except pydantic.ValidationError as error:
        raise create_validation_error((each["loc"], each["msg"]) for each in error.errors()) from None


def create_validation_error(violations: Iterable[tuple[Iterable[str | int], str]]) -> ToolError:
    """Return an error that lists the path and the message of each violation, for the model to correct."""
    descriptions = (f"{'.'.join(map(str, path)) or 'input'}: {message}" for path, message in violations)
    return ToolError(f"invalid arguments: {'; '.join(descriptions)}")
