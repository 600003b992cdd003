"""Construction, comparison, pattern matching and encoding of events."""

import msgspec

from tests.runtime.agents.support import add, open_agent
from uvactor.agents import Event, Text, ToolCall, ToolResult
from uvactor_servers.scripted_model import Call


async def test_emitted_events_equal_events_that_are_constructed_without_a_turn_id():
    events = []
    script = [Call("add", {"a": 1, "b": 2}), "3"]
    async with open_agent(script, add, on_event=events.append) as (agent, _):
        await agent.ask("go")
    call = ToolCall(agent.name, events[1].id, "add", {"a": 1, "b": 2})
    assert events[1:4] == [call, ToolResult(agent.name, call, "3", False), Text(agent.name, "3")]
    assert (events[1] != call) is False
    assert events[3] in {Text(agent.name, "3")}
    assert events[3] != Text(agent.name, "4")
    match events[2]:
        case ToolResult(_, ToolCall(_, _, name), content, failed=False):
            assert (name, content) == ("add", "3")
        case event:
            raise AssertionError(f"{event} does not match the pattern")


def test_encoded_event_has_its_type_and_turn_id():
    encoded = msgspec.json.encode(Text("a", "b", "c"))
    assert encoded == b'{"type":"Text","agent":"a","text":"b","turn_id":"c"}'
    assert msgspec.json.decode(encoded, type=Event).turn_id == "c"
