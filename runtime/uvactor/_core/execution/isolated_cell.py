# Compiled by mypyc.
"""The cell of an actor whose code runs on its own thread or in its own process.

The mailbox and the lifecycle stay on the event loop, and a `Worker` runs the calls. A round trip to the
worker costs far more than a short handler, so the cell sends it several messages at a time:

1. The cell takes a *batch* from its mailbox, or from the mailbox of its pool. The batch is sized to last
   about `_TARGET_BATCH_DURATION`, so slow handlers get one message at a time. Messages that have not
   started still count against the mailbox's capacity, as `Mailbox.reserved_count`.
2. The cell grants one *token* per call, and the worker takes a token before it starts each call.
3. The worker reports each reply as soon as it has it, and finally the end of the batch. An exception ends
   the batch, and the last call's outcome takes the same path as that of any other actor.

The cell can *recall* a batch at any time by taking the remaining tokens. Their number says exactly which
calls will never start, even if the worker has crashed, and those return to the front of the mailbox. It
does so on a kill, a restart, a crash and a cancelled ask, and when a batch outlasts `_RECALL_DELAY`, so
that one slow call doesn't keep messages from a pool's idle members. Every guarantee about queued messages
therefore also holds for batched ones.
"""

import asyncio
import contextvars
import logging
from typing import Any, Final, Protocol, final

from mypy_extensions import i64

from ..errors import SerializationError
from ..messaging.port import Port
from ..messaging.propagation import AppliedValues, MessageContext
from ..messaging.waiter import Waiter
from ..supervision import lifecycle
from ..supervision.scope_node import ScopeNode
from ..supervision.states import CREATING, SERVING
from .cell import Cell
from .handler_task import is_coroutine
from .spec import ActorSpec

_TARGET_BATCH_DURATION: Final = 0.001
_RECALL_DELAY: Final = 0.01
_MAX_BATCH_SIZE: Final = 1024  # The tokens must fit in a pipe's buffer.
_MAX_BATCH_GROWTH: Final = 4


@final
class Call:
    """One call of a batch: `function(argument)`, in `context_vars` unless that is None."""

    def __init__(
        self,
        function: Any,
        argument: object,
        is_ask: bool,
        origin: object,
        context_vars: contextvars.Context | None,
    ) -> None:
        self.function = function
        self.argument = argument
        self.is_ask = is_ask
        self.origin = origin
        self.context_vars = context_vars

    def run(self) -> object:
        if self.context_vars is None:
            return self.function(self.argument)
        applied_values = self.apply_propagated_values()
        try:
            return self.context_vars.run(self.function, self.argument)
        finally:
            if applied_values is not None:
                applied_values.restore_previous_values()

    def apply_propagated_values(self) -> AppliedValues | None:
        """Set in `context_vars` the context variables that travel with the message, if there are any."""
        message_context = self.get_message_context()
        return None if message_context is None else AppliedValues(message_context, self.context_vars)

    def get_message_context(self) -> MessageContext | None:
        origin = self.origin
        if isinstance(origin, Waiter):
            return origin.message_context
        return origin if isinstance(origin, MessageContext) else None


class Worker(Protocol):
    """A thread or a process that runs one batch at a time, and reports to the cell's `on_*` methods."""

    def create_instance(self, spec: ActorSpec) -> object:
        """Return a new instance. This is the function of the first call that the worker gets for it."""

    def send_batch(self, calls: list[Call]) -> int:
        """Start a non-empty prefix of `calls`, with a token for each, and return its length."""

    def revoke_tokens(self) -> int:
        """Take back the tokens that the worker has not taken, and return their number."""

    def interrupt_call(self) -> None:
        """End the running call early, if that is possible."""

    def get_thread_id(self) -> int | None:
        """Return the thread that runs the calls, if it is in this process."""

    def has_instance(self) -> bool:
        """Return False if the instance was lost together with its process."""

    def close(self) -> None:
        """Release the worker. No batch is running."""


class VirtualClock(Protocol):
    """The event loop of `run_virtual`, whose clock must not advance while a worker is busy."""

    def pause_clock(self) -> None: ...

    def resume_clock(self) -> None: ...


