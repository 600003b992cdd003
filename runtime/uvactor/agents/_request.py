"""The model request of one step, including recovery from a context that the server does not accept.

Recovery builds a candidate context, either by compaction or by a repair, and repeats the request with it. The
candidate replaces the conversation's context only if that request succeeds. A failed summary, an oversized
prompt or an unrelated error therefore leaves the conversation unchanged.
"""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import msgspec

from uvactor.agents._conversation.compaction import MIN_SIZE_LIMIT, Compactor
from uvactor.agents._conversation.context import (
    Context,
    estimate_size,
    find_extra_fields,
    find_last_reply,
    generate_repairs,
    remove_fields,
    remove_images,
)
from uvactor.agents._conversation.history import Conversation
from uvactor.agents._errors import ModelError
from uvactor.agents._events import JsonObject
from uvactor.agents._model.response import ModelReply

if TYPE_CHECKING:
    from uvactor.agents._agent import AnyProfile

# Bytes for each token: typical of English prose, and a conservative value that also covers code and JSON.
_TYPICAL_BYTES_PER_TOKEN = 4
_MIN_BYTES_PER_TOKEN = 3
_REJECTION_STATUSES = (400, 415, 422)

_logger = logging.getLogger("uvactor.agents")


class StepRequest:
    """Obtains the model's next reply in a conversation.

    `on_text` receives the reply's text in chunks. If the context is compacted, `on_compacted` receives the
    summary before the first chunk.
    """

    def __init__(
        self,
        profile: AnyProfile,
        conversation: Conversation,
        on_text: Callable[[str], object] | None,
        on_compacted: Callable[[str], object],
    ) -> None:
        self._profile = profile
        self._conversation = conversation
        self._on_text = on_text
        self._on_compacted = on_compacted
        self._compactor = Compactor(profile.model)
        self._candidate: Context | None = None
        self._is_compaction_unreported = False
        self._has_emitted_text = False

    async def request_reply(self) -> ModelReply:
        """Return the reply, which is not yet added to the conversation. Raises `ModelError`."""
        await self._enforce_storage_limit()
        await self._enforce_token_limit()
        while True:
            try:
                reply = await self._send_context(self._candidate)
                break
            except ModelError as error:
                if self._has_emitted_text:
                    raise
                if not error.is_context_overflow:
                    reply = await self._attempt_repairs(error)
                    break
                # The size of the context window is unknown, so each iteration reduces the context further.
                if not await self._compact_context(self._get_context().get_reducible_size()):
                    raise

        conversation = self._conversation
        if self._candidate is not None:
            conversation.add_record(self._candidate.create_record())
            # The contents of the files that the model has read may no longer be in the context.
            conversation.first_unread_lines = dict.fromkeys(conversation.first_unread_lines, 1)
            self._report_compaction()
        if self._profile.max_context_tokens and reply.usage.input_tokens:
            conversation.last_request_usage = self._estimate_request_size(), reply.usage.input_tokens
        return reply

    def _get_context(self) -> Context:
        return self._candidate or Context.from_history(self._conversation.history)

    def _get_messages(self, context: Context | None) -> Sequence[JsonObject | msgspec.Raw]:
        messages = context.get_messages() if context else self._conversation.history.context
        return [*self._profile._system_messages, *messages]

    async def _send_context(self, context: Context | None) -> ModelReply:
        """Request a reply to `context`, or to the conversation's own context if that is None."""
        on_text = self._emit_text if self._on_text else None
        return await self._profile.model.complete(
            self._get_messages(context), self._profile._definitions, on_text
        )

    def _emit_text(self, text: str) -> None:
        assert self._on_text is not None
        self._report_compaction()
        self._has_emitted_text = True
        self._on_text(text)

    def _report_compaction(self) -> None:
        if self._is_compaction_unreported:
            self._is_compaction_unreported = False
            self._on_compacted(self._compactor.summary)

    async def _compact_context(self, size_limit: int) -> bool:
        """Compact the candidate to `size_limit`. Returns False if that can't reduce it by at least a tenth."""
        context = self._get_context()
        if (size := context.get_reducible_size()) < MIN_SIZE_LIMIT:
            return False
        compacted = await self._compactor.compact_context(context, max(size_limit, MIN_SIZE_LIMIT))
        if compacted.get_reducible_size() > size * 0.9:
            return False
        self._candidate, self._is_compaction_unreported = compacted, True
        return True

    def _estimate_request_size(self) -> int:
        return estimate_size(self._get_messages(self._candidate)) + estimate_size(self._profile._definitions)

    async def _enforce_token_limit(self) -> None:
        """Compact the context if the request would exceed `Profile.max_context_tokens`."""
        if (token_limit := self._profile.max_context_tokens) is None:
            return
        size = self._estimate_request_size()
        last_size, last_tokens = self._conversation.last_request_usage
        # The lower bound applies to servers that silently truncate a request and count only the remainder.
        tokens = max(
            last_tokens + (size - last_size) // _MIN_BYTES_PER_TOKEN, size // _TYPICAL_BYTES_PER_TOKEN
        )
        if tokens <= token_limit:
            return
        fixed_size = size - self._get_context().get_reducible_size()
        if (fixed_tokens := fixed_size // _TYPICAL_BYTES_PER_TOKEN) > token_limit:
            raise ModelError(
                f"the prompt, instructions and tool definitions have about {fixed_tokens} tokens, which "
                f"exceeds max_context_tokens={token_limit}",
                is_context_overflow=True,
            )
        await self._compact_context(size * token_limit // tokens - fixed_size)

    async def _enforce_storage_limit(self) -> None:
        """Reduce a context that exceeds the storage's limit: omit older images, then compact it."""
        size_limit = self._conversation.max_context_size
        if size_limit is None or sum(map(len, self._conversation.history.context)) <= size_limit:
            return
        context = self._get_context()
        reduced = context.map_messages(lambda each: remove_images(each, "the context reached its size limit"))
        last_step_start = find_last_reply(context.steps)
        reduced.steps[last_step_start:] = context.steps[last_step_start:]
        if reduced != context:
            self._candidate, self._is_compaction_unreported = reduced, True
        if reduced.get_reducible_size() > size_limit // 2:
            await self._compact_context(size_limit // 2)

    async def _attempt_repairs(self, error: ModelError) -> ModelReply:
        """Repeat a rejected request with each applicable repair. Raises `error` if none is accepted."""
        if not _is_rejection(error):
            raise error
        context = self._get_context()
        rejected_fields = find_extra_fields(context.get_messages()) & set(re.findall(r"\w+", str(error)))
        for description, candidate in generate_repairs(context, rejected_fields):
            try:
                reply = await self._send_context(candidate)
            except ModelError as repair_error:
                if self._has_emitted_text or not _is_rejection(repair_error):
                    raise
                continue
            _logger.warning("%s; continuing the conversation %s", error, description)
            self._candidate = candidate
            rejected_fields -= find_extra_fields(candidate.get_messages())
            self._profile.model._rejected_fields |= rejected_fields
            return replace(reply, message=remove_fields(reply.message, rejected_fields))
        raise error


def _is_rejection(error: ModelError) -> bool:
    """Return True if the content of the request may have caused `error`."""
    # For an image that the model does not support, some servers return 404 or 500.
    return error.status in _REJECTION_STATUSES or (
        error.status in (404, 500) and "image" in str(error).lower()
    )
