"""The interface between the RPC layer and a transport.

A transport delivers the calls from one node to one export in order and at most once. It must eventually
complete every call that it accepts, through `RpcClient.receive_reply`, `fail_call` or `fail_calls`. On the
exporting node it keeps a `Peer` per calling node, and passes each call to `Export.receive_call`.
"""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Final, Protocol

from ._protocol import Termination

if TYPE_CHECKING:
    from ._call import Call
    from ._rpc_client import RpcClient
    from ._rpc_server import Export

_POLL_INTERVAL: Final = 0.005

type ExportLostCallback = Callable[[Export, BaseException | None], None]


class Transport(Protocol):
    """Carries payloads between nodes and detects failures. Every method runs on the node's event loop."""

    @property
    def max_payload_size(self) -> int:
        """The size limit, in bytes, of one call or reply payload."""

    @property
    def is_connected(self) -> bool:
        """Whether the transport can currently send."""

    @property
    def is_idle(self) -> bool:
        """Whether nothing that could be written now is still buffered."""

    async def open(self, client: RpcClient, on_export_lost: ExportLostCallback) -> None:
        """Connect. Call `on_export_lost` later for each export that can no longer be served."""

    async def flush(self) -> None:
        """Wait until buffered output has left this node. The caller applies a timeout."""

    async def close(self) -> None:
        """Release every resource and discard buffered output. Valid in any state, even if `open` failed."""

    def send_call(self, call: Call) -> None:
        """Write or buffer `call`. This must not complete any call before it returns."""

    def withdraw_call(self, call: Call) -> None:
        """Discard `call` if it is still buffered; otherwise ask its exporter to cancel it."""

    def is_call_buffered(self, call: Call) -> bool:
        """Return whether no byte of `call` has been written."""

    def start_watch(self, name: str) -> None:
        """Call `WatchRegistry.notify_watchers` when `name` terminates or becomes unreachable."""

    def stop_watch(self, name: str) -> None:
        """Undo `start_watch`."""

    async def add_export(self, export: Export) -> None:
        """Start delivering calls to `export`. Raise `ValueError` if its name is in use."""

    async def stop_accepting(self, export: Export) -> None:
        """Stop routing new calls to `export`. Replies and cancellations still pass. Idempotent."""

    async def remove_export(self, export: Export, termination: Termination) -> None:
        """Release the name of `export`, which has answered every call, and notify its watchers."""


async def wait_until(condition: Callable[[], bool]) -> None:
    """Poll `condition` until it is true. For shutdown only, where polling keeps signalling off the hot path."""
    while not condition():
        await asyncio.sleep(_POLL_INTERVAL)
