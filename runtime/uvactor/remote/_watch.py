"""The watchers of remote names. The transport decides when a name has terminated."""

import asyncio
from collections.abc import Callable

from uvactor import State, Terminated
from uvactor.lowlevel import Watchable

from ._errors import Unreachable
from ._transport import Transport

type Watcher = Callable[[Terminated], object]


class WatchRegistry:
    """Groups watchers by name, so that the transport monitors each name once."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._loop = asyncio.get_running_loop()
        self._watchers: dict[str, dict[tuple[Watchable, Watcher], None]] = {}  # values are ordered sets
        self._close_reason: str | None = None

    def add_watcher(self, ref: Watchable, watcher: Watcher) -> None:
        """Call `watcher` once, with a `Terminated` for `ref`."""
        is_first_watcher = ref.name not in self._watchers
        self._watchers.setdefault(ref.name, {})[ref, watcher] = None
        if self._close_reason is not None:
            self.close(self._close_reason)
        elif is_first_watcher:
            self._transport.start_watch(ref.name)

    def remove_watcher(self, ref: Watchable, watcher: Watcher) -> None:
        """Undo `add_watcher`. An unknown watcher is ignored."""
        watchers = self._watchers.get(ref.name)
        if watchers is not None:
            watchers.pop((ref, watcher), None)
            if not watchers:
                del self._watchers[ref.name]
                self._transport.stop_watch(ref.name)

    def notify_watchers(self, name: str, state: State, error: BaseException | None) -> None:
        """Report the termination of `name` to its watchers, and stop monitoring it."""
        for ref, watcher in self._watchers.pop(name, ()):
            # Scheduled, so that an exception in a watcher cannot interrupt the transport.
            self._loop.call_soon(watcher, Terminated(ref, state, error))
        self._transport.stop_watch(name)

    def close(self, reason: str) -> None:
        """Report every watched name, now and later, as unreachable."""
        self._close_reason = reason
        for name in list(self._watchers):
            self.notify_watchers(name, State.FAILED, Unreachable(f"cannot watch {name!r}: {reason}"))
