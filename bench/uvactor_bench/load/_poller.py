"""Socket readiness polling: epoll where available, because `selectors` costs too much per event."""

import select
from selectors import EVENT_READ, EVENT_WRITE, DefaultSelector
from typing import Final, Protocol

READABLE: Final = 1  # EPOLLIN
WRITABLE: Final = 4  # EPOLLOUT


class Poller(Protocol):
    """The subset of `select.epoll` that the generator uses."""

    def register(self, descriptor: int, events: int, /) -> None: ...

    def modify(self, descriptor: int, events: int, /) -> None: ...

    def unregister(self, descriptor: int, /) -> None: ...

    def poll(self, timeout: float, /) -> list[tuple[int, int]]: ...

    def close(self) -> None: ...


class SelectorPoller:
    """A `Poller` for platforms without epoll."""

    def __init__(self) -> None:
        self._selector = DefaultSelector()

    def register(self, descriptor: int, events: int) -> None:
        self._selector.register(descriptor, EVENT_READ | (EVENT_WRITE if events & WRITABLE else 0))

    def modify(self, descriptor: int, events: int) -> None:
        self.unregister(descriptor)
        self.register(descriptor, events)

    def unregister(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)

    def poll(self, timeout: float) -> list[tuple[int, int]]:
        return [
            (key.fd, (READABLE if events & EVENT_READ else 0) | (WRITABLE if events & EVENT_WRITE else 0))
            for key, events in self._selector.select(timeout)
        ]

    def close(self) -> None:
        self._selector.close()


def create_poller() -> Poller:
    """Return the fastest poller of this platform."""
    poller: Poller = getattr(select, "epoll", SelectorPoller)()
    return poller


def run_signal_handlers() -> None:
    """Enter the interpreter, which runs pending signal handlers. A compiled busy loop never does."""
