# Compiled by mypyc.
"""Starting, failing and terminating an actor. Read the theory of operation in `states.py` first.

There are two kinds of function here. `request_stop`, `kill_actor` and `fail_actor` can be called for any actor
at any time: they record an exit reason or close the mailbox. `advance_phase` and the private functions that it
calls run only when it is the actor's turn, and each of them must leave the actor in the care of someone: in a
call, in the run queue, or `IDLE` or `WAITING`.
"""

import asyncio
from operator import methodcaller
from typing import TYPE_CHECKING, Final

from ..actor import Actor
from ..errors import ActorStopped, wrap_control_flow_exception
from ..events import MISSING, State
from ..messaging.deferred_replies import finish_deferred_replies
from ..messaging.waiter import TERMINATION, Waiter
from . import restart
from .states import (
    AWAITING_RESTART,
    BUSY,
    COMPLETED,
    CREATING,
    IDLE,
    KILLED,
    NEW,
    SERVING,
    STARTING,
    STOPPING,
    STOPPING_CHILDREN,
    TERMINATED,
    WAITING,
    ExitReason,
    set_closed,
    set_exit_reason,
    set_phase,
    set_status,
)

if TYPE_CHECKING:
    from ..execution.cell import Cell
    from .scope_node import ScopeNode

_CALL_ON_START: Final = methodcaller("on_start")
_CALL_ON_STOP: Final = methodcaller("on_stop")
_DEFAULT_ON_START: Final[object] = Actor.on_start
_DEFAULT_ON_STOP: Final[object] = Actor.on_stop


def advance_phase(cell: Cell) -> None:
    """Take the next step of an actor that is not in a call and has no message to handle."""
    set_status(cell, BUSY)
    reason = cell.exit_reason
    if reason is None:
        if cell.phase == NEW:
            _start_instance(cell)
        elif cell.is_open:
            cell.reschedule_or_set_idle()
        else:
            mark_completed(cell)
            _stop_instance(cell)
    elif cell.phase == AWAITING_RESTART:
        _restart_or_terminate(cell, reason)
    elif cell.phase == STOPPING:  # only after recovery; `on_stop` must not run twice
        _finish_instance(cell)
    elif reason.restart_group is not None and reason.restart_group.get_blocking_sibling(cell) is not None:
        set_status(cell, WAITING)
    else:
        _stop_instance(cell)


# Starting


def _start_instance(cell: Cell) -> None:
    set_phase(cell, CREATING)
    if cell.spec.restart_history is not None:
        restart.add_restart_candidate(cell)
    cell.start_instance()


def on_lifecycle_call_finished(cell: Cell, result: object, error: BaseException | None) -> None:
    """Continue after the factory, `on_start` or `on_stop` has returned `result` or raised `error`."""
    if error is not None and is_ancestor_stopped_error(cell, error):
        mark_completed(cell)
    elif error is not None and not is_runtime_cancellation(cell, error):
        fail_actor(cell, wrap_control_flow_exception(error))
    if cell.phase == STOPPING:
        _finish_instance(cell)
    elif error is not None:
        cell.instance = None  # it never started, so `on_stop` does not run
        cell.schedule()
    elif cell.phase == STARTING:
        _start_serving(cell)
    else:
        assert isinstance(result, Actor)
        if type(result).on_start is _DEFAULT_ON_START:
            cell.instance = result
            _start_serving(cell)
        elif cell.exit_reason is None:
            cell.instance = result
            set_phase(cell, STARTING)
            cell.call(_CALL_ON_START, result, cell.context_vars)
        else:
            cell.schedule()


def _start_serving(cell: Cell) -> None:
    assert cell.instance is not None
    cell.handler = cell.instance.receive
    set_phase(cell, SERVING)
    cell.reschedule_or_set_idle()


# Failing


