"""Approval of tool calls. Every outcome except an explicit `True` denies the call."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from dataclasses import dataclass, field

from uvactor import Scope
from uvactor.agents._conversation.history import ApprovalRecord, Conversation
from uvactor.agents._errors import ToolError
from uvactor.agents._events import ToolCall

type Approver = Callable[[ToolCall], bool | str | Awaitable[bool | str]]


@dataclass(slots=True)
class ActiveCall:
    """The state of the tool call that the current Task or thread is running."""

    call: ToolCall
    approver: Approver | None
    conversation: Conversation
    scope: Scope
    is_finished: bool = False
    _is_approved: bool = False
    _denial_reason: str | None = None
    _lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def require_approval(self) -> None:
        """Raise `ToolError` unless the approver allows the call. The approver is called at most once."""
        async with self._lock:
            if self.is_finished:  # A Task or actor that the tool started has inherited this object.
                raise ToolError("refused: approval was requested after the tool call had finished")
            if not self._is_approved and self._denial_reason is None:
                await self._request_decision()
        if not self._is_approved:
            raise ToolError(f"refused: {self._denial_reason}")

    async def _request_decision(self) -> None:
        if self.approver is None:
            self._denial_reason = "this call requires approval, and the agent has no approve callback"
            return
        self._denial_reason = "the approve callback failed"
        self.conversation.add_record(ApprovalRecord(self.call.id, is_pending=True))
        decision = self.approver(self.call)
        if inspect.isawaitable(decision):
            decision = await decision
        if decision is True:
            self.conversation.add_record(ApprovalRecord(self.call.id, is_pending=False))
            await self.conversation.sync_records()
        self._is_approved = decision is True
        self._denial_reason = (isinstance(decision, str) and decision) or "the user did not allow this call"


active_call: ContextVar[ActiveCall] = ContextVar("active_call")


def require_approval() -> Coroutine[object, None, None]:
    """Wait for the agent's `approve` callback to allow the current tool call. Await it in an `async def` tool.

    Raises `ToolError` if the call is denied or the profile has no callback. Outside a tool call, the caller is
    the program itself, and no approval is needed.
    """
    state = active_call.get(None)
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        # A `def` tool can't await the coroutine, and would continue without approval.
        if state is not None:
            raise TypeError(
                f"tool {state.call.name} must be an async def to await require_approval()"
            ) from None
    return _await_approval(state)


async def _await_approval(state: ActiveCall | None) -> None:
    if state is not None:
        await state.require_approval()
