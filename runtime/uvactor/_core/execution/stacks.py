"""Extraction of a handler's stack, without the frames of the runtime and the event loop."""

import asyncio
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

import uvloop

_CORE_DIRECTORY = os.path.dirname(os.path.dirname(__file__))
_PACKAGE_DIRECTORY = os.path.dirname(_CORE_DIRECTORY)
_RUNTIME_PREFIXES = (os.path.join(_PACKAGE_DIRECTORY, "_"), os.path.join(_PACKAGE_DIRECTORY, "lowlevel.py"))
# The compiled runtime has no frames, so there a `def` handler appears to be called by the event loop.
_EVENT_LOOP_FILES = {asyncio.runners.__file__, asyncio.events.__file__, uvloop.__file__}


@dataclass(frozen=True, slots=True)
class StackFrame:
    """One frame of a handler's stack."""

    filename: str
    line: int
    function: str

    def __str__(self) -> str:
        return f'File "{self.filename}", line {self.line}, in {self.function}'


def iterate_coroutine_frames(coroutine: object) -> Iterator[FrameType]:
    """Yield the frames of a suspended coroutine and of those that it awaits, outermost first."""
    while coroutine is not None:
        if (frame := getattr(coroutine, "cr_frame", None)) is not None:
            coroutine = getattr(coroutine, "cr_await", None)
        elif (frame := getattr(coroutine, "gi_frame", None)) is not None:
            coroutine = getattr(coroutine, "gi_yieldfrom", None)
        else:
            return
        yield frame


def get_coroutine_stack(coroutine: object) -> tuple[StackFrame, ...]:
    """Return the stack of a suspended handler, outermost frame first."""
    return tuple(filter(None, map(_describe_frame, iterate_coroutine_frames(coroutine))))


def get_thread_stack(frame: FrameType | None) -> tuple[StackFrame, ...]:
    """Return the stack of an executing handler, outermost frame first, given its thread's innermost `frame`."""
    stack: list[StackFrame] = []
    while frame is not None and frame.f_code.co_filename not in _EVENT_LOOP_FILES:
        if (entry := _describe_frame(frame)) is not None:
            stack.append(entry)
        elif stack:
            break  # this runtime frame called the handler
        frame = frame.f_back
    return tuple(reversed(stack))


def _describe_frame(frame: FrameType) -> StackFrame | None:
    """Return the location of `frame`, or None if it belongs to the runtime."""
    code = frame.f_code
    return _get_location(code.co_filename, frame.f_lineno or code.co_firstlineno, code.co_qualname)


@functools.lru_cache(maxsize=1024)  # many actors wait at the same few lines
def _get_location(filename: str, line: int, function: str) -> StackFrame | None:
    return None if filename.startswith(_RUNTIME_PREFIXES) else StackFrame(filename, line, function)
