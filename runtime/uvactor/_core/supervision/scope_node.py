# Compiled by mypyc.
"""The supervision tree: which actors belong to which scope, and whether any of them is active."""

import asyncio
import contextvars
from typing import TYPE_CHECKING, final

from mypy_extensions import i64

from .wait_monitor import WaitMonitor

if TYPE_CHECKING:
    from ..execution.cell import Cell
    from ..execution.dispatcher import Dispatcher
    from ..system_state import SystemState
    from .scope_block import ScopeBlock


@final
class ScopeNode:
    """The actors of one scope: the children of the actor `owner`, or else those of an `async with` block.

    Their failures escalate to `owner` in the first case, and to `block` in the second.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        system: SystemState,
        parent: ScopeNode | None,
        owner: Cell | None,
        strategy: str,
    ) -> None:
        self.dispatcher = dispatcher
        self.system = system
        self.parent = parent
        self.owner = owner
        self.strategy = strategy
        self.block: ScopeBlock | None = None  # until it has exited
        self.wait_monitor: WaitMonitor = WaitMonitor(dispatcher) if parent is None else parent.wait_monitor
        self.context_vars = dispatcher.empty_context_vars  # of the code that entered the block
        self.cells: dict[Cell, None] = {}
        self._nested_scopes: dict[ScopeNode, None] | None = None  # the blocks opened with `scope()`
        # The running actors with a `Restart` policy, in spawn order, if siblings restart together.
        self.restart_candidates: list[Cell] | None = None if strategy == "one_for_one" else []
        self.is_exiting = False  # timers are withheld
        self.is_closed = False  # `spawn` is refused
        self.is_killed = False
        # The number of active cells and active scopes directly below, so that the idle test is O(1).
        self.active_count: i64 = 0
        self.counting_parent: ScopeNode | None = parent if owner is None else owner.counting_scope
        # Completed when the count is 0. A dict, since many cancelled waits may each remove their own.
        self._idle_futures: dict[asyncio.Future[None], None] | None = None
        self._termination_futures: list[asyncio.Future[None]] | None = None  # ... when a member terminates

    def check_open(self) -> None:
        """Raise `RuntimeError` unless the calling thread may add an actor or a scope to this one."""
        self.dispatcher.check_thread()
        if self.is_closed:
            raise RuntimeError(
                "cannot spawn in a closed scope: its `async with` block has exited or its actor has terminated"
            )

    def add_nested_scope(self, scope: ScopeNode) -> None:
        if self._nested_scopes is None:
            self._nested_scopes = {}
        self._nested_scopes[scope] = None

    def detach(self) -> None:
        """Remove the scope of a block that has exited from the tree."""
        self.block = None
        if self.parent is None:
            self.wait_monitor.cancel_check()
        elif self.parent._nested_scopes is not None:
            del self.parent._nested_scopes[self]

    def copy_context_vars(self) -> contextvars.Context:
        """Return the context variables for a new actor: a copy of those of the scope's owner.

        Not those of the code that calls `spawn`, which may be a request that the actor will outlive.
        """
        owner = self.owner
        if owner is None:
            return self.context_vars.copy()
        if owner.applied_values is not None:
            return owner.applied_values.previous_context_vars.copy()
        return owner.context_vars.copy()

    def increment_active_count(self) -> None:
        scope: ScopeNode | None = self
        while scope is not None:
            scope.active_count += 1
            if scope.active_count > 1:
                return
            scope = scope.counting_parent

    def decrement_active_count(self) -> None:
        scope: ScopeNode | None = self
        while scope is not None:
            scope.active_count -= 1
            if scope.active_count > 0:
                return
            scope.complete_idle_futures()
            scope = scope.counting_parent

    def add_idle_future(self, future: asyncio.Future[None]) -> None:
        if self._idle_futures is None:
            self._idle_futures = {}
        self._idle_futures[future] = None

    def remove_idle_future(self, future: asyncio.Future[None]) -> None:
        if self._idle_futures is not None:
            self._idle_futures.pop(future, None)

    def complete_idle_futures(self) -> None:
        futures = self._idle_futures
        if futures is not None:
            self._idle_futures = None
            _complete_futures(list(futures))

    def add_termination_future(self, future: asyncio.Future[None]) -> None:
        if self._termination_futures is None:
            self._termination_futures = []
        self._termination_futures.append(future)

    def remove_cell(self, cell: Cell) -> None:
        self.cells.pop(cell, None)
        self.complete_termination_futures()

    def complete_termination_futures(self) -> None:
        """Wake the shutdown of each scope that counts this scope's actors as members."""
        scope: ScopeNode | None = self
        while scope is not None:
            if scope._termination_futures is not None:
                _complete_futures(scope._termination_futures)
                scope._termination_futures = None
            scope = scope.parent if scope.owner is None else None

    def is_within_exiting_scope(self) -> bool:
        scope: ScopeNode | None = self
        while scope is not None:
            if scope.is_exiting:
                return True
            scope = scope.parent
        return False

    def begin_exit(self) -> None:
        """Begin a graceful exit. Queued actors run inline, so that short ones finish without a wait."""
        self.is_exiting = True
        self.system.threadsafe_queue.flush()
        self.dispatcher.run_members_inline(self)

    def close(self) -> None:
        self.is_closed = True
        if self._has_nested_scopes():
            for scope in self.get_scopes():
                scope.is_closed = True

    def _has_nested_scopes(self) -> bool:
        return self._nested_scopes is not None and len(self._nested_scopes) > 0

    def get_scopes(self) -> list[ScopeNode]:
        """Return this scope and the blocks nested in it, at any depth."""
        scopes = [self]
        index = 0
        while index < len(scopes):
            scopes.extend(scopes[index]._nested_scopes or ())
            index += 1
        return scopes

    def has_members(self) -> bool:
        if len(self.cells) > 0:
            return True
        return self._has_nested_scopes() and any(len(scope.cells) > 0 for scope in self.get_scopes())

    def get_members(self) -> list[Cell]:
        """Return the actors of this scope and of the blocks nested in it, in spawn order."""
        if not self._has_nested_scopes():
            return list(self.cells)
        members: list[Cell] = []
        for scope in self.get_scopes():
            members.extend(scope.cells)
        return sorted(members, key=_get_serial)

    def get_descendants(self, include_daemons: bool) -> list[Cell]:
        """Return every actor below this scope, in preorder."""
        descendants: list[Cell] = []
        stack = self.get_members()[::-1]
        while stack:
            cell = stack.pop()
            if include_daemons or not cell.spec.is_daemon:
                descendants.append(cell)
                if cell.children is not None:
                    stack += cell.children.get_members()[::-1]
        return descendants

    def get_active_descendants(self) -> list[Cell]:
        """Return the actors that keep this scope from being idle."""
        return [cell for cell in self.get_descendants(include_daemons=False) if cell.is_active]


def _complete_futures(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


def _get_serial(cell: Cell) -> int:
    return cell.spec.serial
