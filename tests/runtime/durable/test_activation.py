"""Memory follows the active set, and the hooks run around each activation."""

import asyncio
import gc
import weakref

import pytest

from tests.runtime.durable.support import Counter, CounterState, Store
from tests.runtime.support import wait_until
from uvactor.durable import Entity
from uvactor.testing import run_virtual

MEMORY = Store(":memory:")


def get_active_names(entities):
    return [info.name.rpartition("-")[0] for info in entities.system.snapshot() if ":'" in info.name]


class Hooked(Entity[CounterState]):
    async def on_activate(self):
        self.dependencies.append(f"activate {self.state.count}")
        self.state.count += 10
        if self.key == "broken" and len(self.dependencies) == 1:
            raise KeyError("first activation")

    async def on_deactivate(self):
        await asyncio.sleep(1)
        self.dependencies.append("deactivate")
        self.state.count += 100
        await self.entities.get_proxy(Counter, "deactivations").add()

    async def add(self) -> int:
        self.state.count += 1
        return self.state.count


def test_an_idle_entity_is_deactivated_and_a_call_that_races_with_that_runs_once():
    async def run_scenario():
        log = []
        async with MEMORY.open_node(Hooked, Counter, dependencies=log) as entities:
            hooked = entities.get_proxy(Hooked, "a")
            assert await hooked.add() == 11
            await asyncio.sleep(59)
            assert get_active_names(entities) == ["Hooked:'a'"]
            await asyncio.sleep(1.5)  # on_deactivate is running
            assert await hooked.add() == 122
            await asyncio.sleep(200)
            assert get_active_names(entities) == []
            await hooked.add()
        return log

    log = run_virtual(run_scenario())
    assert log == ["activate 0", "deactivate", "activate 111", "deactivate", "activate 222", "deactivate"]


def test_a_failing_activation_fails_its_call_and_is_tried_again():
    async def run_scenario():
        async with MEMORY.open_node(Hooked, Counter, dependencies=[]) as entities:
            with pytest.raises(KeyError, match="first activation"):
                await entities.get_proxy(Hooked, "broken").add()
            return await entities.get_proxy(Hooked, "broken").add()

    assert run_virtual(run_scenario()) == 11


async def test_the_least_recently_used_entities_are_deactivated():
    async with MEMORY.open_node(Counter, max_active=2) as entities:
        for key in "abac":
            await entities.get_proxy(Counter, key).add()
        await wait_until(lambda: get_active_names(entities) == ["Counter:'a'", "Counter:'c'"])


async def test_no_update_is_lost_when_calls_outnumber_max_active(store):
    async def add_to_each(entities):
        for index in range(20):
            await entities.get_proxy(Counter, str(index)).add()

    async with store.open_node(Counter, max_active=3) as entities:
        await asyncio.gather(*(add_to_each(entities) for _ in range(10)))
        counts = await asyncio.gather(
            *(entities.get_proxy(Counter, str(index)).get_count() for index in range(20))
        )
        assert counts == [10] * 20
        await wait_until(lambda: len(get_active_names(entities)) <= 3)


def test_a_deactivated_instance_is_freed_and_can_change_nothing():
    class Leaky(Entity[CounterState]):
        async def leak(self) -> None:
            self.state.count += 1
            self.dependencies.append(self)

    async def run_scenario():
        instances = []
        async with MEMORY.open_node(Leaky, dependencies=instances) as entities:
            await entities.get_proxy(Leaky, "a").leak()
            with pytest.raises(RuntimeError, match=r"set_alarm\(\) works only during a call"):
                instances[0].set_alarm("late", 1)
            instance = weakref.ref(instances.pop())
            await asyncio.sleep(61)
            gc.collect()
            assert instance() is None

    run_virtual(run_scenario())