def on_handler_error(cell: Cell, error: BaseException) -> None:
    """Pass a handler's exception to its caller if it has one, or else apply the failure policy."""
    ask = cell.get_current_ask()
    if is_runtime_cancellation(cell, error):
        abandon_message(cell)
    elif ask is not None and isinstance(error, (Exception, asyncio.CancelledError)):
        ask.set_handler_exception(wrap_control_flow_exception(error))
    elif is_ancestor_stopped_error(cell, error):
        cell.report_dead_letter(
            cell.message, cell.origin, "a stopping ancestor rejected the handler's request"
        )
    else:
        fail_actor(cell, wrap_control_flow_exception(error))
        abandon_message(cell)


def abandon_message(cell: Cell) -> None:
    """Account for the current message of an instance that terminates before finishing it."""
    reason = cell.exit_reason
    if reason is None or cell.message is MISSING:
        return
    ask = cell.get_current_ask()
    if reason.restart_group is not None and (ask is None or not ask.is_done):
        cell.report_dead_letter(cell.message, cell.origin, "the actor was restarted while handling it")
    if ask is not None and ask.deferred_reply is None:
        ask.set_exception(reason.create_error(cell.get_name()))


def is_runtime_cancellation(cell: Cell, error: BaseException) -> bool:
    """Return True if `error` is the cancellation with which the runtime interrupted the current call."""
    return cell.is_interrupted and isinstance(error, asyncio.CancelledError)


def is_ancestor_stopped_error(cell: Cell, error: BaseException) -> bool:
    """Return True if `error` says that a stopping ancestor rejected a message, which is not a failure."""
    if isinstance(error, BaseExceptionGroup):
        return all(is_ancestor_stopped_error(cell, inner) for inner in error.exceptions)
    if not isinstance(error, ActorStopped):
        return False
    scope: ScopeNode | None = cell.scope
    while scope is not None:
        if (
            scope.owner is not None
            and not scope.owner.is_open
            and scope.owner.get_name() == error._actor_name
        ):
            return True
        scope = scope.parent
    return False


def kill_if_loop_is_closing(cell: Cell, error: BaseException) -> None:
    """Treat a handler's cancellation as a kill, not a failure, when `asyncio.run` is cancelling every task."""
    system_task = cell.system.entering_task
    if isinstance(error, asyncio.CancelledError) and system_task is not None and system_task.cancelling() > 0:
        kill_actor(cell)


def fail_with_timeout(cell: Cell, seconds: float) -> None:
    """Fail an actor that has exceeded the `timeout` of `spawn`, unless only its final `on_stop` remains."""
    if cell.phase != STOPPING or _is_restarting(cell):
        error = TimeoutError(f"{cell.get_name()} was still running after timeout={seconds:g} s")
        fail_actor(cell, error, State.TIMED_OUT)


def fail_actor(cell: Cell, error: BaseException, state: State = State.FAILED) -> None:
    """Apply the failure policy of `cell`, and of each ancestor that the failure escalates to."""
    while _apply_failure_policy(cell, error, state):
        assert cell.exit_reason is not None
        if isinstance(error, Exception):  # `SystemExit` and `KeyboardInterrupt` escalate unwrapped
            error = cell.exit_reason.create_error(cell.get_name())
        scope = cell.scope
        if scope.owner is None:
            assert scope.block is not None
            scope.block.record_failure(error)
            return
        cell = scope.owner
        state = State.FAILED


def _apply_failure_policy(cell: Cell, error: BaseException, state: State) -> bool:
    """Resume, restart or terminate `cell`. Return True if the failure escalates."""
    system = cell.system
    system.report_crash(cell.ref, error)
    policy = cell.spec.on_failure if isinstance(error, Exception) else "escalate"
    is_recoverable = state is State.FAILED and isinstance(error, Exception)
    reason = cell.exit_reason
    if reason is not None:
        has_failed = reason.error is not None and reason.restart_group is None
        if has_failed or (is_recoverable and reason.restart_group is not None):
            if isinstance(error, (SystemExit, KeyboardInterrupt)):
                system.abort(error)
            else:
                system.log_actor_error(cell, f"while already terminating (state: {reason.state.name})", error)
            return False
    if is_recoverable and policy == "resume" and cell.can_resume():
        system.log_actor_error(cell, "and resumes with its next message", error)
        return False
    if is_recoverable and reason is None and _try_restart(cell, error):
        return False
    terminate_with_children(cell, ExitReason(state, error))
    if policy != "escalate":
        system.log_actor_error(cell, f"and terminates (state: {state.name})", error)
    return policy == "escalate"


