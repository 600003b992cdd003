"""An agent reads a file and runs `date`, the only command that its approver allows."""

from pathlib import Path

from _demo import open_demo_model

import uvactor
from uvactor.agents import Agent, Profile, ToolCall, Workspace
from uvactor_servers.scripted_model import Call, Reply


def approve_call(call: ToolCall) -> bool:
    if call.name == "execute_command":
        return call.arguments["command"] == "date" and not call.arguments.get("arguments")
    return call.name == "read_file"


def print_tool_call(event):
    if isinstance(event, ToolCall):
        print("calling", event.name, event.arguments)


def format_answer(request):
    source, date = (message["content"] for message in request["messages"][-2:])
    return f"The file has {len(source.splitlines())} lines, and the date is {date.splitlines()[-1]}."


SCRIPT = [
    Reply(calls=[Call("read_file", {"path": "code_agent.py"}), Call("execute_command", {"command": "date"})]),
    format_answer,
]


async def main():
    async with uvactor.ActorSystem() as system, open_demo_model(system, SCRIPT) as model:
        workspace = Workspace(Path(__file__).parent)
        tools = [workspace.read_file, workspace.execute_command]
        coder = system.spawn(
            Agent, Profile(model, "Be brief.", tools, approve=approve_call, on_event=print_tool_call)
        )
        print(await coder.ask("How many lines has code_agent.py, and what does `date` say?"))


uvactor.run(main())
