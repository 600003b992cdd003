# Compiled by mypyc.
"""The fields of dataclasses and Structs, and the stored fields that msgspec would silently drop."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Final

import msgspec


def _read_field_names(cls: Any) -> dict[str, str] | None:
    """Return the attribute name for each encoded field of `cls`, or None if it isn't encoded by field."""
    if issubclass(cls, msgspec.Struct):
        return dict(zip(cls.__struct_encode_fields__, cls.__struct_fields__, strict=True))
    if dataclasses.is_dataclass(cls):
        return {field.name: field.name for field in dataclasses.fields(cls)}
    if hasattr(cls, "__attrs_attrs__"):
        return {field.name: field.name for field in cls.__attrs_attrs__}
    return None


get_field_names: Final[Callable[[type], dict[str, str] | None]] = functools.cache(_read_field_names)


def drop_default_fields(value: Any) -> object:
    """Return `value` with its dataclasses and Structs as dicts that lack the fields at their default."""
    if isinstance(value, list | tuple):
        return [drop_default_fields(item) for item in value]
    if isinstance(value, dict):
        return {key: drop_default_fields(item) for key, item in value.items()}
    if not (isinstance(value, msgspec.Struct) or dataclasses.is_dataclass(type(value))):
        return value
    fields: Any = (
        msgspec.structs.fields(value) if isinstance(value, msgspec.Struct) else dataclasses.fields(value)
    )
    remaining: dict[str, object] = {}
    if isinstance(value, msgspec.Struct) and value.__struct_config__.tag is not None:
        remaining[""] = value.__struct_config__.tag
    for field in fields:
        default = field.default_factory() if callable(field.default_factory) else field.default
        if getattr(value, field.name) != default:
            remaining[field.name] = drop_default_fields(getattr(value, field.name))
    return remaining


def find_unknown_field(stored: Any, loaded: Any, path: str) -> str | None:
    """Return the path of the first field in the plain value `stored` that decoding dropped from `loaded`."""
    if not isinstance(stored, dict | list) or not stored:
        return None
    field_names = get_field_names(type(loaded))
    children: list[tuple[object, object, str]] = []
    if field_names is not None:
        config = getattr(loaded, "__struct_config__", None)
        tag_field = None if config is None else config.tag_field
        if isinstance(stored, list):  # a Struct with array_like=True
            names = ([] if tag_field is None else [tag_field]) + list(field_names)
            if len(stored) > len(names):
                return f"{path}[{len(names)}]"
            stored = dict(zip(names, stored, strict=False))
        for name, child in stored.items():
            if name in field_names:
                children.append((child, getattr(loaded, field_names[name]), f".{name}"))
            elif name != tag_field:
                return f"{path}.{name}"
    elif isinstance(stored, dict):
        if len(stored) == len(loaded) and not stored.keys() <= loaded.keys():  # the keys are not strings
            loaded = dict(zip(stored, loaded.values(), strict=True))
        for name, child in stored.items():
            if name not in loaded:  # a TypedDict
                return f"{path}[{name!r}]"
            children.append((child, loaded[name], f"[{name!r}]"))
    elif isinstance(loaded, set | frozenset):
        if len(loaded) < len(stored):
            return f"the duplicates in {path}"
        classes = {type(item) for item in loaded}
        cls = classes.pop()
        if not classes and get_field_names(cls) is not None:
            children = [(child, msgspec.convert(child, cls), "[...]") for child in stored]
    else:
        children = [(stored[index], loaded[index], f"[{index}]") for index in range(len(stored))]
    for child, loaded_child, suffix in children:
        unknown = find_unknown_field(child, loaded_child, path + suffix)
        if unknown is not None:
            return unknown
    return None
