"""Argument parsing and the main loop of `uvactor-agent`."""

import asyncio
import dataclasses
import logging
import signal
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import NoReturn

import click

import uvactor
from uvactor import ActorFailed, ActorSystem, Ref
from uvactor.agents._agent import Agent, Profile
from uvactor.agents._cli.config import create_model
from uvactor.agents._cli.mcp_config import read_mcp_config
from uvactor.agents._cli.terminal import Terminal, escape_line, validate_encoding
from uvactor.agents._content import Prompt
from uvactor.agents._errors import AgentError
from uvactor.agents._tools.calculator import calculator
from uvactor.agents._tools.mcp import ServerConfig, connect_server, reserve_tool_name
from uvactor.agents._tools.tool import Tool
from uvactor.agents._tools.web_search import SEARCH_VARIABLE, SearchEngine
from uvactor.agents._tools.workspace import Workspace
from uvactor.extras import MissingExtra

_INSTRUCTIONS = (
    "You are an assistant on the user's command line, with tools that work in one directory, the workspace. "
    "Use them instead of guessing. Answer briefly, in plain text."
)
_EXIT_FAILURE = 1
_EXIT_USAGE = 2
_EXIT_INTERRUPTED = 130


class _TerminalLogHandler(logging.Handler):
    """Prints each log record, such as a retry, as one line of progress."""

    def __init__(self, terminal: Terminal) -> None:
        super().__init__()
        self._terminal = terminal

    def emit(self, record: logging.LogRecord) -> None:
        self._terminal.print_notice(record.getMessage())


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.argument("prompt", required=False)
@click.option("--model", metavar="NAME", help="The model's name on the server.  [env: OPENAI_MODEL]")
@click.option("--base-url", metavar="URL", help="An OpenAI-compatible server.  [env: OPENAI_BASE_URL]")
@click.option(
    "--workspace",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=".",
    help="The directory to which the file tools are confined.",
)
@click.option(
    "--conversation",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Store the conversation in this file, and continue from its contents.",
)
@click.option("--allow-commands", is_flag=True, help="Approve all commands, file changes and MCP tool calls.")
@click.option(
    "--mcp-config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Add the tools of the servers in this mcpServers JSON file.",
)
@click.option(
    "--search-url",
    metavar="URL",
    envvar=SEARCH_VARIABLE,
    help=f"A SearXNG instance, for web_search.  [env: {SEARCH_VARIABLE}]",
)
@click.option("--max-steps", type=click.IntRange(min=1), default=20, help="Model requests for one prompt.")
@click.option(
    "--max-context-tokens",
    type=click.IntRange(min=1),
    help="Summarise older messages before a request would exceed this size.",
)
@click.version_option(package_name="uvactor")
def main(
    prompt: str | None,
    model: str | None,
    base_url: str | None,
    workspace: Path,
    conversation: Path | None,
    allow_commands: bool,
    mcp_config: Path | None,
    search_url: str | None,
    max_steps: int,
    max_context_tokens: int | None,
) -> None:
    """Answer PROMPT with a language model that can use files, commands, a calculator and web search.

    The answer is written to standard output, and progress to standard error. Without PROMPT, the command
    starts a chat on a terminal, or else reads the prompt from standard input. The API key is read from
    OPENAI_API_KEY. A .env file in the current directory can set the OPENAI_ variables.
    """
    terminal = Terminal(approve_all=allow_commands)
    logging.getLogger("uvactor.agents").setLevel(logging.INFO)
    for logger_name in ("uvactor.agents", "mcp"):
        logging.getLogger(logger_name).addHandler(_TerminalLogHandler(terminal))
    _install_signal_handlers()
    try:
        try:
            tools = _create_builtin_tools(Workspace(workspace), search_url)
            profile: Profile = Profile(
                create_model(model, base_url, terminal.print_notice),
                _INSTRUCTIONS,
                tools,
                max_steps=max_steps,
                max_context_tokens=max_context_tokens,
                approve=terminal.request_approval,
                on_event=terminal.print_event,
            )
            servers = read_mcp_config(mcp_config) if mcp_config else []
            prompt = _read_initial_prompt(prompt, terminal)
        except ValueError as error:
            _exit_with_error(str(error), _EXIT_USAGE)
        uvactor.run(_run_session(profile, servers, conversation, prompt, terminal))
    except (AgentError, MissingExtra) as error:
        terminal.finish_line()
        _exit_with_error(str(error), _EXIT_FAILURE)
    except KeyboardInterrupt, asyncio.CancelledError:
        terminal.finish_line()
        _exit_with_error("interrupted", _EXIT_INTERRUPTED)


def _install_signal_handlers() -> None:
    """Handle SIGTERM and SIGHUP like Ctrl-C, so that running commands are killed."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))


def _read_initial_prompt(argument: str | None, terminal: Terminal) -> str | None:
    """Return the prompt from the argument or from a pipe, or None for a chat. Raises ValueError."""
    if argument is None and terminal.is_interactive:
        return None
    prompt = terminal.read_piped_input() if argument is None else argument
    if not prompt.strip():
        raise ValueError("the prompt is empty: pass it as an argument, or omit it on a terminal to chat")
    validate_encoding(prompt)
    return prompt


def _create_builtin_tools(workspace: Workspace, search_url: str | None) -> list[Tool]:
    functions: list[Callable[..., object]] = [
        workspace.read_file,
        workspace.write_file,
        workspace.edit_file,
        workspace.list_files,
        workspace.execute_command,
        calculator,
    ]
    if search_url:
        functions.append(SearchEngine(search_url).web_search)
    return [Tool(function, ask_first=False) for function in functions]


async def _add_mcp_tools(profile: Profile, servers: list[ServerConfig], stack: AsyncExitStack) -> Profile:
    """Return `profile` with the servers' tools. A name that is in use gets the server's name as a prefix."""
    tools, used_names = list(profile.tools), set(profile._tools_by_name)

    def assign_name(server_name: str, tool_name: str) -> str:
        return reserve_tool_name([tool_name, f"{server_name}_{tool_name}"], used_names)

    for server in servers:
        tools += await stack.enter_async_context(connect_server(server, partial(assign_name, server.name)))
    return dataclasses.replace(profile, tools=tools)


async def _run_session(
    profile: Profile,
    servers: list[ServerConfig],
    conversation: Path | None,
    prompt: str | None,
    terminal: Terminal,
) -> None:
    try:
        async with AsyncExitStack() as stack:
            profile = await _add_mcp_tools(profile, servers, stack)
            async with ActorSystem() as system:
                agent = system.spawn(Agent, profile, conversation, name="agent")
                # An invalid conversation file is reported before the user types a prompt.
                await system.settle()
                if prompt is None:
                    await _run_chat(agent, terminal)
                else:
                    terminal.print_answer(await agent.ask(prompt))
    except ExceptionGroup as group:
        failure = group.exceptions[0]
        if isinstance(failure, ActorFailed) and isinstance(failure.__cause__, AgentError):
            raise failure.__cause__ from None
        raise


async def _run_chat(agent: Ref[Prompt, str], terminal: Terminal) -> None:
    while (prompt := terminal.read_prompt()) is not None:
        try:
            validate_encoding(prompt)
            if prompt.strip():
                terminal.print_answer(await agent.ask(prompt))
        except (AgentError, UnicodeError) as error:
            terminal.print_notice(f"uvactor-agent: {error}")


def _exit_with_error(message: str, status: int) -> NoReturn:
    print(f"uvactor-agent: {escape_line(message)}", file=sys.stderr)
    sys.exit(status)
