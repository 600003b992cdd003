# Compiled by mypyc.
"""An actor's state machine. Every transition is made in this file, and checked against the tables below.

Theory of operation
-------------------
An actor's state has two independent variables, and three more that only steer them.

The *phase* says how far the current instance has progressed. It advances only between calls, in
`lifecycle.advance_phase` and `lifecycle.on_lifecycle_call_finished`.

    NEW -> CREATING -> STARTING -> SERVING -> STOPPING_CHILDREN -> STOPPING -> TERMINATED
     ^     (factory)  (on_start)  (handlers)                      (on_stop)        ^
     |                                                                |            |
     +------------------------- AWAITING_RESTART <--------------------+            |
                                    (backoff)  ------------------------------------+

The *status* says who will run the actor next. Exactly one party is responsible at any time, which is why an
actor runs one call at a time and never misses an event.

    status   meaning                                              run next by
    -------  ---------------------------------------------------  ---------------------------------------
    IDLE     serving, with nothing to do; can run inline          whoever brings a message or exit reason
    WAITING  not started, in a restart, or a pool with no member  the same, or the end of that wait
             that is idle
    QUEUED   in the run queue                                     the dispatcher
    BUSY     in a call, possibly suspended; or terminated         the completion of that call

Other code never changes the phase of an actor that it wants to terminate, since that actor may be in a call.
It sets one of the steering variables and calls `Cell.schedule_if_idle`; the actor acts on it between calls.

    is_open         False once `stop` has closed the mailbox. When that is empty, the actor completes.
    exit_reason     Sends the instance to STOPPING_CHILDREN from any earlier phase. If it has a restart group,
                    the mailbox stays open, and STOPPING leads to AWAITING_RESTART.
    is_interrupted  True from a kill, failure or restart until the current call has been cancelled.
"""

from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from ..errors import ActorError, ActorFailed, ActorStopped
from ..events import State

if TYPE_CHECKING:
    from ..execution.cell import Cell
    from .restart import RestartGroup

NEW: Final = 0
CREATING: Final = 1
STARTING: Final = 2
SERVING: Final = 3
STOPPING_CHILDREN: Final = 4
STOPPING: Final = 5
AWAITING_RESTART: Final = 6
TERMINATED: Final = 7

PHASE_TRANSITIONS: Final[dict[int, list[int]]] = {
    NEW: [CREATING, STOPPING_CHILDREN],
    CREATING: [STARTING, SERVING, STOPPING_CHILDREN],
    STARTING: [SERVING, STOPPING_CHILDREN],
    SERVING: [STOPPING_CHILDREN],
    STOPPING_CHILDREN: [STOPPING],
    STOPPING: [AWAITING_RESTART, TERMINATED],
    AWAITING_RESTART: [NEW, TERMINATED],
    TERMINATED: [],
}

IDLE: Final = 0
WAITING: Final = 1
QUEUED: Final = 2
BUSY: Final = 3

STATUS_TRANSITIONS: Final[dict[int, list[int]]] = {
    IDLE: [WAITING, QUEUED, BUSY],
    WAITING: [QUEUED],
    QUEUED: [WAITING, BUSY],
    BUSY: [IDLE, WAITING, QUEUED, BUSY],
}


def _encode_transitions(table: dict[int, list[int]]) -> i64:
    """Return `table` as a bit set with bit `8 * old + new`, so that a check costs a shift and a test."""
    return sum([1 << (8 * old + new) for old, targets in table.items() for new in targets])


_PHASE_BITS: Final[i64] = _encode_transitions(PHASE_TRANSITIONS)
_STATUS_BITS: Final[i64] = _encode_transitions(STATUS_TRANSITIONS)


@final
class ExitReason:
    """Why the current instance is terminating. With a `restart_group`, the actor itself continues."""

    def __init__(
        self, state: State, error: BaseException | None = None, restart_group: RestartGroup | None = None
    ) -> None:
        self.state = state
        self.error = error
        self.restart_group = restart_group

    def create_error(self, name: str) -> ActorError:
        """Return the exception for a caller that is still waiting for this instance of the actor `name`."""
        if self.error is not None:
            cause = (
                "timed out" if self.state is State.TIMED_OUT else f"failed with {type(self.error).__name__}"
            )
            failure = ActorFailed(f"{name} {cause}")
            failure.__cause__ = self.error
            return failure
        if self.restart_group is not None:
            stopped = ActorStopped(f"{name} was restarted with a sibling")
        else:
            stopped = ActorStopped(
                f"{name} {'was killed' if self.state is State.CANCELLED else 'has stopped'}"
            )
        stopped._actor_name = name
        return stopped


COMPLETED: Final = ExitReason(State.COMPLETED)
KILLED: Final = ExitReason(State.CANCELLED)


def set_status(cell: Cell, status: i64) -> None:
    if not (_STATUS_BITS >> (8 * cell.status + status)) & 1:
        raise _create_transition_error(cell, "status", cell.status, status)
    cell.status = status


def set_phase(cell: Cell, phase: i64) -> None:
    if not (_PHASE_BITS >> (8 * cell.phase + phase)) & 1:
        raise _create_transition_error(cell, "phase", cell.phase, phase)
    cell.phase = phase
    if phase == STOPPING_CHILDREN:
        cell.is_interrupted = False  # `on_stop` is never cancelled
    elif phase == NEW:
        cell.exit_reason = None


def set_exit_reason(cell: Cell, reason: ExitReason) -> None:
    """Record why the instance terminates. This may replace an earlier reason, until the actor has terminated."""
    if cell.phase == TERMINATED:
        raise _create_transition_error(cell, "exit reason in phase", TERMINATED, TERMINATED)
    cell.exit_reason = reason
    if reason is not COMPLETED and cell.phase <= SERVING:
        cell.is_interrupted = True
    if reason.restart_group is None:
        cell.is_open = False


def set_closed(cell: Cell) -> None:
    """Stop accepting messages. This is permanent."""
    cell.is_open = False


def initialize_as_terminated(cell: Cell, reason: ExitReason | None) -> None:
    """Put a placeholder cell, which was never started, directly into its final state."""
    cell.phase = TERMINATED
    cell.status = BUSY
    cell.exit_reason = reason
    cell.is_open = False


def _create_transition_error(cell: Cell, variable: str, old: i64, new: i64) -> RuntimeError:
    return RuntimeError(f"internal error: actor {cell.get_name()!r} cannot change {variable} {old} to {new}")
