"""The exceptions of `uvactor.agents`.

AgentError
├── ModelError          a model request failed, or its response was invalid
├── StepLimit           no answer within `max_steps`
├── IncompleteAnswer    the generation ended before the answer was complete
├── TurnCancelled       `AgentEntity.cancel_turn` ended the turn
├── ConversationError   the stored conversation is corrupt, too new, locked or unwritable
└── ToolError           a tool call failed; sent to the model, not raised to the agent's caller
"""


class AgentError(Exception):
    """Base class of every exception in `uvactor.agents`."""


class ModelError(AgentError):
    """A model request failed after all its retries.

    `status` is the HTTP status that the server reported, or None. `is_context_overflow` is True if the
    request exceeded the model's context window.
    """

    def __init__(self, message: str, status: int | None = None, is_context_overflow: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.is_context_overflow = is_context_overflow


class StepLimit(AgentError):
    """The model gave no answer within `max_steps` requests. The conversation remains valid."""


class IncompleteAnswer(AgentError):
    """The generation ended before the answer was complete. `text` is the part that was received."""

    def __init__(self, message: str, text: str = "") -> None:
        super().__init__(message)
        self.text = text


class TurnCancelled(AgentError):
    """`AgentEntity.cancel_turn` ended the turn. Its completed steps remain in the conversation."""


class ConversationError(AgentError):
    """A stored conversation can't be opened or appended to."""


class ToolError(AgentError):
    """A tool call failed. The model receives the message without the exception's class name."""
