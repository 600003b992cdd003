"""References to the other nodes' endpoints."""

import asyncio

from uvactor.remote import Cluster, RemoteRef
from uvactor.remote.lowlevel import start_remote_ask

from .._store.membership import View
from .protocol import Message


class Peers:
    """Sends messages to the nodes of the current view. `cluster` is None for a store that can't be shared."""

    def __init__(self, cluster: Cluster | None) -> None:
        self.view = View(-1, {}, {})
        self._cluster = cluster
        self._refs: dict[int, RemoteRef[tuple[int, bytes]]] = {}

    def apply_view(self, view: View) -> None:
        self.view = view
        if self._cluster is not None:
            self._refs = {
                node.node_id: self._refs.get(node.node_id)
                or self._cluster.ref(node.address, reply=tuple[int, bytes])
                for node in view.nodes.values()
            }

    def send_message(self, message: Message) -> asyncio.Future[tuple[int, bytes]]:
        """Send `message` to its node, which must be in the view, and return the future of the reply."""
        return start_remote_ask(self._refs[message.node_id], message)