def _try_restart(cell: Cell, error: BaseException) -> bool:
    """Restart `cell` and the siblings that its scope's strategy selects. Return False if that is not allowed."""
    group = restart.create_restart_group(cell)
    if group is None:
        return False
    for member in reversed(list(group.members)):
        if member.exit_reason is None:
            terminate_with_children(
                member, ExitReason(State.FAILED, error if member is cell else None, group)
            )
        else:  # a hook has killed it since the group was created
            group.remove_member(member)
    cell.system.log_actor_error(cell, "and will be restarted", error)
    return True


# Requesting termination


def request_stop(cell: Cell) -> None:
    """Close the mailbox, so that the actor completes after its queued messages."""
    if cell.is_open:
        set_closed(cell)
        cell.schedule_if_idle()
        _reject_blocked_senders(cell)


def stop_inline(cell: Cell) -> bool:
    """Like `request_stop`, but stop an idle actor inline. Return True if it has completed by the return."""
    dispatcher = cell.dispatcher
    if cell.status != IDLE or not dispatcher.can_run_inline() or dispatcher.is_time_slice_expired():
        request_stop(cell)
        return False
    dispatcher.inline_depth += 1
    try:
        set_closed(cell)
        cell.set_active()
        _reject_blocked_senders(cell)
        if cell.status == IDLE:
            cell.run_lifecycle_step()
    except BaseException as error:
        cell.system.abort(error)
    dispatcher.inline_depth -= 1
    return cell.phase == TERMINATED and cell.exit_reason is COMPLETED


def mark_completed(cell: Cell) -> None:
    if cell.exit_reason is None:
        _begin_termination(cell, COMPLETED)


def kill_actor(cell: Cell) -> None:
    if _is_killable(cell):
        terminate_with_children(cell, KILLED)


def kill_scope(scope: ScopeNode) -> None:
    """Kill every actor below `scope` in this one call, so that none fails on seeing another's termination."""
    scopes = [scope]
    while len(scopes) > 0:
        scope = scopes.pop()
        if scope.is_killed:
            continue
        scope.is_killed = True
        scope.close()
        if not scope.has_members():
            continue
        for cell in reversed(scope.get_members()):
            if _is_killable(cell):
                _begin_termination(cell, KILLED)
            if cell.children is not None:
                scopes.append(cell.children)


def terminate_with_children(cell: Cell, reason: ExitReason) -> None:
    _begin_termination(cell, reason)
    if cell.children is not None:
        kill_scope(cell.children)


def _is_killable(cell: Cell) -> bool:
    reason = cell.exit_reason
    return reason is None or _is_restarting(cell) or (reason is COMPLETED and cell.phase < STOPPING)


def _is_restarting(cell: Cell) -> bool:
    return cell.exit_reason is not None and cell.exit_reason.restart_group is not None


def _begin_termination(cell: Cell, reason: ExitReason) -> None:
    previous_reason = cell.exit_reason
    set_exit_reason(cell, reason)
    if previous_reason is not None and previous_reason.restart_group is not None:
        previous_reason.restart_group.remove_member(cell)
    elif cell.spec.restart_history is not None:
        restart.remove_restart_candidate(cell)
    apply_exit_reason(cell, reason)


def apply_exit_reason(cell: Cell, reason: ExitReason) -> None:
    """Cancel the call, timers and watches; without a restart, also reject all messages. Idempotent."""
    if cell.is_interrupted:
        cell.interrupt_call()
    cell.schedule_if_idle()
    cell.dispatcher.deadlock_detector.notify_change()
    if cell.timers is not None:
        cell.timers.cancel_all()
    if cell.watches is not None:
        cell.watches.cancel_all()
    if reason.restart_group is None:
        _reject_blocked_senders(cell)
        _discard_queued_messages(cell, reason)


