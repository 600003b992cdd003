"""`Profile`, the configuration of an agent, and `Agent`, the actor."""

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, cast

import msgspec
import pydantic

from uvactor import Actor
from uvactor.agents._content import Prompt
from uvactor.agents._conversation.file import FileConversation
from uvactor.agents._conversation.history import ANSWER_TOOL_NAME, Conversation
from uvactor.agents._events import Event
from uvactor.agents._model.client import Model
from uvactor.agents._redaction import redact_text, replace_surrogates
from uvactor.agents._streaming import StreamedParts, StreamedText, create_turn_id
from uvactor.agents._tools.approval import Approver, active_call
from uvactor.agents._tools.schema import encode_definition, generate_schema
from uvactor.agents._tools.tool import Tool
from uvactor.agents._turn import TurnRunner


@dataclass(frozen=True)
class Profile[Answer: str | pydantic.BaseModel = str]:
    """The configuration of an agent. Any number of agents can share one.

    `max_steps` limits the model requests of one turn. If `answer` is a pydantic model, the agent replies with
    an instance of it. `approve` is called before each tool call; without it, tools run unless they call
    `require_approval`. `on_event` receives each event. Both callbacks run on the event loop. The context is
    compacted before a request would exceed `max_context_tokens`.
    """

    model: Model
    instructions: str = ""
    tools: Sequence[Tool | Callable[..., object]] = ()
    _: KW_ONLY
    max_steps: int = 20
    max_context_tokens: int | None = None
    answer: type[Answer] | None = None
    approve: Approver | None = None
    on_event: Callable[[Event], object] | None = None

    _tools_by_name: dict[str, Tool] = field(init=False, repr=False, compare=False, default_factory=dict)
    _definitions: list[msgspec.Raw] = field(init=False, repr=False, compare=False, default_factory=list)
    _system_messages: list[msgspec.Raw] = field(init=False, repr=False, compare=False, default_factory=list)

    def __post_init__(self) -> None:
        if not isinstance(self.model, Model):
            raise TypeError(f"model must be a Model, not {type(self.model).__name__}")
        for name, limit in {
            "max_steps": self.max_steps,
            "max_context_tokens": self.max_context_tokens,
        }.items():
            if limit is not None and limit < 1:
                raise ValueError(f"{name} must be at least 1, not {limit}")
        if self.approve is not None and not callable(self.approve):
            raise TypeError(f"approve must be a function or None, not {self.approve!r}")
        if inspect.iscoroutinefunction(self.on_event):
            raise TypeError(
                "on_event must be a synchronous function; use stream_turn to await between events"
            )
        for each in self.tools:
            tool = each if isinstance(each, Tool) else Tool(each)
            if tool.name in self._tools_by_name or (self.answer and tool.name == ANSWER_TOOL_NAME):
                raise ValueError(
                    f"two tools are named {tool.name}; rename one with Tool(name=) or open_mcp_tools(prefix=)"
                )
            self._tools_by_name[tool.name] = tool
            self._definitions.append(tool._definition)
        if self.answer:
            if not issubclass(self.answer, pydantic.BaseModel):
                raise TypeError(f"answer must be a pydantic model, or None for text, not {self.answer!r}")
            # A typed answer is a tool call. Unlike `response_format`, that works wherever tools do.
            description = "Give your answer, and end your turn."
            self._definitions.append(
                encode_definition(ANSWER_TOOL_NAME, description, generate_schema(self.answer))
            )
        if self.instructions:
            message = {"role": "system", "content": replace_surrogates(redact_text(self.instructions))}
            self._system_messages.append(msgspec.Raw(msgspec.json.encode(message)))

    def as_tool(self, name: str, description: str) -> Tool:
        """Return a tool that delegates each call to a new agent with this profile, a child of the caller."""

        async def delegate_task(task: str) -> object:
            child = active_call.get().scope.spawn(Agent, self, on_failure="stop")
            try:
                return await child.ask(task)
            finally:
                await child.kill()

        return Tool(delegate_task, name=name, description=description)


type AnyProfile = Profile[Any]


class Agent[Answer: str | pydantic.BaseModel = str](Actor[Prompt, Answer]):
    """An actor that answers each prompt with a model and its tools, in one conversation.

    If `conversation` is a path, the conversation is stored in that file and continues from its contents. An
    ask can raise `ModelError`, `StepLimit`, `IncompleteAnswer` or `ConversationError`, and the agent remains
    usable after each.
    """

    def __init__(self, profile: Profile[Answer], conversation: str | os.PathLike[str] | None = None) -> None:
        if not isinstance(profile, Profile):
            raise TypeError(f"profile must be a Profile, not {type(profile).__name__}")
        self.profile = profile
        self._path = conversation

    def on_start(self) -> None:
        self._conversation = Conversation() if self._path is None else FileConversation(Path(self._path))

    def on_stop(self) -> None:
        self._conversation.close()

    async def receive(self, message: Prompt) -> Answer:
        if not isinstance(message, StreamedText | StreamedParts):
            return await self._run_turn(message, create_turn_id(), listener=None)
        channel, answer = message.channel, None
        if not channel.is_cancelled:
            prompt = str(message) if isinstance(message, str) else message
            answer = await channel.run_cancellable(
                lambda: self._run_turn(prompt, channel.turn_id, channel.add_event)
            )
            if answer is None:
                self._conversation.close_cancelled_turn()
        return cast(Answer, answer)  # The reply to a cancelled turn is never read.

    async def _run_turn(
        self, prompt: Prompt, turn_id: str, listener: Callable[[Event], object] | None
    ) -> Answer:
        runner = TurnRunner(
            self.profile,
            self._conversation,
            agent_name=self.context.ref.name,
            turn_id=turn_id,
            scope=self.context,
            listener=listener,
        )
        runner.add_prompt(prompt)
        answer = await runner.run_steps()
        await self._conversation.sync_records()
        return cast(Answer, answer)
