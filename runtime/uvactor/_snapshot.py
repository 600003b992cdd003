"""The description of a system's actors that `ActorSystem.snapshot` returns."""

import asyncio
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ._core.events import State
from ._core.execution.stacks import StackFrame

_ASYNCIO_DIRECTORY = os.path.dirname(asyncio.__file__) + os.sep


@dataclass(frozen=True, slots=True)
class WaitInfo:
    """One wait for the actor named `actor`.

    "scope" is a scope's exit or a parent's shutdown. "member" is the wait of a pool that has queued messages.
    """

    kind: Literal["reply", "capacity", "termination", "scope", "member"]
    actor: str


@dataclass(frozen=True, slots=True)
class ActorInfo:
    """One actor in a `Snapshot`. It never holds the contents of a message.

    Attributes:
        busy: Whether it is in a handler or has messages to handle.
        queued: The number of messages in its mailbox.
        handled: The number of messages that it has started to handle, across restarts.
        running: Whether its code is executing on the event loop, as opposed to being suspended.
        handler_seconds: The time spent in the current handler, or None if there is none.
        message_type: The class name of the current message, or None.
        waiting_for: The actors that the handler awaits, directly or through tasks.
        stack: The handler's frames, outermost first. Empty for a process actor.
        pid: The id of a process actor's child process, or None.
    """

    name: str
    state: State
    busy: bool
    queued: int
    handled: int
    restarts: int
    children: tuple[ActorInfo, ...]
    running: bool = False
    handler_seconds: float | None = None
    message_type: str | None = None
    waiting_for: tuple[WaitInfo, ...] = ()
    stack: tuple[StackFrame, ...] = ()
    pid: int | None = None

    def __str__(self) -> str:
        counts = f"queued={self.queued} handled={self.handled} restarts={self.restarts}"
        parts = [self.name, f"{self.state.value}, {'busy' if self.busy else 'idle'}", counts]
        if self.handler_seconds is not None:
            parts.append(f"{self.message_type or 'no message'} for {self.handler_seconds:.1f} s")
        if self.waiting_for:
            others = f" and {len(self.waiting_for) - 1} more" if len(self.waiting_for) > 1 else ""
            parts.append(f"waiting for {self.waiting_for[0].actor} ({self.waiting_for[0].kind}){others}")
        if frames := [frame for frame in self.stack if not frame.filename.startswith(_ASYNCIO_DIRECTORY)]:
            parts.append(f"at {frames[-1].filename}:{frames[-1].line}")
        return "  ".join(parts)


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The running actors of a system. Iteration yields all of them in preorder; `str()` draws the tree."""

    actors: tuple[ActorInfo, ...]
    dead_letters: int
    restarts: int

    def __iter__(self) -> Iterator[ActorInfo]:
        stack = list(reversed(self.actors))
        while stack:
            actor = stack.pop()
            yield actor
            stack += reversed(actor.children)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __str__(self) -> str:
        lines = [f"system  actors={len(self)} dead_letters={self.dead_letters} restarts={self.restarts}"]
        stack = _create_tree_entries(self.actors, "")
        while stack:
            actor, indent, is_last = stack.pop()
            lines.append(f"{indent}{'└── ' if is_last else '├── '}{actor}")
            stack += _create_tree_entries(actor.children, indent + ("    " if is_last else "│   "))
        return "\n".join(lines)


def _create_tree_entries(actors: tuple[ActorInfo, ...], indent: str) -> list[tuple[ActorInfo, str, bool]]:
    return [(actor, indent, index == 0) for index, actor in enumerate(reversed(actors))]
