"""Actors for asyncio: supervised, structured and fast."""

from ._context import Context
from ._core.actor import Actor
from ._core.errors import ActorError, ActorFailed, ActorStopped, Deadlock, MailboxFull
from ._core.events import ActorRef, Envelope, State, Terminated
from ._core.execution import cell as _cell
from ._core.execution.stacks import StackFrame
from ._core.execution.timers import Timer
from ._core.messaging.ref import Ref
from ._core.options import FailurePolicy, Restart, SpawnOptions, Strategy
from ._map import fan_out
from ._scope import NestedScope, Scope
from ._snapshot import ActorInfo, Snapshot, WaitInfo
from ._system import ActorSystem, get_current_system, run

__all__ = [
    "COMPILED",
    "Actor",
    "ActorError",
    "ActorFailed",
    "ActorInfo",
    "ActorRef",
    "ActorStopped",
    "ActorSystem",
    "Context",
    "Deadlock",
    "Envelope",
    "FailurePolicy",
    "MailboxFull",
    "NestedScope",
    "Ref",
    "Restart",
    "Scope",
    "Snapshot",
    "SpawnOptions",
    "StackFrame",
    "State",
    "Strategy",
    "Terminated",
    "Timer",
    "WaitInfo",
    "__version__",
    "fan_out",
    "get_current_system",
    "run",
]

__version__ = "0.1.0"

COMPILED: bool = not _cell.__file__.endswith(".py")
"""Whether the hot modules were compiled by mypyc. They behave the same either way."""
