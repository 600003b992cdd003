# Compiled by mypyc.
"""Pools: an actor that forwards each message to one of its children, the members.

Without a key, messages wait in the pool's mailbox until a member is idle. With a key, senders bypass that
mailbox and use the member's.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import final

from mypy_extensions import i64

from ..events import State
from ..messaging.waiter import Waiter
from ..supervision import lifecycle
from ..supervision.scope_node import ScopeNode
from ..supervision.states import BUSY, IDLE, SERVING, WAITING, ExitReason, set_phase, set_status
from .cell import Cell
from .spec import ActorSpec


@final
class PoolCell(Cell):
    """The cell of a pool."""

    def __init__(
        self, scope: ScopeNode, spec: ActorSpec, capacity: i64, key: Callable[..., Hashable] | None
    ) -> None:
        super().__init__(scope, spec, capacity)
        self.members: list[Cell] = []
        self._key = key
        # Longest idle first. An entry is stale if the member has since received a message of its own.
        self._idle_members: OrderedDict[Cell, None] = OrderedDict()

    def add_member(self, member: Cell) -> None:
        self.members.append(member)
        member.pool = self

    def has_shared_mailbox(self) -> bool:
        return self._key is None

    def start_instance(self) -> None:
        set_phase(self, SERVING)
        self.reschedule_or_set_idle()

    def route_message(self, message: object) -> Cell:
        key = self._key
        if key is None or not self.is_open:
            return self
        # An int hashes to itself, so evenly spaced keys would all reach a few members. Hashing a tuple
        # mixes the bits, and the high bits of the result depend on all of the input's.
        mixed_hash: i64 = hash((key(message),))
        return self.members[(mixed_hash >> 32) % len(self.members)]

    def run_next_message(self) -> None:
        has_message = self.phase == SERVING and self.exit_reason is None and self.mailbox.count > 0
        if has_message and not self._has_idle_member():
            set_status(self, WAITING)
        else:
            super().run_next_message()

    def run_inline_or_enqueue(self, message: object, origin: object) -> bool:
        if self.status == IDLE and not self._has_idle_member():
            set_status(self, WAITING)
        return super().run_inline_or_enqueue(message, origin)

    def handle_message(self, message: object, origin: object) -> None:
        set_status(self, BUSY)
        member, _ = self._idle_members.popitem(False)
        if isinstance(origin, Waiter):
            origin.redirect(member)
        self.handled_count += 1
        member.set_active()  # first, so that the scope does not look idle in between
        self.reschedule_or_set_idle()
        member.run_inline_or_enqueue(message, origin)

    def on_member_idle(self, member: Cell) -> None:
        self.last_reply = member.last_reply
        self._idle_members[member] = None
        if self.status == WAITING and self.mailbox.count > 0:
            self.schedule_if_idle()

    def on_member_terminated(self, reason: ExitReason) -> None:
        """Terminate the pool with its last member, whose failure policy has already been applied."""
        if self.exit_reason is not None or self.get_child_scope().cells:
            return
        if reason.state is State.COMPLETED:
            lifecycle.mark_completed(self)
        else:
            lifecycle.terminate_with_children(self, ExitReason(reason.state, reason.error))

    def _has_idle_member(self) -> bool:
        while self._idle_members:
            member = next(iter(self._idle_members))
            is_serving = member.is_open and member.exit_reason is None
            if is_serving and not member.is_active and member.mailbox.count == 0:
                return True
            del self._idle_members[member]
        return False

    def release_resources(self) -> None:
        super().release_resources()
        self.members = []
        self._key = None
        self._idle_members.clear()
