"""The exceptions of durable entities.

ActorError
├── StateError         state can't be stored or loaded, or the store can't be opened
├── OutcomeUnknown     the call may or may not have committed
└── SubscriptionLost   events may have been missed
"""

from uvactor import ActorError


class StateError(ActorError):
    """State can't be stored or loaded, or the store can't be opened. The stored data is unchanged."""


class OutcomeUnknown(ActorError):
    """The call may or may not have committed. Pass an `idempotency_key` to have it retried safely."""


class SubscriptionLost(ActorError):
    """The subscription has ended, and later events were not delivered. Subscribe and read the state again."""
