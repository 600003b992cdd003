"""Durable entities: actors by key, whose state survives the process.

A call goes from a proxy (`_proxy`) through the router (`_cluster`) to the process that owns the key, where it
runs as a transaction and waits for its commit (`_hosting`) to the store (`_store`). `_node` connects the parts.
"""

from ._entities import Entities, open_entities
from ._entity import Entity
from ._errors import OutcomeUnknown, StateError, SubscriptionLost

__all__ = ["Entities", "Entity", "OutcomeUnknown", "StateError", "SubscriptionLost", "open_entities"]
