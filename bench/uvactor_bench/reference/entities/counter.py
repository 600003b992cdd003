"""The entity that the in-process workloads and the durable HTTP scenarios use."""

from dataclasses import dataclass

from uvactor.durable import Entity


@dataclass
class CounterState:
    count: int = 0


class Counter(Entity[CounterState]):
    async def increment_count(self) -> int:
        self.state.count += 1
        return self.state.count

    async def get_count(self) -> int:
        return self.state.count

    async def on_alarm(self, name: str) -> None:
        self.state.count = 0
