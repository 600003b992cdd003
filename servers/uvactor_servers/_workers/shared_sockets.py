"""The listening sockets of the workers, all of which the parent keeps open until shutdown.

On Linux each slot has its own TCP sockets with `SO_REUSEPORT`, and the kernel distributes the connections. It
keeps doing so while a worker is blocked or gone, and closing such a socket resets the connections in its
backlog. So a slot's sockets are never closed early: a replacement inherits them, and the other workers borrow
them while the slot has no responsive worker.

In every other case (Unix sockets, inherited sockets, macOS) all slots share the same sockets.
"""

import socket
import sys
from contextlib import ExitStack
from dataclasses import replace

from .._options import Options
from .._transport.sockets import bind, create_listen_error
from .accept_balancer import create_counter_file

# macOS delivers all connections to one of the sockets that share a port.
_HAS_KERNEL_BALANCING = sys.platform == "linux"


class SharedSockets:
    """Binds the address in `options` and creates the sockets of each slot. `stack` closes all of them."""

    def __init__(self, options: Options, worker_count: int, stack: ExitStack) -> None:
        # This is bound without SO_REUSEPORT, so that a port on which another server listens is refused.
        self._sockets = stack.enter_context(bind(options))
        self._options = options
        self._stack = stack
        is_own_tcp_address = options.uds is None and options.sock is None
        self.are_per_slot = _HAS_KERNEL_BALANCING and worker_count > 1 and is_own_tcp_address
        if self.are_per_slot:
            self._options = replace(options, port=self._sockets[0].getsockname()[1], reuse_port=True)
        self.counter_descriptor: int | None = None  # for the workers' `AcceptBalancer`
        if worker_count > 1 and not self.are_per_slot:
            self.counter_descriptor = stack.enter_context(create_counter_file()).fileno()

    def create_slot_sockets(self) -> list[socket.socket]:
        """Return listening sockets for a new slot. Connections wait in their backlog until a worker accepts."""
        sockets = self._stack.enter_context(bind(self._options)) if self.are_per_slot else self._sockets
        try:
            for sock in sockets:
                sock.listen(self._options.backlog)
        except OSError as error:
            raise create_listen_error(self._options, error) from error
        return sockets
