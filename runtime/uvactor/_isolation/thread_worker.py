"""The worker of a thread actor."""

import contextlib
import contextvars
import functools
import os
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable

from .._core.actor import call_actor_factory
from .._core.execution.cell import get_sender
from .._core.execution.isolated_cell import Call, IsolatedCell
from .._core.execution.spec import ActorSpec
from .._core.messaging.ref import Ref
from .._core.messaging.threadsafe_ask import thread_state
from .batch_runner import BatchRunner
from .context import ContextRequestHandler, IsolatedContext


class ThreadContext[M](IsolatedContext[M]):
    """The context of a thread actor. Its other methods work in `async def` hooks, which run on the loop."""

    __slots__ = ("_runner",)

    def __init__(self, cell: IsolatedCell, worker: ThreadWorker) -> None:
        super().__init__(cell)
        self._runner = worker.runner
        self._connect_to_loop(
            functools.partial(worker.post_event, ContextRequestHandler(self).handle_request)
        )

    @property
    def sender(self) -> Ref | None:
        call = self._runner.current_call
        return super().sender if call is None else get_sender(call.origin)


class ThreadWorker:
    """Runs every instance of one actor on the same dedicated thread."""

    def __init__(self, cell: IsolatedCell) -> None:
        self._cell = cell
        self._loop = cell.dispatcher.loop
        self._thread: threading.Thread | None = None
        self._batches: queue.SimpleQueue[list[Call] | None] = queue.SimpleQueue()
        self._tokens: deque[bool] = deque()  # `pop` is atomic, so each token goes to exactly one thread.
        self._events: deque[tuple[Callable[..., None], tuple[object, ...]]] = deque()
        self._is_wakeup_pending = False
        self._empty_context = contextvars.Context()
        self.runner = BatchRunner(
            self._take_token,
            functools.partial(self.post_event, cell.on_reply),
            functools.partial(self.post_event, cell.on_batch_end),
        )

    def create_instance(self, spec: ActorSpec) -> object:
        return call_actor_factory(spec.factory, spec.args, spec.label, ThreadContext(self._cell, self))

    def send_batch(self, calls: list[Call]) -> int:
        if self._thread is None:
            thread = threading.Thread(target=self._run_batches, name=self._cell.get_name(), daemon=True)
            thread.start()
            self._thread = thread
        self._tokens += [True] * len(calls)
        self._batches.put(calls)
        return len(calls)

    def revoke_tokens(self) -> int:
        token_count = 0
        while self._tokens and self._take_token():
            token_count += 1
        return token_count

    def interrupt_call(self) -> None:
        """Do nothing: a thread can't be interrupted, so the cell waits for the call."""

    def get_thread_id(self) -> int | None:
        return None if self._thread is None else self._thread.ident

    def has_instance(self) -> bool:
        return True

    def close(self) -> None:
        if self._thread is not None:
            self._batches.put(None)
            self._thread.join()  # It is idle, so this is brief.

    def post_event(self, callback: Callable[..., None], *arguments: object) -> None:
        """Call `callback` on the event loop, waking it once for all the events that accumulate."""
        self._events.append((callback, arguments))
        if not self._is_wakeup_pending and not self._loop.is_closed():
            self._is_wakeup_pending = True
            self._loop.call_soon_threadsafe(self._dispatch_events, context=self._empty_context)

    def _dispatch_events(self) -> None:
        self._is_wakeup_pending = False  # First, so that an event appended from now on wakes the loop again.
        for _ in range(len(self._events)):
            callback, arguments = self._events.popleft()
            try:
                callback(*arguments)
            except BaseException as error:  # From a signal handler.
                self._cell.system.abort(error)

    def _take_token(self) -> bool:
        try:
            return self._tokens.pop()
        except IndexError:
            return False

    def _run_batches(self) -> None:
        thread_state.actor = self._cell
        _disable_wakeup_preemption()
        while (calls := self._batches.get()) is not None:
            if (coroutine := self.runner.start_batch(calls)) is not None:
                self.runner.end_batch(coroutine, None)  # The cell runs it on the event loop.
            del calls, coroutine  # An idle thread must not keep the messages alive.


def _disable_wakeup_preemption() -> None:
    """Keep this thread from preempting the event loop's thread when that wakes it.

    The loop's thread still holds the GIL at that moment, so on a shared core the preemption only adds
    context switches: six per ask instead of two. SCHED_BATCH keeps the thread's share of the CPU.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
