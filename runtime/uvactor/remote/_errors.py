"""Exceptions of remote calls.

    ActorError
    ├── RemoteError        the remote handler raised
    ├── BadMessage         a message or reply could not be encoded or decoded
    ├── ActorStopped
    │   └── Unreachable    the node, the message or the reply was lost
    └── NotDelivered       no handler has seen the message, and none will

The cause of a failure and the certainty that the message was not delivered are independent. An error that
has that certainty therefore inherits from both `NotDelivered` and the class of its cause.
"""

from uvactor import ActorError, ActorFailed, ActorStopped, MailboxFull


class RemoteError(ActorError):
    """An exception on another node. `type_name` is the name of its class, and `text` is its `str()`."""

    def __init__(self, type_name: str, text: str) -> None:
        super().__init__(type_name, text)
        self.type_name = type_name
        self.text = text

    def __str__(self) -> str:
        return f"{self.type_name}: {self.text}"


class BadMessage(ActorError):
    """A message or reply has the wrong type, cannot be encoded or decoded, or exceeds the size limit."""


class Unreachable(ActorStopped):
    """The node, the message or the reply was lost. The message was handled at most once."""


class NotDelivered(ActorError):
    """The message was not handled and never will be, so sending it again cannot duplicate it.

    Each instance also belongs to the class of its cause, such as `ActorStopped` or `BadMessage`. After an
    exception that is not a `NotDelivered`, the message may have been handled.
    """


class ActorStoppedNotDelivered(NotDelivered, ActorStopped):
    """The name is not exported, or its export terminated before the handler started."""


class ActorFailedNotDelivered(NotDelivered, ActorFailed):
    """The actor failed while the message was in its mailbox."""


class MailboxFullNotDelivered(NotDelivered, MailboxFull):
    """A limit on pending calls rejected the message."""


class BadMessageNotDelivered(NotDelivered, BadMessage):
    """The message could not be encoded or decoded."""


class UnreachableNotDelivered(NotDelivered, Unreachable):
    """The broker was unavailable, refused the message, or delivered it out of order."""


class RemoteErrorNotDelivered(NotDelivered, RemoteError):
    """Code that runs before the handler, such as a pool's `key` function, raised an exception."""
