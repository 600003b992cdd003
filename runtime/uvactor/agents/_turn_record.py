"""`TurnRecord`: the companion entity that stores the outcome and the cancellation of one `AgentEntity` turn.

The entity runtime stores the result of an idempotent call only if that call returns. That excludes a turn that
failed after a tool call, and one that an alarm finished, so their outcomes are stored here.

A turn is one long call, and other calls to its entity wait for it. A cancellation is therefore sent to the
turn's record, to which the turn subscribes. It is also stored, for a turn that is queued or will be resumed.
"""

import asyncio
import hashlib
import logging
import time
from typing import override

import msgspec

from uvactor import ActorError
from uvactor.agents._events import TurnDone
from uvactor.durable import Entities, Entity

RECORD_LIFETIME = 24 * 3600.0

_EXPIRY_ALARM = "expire"
_RESUBSCRIBE_DELAY = 0.5

_logger = logging.getLogger("uvactor.agents")


class Outcome(msgspec.Struct):
    """The outcome of a turn with an idempotency key. `expires_at` is a Unix time."""

    event: TurnDone
    prompt_digest: str
    expires_at: float


class RecordState(msgspec.Struct):
    outcome: Outcome | None = None
    is_cancelled: bool = False


class TurnRecord(Entity[RecordState]):
    """The outcome and the cancellation of one turn, until they expire."""

    type_name = "uvactor.TurnRecord"

    async def write_outcome(self, outcome: Outcome) -> None:
        self.state.outcome = outcome
        self.set_alarm(_EXPIRY_ALARM, delay=max(0.0, outcome.expires_at - time.time()))

    async def request_cancellation(self) -> None:
        if self.state.outcome is None:
            self.state.is_cancelled = True
            self.set_alarm(_EXPIRY_ALARM, delay=RECORD_LIFETIME)
            self.publish_event("cancel")

    async def read_state(self) -> RecordState:
        return self.state

    @override
    async def on_alarm(self, name: str) -> None:
        self.delete_state()


def compute_digest(value: object) -> str:
    """Return the SHA-256 digest of `value` as JSON."""
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()


def compute_record_key(type_name: str, key: str, turn_id: str) -> str:
    """Return the key of a turn's record. It is a digest, because keys have a maximum length."""
    return compute_digest([type_name, key, turn_id])


async def wait_for_cancellation(entities: Entities, record_key: str) -> None:
    """Return once the turn's cancellation has been requested, in any process and at any earlier time."""
    while True:
        try:
            async with entities.subscribe_events(TurnRecord, record_key) as events:
                # The state is read after subscribing, so that no request can fall between the two.
                if not (await entities.get_proxy(TurnRecord, record_key).read_state()).is_cancelled:
                    await anext(events)
                return
        except (ActorError, TimeoutError) as error:  # The record's owner or the store has failed.
            _logger.debug("subscribing again to the cancellation of a turn: %s", error)
            await asyncio.sleep(_RESUBSCRIBE_DELAY)
