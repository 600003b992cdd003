# Compiled by mypyc.
"""The FIFO queue of an actor's messages, and of the senders that are blocked because it is full."""

from collections import OrderedDict
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from ..events import MISSING

if TYPE_CHECKING:
    from .waiter import Waiter

_MAX_IDLE_SLOTS: Final = 64  # a larger ring buffer is released when it becomes empty
# The last released buffer is cached for the next burst, which would otherwise page-fault on new memory.
_buffer_cache: Final[
    dict[str, list[object]]
] = {}  # `dict.pop` is atomic, and loops on other threads share it
_MAX_CACHED_SLOTS: Final = 1 << 18


@final
class Mailbox:
    """A ring buffer in a list, with two slots per message: the message and its origin.

    An empty deque would take 600 bytes per actor, and a linked list would add work for the garbage collector.
    """

    def __init__(self, capacity: i64) -> None:
        self.capacity = capacity
        self.count: i64 = 0
        self.reserved_count: i64 = 0  # unstarted messages in a batch; see `isolated_cell.py`
        self.head: i64 = 0
        self.mask: i64 = 1
        self.slots: list[object] = [None, None]
        self.blocked_senders: OrderedDict[Waiter, object] | None = None

    def is_full(self) -> bool:
        return self.count + self.reserved_count >= self.capacity

    def append(self, message: object, origin: object) -> None:
        if 2 * self.count > self.mask:
            self._grow_buffer()
        slot = self._get_slot(self.count)
        self.slots[slot] = message
        self.slots[slot + 1] = origin
        self.count += 1

    def prepend(self, message: object, origin: object) -> None:
        if 2 * self.count > self.mask:
            self._grow_buffer()
        self.head = (self.head - 2) & self.mask
        self.slots[self.head] = message
        self.slots[self.head + 1] = origin
        self.count += 1

    def release_reserved_capacity(self, message_count: i64) -> None:
        self.reserved_count -= message_count
        if self.blocked_senders is not None:
            self._admit_blocked_senders(self.blocked_senders)

    def get_message(self, index: i64) -> object:
        return self.slots[self._get_slot(index)]

    def get_origin(self, index: i64) -> object:
        return self.slots[self._get_slot(index) + 1]

    def remove(self, index: i64) -> None:
        """Remove the message at `index` by shifting the earlier ones, in O(index)."""
        while index > 0:
            slot = self._get_slot(index)
            index -= 1
            self.slots[slot] = self.get_message(index)
            self.slots[slot + 1] = self.get_origin(index)
        self.slots[self.head] = None
        self.slots[self.head + 1] = None
        self.head = (self.head + 2) & self.mask
        self.count -= 1
        if self.blocked_senders is not None:
            self._admit_blocked_senders(self.blocked_senders)
        if self.count == 0 and self.mask > _MAX_IDLE_SLOTS:
            self._release_buffer()

    def add_blocked_sender(self, waiter: Waiter, message: object) -> None:
        if self.blocked_senders is None:
            self.blocked_senders = OrderedDict()
        self.blocked_senders[waiter] = message

    def remove_blocked_sender(self, waiter: Waiter) -> object:
        """Remove `waiter` from the blocked senders and return its message, or `MISSING` if it is not blocked."""
        return MISSING if self.blocked_senders is None else self.blocked_senders.pop(waiter, MISSING)

    def _admit_blocked_senders(self, blocked: OrderedDict[Waiter, object]) -> None:
        # Free capacity goes to the first blocked sender immediately, so a later `tell` cannot overtake it.
        while blocked and not self.is_full():
            waiter, message = blocked.popitem(last=False)
            waiter.on_capacity_available(message)
        if not blocked and self.blocked_senders is blocked:
            self.blocked_senders = None

    def _get_slot(self, index: i64) -> i64:
        return (self.head + 2 * index) & self.mask

    def _grow_buffer(self) -> None:
        size: i64 = self.mask + 1
        new_slots = _buffer_cache.pop("ring", None) if 2 * size >= _MAX_IDLE_SLOTS else None
        if new_slots is None or len(new_slots) <= size:
            new_slots = [None] * (4 * size)
        for slot in range(size):
            new_slots[slot] = self.slots[(self.head + slot) & self.mask]
        self.slots = new_slots
        self.head = 0
        self.mask = len(new_slots) - 1

    def _release_buffer(self) -> None:
        if self.mask < _MAX_CACHED_SLOTS:
            _buffer_cache["ring"] = self.slots
        self.slots = [None, None]
        self.head = 0
        self.mask = 1
