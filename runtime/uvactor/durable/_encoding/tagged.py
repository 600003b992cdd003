"""Values that have no annotation, which are events and exceptions. Each is tagged with the name of its class.

The receiver uses that class only if it has already imported it, so a message never causes an import.
"""

import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, Final
from weakref import WeakValueDictionary

import msgspec
from msgspec.msgpack import Decoder, decode, encode

from uvactor.remote import RemoteError

from .annotations import check_annotation, create_encoder

_MAX_EXCEPTION_SIZE: Final = 256 * 2**10
_MAX_TEXT_LENGTH: Final = 4000
_MAX_FRAME_COUNT: Final = 30
_MAX_MEMBER_COUNT: Final = 100

# Also finds the classes that were defined inside a function.
_encoded_classes: Final[WeakValueDictionary[str, type]] = WeakValueDictionary()


class EntityTraceback(Exception):
    """The `__cause__` of an exception from an entity. It shows where the original was raised."""


class _TaggedValue(msgspec.Struct, array_like=True):
    class_name: str
    encoded: msgspec.Raw


class _TaggedException(msgspec.Struct, array_like=True):
    class_name: str
    text: str
    frames: str
    args: list[bytes]
    attributes: dict[str, bytes]
    members: list[bytes]  # of an exception group


_decode_tagged_value: Final = Decoder(_TaggedValue).decode


def _get_class_name(cls: type) -> str:
    name = f"{cls.__module__}:{cls.__qualname__}"
    if _encoded_classes.get(name) is not cls:
        _encoded_classes[name] = cls
    return name


def _find_class(class_name: str) -> type | None:
    if (cls := _encoded_classes.get(class_name)) is not None:
        return cls
    module_name, _, qualified_name = class_name.partition(":")
    found: object = sys.modules.get(module_name)
    for name in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(name)  # not getattr, which could run a lazy import
    return found if isinstance(found, type) else None


@lru_cache(maxsize=1024)
def _get_codec(cls: type | None) -> tuple[Callable[[object], bytes], Callable[[bytes | msgspec.Raw], object]]:
    """Return the functions that encode and decode the values of `cls`."""
    if cls is not None:
        with suppress(TypeError):  # as for a subclass of dict, which arrives as a dict
            check_annotation(cls, "the value")
            return create_encoder(cls), Decoder(cls).decode
    return encode, decode


def encode_value(value: object) -> bytes:
    """Encode `value` with its class. Raises `TypeError` unless it can be decoded as that class again."""
    cls: type = type(value)
    encode_instance, decode_instance = _get_codec(cls)
    try:
        decode_instance(encoded := encode_instance(value))
    except Exception as error:
        raise TypeError(f"a value of type {type(value).__name__} can't be encoded: {error}") from error
    return encode(_TaggedValue(_get_class_name(cls), msgspec.Raw(encoded)))


def decode_value(encoded: bytes) -> object:
    """Decode a value as its class, or as plain lists and dicts if this process hasn't imported that."""
    tagged = _decode_tagged_value(encoded)
    _, decode_instance = _get_codec(_find_class(tagged.class_name))
    return decode_instance(tagged.encoded)


def _format_safely(value: object) -> str:
    try:
        return str(value)[:_MAX_TEXT_LENGTH].encode(errors="replace").decode()
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def _encode_or_format(value: object) -> bytes:
    with suppress(TypeError):
        if len(encoded := encode_value(value)) <= _MAX_EXCEPTION_SIZE:
            return encoded
    return encode_value(_format_safely(value))


def encode_exception(error: BaseException) -> bytes:
    """Encode the class, arguments, attributes and traceback of `error`. What can't be encoded becomes text."""
    frames = [
        f'\n  File "{frame.f_code.co_filename}", line {line_number}, in {frame.f_code.co_name}'
        for frame, line_number in traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith("uvactor.durable.")
    ]
    args = error.args
    members: tuple[BaseException, ...] = ()
    if isinstance(error, BaseExceptionGroup):
        args, members = (error.message,), error.exceptions[:_MAX_MEMBER_COUNT]
    attributes = vars(error)
    if isinstance(error, OSError) and error.filename is not None:
        attributes = {**attributes, "filename": error.filename}
    tagged = _TaggedException(
        _get_class_name(type(error)),
        _format_safely(error),
        _format_safely("".join(frames[-_MAX_FRAME_COUNT:])),
        [_encode_or_format(argument) for argument in args],
        {name: _encode_or_format(value) for name, value in attributes.items()},
        [encode_exception(member) for member in members],
    )
    encoded = encode(tagged)
    if len(encoded) > 2 * _MAX_EXCEPTION_SIZE:
        return encode(
            msgspec.structs.replace(tagged, args=[encode_value(tagged.text)], attributes={}, members=[])
        )
    return encoded


def _rebuild_exception(cls: type[Exception], tagged: _TaggedException) -> Exception:
    """Create the exception without its own `__init__`, whose parameters often differ from its `args`."""
    args = [decode_value(argument) for argument in tagged.args]
    if tagged.members:
        args.append([decode_exception(member) for member in tagged.members])
    builtin_base: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error: Exception = builtin_base.__new__(cls, *args)
    builtin_base.__init__(error, *args)
    for name, value in tagged.attributes.items():
        object.__setattr__(error, name, decode_value(value))
    return error


def decode_exception(encoded: bytes) -> Exception:
    """Return a copy of the encoded exception, or a `RemoteError` if this process can't create one."""
    tagged = decode(encoded, type=_TaggedException)
    error: Exception = RemoteError(tagged.class_name.rpartition(":")[2].rpartition(".")[2], tagged.text)
    cls = _find_class(tagged.class_name)
    if cls is not None and issubclass(cls, Exception):
        with suppress(Exception):
            error = _rebuild_exception(cls, tagged)
    if tagged.frames:
        error.__cause__ = EntityTraceback(f"raised in the entity at:{tagged.frames}")
    return error
