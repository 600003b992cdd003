# Compiled by mypyc.
"""Finds the parts of a value that change when it is encoded and decoded.

`==` can't tell: a `defaultdict` equals a dict and a `StrEnum` equals a str, and a class's `__eq__` may ignore
fields. So the type of every part is compared too.
"""

import math
import reprlib
from datetime import datetime
from enum import Enum
from types import MemberDescriptorType
from typing import Any, Final, final

from mypy_extensions import i64

from .fields import get_field_names

_MAX_DEPTH: Final = 200  # compiled code has no recursion limit, and would overflow the stack

# Module constants, because compiled code would otherwise look these names up on every use.
_STR: Final[object] = str
_INT: Final[object] = int
_FLOAT: Final[object] = float
_BOOL: Final[object] = bool
_LIST: Final[object] = list
_DICT: Final[object] = dict

_ATOM: Final = 0
_RECORD: Final = 1
_MAPPING: Final = 2
_SEQUENCE: Final = 3
_SET: Final = 4
_KINDS_BY_BASE: Final[dict[type, int]] = {
    dict: _MAPPING,
    frozendict: _MAPPING,
    list: _SEQUENCE,
    tuple: _SEQUENCE,
    set: _SET,
    frozenset: _SET,
}


@final
class _Layout:
    """Where the instances of one class keep their parts."""

    def __init__(self, cls: type) -> None:
        field_names = get_field_names(cls)
        self.attribute_names = [] if field_names is None else list(field_names.values())
        self._has_dict = cls.__dictoffset__ != 0
        self._dict_field_count = sum(
            [not isinstance(getattr(cls, name, None), MemberDescriptorType) for name in self.attribute_names]
        )
        self.kind = _ATOM if field_names is None else _RECORD
        self.is_container_subclass = False
        if field_names is None and not issubclass(cls, Enum):
            for base, kind in _KINDS_BY_BASE.items():
                if issubclass(cls, base):
                    self.kind = kind
                    self.is_container_subclass = cls is not base

    def has_extra_attributes(self, record: Any) -> bool:
        return self._has_dict and len(record.__dict__) > self._dict_field_count


_layouts: Final[dict[type, _Layout]] = {}


def _get_layout(cls: type) -> _Layout:
    layout = _layouts.get(cls)
    if layout is None:
        layout = _layouts[cls] = _Layout(cls)
    return layout


def _check_depth(depth: i64) -> None:
    if depth > _MAX_DEPTH:
        raise ValueError(f"it is nested more than {_MAX_DEPTH} levels deep")


def may_hide_change(value: Any, depth: i64 = 0) -> bool:
    """Return True if `value` has a part that its JSON doesn't show, so that equal JSON proves nothing.

    Those are NaN and infinity, which become null, a subclass of a container, and an attribute that is no field.
    """
    cls = type(value)
    if cls is _STR or cls is _INT or cls is _BOOL or value is None:
        return False
    if cls is _FLOAT:
        number: float = value
        return math.isnan(number) or math.isinf(number)
    _check_depth(depth)
    if cls is _DICT:
        mapping: dict[object, object] = value
        return any(may_hide_change(item, depth + 1) for item in mapping.values())
    if cls is _LIST:
        items: list[object] = value
        return any(may_hide_change(item, depth + 1) for item in items)
    layout = _get_layout(cls)
    if layout.kind == _RECORD:
        return layout.has_extra_attributes(value) or any(
            may_hide_change(getattr(value, name), depth + 1) for name in layout.attribute_names
        )
    if layout.kind == _ATOM:
        return False
    parts = dict(value) if layout.kind == _MAPPING else list(value)
    return layout.is_container_subclass or may_hide_change(parts, depth)


