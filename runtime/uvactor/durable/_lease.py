# Compiled by mypyc.
"""This node's identity in the store, and for how long it can rely on owning its shards."""

import secrets
from time import monotonic
from typing import final


@final
class Lease:
    """While it is valid, no other node can have taken this node's shards, so memory is current."""

    def __init__(self) -> None:
        self.node_id = secrets.randbits(62)
        self.expires_at = 0.0

    def is_valid(self) -> bool:
        # Not the event loop's clock, which uvloop caches: the process may have been stopped since.
        return monotonic() < self.expires_at

    def reset(self) -> None:
        """Take a new identity, so that nothing that was begun under the old one can commit."""
        self.node_id = secrets.randbits(62)
        self.expires_at = 0.0
