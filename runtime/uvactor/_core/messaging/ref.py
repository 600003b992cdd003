# Compiled by mypyc.
"""The reference to a local actor. Its coroutine methods are defined in `ref_async.py`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar, final

from mypy_extensions import mypyc_attr

from ..errors import Deadlock, MailboxFull
from ..events import State, Terminated
from ..supervision.states import NEW, TERMINATED
from . import ref_async, threadsafe_ask
from .waiter import CAPACITY, REPLY, TERMINATION, Waiter, validate_timeout

if TYPE_CHECKING:
    from ..execution.cell import Cell

# Not PEP 695 syntax, because mypyc drops its defaults.
M_contra = TypeVar("M_contra", contravariant=True, default=Any)
R_co = TypeVar("R_co", covariant=True, default=Any)


@final
@mypyc_attr(weakrefs=True)
class Ref(Generic[M_contra, R_co]):
    """A reference to a local actor, typed by its messages and replies. It stays valid across restarts."""

    def __init__(self, cell: Cell) -> None:
        self._cell = cell

    @property
    def name(self) -> str:
        """The name passed to `spawn`, or else the factory's name and a serial number."""
        return self._cell.get_name()

    @property
    def state(self) -> State:
        """`State.RUNNING` until the actor has terminated."""
        return self._cell.get_state()

    def tell(self, message: M_contra) -> None:
        """Enqueue `message`, or raise `MailboxFull`. If the mailbox is closed, it becomes a dead letter."""
        cell = self._get_recipient(message)
        if not cell.is_open:
            cell.report_dead_letter(message, cell.dispatcher.current, "the mailbox is closed")
        elif cell.mailbox.is_full():
            raise create_mailbox_full_error(cell)
        else:
            cell.enqueue_message(message, cell.system.capture_origin(cell.dispatcher.current))

    def try_tell(self, message: M_contra) -> bool:
        """Enqueue `message` and return True, or return False if the mailbox is full or closed."""
        cell = self._get_recipient(message)
        if not cell.is_open or cell.mailbox.is_full():
            return False
        cell.enqueue_message(message, cell.system.capture_origin(cell.dispatcher.current))
        return True

    def tell_threadsafe(self, message: M_contra) -> None:
        """Enqueue `message` like `tell`, from any thread or from a signal handler."""
        self._cell.system.threadsafe_queue.tell(self._cell.route_message(message), message)

    ask_threadsafe: ClassVar = threadsafe_ask.ask_threadsafe
    send: ClassVar = ref_async.send
    ask: ClassVar = ref_async.ask
    result: ClassVar = ref_async.result
    stop: ClassVar = ref_async.stop
    kill: ClassVar = ref_async.kill

    def add_watcher(self, callback: Callable[[Terminated], None]) -> None:
        """Call `callback` once on termination, or now if that has happened. Actors use `Context.watch`."""
        cell = self._cell
        cell.dispatcher.check_thread()
        if cell.phase == TERMINATED:
            callback(cell.create_terminated_message())
        elif cell.watchers is None:
            cell.watchers = {callback: None}
        else:
            cell.watchers[callback] = None

    def remove_watcher(self, callback: Callable[[Terminated], None]) -> None:
        """Unregister `callback` if it is registered."""
        if self._cell.watchers is not None:
            self._cell.watchers.pop(callback, None)

    def __repr__(self) -> str:
        return f"<Ref {self.name}, {self.state.value}>"

    def __reduce__(self) -> str:
        raise TypeError(f"the Ref of {self.name} can't be pickled, because it is valid only in this process")

    def __copy__(self) -> Ref[M_contra, R_co]:
        return self

    def __deepcopy__(self, memo: object) -> Ref[M_contra, R_co]:
        return self

    def _get_recipient(self, message: object) -> Cell:
        cell = self._cell
        cell.dispatcher.check_thread()
        if cell.system.must_flush_before_send:
            cell.system.threadsafe_queue.flush()
        return cell.route_message(message)

    def _start_send(self, message: object) -> Waiter | None:
        """Return None if the send is complete. A finished waiter means that the caller must yield once."""
        cell = self._get_recipient(message)
        dispatcher = cell.dispatcher
        if cell.is_open and not cell.mailbox.is_full() and not dispatcher.is_time_slice_expired():
            cell.enqueue_message(message, cell.system.capture_origin(dispatcher.current))
            return None
        waiter = Waiter(CAPACITY, dispatcher.current, cell)
        cell.submit_request(message, waiter)
        return waiter

    def _start_ask(self, message: object, timeout: float | None) -> object:
        """Return the reply if it is available at once, which saves the interpreter two calls; else the waiter."""
        cell = self._get_recipient(message)
        validate_timeout(timeout)
        dispatcher = cell.dispatcher
        # A function actor can have another task that receives, so its case needs the full detector.
        if dispatcher.current is cell and cell.is_open and cell.instance is not None:
            _check_self_wait(cell)
        if cell.phase == NEW:
            dispatcher.run_inline_if_next(cell)
        waiter = Waiter(REPLY, dispatcher.current, cell)
        cell.submit_request(message, waiter)
        return waiter.value if waiter.is_done and waiter.error is None else waiter

    def _submit_request(
        self,
        message: object,
        callback: Callable[[object, BaseException | None, bool], object],
        expects_reply: bool,
    ) -> Waiter:
        cell = self._get_recipient(message)
        waiter = Waiter(REPLY if expects_reply else CAPACITY, None, cell)
        waiter.callback = callback
        waiter.reports_dead_letter = True
        cell.submit_request(message, waiter)
        return waiter

    def _prepare_termination_wait(self, is_kill: bool) -> Waiter:
        """Check that the calling code may wait for this actor's termination, and return a waiter for it."""
        cell = self._cell
        cell.dispatcher.check_thread()
        if not is_kill:  # a kill cancels the calling handler
            _check_self_wait(cell)
        return Waiter(TERMINATION, cell.dispatcher.current, cell)


def _check_self_wait(cell: Cell) -> None:
    """Raise `Deadlock` if the calling code is the handler of `cell`: the one cycle that is found in O(1)."""
    if cell.dispatcher.current is cell and cell.handler_task is not None and cell.handler_task.is_current():
        name = cell.get_name()
        raise Deadlock(f"{name} -> {name}: the actor is waiting for itself; use tell() or context.stop()")


def create_mailbox_full_error(cell: Cell) -> MailboxFull:
    return MailboxFull(
        f"the mailbox of {cell.get_name()} holds its limit of {cell.mailbox.capacity} messages; "
        "use `await ref.send(message)` to wait for capacity, or spawn it with a larger mailbox="
    )