def find_difference(value: Any, loaded: Any, depth: i64 = 0) -> str | None:
    """Return the path from `value` to its first part that differs in `loaded`, followed by a description."""
    if value is loaded:
        return None
    cls = type(value)
    loaded_class = type(loaded)
    if cls is not loaded_class:
        return _compare_across_types(value, loaded, depth)
    if cls is _STR or cls is _INT or cls is _FLOAT:
        return None if value == loaded else _describe_values(value, loaded)
    _check_depth(depth)
    if cls is _DICT:
        return _compare_dicts(value, loaded, depth)
    if cls is _LIST:
        return _compare_lists(value, loaded, depth)
    layout = _get_layout(cls)
    if layout.kind == _RECORD:
        return _compare_records(value, loaded, layout, depth)
    if layout.kind == _MAPPING:
        return _compare_dicts(dict(value), dict(loaded), depth)
    if layout.kind == _SEQUENCE:
        return _compare_lists(list(value), list(loaded), depth)
    if layout.kind == _SET:
        return _compare_keys(value, loaded, depth) if value == loaded else _describe_values(value, loaded)
    # In the repeated hour of a time zone, a datetime is unequal to every datetime of another zone.
    if value == loaded or (isinstance(value, datetime) and value.isoformat() == loaded.isoformat()):
        return None
    return _describe_values(value, loaded)


def _describe_values(value: object, loaded: object) -> str:
    return f" is {reprlib.repr(value)}, which would load as {reprlib.repr(loaded)}"


def _compare_across_types(value: Any, loaded: Any, depth: i64) -> str | None:
    """Accept only a conversion that loses nothing: of an int to a float, or of a value to a subclass."""
    if value != loaded:
        return _describe_values(value, loaded)
    if type(value) is _INT and type(loaded) is _FLOAT:
        return None
    if isinstance(loaded, type(value)):  # as a str in a field whose type is a StrEnum
        is_container = _get_layout(type(value)).kind > _RECORD
        return find_difference(value, type(value)(loaded), depth) if is_container else None
    return f" has the type {type(value).__name__}, and would load as {type(loaded).__name__}"


def _compare_records(value: Any, loaded: Any, layout: _Layout, depth: i64) -> str | None:
    for name in layout.attribute_names:
        difference = find_difference(getattr(value, name), getattr(loaded, name), depth + 1)
        if difference is not None:
            return f".{name}{difference}"
    if layout.has_extra_attributes(value):
        for name in list(value.__dict__):
            # Loading rebuilds a cached_property, and an attribute that `__post_init__` derives.
            if name != "__orig_class__" and not hasattr(loaded, name):
                return f".{name} is not a field of {type(value).__name__}"
    return None


def _compare_lists(value: list[object], loaded: list[object], depth: i64) -> str | None:
    if len(value) != len(loaded):
        return _describe_values(value, loaded)
    for index in range(len(value)):
        difference = find_difference(value[index], loaded[index], depth + 1)
        if difference is not None:
            return f"[{index}]{difference}"
    return None


def _compare_dicts(value: dict[object, object], loaded: dict[object, object], depth: i64) -> str | None:
    if len(value) != len(loaded):
        return _describe_values(value, loaded)
    has_plain_keys = True
    for key, item in value.items():
        loaded_item = loaded.get(key, loaded)
        if loaded_item is loaded:
            return _describe_values(value, loaded)
        difference = find_difference(item, loaded_item, depth + 1)
        if difference is not None:
            return f"[{key!r}]{difference}"
        key_class = type(key)
        if key_class is not _STR and key_class is not _INT:
            has_plain_keys = False
    return None if has_plain_keys else _compare_keys(value, loaded, depth)


def _compare_keys(value: Any, loaded: Any, depth: i64) -> str | None:
    """Compare the items of two equal sets, or the keys of two dicts whose keys are equal."""
    loaded_keys: dict[object, object] | None = None
    for key in value:
        key_class = type(key)
        if key_class is _STR or key_class is _INT:
            continue
        if loaded_keys is None:
            loaded_keys = {loaded_key: loaded_key for loaded_key in loaded}
        difference = find_difference(key, loaded_keys[key], depth + 1)
        if difference is not None:
            return f"{{{reprlib.repr(key)}}}{difference}"
    return None
