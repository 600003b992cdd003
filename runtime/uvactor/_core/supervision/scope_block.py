# Compiled by mypyc.
"""One `async with` block of a scope: the cancellation of its body, its exit, and the resulting exception.

As in `asyncio.TaskGroup`, the first failure cancels the body, and the exit withdraws that cancellation and
raises the failures instead. A cancellation from outside is never swallowed.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Final, final

from . import lifecycle
from .scope_node import ScopeNode
from .shutdown import ScopeShutdown

_ESCALATION_NOTE: Final = (
    "By default, an actor's failure fails its scope. To change that, spawn it with "
    'on_failure="stop" (only the actor fails), "resume" (it handles the next message) or Restart(...).'
)

_get_current_task: Final = asyncio.current_task


@final
class ScopeBlock:
    """The block that the current task is entering. `on_exit` is called once the actors of `node` are gone.

    To exit, call `begin_exit`, await what `advance_exit` returns until that is None, and call `finish_exit`.
    """

    def __init__(self, node: ScopeNode, on_exit: Callable[[], None] | None) -> None:
        task = _get_current_task(node.dispatcher.loop)
        self.node = node
        self.failures: list[BaseException] = []
        self._on_exit = on_exit
        self._body_task: asyncio.Task[object] | None = task  # while the body runs
        self._cancelled_task: asyncio.Task[object] | None = None  # the body, if a failure has cancelled it
        self._cancellation_count = 0  # received by the body and by the exit
        self._last_cancellation: BaseException | None = None
        self._shutdown: ScopeShutdown | None = None
        self._is_graceful = False
        self._has_yielded = False
        node.block = self
        actor = node.dispatcher.current
        if actor is not None and actor.handler_task is not None and actor.handler_task.task is task:
            node.context_vars = actor.handler_task.context_vars
        elif task is not None:
            node.context_vars = task.get_context()

    def record_failure(self, failure: BaseException) -> None:
        """Make the exit raise `failure`. The first one cancels the body and kills the actors."""
        self.failures.append(failure)
        if len(self.failures) == 1:
            if self._body_task is not None:
                self._cancelled_task = self._body_task
                self._body_task.cancel()
            lifecycle.kill_scope(self.node)

    def begin_exit(self, error: BaseException | None) -> bool:
        """Record that the body has returned or raised `error`. Return False if no exit is possible."""
        self._body_task = None
        if error is None:
            self._is_graceful = len(self.failures) == 0
        elif isinstance(error, asyncio.CancelledError):
            self._record_cancellation(error)
        elif isinstance(error, GeneratorExit):
            return not self.node.dispatcher.loop.is_closed()  # else it was garbage-collected with its loop
        return True

    def advance_exit(self) -> Awaitable[None] | None:
        """Terminate actors, and return what to await next, or None if the exit needs no further wait."""
        if self._shutdown is None:
            self._shutdown = ScopeShutdown(self.node, self._is_graceful, True)
        future = self._shutdown.advance()
        if future is not None or self._has_yielded or not self._must_yield():
            return future
        self._has_yielded = True
        return asyncio.sleep(0)

    def _must_yield(self) -> bool:
        """Return True if the exit must end with an event loop iteration.

        That delivers a pending cancellation of the body, and lets the Tasks of a system's actors finish.
        """
        is_clean = self._is_graceful and len(self.failures) == 0
        return not is_clean or self.node.parent is None or self.node.dispatcher.is_time_slice_expired()

    def interrupt_exit(self, error: BaseException) -> None:
        """Record an `error` that a wait raised. The actors are now killed, but the wait for them continues."""
        if self._shutdown is not None:
            self._shutdown.end_monitoring()
            self._shutdown = None
        self._is_graceful = False
        if isinstance(error, asyncio.CancelledError):
            self._record_cancellation(error)
        else:
            self.record_failure(error)

    def _record_cancellation(self, cancellation: BaseException) -> None:
        self._cancellation_count += 1
        self._last_cancellation = cancellation

    def finish_exit(self, error: BaseException | None) -> BaseException | None:
        """Release the scope. Return the exception to raise instead of the body's `error`, if there is one."""
        self._shutdown = None
        if self._on_exit is not None:
            self._on_exit()  # before `detach`, since it can call a hook that raises `SystemExit`
        self.node.detach()
        failures, cancellation = self.failures, self._last_cancellation
        if len(failures) == 0 and cancellation is None:
            return None
        self.failures = []
        self._last_cancellation = None
        is_cancelled_from_outside = self._cancellation_count > (0 if self._cancelled_task is None else 1)
        if self._cancelled_task is not None:
            self._cancelled_task.uncancel()
            self._cancelled_task = None
        body_raised = error is not None and not isinstance(error, asyncio.CancelledError)
        if cancellation is not None and is_cancelled_from_outside and (body_raised or failures):
            _renew_cancellation(cancellation)
        if not body_raised:
            if failures:
                return _combine_failures(failures)
            return None if cancellation is error else cancellation
        for failure in failures:
            if failure is not error:
                text = "an actor failed in a scope whose body also raised an exception"
                self.node.system.write_log(logging.ERROR, text, failure)
        return None


def enter_nested_block(parent: ScopeNode, strategy: str) -> ScopeBlock:
    """Create a scope inside `parent`, and return its block."""
    parent.check_open()
    node = ScopeNode(parent.dispatcher, parent.system, parent, None, strategy)
    block = ScopeBlock(node, None)
    parent.add_nested_scope(node)
    return block


def _renew_cancellation(cancellation: BaseException) -> None:
    """Cancel the current task again at its next wait, because an error is raised instead of `cancellation`."""
    task = asyncio.current_task()
    if task is not None and task.cancelling() > 0:
        task.uncancel()
        task.cancel(*cancellation.args[:1])


def _combine_failures(failures: list[BaseException]) -> BaseException:
    """Return the first failure that is not an `Exception`, such as `SystemExit`, or else a group of all."""
    for failure in failures:
        if not isinstance(failure, Exception):
            return failure
    group = BaseExceptionGroup("actors failed", failures)
    group.add_note(_ESCALATION_NOTE)
    group.__suppress_context__ = True  # the body's cancellation is an effect of the failure, not its cause
    return group
