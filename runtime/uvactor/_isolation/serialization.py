"""Pickling of the values and exceptions that pass between a process actor and its parent.

Each value is pickled separately from the frame that carries it, so a value that can't be pickled or
unpickled affects no other message.
"""

import contextlib
import pickle
import traceback
from collections.abc import Buffer, Callable, Iterator
from typing import Any

_MIN_OUT_OF_BAND_SIZE = 32 * 1024  # Copying a smaller buffer costs less than sending it separately.

#: A small pickle; or a list of a pickle and its out-of-band buffers.
type Serialized = bytes | list[Buffer]
#: The pickle of an exception, its class name and message, and its formatted traceback.
type SerializedException = tuple[bytes, str, str]


class ChildTraceback(Exception):
    """The `__cause__` of an exception from a child process. Its message is the traceback in the child."""


def serialize_value(value: object) -> Serialized:
    """Pickle `value`, keeping references to its large buffers instead of copying them."""
    buffers: list[Buffer] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        if memoryview(buffer).nbytes < _MIN_OUT_OF_BAND_SIZE:
            return True
        buffers.append(buffer)
        return False

    payload = pickle.dumps(value, pickle.HIGHEST_PROTOCOL, buffer_callback=is_in_band)
    if not buffers and len(payload) < _MIN_OUT_OF_BAND_SIZE:
        return payload
    return [pickle.PickleBuffer(payload), *buffers]


def deserialize_value(serialized: Serialized) -> Any:
    """Unpickle the result of `serialize_value`."""
    if isinstance(serialized, bytes):
        return pickle.loads(serialized)
    return pickle.loads(serialized[0], buffers=serialized[1:])


def get_serialized_size(serialized: Serialized) -> int:
    """Return the number of bytes that `serialized` occupies in a frame."""
    if isinstance(serialized, bytes):
        return len(serialized)
    return sum(memoryview(buffer).nbytes for buffer in serialized)


def serialize_exception(error: BaseException) -> SerializedException:
    """Pickle `error` so that its class and message survive, even if `pickle` alone would fail."""
    summary = _summarize_exception(error)
    traceback_text = "".join(traceback.format_exception(error)).rstrip()
    return _pickle_exception(error), summary, traceback_text


def deserialize_exception(serialized: SerializedException) -> BaseException:
    """Return the exception, or a `RuntimeError` that describes it if its class can't be imported."""
    payload, summary, traceback_text = serialized
    error = _unpickle_exception(payload, summary)
    # A frozen dataclass rejects ordinary assignment.
    object.__setattr__(error, "__cause__", ChildTraceback(f"in the actor's process:\n{traceback_text}"))
    return error


def _summarize_exception(error: BaseException) -> str:
    return traceback.format_exception_only(error)[0].strip()


def _pickle_exception(error: BaseException) -> bytes:
    """Return the most faithful pickle of `error` that can be loaded, or no bytes if there is none."""
    for candidate in _list_representations(error):
        with contextlib.suppress(Exception):
            payload = pickle.dumps(candidate, pickle.HIGHEST_PROTOCOL)
            copy = pickle.loads(payload)
            # `pickle` passes `args` to `__init__`, which changes the message if `__init__` formats it.
            if candidate is not error or (type(copy) is type(error) and str(copy) == str(error)):
                return payload
    return b""


def _unpickle_exception(payload: bytes, summary: str) -> BaseException:
    error: BaseException
    try:
        error = pickle.loads(payload)
    except Exception:
        error = RuntimeError(f"the process actor raised an exception that can't be pickled: {summary}")
    return error


class _PickledCall:
    """Unpickles as the result of `function(*arguments)`."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> tuple[object, ...]:
        return self._reduction


def _create_exception_group(
    group_class: type[BaseExceptionGroup],
    message: str,
    members: list[tuple[bytes, str]],
    state: dict[str, object],
) -> BaseException:
    """Create a group from the pickle and the summary of each member, without calling its constructor."""
    errors = [_unpickle_exception(*member) for member in members]
    group = BaseExceptionGroup.__new__(group_class, message, errors)
    vars(group).update(state)
    return group


def _create_exception(
    error_class: type[BaseException], args: tuple[object, ...], state: dict[str, object]
) -> BaseException:
    """Create an instance of `error_class` without calling its `__init__`."""
    error = error_class.__new__(error_class, *args)
    object.__setattr__(error, "args", args)
    vars(error).update(state)
    return error


def _list_representations(error: BaseException) -> Iterator[object]:
    """Yield objects that unpickle as `error`, from the most to the least faithful."""
    # The message of a group would not show that `pickle` has altered a member.
    if not isinstance(error, BaseExceptionGroup):
        yield error
    state = {name: value for name, value in vars(error).items() if _is_picklable(value)}
    if isinstance(error, BaseExceptionGroup):
        members = [(_pickle_exception(member), _summarize_exception(member)) for member in error.exceptions]
        yield _PickledCall(_create_exception_group, type(error), error.message, members, state)
    args = tuple(argument if _is_picklable(argument) else repr(argument) for argument in error.args)
    yield _PickledCall(_create_exception, type(error), args, state)


def _is_picklable(value: object) -> bool:
    try:
        pickle.loads(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
    except Exception:
        return False
    return True
