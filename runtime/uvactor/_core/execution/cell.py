# Compiled by mypyc.
"""The state of one actor, and the path of a message: into the mailbox, to the handler, and back as a reply.

`Cell` runs a class actor on the event loop. `FunctionCell`, `PoolCell` and `IsolatedCell` override what their
kinds of actor do differently. Starting and terminating are in `supervision/lifecycle.py`.
"""

import asyncio
import contextvars
import weakref
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Final, cast

from mypy_extensions import i64

from ..actor import Actor, create_instance
from ..errors import ActorStopped
from ..events import MISSING, State, Terminated
from ..messaging.mailbox import Mailbox
from ..messaging.port import Port
from ..messaging.propagation import AppliedValues, MessageContext
from ..messaging.ref import Ref
from ..messaging.waiter import REPLY, Waiter
from ..supervision import lifecycle
from ..supervision.scope_node import ScopeNode
from ..supervision.scope_node_async import start_stopping_children
from ..supervision.states import BUSY, IDLE, NEW, QUEUED, SERVING, TERMINATED, WAITING, ExitReason, set_status
from .handler_task import SUSPENDED, HandlerTask, is_async_function, is_coroutine
from .spec import ActorSpec

if TYPE_CHECKING:
    from ..supervision.watches import WatchSet
    from .pool_cell import PoolCell
    from .timers import TimerSet

NOT_SUSPENDED: Final = -1.0

_MISSING: Final = MISSING  # an imported name costs compiled code a dictionary lookup; a Final does not
_run_in_context: Final[Callable[..., object]] = contextvars.Context.run


