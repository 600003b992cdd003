"""What an annotation says about how its values must be encoded."""

from collections.abc import Callable, Iterator

import msgspec
import msgspec.inspect

_TYPES_WITH_FIELDS = (
    msgspec.inspect.DataclassType,
    msgspec.inspect.StructType,
    msgspec.inspect.TypedDictType,
)


def _walk_types(node: object, visited_ids: set[int]) -> Iterator[object]:
    if isinstance(node, tuple):
        for child in node:
            yield from _walk_types(child, visited_ids)
    elif isinstance(node, msgspec.inspect.Type | msgspec.inspect.Field) and id(node) not in visited_ids:
        visited_ids.add(id(node))
        yield node
        for name in node.__struct_fields__:
            yield from _walk_types(getattr(node, name), visited_ids)


def _list_types(annotation: object) -> list[object]:
    return list(_walk_types(msgspec.inspect.type_info(annotation), set()))


def check_annotation(annotation: object, description: str) -> None:
    """Raise `TypeError`, naming `description`, unless values of type `annotation` can be decoded."""
    try:
        nodes = _list_types(annotation)
    except (TypeError, NameError) as error:
        raise TypeError(f"{description} has a type that can't be decoded: {error}") from error
    for node in nodes:
        if isinstance(node, msgspec.inspect.CustomType) and node.cls is not object:
            raise TypeError(
                f"{description} has the type {node.cls.__qualname__}, which can't be encoded; "
                "use built-in types, enums, dataclasses or msgspec.Struct"
            )


def has_fields(annotation: object) -> bool:
    """Return whether `annotation` contains a class whose decoder skips the fields that it doesn't know."""
    return any(isinstance(node, _TYPES_WITH_FIELDS) for node in _list_types(annotation))


def create_encoder(annotation: object) -> Callable[[object], bytes]:
    """Return a function that encodes values of type `annotation` as MessagePack."""
    encode = msgspec.msgpack.Encoder().encode
    if not any(isinstance(node, msgspec.inspect.DateTimeType) for node in _list_types(annotation)):
        return encode
    # MessagePack's own timestamps are in UTC. As text, a datetime keeps its offset.
    return lambda value: encode(msgspec.to_builtins(value, builtin_types=(bytes, bytearray, memoryview)))
