"""Delivery of messages from other threads and from signal handlers."""

import threading
from collections import deque
from typing import TYPE_CHECKING

from .ref import create_mailbox_full_error

if TYPE_CHECKING:
    from ..execution.cell import Cell
    from ..execution.dispatcher import Dispatcher


class ThreadsafeQueue:
    """Passes messages to the event loop's thread, with one wake-up per batch.

    A signal handler can interrupt any code on the main thread, including `flush` and a mailbox operation.
    So `tell` never touches a mailbox, even on the loop's thread, and the lock is reentrant.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._lock = threading.RLock()
        self._pending_messages: deque[tuple[Cell, object, object]] = deque()
        self._pending_counts: dict[Cell, int] = {}  # these count towards each mailbox's capacity
        self._is_flush_scheduled = False
        self._is_closed = False

    def tell(self, cell: Cell, message: object) -> None:
        """Queue `message` for `cell`, or raise `MailboxFull`. After `close`, report it as a dead letter."""
        dispatcher = self._dispatcher
        is_loop_thread = threading.get_ident() == dispatcher.thread_id
        origin = cell.system.capture_origin(dispatcher.current if is_loop_thread else None)
        with self._lock:
            if not self._is_closed and not dispatcher.loop.is_closed():
                pending_count = self._pending_counts.get(cell, 0)
                mailbox = cell.mailbox
                if mailbox.count + mailbox.reserved_count + pending_count >= mailbox.capacity:
                    raise create_mailbox_full_error(cell)
                self._pending_messages.append((cell, message, origin))
                self._pending_counts[cell] = pending_count + 1
                if is_loop_thread:  # a `tell` that follows on this thread must not overtake the message
                    cell.system.must_flush_before_send = True
                if not self._is_flush_scheduled:
                    self._is_flush_scheduled = True
                    dispatcher.loop.call_soon_threadsafe(
                        self._on_wakeup, context=dispatcher.empty_context_vars
                    )
                return
        cell.report_dead_letter(message, None, "the system has exited")

    def flush(self) -> None:
        """Move the pending messages to their mailboxes. Call this on the event loop's thread."""
        if not self._pending_messages:
            return
        undeliverable: list[tuple[Cell, object, object]] = []
        with self._lock:
            while self._pending_messages:
                cell, message, origin = entry = self._pending_messages.popleft()
                cell.system.must_flush_before_send = False
                if cell.is_open:
                    cell.enqueue_message(message, origin)
                else:
                    undeliverable.append(entry)
            self._pending_counts.clear()
        for cell, message, origin in undeliverable:  # outside the lock, since this calls `on_dead_letter`
            cell.report_dead_letter(message, origin, "the mailbox is closed")

    def close(self) -> None:
        """Account for the pending messages, and make each later one a dead letter on its sender's thread."""
        with self._lock:
            self._is_closed = True
        self.flush()

    def _on_wakeup(self) -> None:
        self._is_flush_scheduled = False
        self.flush()