def _reject_blocked_senders(cell: Cell) -> None:
    blocked_senders = cell.mailbox.blocked_senders
    if blocked_senders is not None:
        cell.mailbox.blocked_senders = None
        while blocked_senders:
            blocked_senders.popitem(False)[0].set_exception(cell.create_stopped_error())
    cell.dispatcher.deadlock_detector.notify_change()  # a pool can no longer count on this member


def _discard_queued_messages(cell: Cell, reason: ExitReason) -> None:
    mailbox = cell.mailbox
    while mailbox.count > 0:
        message = mailbox.get_message(0)
        origin = mailbox.get_origin(0)
        mailbox.remove(0)
        if isinstance(origin, Waiter):
            origin.set_exception(reason.create_error(cell.get_name()))
            if not origin.reports_dead_letter:
                continue
        cell.report_dead_letter(message, origin, "the actor terminated before handling it")


# Terminating


def _stop_instance(cell: Cell) -> None:
    """Terminate the children, and then call `on_stop`. If there are children, this runs again after them."""
    if cell.phase != STOPPING_CHILDREN:
        set_phase(cell, STOPPING_CHILDREN)
    children = cell.children
    if children is not None:
        if children.has_members():
            cell.stop_children(children)
            return
        children.close()
    set_phase(cell, STOPPING)
    if cell.instance is not None and type(cell.instance).on_stop is not _DEFAULT_ON_STOP:
        cell.call(_CALL_ON_STOP, cell.instance, cell.context_vars)
    else:
        _finish_instance(cell)


def _finish_instance(cell: Cell) -> None:
    if cell.waiters is not None and cell.exit_reason is not None:
        finish_deferred_replies(cell, cell.exit_reason)
    cell.instance = cell.handler = None
    reason = cell.exit_reason
    assert reason is not None
    if reason.restart_group is None:
        _terminate(cell)
    else:
        set_phase(cell, AWAITING_RESTART)
        restart.invalidate_instance(cell)
        reason.restart_group.mark_stopped(cell)
        cell.schedule()


def _restart_or_terminate(cell: Cell, reason: ExitReason) -> None:
    group = reason.restart_group
    if group is None:
        _terminate(cell)
    elif not cell.is_open and cell.mailbox.count == 0:
        _begin_termination(cell, COMPLETED)
        _terminate(cell)
    elif group.is_due:
        restart.reset_for_restart(cell)
        set_phase(cell, NEW)
        _start_instance(cell)
    else:
        set_status(cell, WAITING)
        if cell.mailbox.count == 0 and group.has_backoff():  # a scope does not wait for an unneeded backoff
            cell.set_inactive()


def _terminate(cell: Cell) -> None:
    set_phase(cell, TERMINATED)
    finish_termination(cell)


def finish_termination(cell: Cell) -> None:
    """Unregister a terminated actor, and notify everything that waits for it. Idempotent."""
    spec, system, pool = cell.spec, cell.system, cell.pool
    if spec.timeout_handle is not None:
        spec.timeout_handle.cancel()
        spec.timeout_handle = None
    if spec.name is not None and system.names.get(spec.name) is cell.ref:
        del system.names[spec.name]
    cell.release_resources()
    if cell.waiters is not None:
        for waiter in list(cell.waiters):
            if waiter.kind == TERMINATION:
                waiter.set_result(None)
    cell.scope.remove_cell(cell)
    if pool is not None and cell.exit_reason is not None:
        pool.on_member_terminated(cell.exit_reason)
    watchers = cell.watchers
    if watchers is not None:
        cell.watchers = None
        message = cell.create_terminated_message()
        for watcher in watchers:
            system.call_hook(watcher, message)
    cell.set_inactive()  # last, so that the scope does not look idle before the watchers have their message
