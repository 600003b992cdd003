"""The runtime's exceptions.

    ActorError
    ├── ActorFailed    the actor terminated with an exception or exceeded its timeout; see `__cause__`
    ├── ActorStopped   the actor has terminated, or accepts no more messages
    ├── MailboxFull    the mailbox is at capacity
    └── Deadlock       the wait is part of a cycle

A wait that times out raises the built-in `TimeoutError`.
"""

import asyncio


class ActorError(Exception):
    """The base class of the errors that the runtime raises about an actor."""


class ActorFailed(ActorError):
    """The actor terminated with an exception or exceeded its timeout. `__cause__` is the original error."""


class ActorStopped(ActorError):
    """The actor has terminated, or is stopping and accepts no more messages."""

    _actor_name: str | None = None


class MailboxFull(ActorError):
    """The message was rejected because the mailbox is at capacity."""


class Deadlock(ActorError):
    """The wait can never complete, because the actors named in the message are waiting for each other."""


class SerializationError(TypeError):
    """A message could not be transferred to a process actor, so its handler did not run."""


def wrap_control_flow_exception(error: BaseException) -> BaseException:
    """Wrap `error` in `RuntimeError` if it is `CancelledError` or `StopIteration`; else return it unchanged.

    asyncio treats those two as control flow, so they cannot be raised in another task as they are.
    """
    if not isinstance(error, asyncio.CancelledError | StopIteration):
        return error
    wrapper = RuntimeError(f"the actor raised {type(error).__name__}")
    wrapper.__cause__ = error
    return wrapper
