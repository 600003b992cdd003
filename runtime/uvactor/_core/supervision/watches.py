"""The watches of `Context.watch`."""

from typing import TYPE_CHECKING

from ..events import Terminated, Watchable

if TYPE_CHECKING:
    from ..execution.cell import Cell


class WatchSet:
    """The actors that one instance watches."""

    __slots__ = ("_cell", "_watched")

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._watched: set[Watchable] = set()

    def add_watch(self, ref: Watchable) -> None:
        """Enqueue one `Terminated` message when `ref` terminates, however often it is watched."""
        if self._cell.exit_reason is None and ref not in self._watched:
            self._watched.add(ref)  # first, because `add_watcher` may call back immediately
            try:
                ref.add_watcher(self._on_terminated)
            except BaseException:
                self._watched.discard(ref)
                raise

    def cancel_all(self) -> None:
        while self._watched:
            self._cell.system.call_hook(self._remove_watch, self._watched.pop())

    def _remove_watch(self, ref: Watchable) -> None:
        ref.remove_watcher(self._on_terminated)

    def _on_terminated(self, message: Terminated) -> None:
        self._watched.discard(message.ref)
        if self._cell.exit_reason is None:
            self._cell.enqueue_message(message, None)
