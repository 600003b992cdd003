"""`stream_turn`: the events of one turn as an async iterator, and the cancellation of that turn.

The prompt is sent with an ordinary `ask`, as an instance of a `str` or `list` subclass that references a
`TurnChannel`. Pools, their `key` functions and forwarding actors therefore handle it like any other prompt.
"""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, Self, cast

from uvactor import Ref
from uvactor.agents._content import Image, Prompt, validate_prompt
from uvactor.agents._events import Event


def create_turn_id() -> str:
    """Return a new random turn id."""
    return secrets.token_hex(8)


class TurnCanceller:
    """Cancels a turn without cancelling the Task that runs it."""

    def __init__(self) -> None:
        self.is_cancelled = False
        self._cancel_scopes: set[asyncio.TaskGroup] = set()

    async def run_cancellable[Result](self, function: Callable[[], Awaitable[Result]]) -> Result | None:
        """Await `function()` in the agent's own Task. Returns None if the turn is cancelled."""
        error: Exception | None = None
        # The group has no tasks. It serves as a cancel scope, which does not absorb a concurrent kill.
        async with asyncio.TaskGroup() as scope:
            self._cancel_scopes.add(scope)
            try:
                return await function()
            except Exception as raised:  # Raised below, so that it is not wrapped in an ExceptionGroup.
                error = raised
            finally:
                self._cancel_scopes.discard(scope)
        if error is not None:
            raise error
        return None

    def cancel_turn(self) -> bool:
        """Cancel the turn. Returns True if an agent is running it."""
        self.is_cancelled = True
        for scope in self._cancel_scopes:
            scope.cancel()
        return bool(self._cancel_scopes)


class TurnChannel(TurnCanceller):
    """Carries events from the agent to the consumer, and cancellation in the other direction."""

    def __init__(self) -> None:
        super().__init__()
        self.turn_id = create_turn_id()
        self.events: deque[Event] = deque()
        self.event_waiter: asyncio.Future[None] | None = None

    def add_event(self, event: Event) -> None:
        """Buffer `event` and wake the consumer. The agent never waits for a slow consumer."""
        self.events.append(event)
        if self.event_waiter is not None and not self.event_waiter.done():
            self.event_waiter.set_result(None)


class StreamedText(str):
    """A text prompt that was sent by `stream_turn`."""

    channel: TurnChannel


class StreamedParts(list[str | Image]):
    """A prompt of several parts that was sent by `stream_turn`."""

    channel: TurnChannel


class Turn[Answer = str]:
    """An async iterator over the events of one turn. It raises the turn's exception after the last event."""

    def __init__(self, channel: TurnChannel, ask_task: asyncio.Task[Answer]) -> None:
        self.id: str = channel.turn_id
        self._channel = channel
        self._ask_task = ask_task

    @property
    def answer(self) -> Answer:
        """The turn's answer. Raises the turn's exception, or RuntimeError if it is running or was cancelled."""
        if self._channel.is_cancelled or self._ask_task.cancelled():
            raise RuntimeError(f"turn {self.id} has no answer: it was cancelled before it completed")
        if not self._ask_task.done():
            raise RuntimeError(f"turn {self.id} has no answer yet: iterate over all of its events first")
        return self._ask_task.result()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        channel = self._channel
        while not channel.events:
            if self._ask_task.done():
                if not channel.is_cancelled:
                    self._ask_task.result()
                raise StopAsyncIteration
            if channel.event_waiter is None or channel.event_waiter.done():
                channel.event_waiter = asyncio.get_running_loop().create_future()
            awaited = [channel.event_waiter, cast(asyncio.Future[None], self._ask_task)]
            await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
        return channel.events.popleft()


@asynccontextmanager
async def stream_turn[Answer](agent: Ref[Any, Answer], prompt: Prompt) -> AsyncIterator[Turn[Answer]]:
    """Send `prompt` to a local agent or pool of agents, and yield the `Turn`.

    Leaving the block before the turn completes cancels its model request and its tool calls, and waits until
    they have been cancelled. A prompt that is still queued is withdrawn.
    """
    validate_prompt(prompt)
    message = StreamedText(prompt) if isinstance(prompt, str) else StreamedParts(prompt)
    channel = message.channel = TurnChannel()
    ask_task = asyncio.create_task(agent.ask(message), eager_start=True)
    # Retrieves the exception, which asyncio would log if the consumer left without reading it.
    ask_task.add_done_callback(lambda task: task.cancelled() or task.exception())
    try:
        yield Turn(channel, ask_task)
    finally:
        if not ask_task.done():
            if not channel.cancel_turn():
                ask_task.cancel()
            await asyncio.wait([ask_task])
