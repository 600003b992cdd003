"""`AgentEntity`: the agent loop on a durable entity, with the conversation in the entity's state.

An entity's state is limited to 8 MiB, and a conversation keeps every message. The state therefore contains only
the records since the context was last replaced. Older records move to numbered `ConversationPage` entities.

A turn is one call that commits repeatedly with `save_state`. Its first commit sets `active_turn` and an alarm,
and its last commit clears both. If the process dies in between, the alarm or the next prompt resumes the turn.

The last commit of a turn with an idempotency key also stores its outcome, which the next prompt moves to a
`TurnRecord` entity.
"""

import asyncio
import logging
import time
from functools import cached_property
from typing import Any, ClassVar, override

import msgspec

from uvactor import get_current_system
from uvactor.agents._agent import AnyProfile, Profile
from uvactor.agents._content import Image
from uvactor.agents._conversation.history import FORMAT_VERSION, Conversation, History
from uvactor.agents._errors import AgentError, ConversationError, TurnCancelled
from uvactor.agents._events import Event, JsonObject, StepDone, TurnDone
from uvactor.agents._redaction import redact_text, replace_surrogates
from uvactor.agents._streaming import TurnCanceller, create_turn_id
from uvactor.agents._turn import TurnRunner
from uvactor.agents._turn_record import (
    RECORD_LIFETIME,
    Outcome,
    TurnRecord,
    compute_digest,
    compute_record_key,
    wait_for_cancellation,
)
from uvactor.durable import Entities, Entity

_RESUME_ALARM = "uvactor.agents.resume"
_RESUME_DELAY = 1.0
_MAX_CONTEXT_SIZE = 4 * 2**20
_MAX_RECORDS_SIZE = 7 * 2**20
# Records up to this size are always accepted, so that open tool calls can be closed in a full conversation.
_SMALL_RECORD_SIZE = 512
# A commit encodes the whole state, so the interval between commits of streamed text grows with its size.
_MIN_COMMIT_INTERVAL = 0.02
_COMMITTED_BYTES_PER_SECOND = 10 * 2**20

_logger = logging.getLogger("uvactor.agents")


class _PageState(msgspec.Struct):
    records: list[JsonObject] = []


class ConversationPage(Entity[_PageState]):
    """A sequence of records that are no longer part of an `AgentEntity`'s context."""

    type_name = "uvactor.ConversationPage"

    async def write_records(self, records: list[JsonObject]) -> None:
        self.state.records = records

    async def read_records(self) -> list[JsonObject]:
        return self.state.records

    async def delete_records(self) -> None:
        self.delete_state()


class _ActiveTurn(msgspec.Struct):
    id: str
    prompt_digest: str | None = None  # Set if `id` is an idempotency key.


class _ConversationState(msgspec.Struct):
    format_version: int = FORMAT_VERSION
    page_count: int = 0
    records: list[JsonObject] = []
    active_turn: _ActiveTurn | None = None
    last_outcome: Outcome | None = None


class _EntityConversation(Conversation):
    """The conversation in an entity's state, for one turn. A rollback may replace the state between turns."""

    max_context_size = _MAX_CONTEXT_SIZE

    def __init__(self, entity: AgentEntity, previous: Conversation | None) -> None:
        super().__init__()
        if previous is not None:
            self.last_request_usage = previous.last_request_usage
            self.first_unread_lines = previous.first_unread_lines
        self.has_completed_step = False
        self._entity = entity
        self._state = entity.state
        self._has_changes = asyncio.Event()
        self._commit_lock = asyncio.Lock()
        self._context_record_index = 0
        self._size = self._last_record_size = 0
        for record in self._state.records:
            line = msgspec.json.encode(record)
            self.history.apply_record(line)
            self._size += len(line)
            self._last_record_size = len(line)
        # A resumed turn removes its unanswered prompt as the original turn would have.
        self._is_prompt_last_record = (
            self._state.active_turn is not None
            and self.history.prompt_index == len(self.history.context) - 1
            and self._state.records[-1]["role"] == "user"
        )

    @override
    def has_capacity(self, size: int) -> bool:
        return self._size + size <= _MAX_RECORDS_SIZE

    @override
    def _store_record(self, line: bytes) -> None:
        record = msgspec.json.decode(line)
        if record["role"] == "context":
            self._context_record_index, self._size = len(self._state.records), 0
        elif len(line) > _SMALL_RECORD_SIZE and not self.has_capacity(len(line)):
            raise ConversationError(
                f"a message of {len(line)} bytes would make the context of {self._entity.key!r} exceed the "
                f"limit of {_MAX_RECORDS_SIZE // 2**20} MiB"
            )
        self._state.records.append(record)
        if record["role"] == "context" and self.history.has_masked_key:  # The original moves to a page.
            self._state.records.append({"role": "redaction"})
        self._size += len(line)
        self._last_record_size = len(line)
        self._has_changes.set()

    @override
    def _remove_last_record(self) -> None:
        self._state.records.pop()
        self._size -= self._last_record_size

    @override
    async def sync_records(self) -> None:
        async with self._commit_lock:
            state = self._state
            while record_count := self._context_record_index:
                # The page is written first. After a crash at this point, it is overwritten later.
                await self._entity._get_page(state.page_count).write_records(state.records[:record_count])
                del state.records[:record_count]
                self._context_record_index -= record_count
                state.page_count += 1
            self._has_changes.clear()
            await self._entity.save_state()

    def publish_event(self, event: Event) -> None:
        """Publish `event` with the next commit."""
        self._entity.publish_event(event)
        self.has_completed_step |= isinstance(event, StepDone)
        self._has_changes.set()

    async def commit_continuously(self) -> None:
        """Commit whenever there are new records or events, since subscribers receive events only then."""
        while True:
            await self._has_changes.wait()
            await self.sync_records()
            await asyncio.sleep(max(_MIN_COMMIT_INTERVAL, self._size / _COMMITTED_BYTES_PER_SECOND))


