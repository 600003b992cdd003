# Compiled by mypyc.
"""The state that the actors of one system share: the name registry, counters, hooks and logging."""

import asyncio
import contextvars
import itertools
import logging
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from .events import Envelope, Named
from .messaging.propagation import capture_message_context
from .messaging.threadsafe_queue import ThreadsafeQueue

if TYPE_CHECKING:
    from .execution.cell import Cell
    from .execution.dispatcher import Dispatcher
    from .execution.isolated_cell import IsolatedCell, Worker
    from .messaging.ref import Ref

logger: Final = logging.getLogger("uvactor")

_DEAD_LETTER_LOG_INTERVAL: Final = 1.0
# `on_dead_letter` is told of dead letters that it causes itself, but one that forwards every envelope to a
# terminated actor must not recurse without bound.
_MAX_DEAD_LETTER_HOOK_DEPTH: Final = 2

_envelope_ids: Final = itertools.count(1)


@final
class SystemState:
    """The shared state of one `ActorSystem`.

    `create_context`, `create_worker` and `abort` are passed in, because their implementations are built on
    the core. `abort` fails the whole system with an exception that belongs to no actor.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        create_context: Callable[[Cell], object],
        create_worker: Callable[[IsolatedCell], Worker],
        abort: Callable[[BaseException], None],
        on_dead_letter: Callable[[Envelope], object] | None,
        on_crash: Callable[[Ref, BaseException], object] | None,
        on_message: Callable[[Envelope], object] | None,
    ) -> None:
        self.create_context = create_context
        self.create_worker = create_worker
        self.abort = abort
        self.on_dead_letter = on_dead_letter
        self.on_crash = on_crash
        self.on_message = on_message
        self.propagated_vars: list[contextvars.ContextVar[object]] | None = None
        # One flag for both features, so that a message costs a single test when neither is in use.
        self.is_instrumented = on_message is not None
        self.entering_task = asyncio.current_task()
        self.threadsafe_queue = ThreadsafeQueue(dispatcher)
        self.must_flush_before_send = False  # see `ThreadsafeQueue.tell`
        self.names: dict[str, Ref] = {}
        self.spawn_count: i64 = 0
        self.dead_letter_count: i64 = 0
        self.restart_count: i64 = 0
        self._next_dead_letter_log_time = 0.0
        self._thread_state = threading.local()  # late dead letters are reported on the sender's thread

    def add_propagated_var(self, variable: contextvars.ContextVar[object]) -> None:
        """Make the value of `variable` travel with each message."""
        variables = self.propagated_vars or []
        if variable not in variables:
            self.propagated_vars = [*variables, variable]  # a new list, as other threads iterate over it
        self.is_instrumented = True

    def capture_origin(self, sender: Cell | None) -> object:
        """Return the origin for a message that the calling code sends without expecting a reply."""
        variables = self.propagated_vars
        return sender if variables is None else capture_message_context(variables, sender)

    def report_message(self, message: object, sender: Ref | None, target: Named) -> None:
        """Pass a message that is about to be handled to `on_message`."""
        if self.on_message is not None:
            self.call_hook(self.on_message, Envelope(next(_envelope_ids), message, sender, target))

    def report_crash(self, ref: Ref, error: BaseException) -> None:
        """Pass a failure to `on_crash`."""
        if self.on_crash is not None:
            self.call_hook(self.on_crash, ref, error)

    def report_dead_letter(self, message: object, sender: Ref | None, target: Named, reason: str) -> None:
        """Count and log a message that will never be handled, and pass it to `on_dead_letter`."""
        self.dead_letter_count += 1
        now = time.monotonic()
        if now >= self._next_dead_letter_log_time:
            self._next_dead_letter_log_time = now + _DEAD_LETTER_LOG_INTERVAL
            # Only the type is logged: the message may be large or confidential.
            self.write_log(
                logging.WARNING,
                f"dead letter of type {type(message).__name__} for {target.name!r}: {reason} "
                f"({self.dead_letter_count} in total; at most one per second is logged)",
            )
        if self.on_dead_letter is None:
            return
        thread_state = vars(self._thread_state)
        depth: int = thread_state.get("hook_depth", 0)
        if depth < _MAX_DEAD_LETTER_HOOK_DEPTH:
            thread_state["hook_depth"] = depth + 1
            try:
                self.call_hook(self.on_dead_letter, Envelope(next(_envelope_ids), message, sender, target))
            finally:
                thread_state["hook_depth"] = depth

    def call_hook(self, hook: Callable[..., object], *args: object) -> None:
        """Call user code in the middle of a state transition, which its exceptions must not interrupt."""
        try:
            hook(*args)
        except BaseException as error:
            self.report_hook_error(hook, error)

    def report_hook_error(self, hook: object, error: BaseException) -> None:
        """Log the exception of a hook or watcher, or abort the system if it asks the process to exit."""
        if isinstance(error, (SystemExit, KeyboardInterrupt)):
            self.abort(error)
        else:
            name = getattr(hook, "__qualname__", type(hook).__qualname__)
            self.write_log(logging.ERROR, f"the callback {name} raised {type(error).__name__}", error)

    def log_actor_error(self, cell: Cell, description: str, error: BaseException) -> None:
        """Log "actor NAME raised TYPE", followed by `description` and the traceback of `error`."""
        text = f"actor {cell.get_name()!r} raised {type(error).__name__} {description}"
        self.write_log(logging.ERROR, text, error)

    def write_log(self, level: int, text: str, error: BaseException | None = None) -> None:
        """Log `text`. If a log filter or handler raises, write both that and `text` to standard error."""
        try:
            logger.log(level, text, exc_info=error)
        except (SystemExit, KeyboardInterrupt) as exit_request:
            self.abort(exit_request)
        except BaseException:
            logging.Handler().handleError(logging.LogRecord(logger.name, level, "", 0, text, None, None))