class Cell:
    """The runtime's state for one actor. Attributes that most actors do not need are None until used."""

    def __init__(self, scope: ScopeNode, spec: ActorSpec, capacity: i64) -> None:
        self.dispatcher = scope.dispatcher
        self.system = scope.system
        self.scope = scope
        self.spec = spec
        self.mailbox = Mailbox(capacity)
        self.context_vars = scope.copy_context_vars()

        # The state machine. Only `supervision/states.py` assigns these five.
        self.phase: i64 = NEW
        self.status: i64 = WAITING
        self.exit_reason: ExitReason | None = None
        self.is_open = True  # accepts new messages
        self.is_interrupted = False  # the current call must be cancelled

        self.is_active = False  # has work to do, so its scope is not idle
        self.counting_scope: ScopeNode | None = None if spec.is_daemon else scope  # counts `is_active`
        self.next_in_queue: Cell | None = None

        self.instance: Actor | None = None
        self.handler: object = None  # `instance.receive`
        self.async_handler: object = _MISSING  # `handler`, once it is known to be an `async def`
        self.handler_task: HandlerTask | None = None
        self.message: object = _MISSING  # the message that is being handled
        self.origin: object = None
        self.applied_values: AppliedValues | None = None  # its propagated context variables
        self.suspended_at = NOT_SUSPENDED  # when its handler first suspended
        self.handled_count: i64 = 0
        self.last_reply: object = None
        self.stop_result: object = _MISSING

        self.pool: PoolCell | None = None
        self.children: ScopeNode | None = None
        self.stop_children_task: asyncio.Task[None] | None = None
        self.timers: TimerSet | None = None
        self.watches: WatchSet | None = None
        self.waiters: dict[Waiter, None] | None = None  # callers that wait for this actor, oldest first
        self.watchers: dict[Callable[[Terminated], None], None] | None = None
        self.strong_ref: Ref | None = Ref(self)  # until it has terminated
        self._weak_ref: Callable[[], Ref | None] | None = None

    # Accepting a message

    def route_message(self, message: object) -> Cell:
        """Return the cell whose mailbox takes `message`."""
        return self

    def enqueue_message(self, message: object, origin: object) -> None:
        """Append a message to the mailbox, regardless of its capacity."""
        self.mailbox.append(message, origin)
        self.schedule_if_idle()

    def run_inline_or_enqueue(self, message: object, origin: object) -> bool:
        """Start the handler now and return True if the actor is idle; else enqueue and return False."""
        dispatcher = self.dispatcher
        if self.status != IDLE or not dispatcher.can_run_inline():
            self.enqueue_message(message, origin)
            return False
        dispatcher.inline_depth += 1
        try:
            self.set_active()
            self.handle_message(message, origin)
        except BaseException as error:
            self.system.abort(error)
        dispatcher.inline_depth -= 1
        return True

    def submit_request(self, message: object, waiter: Waiter) -> None:
        """Accept the message of an `ask` or a `send`. `waiter` receives the outcome, possibly at once."""
        if not self.is_open:
            waiter.set_exception(self.create_stopped_error())
        elif self.mailbox.is_full():
            self.mailbox.add_blocked_sender(waiter, message)
        elif waiter.kind != REPLY:
            self.schedule_if_idle()
            waiter.on_capacity_available(message)
        elif self.dispatcher.is_time_slice_expired():
            self.enqueue_message(message, waiter)  # the caller suspends, which yields to the event loop
        else:
            self.run_inline_or_enqueue(message, waiter)

    def create_stopped_error(self) -> ActorStopped:
        """Return the error for a sender whose message this actor no longer accepts."""
        name = self.get_name()
        error = ActorStopped(f"{name} {'has terminated' if self.phase == TERMINATED else 'is stopping'}")
        error.__cause__ = None if self.exit_reason is None else self.exit_reason.error
        error._actor_name = name
        return error

    # Scheduling

    def schedule_if_idle(self) -> None:
        """Make sure that the actor will notice a change. One that is queued or in a call already will."""
        if self.status <= WAITING:
            self.set_active()
            self.schedule()

    def schedule(self) -> None:
        set_status(self, QUEUED)
        self.dispatcher.enqueue(self)

    def run_next_message(self) -> None:
        """Handle the first queued message, or else take the next lifecycle step."""
        mailbox = self.mailbox
        if self.phase == SERVING and self.exit_reason is None and mailbox.count > 0:
            message = mailbox.get_message(0)
            origin = mailbox.get_origin(0)
            mailbox.remove(0)
            self.handle_message(message, origin)
        else:
            self.run_lifecycle_step()

    def run_lifecycle_step(self) -> None:
        lifecycle.advance_phase(self)

    def reschedule_or_set_idle(self) -> None:
        """After a call, return to the run queue if there is more to do, or else become idle."""
        if self.mailbox.count > 0 or not self.is_open or self.exit_reason is not None:
            self.schedule()
        else:
            set_status(self, IDLE)
            self.set_inactive()

    def set_active(self) -> None:
        if not self.is_active:
            self.is_active = True
            if self.counting_scope is not None:
                self.counting_scope.increment_active_count()

    def set_inactive(self) -> None:
        if self.is_active:
            self.is_active = False
            if self.pool is not None:
                self.pool.on_member_idle(self)
            if self.counting_scope is not None:
                self.counting_scope.decrement_active_count()

    # Handling a message

    def handle_message(self, message: object, origin: object) -> None:
        set_status(self, BUSY)
        if not self.begin_message(message, origin):
            self.reschedule_or_set_idle()
        elif isinstance(origin, Port):
            self.call(origin._handler, message, origin._get_context_vars(self))
        else:
            self.call(self.handler, message, self.context_vars)

    def begin_message(self, message: object, origin: object) -> bool:
        """Make `message` the current message. Return False, and drop it, if its caller no longer waits."""
        if isinstance(origin, Waiter) and not origin.try_start(message):
            return False
        self.message = message
        self.origin = origin
        self.handled_count += 1
        if self.system.is_instrumented:
            self.system.report_message(message, get_sender(origin), self.ref)
            message_context = origin.message_context if isinstance(origin, Waiter) else origin
            if isinstance(message_context, MessageContext):
                self.applied_values = AppliedValues(message_context, self.get_receiving_context_vars())
        return True

    def call(self, function: object, argument: object, context_vars: contextvars.Context) -> None:
        """Run `function(argument)` as this actor. `finish_call` gets the outcome, now or after suspensions."""
        dispatcher = self.dispatcher
        outer_cell = dispatcher.current
        dispatcher.current = self
        dispatcher.step_count += 1
        result: object = None
        error: BaseException | None = None
        try:
            if function is self.async_handler:  # this only creates a coroutine, so it needs no context
                result = cast("Callable[[object], object]", function)(argument)
            else:
                result = _run_in_context(context_vars, function, argument)
        except BaseException as raised:
            error = raised
        dispatcher.current = outer_cell
        self.on_call_returned(result, error, context_vars)

    def on_call_returned(
        self, result: object, error: BaseException | None, context_vars: contextvars.Context
    ) -> None:
        """Finish the call, or run the coroutine that it returned."""
        if result is not None and is_coroutine(result):
            handler_task = self._get_or_create_task()
            if handler_task.start_call(result, context_vars) and self.finish_async_call(handler_task):
                self.reschedule_or_set_idle()
        elif self.finish_call(result, error):
            self.reschedule_or_set_idle()

    def on_call_suspended(self) -> None:
        """Record that the call continues outside the dispatcher, where it may wait for other actors."""
        if self.suspended_at == NOT_SUSPENDED:
            self.suspended_at = self.dispatcher.get_time()
        origin = self.origin
        if isinstance(origin, Waiter):
            origin.link_call_graph()
        self.dispatcher.deadlock_detector.notify_change()

    def on_call_paused(self, must_resume: bool) -> None:
        """Become idle while a function actor waits for a message, unless a cancellation must resume it."""
        if must_resume:
            self.schedule()
        else:
            set_status(self, IDLE)
            self.set_inactive()

    def finish_resumed_call(self, handler_task: HandlerTask) -> None:
        """Finish a call that had suspended, and continue with the next message without another loop iteration."""
        if self.finish_async_call(handler_task):
            if self.mailbox.count == 0:
                self.reschedule_or_set_idle()
            else:
                self.run_next_message()

    def finish_async_call(self, handler_task: HandlerTask) -> bool:
        """Take the outcome of a coroutine from `handler_task`, and return that of `finish_call`."""
        result = handler_task.result
        error = handler_task.error
        handler_task.result = handler_task.error = None
        if error is not None and handler_task.is_retired:
            lifecycle.kill_if_loop_is_closing(self, error)
        return self.finish_call(result, error)

    def finish_call(self, result: object, error: BaseException | None) -> bool:
        """Deliver the outcome of a call. Return True if the caller must now reschedule the actor.

        That is the case after a message. After a lifecycle method, `lifecycle` takes the next step itself.
        """
        if self.phase != SERVING:
            self.suspended_at = NOT_SUSPENDED
            lifecycle.on_lifecycle_call_finished(self, result, error)
            return False
        if error is None:
            self.send_reply(result)
        else:
            lifecycle.on_handler_error(self, error)
        self.clear_message()
        return True

    def send_reply(self, value: object) -> None:
        """Reply to the current message, unless its reply was deferred."""
        origin = self.origin
        if isinstance(origin, Waiter):
            if origin.deferred_reply is not None:
                return
            origin.set_result(value)
        elif isinstance(origin, Port):
            return
        self.last_reply = value

    def clear_message(self) -> None:
        self.message = _MISSING
        self.origin = None
        self.suspended_at = NOT_SUSPENDED
        if self.applied_values is not None:
            self.applied_values.restore_previous_values()
            self.applied_values = None

    def get_current_ask(self) -> Waiter | None:
        origin = self.origin
        return origin if isinstance(origin, Waiter) else None

    def report_dead_letter(self, message: object, origin: object, reason: str) -> None:
        self.system.report_dead_letter(message, get_sender(origin), self.ref, reason)

    def _get_or_create_task(self) -> HandlerTask:
        handler_task = self.handler_task
        if handler_task is None or handler_task.is_retired:
            handler_task = self.handler_task = HandlerTask(self)
            handler_task.create_task()
            if _is_async_method(self.handler):
                self.async_handler = self.handler
        return handler_task

    def retire_task(self) -> None:
        self.async_handler = _MISSING
        if self.handler_task is not None:
            self.handler_task.retire()
            self.handler_task = None

    # Identity, outcome and children

    @property
    def ref(self) -> Ref:
        """The actor's only `Ref`. After termination it is created again if nothing has kept it alive."""
        ref = self.strong_ref
        if ref is None and self._weak_ref is not None:
            ref = self._weak_ref()
        if ref is None:
            ref = Ref(self)
            self._weak_ref = weakref.ref(ref)
        return ref

    def get_name(self) -> str:
        spec = self.spec
        return spec.name if spec.name is not None else f"{spec.label}-{spec.serial}"

    def get_state(self) -> State:
        reason = self.exit_reason
        return reason.state if self.phase == TERMINATED and reason is not None else State.RUNNING

    def get_result(self) -> object:
        return self.last_reply if self.stop_result is _MISSING else self.stop_result

    def create_terminated_message(self) -> Terminated:
        reason = self.exit_reason
        return Terminated(self.ref, self.get_state(), None if reason is None else reason.error)

    def get_child_scope(self) -> ScopeNode:
        if self.children is None:
            self.children = ScopeNode(self.dispatcher, self.system, self.scope, self, "one_for_one")
            self.children.is_closed = self.exit_reason is not None
        return self.children

    def stop_children(self, children: ScopeNode) -> None:
        """Terminate `children` in a task, which schedules this actor when it is done."""
        self.stop_children_task = start_stopping_children(self, children)

    # Overridden by the other kinds of cell

    def start_instance(self) -> None:
        """Create an instance. The phase is `CREATING`."""
        self.call(create_instance, self, self.context_vars)

    def get_task_context_vars(self) -> contextvars.Context:
        """Return the context of the handler task, which is entered on the event loop's thread."""
        return self.context_vars

    def get_receiving_context_vars(self) -> contextvars.Context | None:
        """Return the context for the propagated values of a message, or None for the current context."""
        return self.context_vars

    def interrupt_call(self) -> None:
        """Cancel the current call, if there is one, because the instance must terminate."""
        if self.handler_task is not None:
            self.handler_task.interrupt()

    def recall_unstarted_calls(self) -> None:
        """Return to the mailbox the messages that were taken from it in advance and have not started."""

    def get_blocking_future(self) -> asyncio.Future[object] | None:
        """Return the outcome of the `ask_threadsafe` in which this actor's thread is blocked, if any."""
        return None

    def can_resume(self) -> bool:
        """Return True if the "resume" policy can apply to a failure in the current phase."""
        return self.phase == SERVING

    def has_call_in_progress(self) -> bool:
        """Return True if a suspended or offloaded call, or the children's shutdown, will reschedule the actor."""
        handler_task = self.handler_task
        is_suspended = handler_task is not None and handler_task.state == SUSPENDED
        return is_suspended or self.stop_children_task is not None

    def get_thread_id(self) -> int | None:
        """Return the thread that is executing the current call, if it is not the event loop's."""
        return None

    def release_resources(self) -> None:
        """Drop what a terminated actor does not need, since a `Ref` can keep the cell alive indefinitely."""
        self.retire_task()
        self.context_vars = self.dispatcher.empty_context_vars
        self.spec.release_arguments()
        self.pool = None
        # Without the cycle between the cell and its `Ref`, both are freed at once and not by the collector.
        self._weak_ref = weakref.ref(self.ref)
        self.strong_ref = None


def _is_async_method(function: object) -> bool:
    return isinstance(function, MethodType) and is_async_function(function.__func__)


def get_sender(origin: object) -> Ref | None:
    """Return the actor that sent the message with this `origin`, if an actor did."""
    if isinstance(origin, Waiter):
        origin = origin.caller
    elif isinstance(origin, MessageContext):
        origin = origin.sender
    return origin.ref if isinstance(origin, Cell) else None
