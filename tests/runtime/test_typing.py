"""Static type checking of messages, replies and spawn arguments."""

import subprocess
import sys
from pathlib import Path

PROGRAM = """
from typing import assert_type
from uvactor import Actor, ActorSystem, Context, Ref, fan_out

class Counter(Actor[int, int]):
    def __init__(self, start: int) -> None: ...
    def receive(self, n: int) -> int:
        self.context.after(1, "x")  # rejected
        return n

class Formatter(Actor[int, str]):
    async def receive(self, n: int) -> str:
        return str(n)

class WrongMessageType(Actor[int, int]):
    def receive(self, n: str) -> int:  # rejected
        return 0

async def collect(ctx: Context[str], label: str) -> str:
    return assert_type(await ctx.receive(), str)

async def main(system: ActorSystem, anything: Ref[int]) -> None:
    counter = system.spawn(Counter, 0, name="counter")
    assert_type(await counter.ask(1), int)
    assert_type(await fan_out([system.pool(Formatter, size=2)], 1), list[str])
    assert_type(await system.map(counter.ask, [1]), list[int])
    counter.tell("one")  # rejected
    await counter.ask(1.5)  # rejected
    await counter.send(None)  # rejected
    anything.tell("one")  # rejected
    system.spawn(collect, "A").tell(1)  # rejected
    system.pool(Formatter, size=2).tell("one")  # rejected
    system.spawn(Counter, "zero")  # rejected
    system.spawn(Counter, 0, on_failure="restart")  # rejected
"""


def test_mypy_rejects_wrong_types_and_nothing_else(tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.setenv("MYPYPATH", str(Path(__file__).parents[2] / "runtime"))
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "program.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    rejected = {int(line.split(":")[1]) for line in output.splitlines() if ": error:" in line}
    assert rejected == {n for n, line in enumerate(PROGRAM.splitlines(), 1) if "# rejected" in line}, output
