"""The reference through which an exported actor is called."""

import math
from collections.abc import Callable
from typing import Final, cast

from msgspec.msgpack import Decoder

from uvactor import Terminated

from ._protocol import ASK, SEND, TELL, validate_name
from ._rpc_client import RpcClient

DEFAULT_TIMEOUT: Final = 30.0


class RemoteRef[R]:
    """A reference to the current or a future export of a name. `Cluster.ref` creates it.

    The messages from one node to one export arrive in the order sent, and at most once.
    """

    def __init__(self, client: RpcClient, name: str, decoder: Decoder[R]) -> None:
        validate_name(name)
        self.name: str = name
        self._client: Final = client
        self._decoder: Final = decoder

    def __repr__(self) -> str:
        return f"<RemoteRef {self.name}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteRef) and (self._client, self.name) == (other._client, other.name)

    def __hash__(self) -> int:
        return hash(self.name)

    def tell(self, message: object) -> None:
        """Send `message` without waiting. It becomes a dead letter unless its delivery is acknowledged.

        Raises `MailboxFull` if too many messages to this name are in flight.
        """
        self._client.start_call(self.name, TELL, message, None)

    async def send(self, message: object, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        """Return when `message` is in the remote mailbox, waiting for capacity if necessary.

        A timeout or cancellation withdraws the message unless it is already in the mailbox.
        """
        await self._run_call(SEND, message, None, timeout)

    async def ask(self, message: object, timeout: float | None = DEFAULT_TIMEOUT) -> R:
        """Send `message` and return the reply. An exception in the handler is raised as `RemoteError`.

        A timeout or cancellation withdraws the message unless its handler has started. The loss of the
        node, the message or the reply raises `Unreachable`, even with `timeout=None`.
        """
        return cast("R", await self._run_call(ASK, message, self._decoder, timeout))

    def add_watcher(self, callback: Callable[[Terminated], object]) -> None:
        """Call `callback` once, when the export terminates or becomes unreachable."""
        self._client.check_thread()
        self._client.watches.add_watcher(self, callback)

    def remove_watcher(self, callback: Callable[[Terminated], object]) -> None:
        """Undo `add_watcher`. An unknown callback is ignored."""
        self._client.watches.remove_watcher(self, callback)

    async def _run_call(
        self, kind: bytes, message: object, decoder: Decoder[R] | None, timeout: float | None
    ) -> object:
        client = self._client
        if timeout is None:
            return await client.start_call(self.name, kind, message, decoder)
        if math.isnan(timeout):
            raise ValueError("timeout must be a number of seconds or None, not NaN")
        call = client.start_call(self.name, kind, message, decoder)
        client.timeouts.start_timeout(call, timeout)
        try:
            return await call
        finally:
            client.timeouts.cancel_timeout(call)