class AgentEntity(Entity[_ConversationState]):
    """A durable agent with one conversation for each key. A subclass defines `create_profile`.

    A turn continues if its caller leaves, and resumes if its process dies. No tool call runs twice. The turn's
    events are published to the entity's subscribers, followed by a `TurnDone`.
    """

    call_timeout: ClassVar[float | None] = 3600.0
    companion_types: ClassVar[tuple[type[Entity[Any]], ...]] = (ConversationPage, TurnRecord)

    _conversation: _EntityConversation | None = None

    def create_profile(self) -> AnyProfile:
        """Return the agent's profile. It is called once for each activation, before the first turn."""
        raise NotImplementedError(f"{type(self).__name__} must define create_profile()")

    async def send_prompt(self, prompt: str | list[str | Image]) -> str:
        """Run a turn and return its answer. A typed answer is returned as JSON.

        Raises the same exceptions as an ask of an `Agent`, and `TurnCancelled`.
        """
        await self._resume_turn()
        if (last_outcome := self.state.last_outcome) is not None:
            await self._get_turn_record(last_outcome.event.turn_id).write_outcome(last_outcome)
            self.state.last_outcome = None
        if self.idempotency_key is None:
            turn = _ActiveTurn(create_turn_id())
        else:
            turn = _ActiveTurn(self.idempotency_key, compute_digest(prompt))
            if (answer := await self._replay_outcome(turn)) is not None:
                return answer
        runner, conversation = self._create_runner(turn)
        runner.add_prompt(prompt)
        return await self._run_turn(turn, runner, conversation, completed_step_count=0)

    @classmethod
    async def cancel_turn(cls, entities: Entities, key: str, turn_id: str) -> None:
        """Cancel the turn `turn_id` of the conversation `key`, in whichever process it runs or resumes.

        It returns once the request is stored, and has no effect on a turn that has ended. It is called on the
        class, because a call through a proxy would wait for the turn.
        """
        record = entities.get_proxy(TurnRecord, compute_record_key(cls.type_name, key, turn_id))
        await record.request_cancellation()

    async def read_messages(self, offset: int = 0, limit: int | None = None) -> list[JsonObject]:
        """Return up to `limit` stored messages from index `offset`, which counts from the end if negative."""
        if limit is not None and limit < 0:
            raise ValueError(f"limit must not be negative; got {limit}")
        self._validate_format()
        history = History(keep_transcript=True)
        pages = [await self._get_page(index).read_records() for index in range(self.state.page_count)]
        for record in [*records for records in [*pages, self.state.records]]:
            history.apply_record(msgspec.json.encode(record))
        return history.decode_transcript()[offset:][:limit]

    async def delete_conversation(self) -> None:
        """Delete all stored messages, and discard an interrupted turn."""
        # One more than `page_count`: a crash may have left a page that is not yet counted.
        for index in range(self.state.page_count + 1):
            await self._get_page(index).delete_records()
        self._conversation = None
        self.delete_state()

    @override
    async def on_alarm(self, name: str) -> None:
        """Resume an interrupted turn. A subclass that overrides this passes other alarms to it."""
        if name == _RESUME_ALARM:
            await self._resume_turn()
        else:
            await super().on_alarm(name)

    @cached_property
    def _profile(self) -> AnyProfile:
        if not isinstance(profile := self.create_profile(), Profile):
            raise TypeError(f"create_profile() must return a Profile, not {type(profile).__name__}")
        return profile

    def _get_page(self, index: int) -> ConversationPage:
        digest = compute_digest([self.type_name, self.key])
        return self.entities.get_proxy(ConversationPage, f"{digest}/{index}")  # Keys have a maximum length.

    def _get_turn_record(self, turn_id: str) -> TurnRecord:
        return self.entities.get_proxy(TurnRecord, compute_record_key(self.type_name, self.key, turn_id))

    async def _replay_outcome(self, turn: _ActiveTurn) -> str | None:
        """Return the answer or raise the error of an earlier turn with the same id, if there was one."""
        record = await self._get_turn_record(turn.id).read_state()
        outcome = record.outcome if record.outcome and record.outcome.expires_at > time.time() else None
        if outcome is not None and outcome.prompt_digest != turn.prompt_digest:
            raise ValueError(
                f"idempotency_key={turn.id!r} was already used on {self.type_name} {self.key!r} "
                "with a different prompt"
            )
        if outcome is not None and outcome.event.answer is not None:
            return outcome.event.answer
        if record.is_cancelled:
            raise self._create_cancellation_error(turn)
        if outcome is not None:
            raise AgentError(outcome.event.error)
        return None

    def _create_cancellation_error(self, turn: _ActiveTurn) -> TurnCancelled:
        return TurnCancelled(f"turn {turn.id} of {self.type_name} {self.key!r} was cancelled")

    def _validate_format(self) -> None:
        if (version := self.state.format_version) != FORMAT_VERSION:
            raise ConversationError(
                f"conversation {self.key!r} has format version {version}, and this uvactor reads version "
                f"{FORMAT_VERSION}; upgrade uvactor"
            )

    def _create_runner(self, turn: _ActiveTurn) -> tuple[TurnRunner, _EntityConversation]:
        self._validate_format()
        conversation = self._conversation = _EntityConversation(self, self._conversation)
        runner = TurnRunner(
            self._profile,
            conversation,
            agent_name=self.key,
            turn_id=turn.id,
            scope=get_current_system(),
            listener=conversation.publish_event,
        )
        return runner, conversation

    async def _resume_turn(self) -> None:
        """Finish the interrupted turn, if there is one. Only subscribers receive its outcome."""
        if (turn := self.state.active_turn) is None:
            return
        runner, conversation = self._create_runner(turn)
        history = conversation.history
        messages = map(msgspec.json.decode, history.context[history.prompt_index :])
        step_count = sum(message["role"] == "assistant" for message in messages)
        try:
            await self._run_turn(turn, runner, conversation, step_count)
        except AgentError as error:
            _logger.warning("resumed turn %s of %s %r failed: %s", turn.id, self.type_name, self.key, error)

    async def _run_turn(
        self,
        turn: _ActiveTurn,
        runner: TurnRunner,
        conversation: _EntityConversation,
        completed_step_count: int,
    ) -> str:
        self.state.active_turn = turn
        conversation.has_completed_step = completed_step_count > 0
        self.set_alarm(_RESUME_ALARM, delay=_RESUME_DELAY)
        canceller = TurnCanceller()

        async def forward_cancellation() -> None:
            await wait_for_cancellation(self.entities, compute_record_key(self.type_name, self.key, turn.id))
            canceller.cancel_turn()

        # Not `create_task`: an eager task factory could cancel the turn before it has started.
        tasks = [asyncio.Task(conversation.commit_continuously()), asyncio.Task(forward_cancellation())]
        try:
            try:
                result = await canceller.run_cancellable(lambda: runner.run_steps(completed_step_count))
                if result is None:
                    conversation.close_cancelled_turn()
                    raise self._create_cancellation_error(turn)
            except Exception as error:
                message = replace_surrogates(redact_text(f"{type(error).__name__}: {error}"))
                await self._finish_turn(turn, conversation, TurnDone(self.key, None, message, turn.id))
                raise
            # Nothing is awaited since the last reply was added, so one commit stores it and ends the turn.
            answer = result if isinstance(result, str) else result.model_dump_json()
            await self._finish_turn(turn, conversation, TurnDone(self.key, answer, None, turn.id))
            return answer
        finally:
            for task in tasks:
                task.cancel()
            # A failed commit is not raised here, because it also fails the turn's own next commit.
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _finish_turn(
        self, turn: _ActiveTurn, conversation: _EntityConversation, outcome: TurnDone
    ) -> None:
        state = self.state
        state.active_turn = None
        # A turn that failed in its first model request had no effect, so a retry may run it again.
        if turn.prompt_digest is not None and conversation.has_completed_step:
            state.last_outcome = Outcome(outcome, turn.prompt_digest, time.time() + RECORD_LIFETIME)
        self.cancel_alarm(_RESUME_ALARM)
        self.publish_event(outcome)
        await conversation.sync_records()
