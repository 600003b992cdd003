"""The reference protocols, and the values that describe actors and messages to users."""

import enum
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Final, Protocol

if TYPE_CHECKING:
    from .messaging.ref import Ref

MISSING: Final[object] = sentinel("MISSING")
"""Marks an absent message or result, since None is valid as either."""


class State(enum.Enum):
    """An actor's public state: `RUNNING`, also during restarts, until it terminates in one of the others."""

    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    TIMED_OUT = "timed out"
    CANCELLED = "cancelled"


class Named(Protocol):
    """The destination of a message."""

    @property
    def name(self) -> str:
        """The name that identifies it in logs and errors."""


class Watchable(Named, Protocol):
    """An object whose termination `Context.watch` can observe."""

    def add_watcher(self, callback: Callable[[Terminated], None]) -> None:
        """Call `callback` once on termination, or immediately if that has already happened."""

    def remove_watcher(self, callback: Callable[[Terminated], None]) -> None:
        """Unregister `callback` if it is registered."""


class ActorRef[M = Any, R = Any](Watchable, Protocol):
    """A reference to a local or remote actor that accepts messages of type `M` and replies with `R`."""

    def tell(self, message: M, /) -> None:
        """Send `message` without waiting."""

    def send(self, message: M, /) -> Awaitable[None]:
        """Send `message`, and wait until the actor's mailbox has accepted it."""

    def ask(self, message: M, /, timeout: float | None = ...) -> Awaitable[R]:
        """Send `message` and return the reply. Raise `TimeoutError` after `timeout` seconds."""


@dataclass(frozen=True, slots=True)
class Terminated:
    """The message that watchers receive. `error` is the original exception if the actor failed."""

    ref: Watchable
    state: State
    error: BaseException | None


@dataclass(frozen=True, slots=True)
class Envelope:
    """A message as passed to the hooks. `sender` is None unless an actor's handler sent it."""

    id: int
    message: Any
    sender: Ref | None
    target: Named
