"""The payloads that both transports carry.

A call is TELL, SEND or ASK followed by the message in MessagePack. Its reply is SUCCESS followed by the
result of an ask, or FAILURE followed by a `Failure`. The transport adds the call's id.
"""

import re
from typing import Final, Self

import msgspec
from msgspec.msgpack import Decoder, encode

from uvactor import ActorError, ActorFailed, ActorStopped, MailboxFull, State

from ._errors import (
    ActorFailedNotDelivered,
    ActorStoppedNotDelivered,
    BadMessage,
    BadMessageNotDelivered,
    MailboxFullNotDelivered,
    RemoteError,
    RemoteErrorNotDelivered,
    Unreachable,
    UnreachableNotDelivered,
)

TELL: Final = b"t"
SEND: Final = b"s"
ASK: Final = b"a"
SUCCESS: Final = b"+"
FAILURE: Final = b"-"

# A name is a literal NATS subject, short enough for the broker's control line.
_NAME_PATTERN: Final = re.compile(r"[^\s.*>]+(\.[^\s.*>]+)*")
_MAX_NAME_LENGTH: Final = 200
# A failure must fit in a payload even if the exception's text quotes a large message.
_MAX_ERROR_TEXT_LENGTH: Final = 4_000

# The exceptions that keep their class across nodes, each with its `NotDelivered` subclass.
_NOT_DELIVERED_TYPES: Final[dict[type[ActorError], type[ActorError]]] = {
    ActorFailed: ActorFailedNotDelivered,
    ActorStopped: ActorStoppedNotDelivered,
    BadMessage: BadMessageNotDelivered,
    MailboxFull: MailboxFullNotDelivered,
    Unreachable: UnreachableNotDelivered,
}
_ERROR_TYPES: Final = {error_type.__name__: error_type for error_type in _NOT_DELIVERED_TYPES}
# A handler may propagate the `NotDelivered` of a call that it made. That says nothing about the handler's
# own message, so only the cause is transmitted.
_CAUSE_TYPES: Final[dict[type[BaseException], type[BaseException]]] = {
    RemoteErrorNotDelivered: RemoteError,
    **{subclass: cause for cause, subclass in _NOT_DELIVERED_TYPES.items()},
}


class Failure(msgspec.Struct):
    """An exception as plain data, so that decoding it runs no code chosen by the sender."""

    type_name: str
    text: str
    is_undelivered: bool = False

    @classmethod
    def from_exception(cls, error: BaseException, is_undelivered: bool = False) -> Self:
        """Describe `error`. Pass `is_undelivered=True` only if no handler has seen the message."""
        try:
            text = str(error)[:_MAX_ERROR_TEXT_LENGTH]
        except Exception:
            text = "<exception str() failed>"
        error_type = _CAUSE_TYPES.get(type(error), type(error))
        # A file name can put a lone surrogate in the text, which MessagePack cannot encode.
        return cls(error_type.__name__, text.encode(errors="replace").decode(), is_undelivered)

    def to_exception(self) -> ActorError:
        """Return the exception to raise on the calling node."""
        error_type = _ERROR_TYPES.get(self.type_name)
        if error_type is None:
            return (RemoteErrorNotDelivered if self.is_undelivered else RemoteError)(
                self.type_name, self.text
            )
        return (_NOT_DELIVERED_TYPES[error_type] if self.is_undelivered else error_type)(self.text)


class Termination(msgspec.Struct):
    """The notice that an export has terminated, for its watchers."""

    export_id: str = msgspec.field(name="identity")
    is_group: bool = msgspec.field(name="group")
    state_name: str = msgspec.field(name="state")
    failure: Failure | None
    # Set by the NATS transport, so that a watcher can detect a lost notice.
    node_id: str = ""
    sequence_number: int = 0

    @property
    def state(self) -> State:
        return State[self.state_name]

    def create_error(self) -> ActorError | None:
        """Return the value of `Terminated.error`."""
        return None if self.failure is None else self.failure.to_exception()


_FAILURE_DECODER: Final = Decoder(Failure)


def validate_name(name: str) -> None:
    """Raise `ValueError` unless `name` is valid as the name of an export."""
    if not (len(name) <= _MAX_NAME_LENGTH and name.isprintable() and _NAME_PATTERN.fullmatch(name)):
        raise ValueError(
            f"invalid export name {name[:_MAX_NAME_LENGTH]!r}: expected 1 to {_MAX_NAME_LENGTH} printable "
            "characters, with no space, '*' or '>', and dots only between other characters"
        )


def create_name_conflict_error(name: str) -> ValueError:
    """Return the error for an export whose `name` is in use."""
    return ValueError(f"{name!r} is already exported; to share a name, pass group=True to every export of it")


def encode_payload(kind: bytes, value: object, max_size: int, description: str) -> bytes:
    """Return `kind` followed by the encoded `value`, or raise a `BadMessage` that starts with `description`."""
    try:
        payload = kind + encode(value)
    except Exception as error:  # includes a recursive value, an oversized integer and a lone surrogate
        raise BadMessage(f"{description} cannot be encoded as MessagePack: {error}") from error
    if len(payload) > max_size:
        raise BadMessage(f"{description} is {len(payload)} bytes, which exceeds max_payload={max_size}")
    return payload


def decode_payload[T](decoder: Decoder[T], payload: bytes, description: str) -> T:
    """Return the value in `payload`, or raise a `BadMessage` that starts with `description`."""
    try:
        return decoder.decode(payload[1:])
    except Exception as error:  # a `__post_init__` can raise any exception
        raise BadMessage(f"{description} cannot be decoded as the declared type: {error}") from error


def encode_failure(error: BaseException, is_undelivered: bool) -> bytes:
    """Return the reply payload that reports `error`."""
    return FAILURE + encode(Failure.from_exception(error, is_undelivered))


def decode_failure(payload: bytes) -> ActorError:
    """Return the exception that a FAILURE payload reports."""
    return decode_payload(_FAILURE_DECODER, payload, "the error reply").to_exception()
