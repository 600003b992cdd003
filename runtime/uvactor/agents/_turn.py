"""The agent loop: request a reply, run its tool calls, and repeat until there is an answer.

`Agent` and `AgentEntity` both use `TurnRunner`, with different `Conversation` classes. The order of storage
operations guarantees that no tool call runs twice:

1. A reply is durable before any of its calls starts.
2. A call that is found without a result is never started again; the model is told that it was interrupted.
3. An approval is durable before the approved operation starts, so "not run" is never reported wrongly.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import msgspec
import pydantic

from uvactor import Scope
from uvactor.agents._content import Image, Prompt, encode_parts, validate_prompt
from uvactor.agents._conversation.history import (
    ANSWER_REMINDER,
    ANSWER_TOOL_NAME,
    Conversation,
    RedactionRecord,
)
from uvactor.agents._errors import IncompleteAnswer, ModelError, StepLimit, ToolError
from uvactor.agents._events import ContextCompacted, Event, StepDone, Text, ToolCall, ToolResult
from uvactor.agents._model.response import ModelReply, ParsedCall
from uvactor.agents._redaction import KEY_MASK, redact_json, redact_text, replace_surrogates
from uvactor.agents._request import StepRequest
from uvactor.agents._tools.approval import ActiveCall, active_call
from uvactor.agents._tools.results import format_result, truncate_result
from uvactor.agents._tools.schema import parse_model

if TYPE_CHECKING:
    from uvactor.agents._agent import AnyProfile

_STEP_LIMIT_RESULT = "Error: this call was not run, because the step limit was reached."
_NOT_STARTED_RESULT = "Error: this call was not run, because the turn ended before it started."

_logger = logging.getLogger("uvactor.agents")


class TurnRunner:
    """Runs one turn of a conversation.

    Events go to `Profile.on_event` and to `listener`. `scope` is the parent of the actors that tools spawn.
    """

    def __init__(
        self,
        profile: AnyProfile,
        conversation: Conversation,
        *,
        agent_name: str,
        turn_id: str,
        scope: Scope,
        listener: Callable[[Event], object] | None = None,
    ) -> None:
        self._profile = profile
        self._conversation = conversation
        self._agent_name = agent_name
        self._turn_id = turn_id
        self._scope = scope
        self._listeners = [each for each in (profile.on_event, listener) if each is not None]
        self._answer: str | pydantic.BaseModel | None = None

    def add_prompt(self, prompt: Prompt) -> None:
        """Add the turn's prompt to the conversation. Raises TypeError or ValueError if it is invalid."""
        validate_prompt(prompt)
        if isinstance(prompt, str):
            self._conversation.add_prompt(self._sanitize_text(prompt))
        else:
            parts = [self._sanitize_text(part) if isinstance(part, str) else part for part in prompt]
            self._conversation.add_prompt(encode_parts(parts))

    async def run_steps(self, completed_step_count: int = 0) -> str | pydantic.BaseModel:
        """Run the remaining steps and return the answer. The caller syncs the last records."""
        max_steps = self._profile.max_steps
        self._conversation.close_open_calls()
        for step_number in range(completed_step_count + 1, max_steps + 1):
            reply = await self._request_reply()
            if reply.calls:
                await self._run_calls(reply, is_last_step=step_number == max_steps)
            else:
                self._emit_event(StepDone(self._agent_name, reply.usage, self._turn_id))
                self._accept_text(reply)
            if self._answer is not None:
                return self._answer
        raise StepLimit(f"no answer within the step limit of {max_steps} (max_steps)")

    async def _request_reply(self) -> ModelReply:
        conversation = self._conversation
        await conversation.sync_records()
        on_text = self._emit_text if self._listeners else None
        try:
            reply = await StepRequest(
                self._profile, conversation, on_text, self._emit_summary
            ).request_reply()
        except ModelError:
            # A prompt that the server rejects would otherwise make every later request fail.
            conversation.remove_unanswered_prompt()
            raise
        conversation.add_record(reply.message)
        return reply

    def _accept_text(self, reply: ModelReply) -> None:
        """Use a reply without tool calls as the answer, or remind the model to give a typed answer."""
        if not reply.is_complete:
            message = (
                f"the answer is incomplete: the generation ended with finish_reason={reply.finish_reason!r}"
            )
            raise IncompleteAnswer(message, reply.text)
        if self._profile.answer is None:
            self._answer = reply.text
            return
        try:
            self._answer = parse_model(self._profile.answer, reply.text)
        except ToolError:
            self._conversation.add_record({"role": "user", "content": ANSWER_REMINDER})

    async def _run_calls(self, reply: ModelReply, is_last_step: bool) -> None:
        conversation = self._conversation
        try:
            await conversation.sync_records()
            self._emit_event(StepDone(self._agent_name, reply.usage, self._turn_id))
        except BaseException:
            conversation.close_open_calls(_NOT_STARTED_RESULT)
            raise
        try:
            async with asyncio.TaskGroup() as group:
                for call in reply.calls:
                    if is_last_step and not self._is_answer_call(call):
                        # No step remains in which the model could see the result.
                        conversation.add_result(call.id, _STEP_LIMIT_RESULT)
                    else:
                        group.create_task(self._run_call(call))
        except ExceptionGroup as errors:
            # From a listener or the storage: a tool's exceptions become results.
            raise errors.exceptions[0] from None
        conversation.close_open_calls()  # A call is still open only if its tool raised CancelledError.

    async def _run_call(self, call: ParsedCall) -> None:
        event = ToolCall(self._agent_name, call.id, call.name, call.arguments, self._turn_id)
        if self._listeners:  # Listeners get a redacted copy, so they can't change what the tool receives.
            event = msgspec.structs.replace(event, arguments=redact_json(call.arguments))
            self._emit_event(event)
        images: Sequence[Image] = ()
        try:
            text, images = format_result(await self._invoke_tool(call))
            has_failed = False
        except (Exception, SystemExit) as error:
            reason = str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"
            text, has_failed = f"Error: {reason}", True
            _logger.debug("agent %r: tool %r failed: %s", self._agent_name, call.name, redact_text(reason))
        if images and not self._conversation.has_capacity(sum(len(each.data) for each in images) * 4 // 3):
            text, images = f"[images omitted: they exceed the conversation's size limit]\n{text}", ()
        text = truncate_result(self._sanitize_text(text))
        self._conversation.add_result(call.id, encode_parts([text, *images]) if images else text)
        self._emit_event(ToolResult(self._agent_name, event, text, has_failed, self._turn_id))

    async def _invoke_tool(self, call: ParsedCall) -> object:
        profile = self._profile
        if call.error:
            raise ToolError(call.error)
        if profile.answer and self._is_answer_call(call):
            self._answer = parse_model(profile.answer, msgspec.json.encode(redact_json(call.arguments)))
            return "The answer was delivered."
        tool = profile._tools_by_name.get(call.name)
        if tool is None:
            raise ToolError(
                f"unknown tool {call.name}; the tools are: {', '.join(profile._tools_by_name) or 'none'}"
            )
        if self._conversation.history.has_masked_key and KEY_MASK.encode() in msgspec.json.encode(
            call.arguments
        ):
            # The tool would receive the mask instead of the key, and might write it to a file.
            raise ToolError(
                f"refused: the arguments contain {KEY_MASK}, which replaces an API key that you can't see. "
                "Leave that text out, or ask the user to make this change"
            )
        invoke = tool._bind_arguments(call.arguments)
        # The approver sees the unredacted arguments, which are those that the tool receives.
        request = ToolCall(self._agent_name, call.id, call.name, call.arguments, self._turn_id)
        state = ActiveCall(request, profile.approve, self._conversation, self._scope)
        active_call.set(state)
        try:
            if profile.approve is not None and tool.ask_first:
                await state.require_approval()
            return await invoke()
        finally:
            state.is_finished = True

    def _is_answer_call(self, call: ParsedCall) -> bool:
        return call.name == ANSWER_TOOL_NAME and self._profile.answer is not None

    def _sanitize_text(self, text: str) -> str:
        """Return `text` without keys and lone surrogates, and record the first masking of a key."""
        redacted = redact_text(text)
        if redacted != text and not self._conversation.history.has_masked_key:
            self._conversation.add_record(RedactionRecord())
        return replace_surrogates(redacted)

    def _emit_text(self, text: str) -> None:
        self._emit_event(Text(self._agent_name, text, self._turn_id))

    def _emit_summary(self, summary: str) -> None:
        self._emit_event(ContextCompacted(self._agent_name, summary, self._turn_id))

    def _emit_event(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)
