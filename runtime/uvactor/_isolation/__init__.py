"""The workers that run thread actors and process actors.

`_core/execution/isolated_cell.py` keeps such an actor's mailbox and lifecycle on the event loop, and
explains the batching protocol. This package has the other end of that protocol.

    batch_runner     runs a batch; shared by both kinds of worker
    context          the `Context` methods that work away from the event loop; shared too
    thread_worker    a dedicated thread
    process_worker   the parent's side of a process actor: one child process per instance
    child_process    starts, kills and reaps a child, and owns its file descriptors
    child_main       the child's side of a process actor
    context_vars     propagated context variables, across the process boundary
    channel          frames over a socket, with large buffers sent without a copy
    serialization    pickling of messages, replies and exceptions
"""

from .._core.execution.isolated_cell import IsolatedCell, Worker
from .thread_worker import ThreadWorker
lazy from .process_worker import ProcessWorker


def create_worker(cell: IsolatedCell) -> Worker:
    """Return the worker for `cell`. Its thread or process starts with the first batch."""
    return ProcessWorker(cell) if cell.spec.is_process else ThreadWorker(cell)