@final
class IsolatedCell(Cell):
    """The cell of a thread actor or a process actor."""

    def __init__(self, scope: ScopeNode, spec: ActorSpec, capacity: i64) -> None:
        super().__init__(scope, spec, capacity)
        loop: Any = self.dispatcher.loop
        self.virtual_clock: VirtualClock | None = loop if hasattr(loop, "pause_clock") else None
        self._calls: list[Call] | None = None  # The running batch, without the calls that were recalled.
        self._started_count: i64 = 0  # How many of them are accounted for as started.
        self._source: Cell = self  # The cell from whose mailbox the batch was taken.
        self._batch_size_limit: i64 = 1
        self._recall_timer: asyncio.TimerHandle | None = None
        self._blocking_future: asyncio.Future[object] | None = None
        self.worker: Worker = self.system.create_worker(self)

    # Starting a batch

    def call(self, function: object, argument: object, context_vars: contextvars.Context) -> None:
        """Send a batch that begins with this call. A lifecycle hook is a batch of one."""
        if self.phase != CREATING and not self.worker.has_instance():
            self.on_call_returned(None, None, context_vars)  # `on_stop` can't run after the process has died.
            return
        if self.applied_values is not None:  # Each call applies its own values on the worker's thread.
            self.applied_values.restore_previous_values()
            self.applied_values = None
        calls = self._calls = [
            Call(function, argument, self.get_current_ask() is not None, self.origin, context_vars)
        ]
        self._started_count = 1
        if self.virtual_clock is not None:
            self.virtual_clock.pause_clock()
        if self.phase == SERVING:
            self._extend_batch(calls)
        try:
            sent_count = self.worker.send_batch(calls)
        except Exception as error:  # The call can't be pickled, or the thread or process can't start.
            self._return_calls(calls, len(calls) - 1)
            self.on_batch_end(1, None, error, 0.0)
            return
        self.on_call_suspended()
        if sent_count < len(calls):
            self._return_calls(calls, len(calls) - sent_count)
            self._batch_size_limit = sent_count
        if sent_count > 1:
            self._recall_timer = self.dispatcher.loop.call_later(_RECALL_DELAY, self.recall_unstarted_calls)

    def _extend_batch(self, calls: list[Call]) -> None:
        """Move more messages from the mailbox to `calls`."""
        source: Cell = self
        max_count = self._batch_size_limit - 1
        pool = self.pool
        if pool is not None and pool.has_shared_mailbox() and self.mailbox.count == 0 and self.is_open:
            source = pool
            max_count = min(max_count, pool.mailbox.count // len(pool.members))  # Leave the others a share.
        self._source = source
        # The `on_message` hook must run before each message, and a paused clock would never recall a batch.
        if self.system.on_message is not None or self.virtual_clock is not None:
            return
        mailbox = source.mailbox
        while max_count > 0 and mailbox.count > 0:
            message = mailbox.get_message(0)
            origin = mailbox.get_origin(0)
            if isinstance(origin, Port):
                calls.append(Call(origin._handler, message, False, origin, origin._get_context_vars(self)))
            elif not isinstance(origin, Waiter):
                calls.append(Call(self.handler, message, False, origin, self.context_vars))
            elif origin.is_pending():
                origin.is_started = True
                if source is not self:
                    origin.redirect(self)
                calls.append(Call(self.handler, message, True, origin, self.context_vars))
            else:
                break  # A cancelled ask becomes a dead letter on the ordinary path.
            mailbox.reserved_count += 1
            mailbox.remove(0)
            max_count -= 1
        if source is not self and len(calls) > 1:
            source.schedule_if_idle()  # The pool may have been waiting to assign these messages.

    # Recalling a batch

    def recall_unstarted_calls(self) -> None:
        """Return to the mailbox every message of the running batch that the worker has not started."""
        calls = self._calls
        if calls is not None and self.phase == SERVING:
            self._return_calls(calls, self.worker.revoke_tokens())
            self._mark_started(calls, len(calls))

    def interrupt_call(self) -> None:
        super().interrupt_call()
        if self._calls is not None:
            self.recall_unstarted_calls()
            self.worker.interrupt_call()

    def _return_calls(self, calls: list[Call], count: i64) -> None:
        """Move the last `count` of `calls` to the front of the mailbox, in order."""
        if count == 0:
            return
        source = self._source
        destination = source if source.exit_reason is None else self  # A terminating pool assigns nothing.
        for _ in range(count):
            call = calls.pop()
            if calls:
                source.mailbox.reserved_count -= 1
            else:  # The first message was taken by the ordinary path, which counted it as started.
                self._started_count = 0
                self.handled_count -= 1
                self.clear_message()
            if isinstance(call.origin, Waiter):
                call.origin.is_started = False
                if destination is not self:
                    call.origin.redirect(destination)
            destination.mailbox.prepend(call.argument, call.origin)
        destination.schedule_if_idle()

    def _mark_started(self, calls: list[Call], started_count: i64) -> None:
        """Account for the first `started_count` of `calls`, and make the last of them the current message."""
        new_count = started_count - self._started_count
        if new_count <= 0:
            return
        self._started_count = started_count
        self.handled_count += new_count
        self.message = calls[started_count - 1].argument
        self.origin = calls[started_count - 1].origin
        source = self._source
        source.mailbox.release_reserved_capacity(new_count)
        if source is not self:
            source.handled_count += new_count
            if source.mailbox.count > 0:  # Blocked senders may have been admitted.
                source.schedule_if_idle()

    # Reports from the worker

    def on_reply(self, index: i64, result: object, error: BaseException | None = None) -> None:
        """Complete the ask at `index` of a batch that is still running."""
        calls = self._calls
        assert calls is not None
        self._mark_started(calls, index + 1)
        ask = calls[index].origin
        assert isinstance(ask, Waiter)
        if error is None:
            self.last_reply = result
            ask.set_result(result)
        else:
            ask.set_handler_exception(error)

    def on_batch_end(
        self, started_count: i64, result: object, error: BaseException | None, elapsed: float
    ) -> None:
        """Complete a batch. `result` or `error` is the outcome of the last call that started."""
        calls = self._close_batch()
        if elapsed > 0 and self.phase == SERVING:
            fitting_count = int(float(started_count) * _TARGET_BATCH_DURATION / elapsed)
            grown_count = max(self._batch_size_limit, _MAX_BATCH_GROWTH * started_count)
            self._batch_size_limit = max(1, min(fitting_count, grown_count, _MAX_BATCH_SIZE))
        if not calls:
            self.reschedule_or_set_idle()
        elif (
            isinstance(error, SerializationError) and self.phase == SERVING and self.get_current_ask() is None
        ):
            self.system.write_log(
                logging.ERROR, f"actor {self.get_name()!r} did not receive a message", error
            )
            self.report_dead_letter(self.message, self.origin, "it could not be pickled or unpickled")
            self.clear_message()
            self.reschedule_or_set_idle()
        else:
            context_vars = calls[-1].context_vars
            assert context_vars is not None
            if result is not None and is_coroutine(result):  # It continues on the event loop.
                self.applied_values = calls[-1].apply_propagated_values()
            self.on_call_returned(result, error, context_vars)

    def on_worker_exit(self, error: BaseException | None) -> None:
        """Handle the death of the worker's process. `error` is None if `interrupt_call` killed it."""
        is_in_hook = self._calls is not None and self.phase != SERVING
        if error is not None and not is_in_hook:
            # This is a failure of the actor even during an ask, so it is not the outcome of the call.
            lifecycle.fail_actor(self, error)
            error = None
        if self._calls is not None:
            if error is None and self.is_interrupted:
                error = asyncio.CancelledError()
            self.on_batch_end(0, None, error, 0.0)

    def _close_batch(self) -> list[Call]:
        """Release the state of the running batch, and return the calls that started."""
        self.recall_unstarted_calls()
        calls = self._calls
        assert calls is not None
        self._calls = None
        self._source = self
        if self._recall_timer is not None:
            self._recall_timer.cancel()
            self._recall_timer = None
        if self.virtual_clock is not None:
            self.virtual_clock.resume_clock()
        return calls

    # Asks that the actor's thread makes

    def wait_for_future(self, future: asyncio.Future[object]) -> None:
        """Record that the actor's thread is blocked until `future`, the outcome of an ask, is done."""
        self._blocking_future = future
        future.add_done_callback(self._on_blocking_future_done)
        if self.virtual_clock is not None:
            self.virtual_clock.resume_clock()
        self.dispatcher.deadlock_detector.notify_change()

    def _on_blocking_future_done(self, future: object) -> None:
        if self._blocking_future is future:
            self._blocking_future = None
        if self.virtual_clock is not None:
            self.virtual_clock.pause_clock()

    def get_blocking_future(self) -> asyncio.Future[object] | None:
        return self._blocking_future

    # Overrides

    def start_instance(self) -> None:
        self.call(self.worker.create_instance, self.spec, self.context_vars)

    def has_call_in_progress(self) -> bool:
        return self._calls is not None or super().has_call_in_progress()

    def get_thread_id(self) -> int | None:
        return None if self._calls is None else self.worker.get_thread_id()

    def get_task_context_vars(self) -> contextvars.Context:
        return contextvars.Context()  # The worker thread enters the actor's own, and two threads can't.

    def can_resume(self) -> bool:
        return self.phase == SERVING and self.worker.has_instance()

    def release_resources(self) -> None:
        super().release_resources()
        self.worker.close()
