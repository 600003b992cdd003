"""Tool-calling LLM agents as actors, for any OpenAI-compatible Chat Completions server."""

from uvactor.extras import require

require("agents", "aiohttp", "pydantic", "dotenv", "jsonschema")

# ruff: noqa: E402
from uvactor.agents._agent import Agent, Profile
from uvactor.agents._content import Image, Prompt
from uvactor.agents._conversation.file import read_conversation
from uvactor.agents._errors import (
    AgentError,
    ConversationError,
    IncompleteAnswer,
    ModelError,
    StepLimit,
    ToolError,
    TurnCancelled,
)
from uvactor.agents._events import (
    ContextCompacted,
    Event,
    StepDone,
    Text,
    ToolCall,
    ToolResult,
    TurnDone,
    Usage,
)
from uvactor.agents._model.client import Model
from uvactor.agents._streaming import Turn, stream_turn
from uvactor.agents._tools.approval import Approver, require_approval
from uvactor.agents._tools.calculator import calculator
from uvactor.agents._tools.mcp import open_mcp_tools
from uvactor.agents._tools.tool import Tool
from uvactor.agents._tools.web_search import SearchEngine, web_search
from uvactor.agents._tools.workspace import (
    Workspace,
    edit_file,
    execute_command,
    list_files,
    read_file,
    write_file,
)
lazy from uvactor.agents._entity import AgentEntity

__all__ = [
    "Agent",
    "AgentEntity",
    "AgentError",
    "Approver",
    "ContextCompacted",
    "ConversationError",
    "Event",
    "Image",
    "IncompleteAnswer",
    "Model",
    "ModelError",
    "Profile",
    "Prompt",
    "SearchEngine",
    "StepDone",
    "StepLimit",
    "Text",
    "Tool",
    "ToolCall",
    "ToolError",
    "ToolResult",
    "Turn",
    "TurnCancelled",
    "TurnDone",
    "Usage",
    "Workspace",
    "calculator",
    "edit_file",
    "execute_command",
    "list_files",
    "open_mcp_tools",
    "read_conversation",
    "read_file",
    "require_approval",
    "stream_turn",
    "web_search",
    "write_file",
]
