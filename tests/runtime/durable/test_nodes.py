"""Several nodes share one store: keys spread, move without a failed call, and events follow them."""

import asyncio
import stat
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import pytest

from tests.runtime.durable.support import Counter, Rejected, Scripted, Store, find_key
from uvactor.durable import OutcomeUnknown, SubscriptionLost

KEYS = [f"key-{index}" for index in range(40)]


async def get_owners(entities):
    return set(await asyncio.gather(*(entities.get_proxy(Counter, key).get_owner() for key in KEYS)))


async def test_keys_spread_over_the_hosts_of_their_type(store):
    async with (
        store.open_node(Counter, dependencies="first") as first,
        store.open_node(Counter, dependencies="second"),
        store.open_node(Scripted) as other_type,
        store.open_node(Counter, client_only=True) as client,
    ):
        await store.wait_until_balanced("Counter", 2)
        assert await get_owners(client) == {"first", "second"}
        key = await find_key(first, "second")
        for expected_count, entities in enumerate((first, other_type, client), 1):
            assert await entities.get_proxy(Counter, key).add() == expected_count
        with pytest.raises(Rejected, match="over 7"):
            await client.get_proxy(Counter, key).add_and_raise()


async def test_a_client_waits_for_a_host_and_says_when_there_is_none(store):
    async with store.open_node(Counter, client_only=True) as client:
        with pytest.raises(TimeoutError, match="no running process hosts Counter"):
            await client.get_proxy(Counter, "a", timeout=0.1).add()
        call = asyncio.create_task(client.get_proxy(Counter, "a").add())
        async with store.open_node(Counter):
            assert await call == 1


async def test_a_timeout_or_cancellation_withdraws_a_call_that_is_queued_on_another_node(store):
    async with store.open_node(Counter) as host, store.open_node(Counter, client_only=True) as client:
        await client.get_proxy(Counter, "a").get_count()
        slow_call = asyncio.create_task(host.get_proxy(Counter, "a").add_slowly(1.5))
        await asyncio.sleep(0)
        with pytest.raises(TimeoutError):
            await client.get_proxy(Counter, "a", timeout=0.1).add()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.get_proxy(Counter, "a").add(), 0.1)
        await slow_call
        assert await client.get_proxy(Counter, "a").get_count() == 1


async def test_a_rolling_restart_fails_no_call_and_leaves_no_gap_in_the_events(store):
    is_finished = False

    async def call_repeatedly(client, key):
        async with client.subscribe_events(Counter, key) as events:
            count = 0
            while not is_finished:
                count += 1
                assert await client.get_proxy(Counter, key).add() == count
                await asyncio.sleep(0.01)
            assert [await anext(events) for _ in range(count)] == list(range(1, count + 1))

    async def run_host(may_exit):
        async with store.open_node(Counter):
            await may_exit.wait()

    async with store.open_node(Counter, client_only=True) as client, asyncio.TaskGroup() as tasks:
        callers = [tasks.create_task(call_repeatedly(client, key)) for key in KEYS[:12]]
        hosts = []
        for _ in range(4):
            may_exit = asyncio.Event()
            hosts.append((may_exit, tasks.create_task(run_host(may_exit))))
            await store.wait_until_balanced("Counter", len(hosts))
            await asyncio.sleep(0.1)
            if len(hosts) == 2:
                may_exit, host = hosts.pop(0)
                may_exit.set()
                await host
        is_finished = True
        await asyncio.wait(callers)
        hosts[0][0].set()


@pytest.mark.parametrize("error_type", [SystemExit, KeyboardInterrupt, asyncio.CancelledError, LookupError])
async def test_every_way_to_leave_the_block_finishes_the_running_calls(sqlite_store, error_type):
    has_started = asyncio.Event()

    async def run_script(entity):
        has_started.set()
        await asyncio.sleep(0.1)
        return "finished"

    async with sqlite_store.open_node(Scripted, client_only=True) as client:
        call = asyncio.create_task(client.get_proxy(Scripted, "a").run())
        with suppress(error_type):
            async with sqlite_store.open_node(Scripted, dependencies={"run": run_script}):
                await has_started.wait()
                raise error_type
        assert await call == "finished"


async def test_a_long_call_delays_neither_a_move_nor_the_calls_to_other_keys(store):
    may_finish = asyncio.Event()

    async def run_script(entity):
        await may_finish.wait()
        return await entity.entities.get_proxy(Scripted, "other").get_count()

    async with store.open_node(Scripted, client_only=True) as client, AsyncExitStack() as second:
        async with store.open_node(Scripted, dependencies={"run": run_script}):
            long_call = asyncio.create_task(client.get_proxy(Scripted, "busy").run())
            await second.enter_async_context(store.open_node(Scripted))
            await store.wait_until_balanced("Scripted", 2)
            assert (
                await asyncio.gather(*(client.get_proxy(Scripted, key).get_count() for key in KEYS))
                == [0] * 40
            )
            asyncio.get_running_loop().call_later(0.3, may_finish.set)
        assert await long_call == 0


async def test_a_subscriber_that_falls_behind_is_told_and_others_are_not_affected(store):
    async def run_script(entity):
        for _ in range(4000):
            entity.state.count += 1
            entity.publish_event(entity.state.count)

    async with (
        store.open_node(Scripted, dependencies={"run": run_script}),
        store.open_node(Scripted, client_only=True) as client,
        client.subscribe_events(Scripted, "a") as slow_events,
        client.subscribe_events(Scripted, "a") as fast_events,
    ):
        for start in (1, 4001, 8001):
            await client.get_proxy(Scripted, "a").run()
            assert [await anext(fast_events) for _ in range(4000)] == list(range(start, start + 4000))
        assert [await anext(slow_events) for _ in range(10_000)] == list(range(1, 10_001))
        with pytest.raises(SubscriptionLost, match="fell 10000 events"):
            await anext(slow_events)


async def test_an_evicted_node_fails_its_running_call_and_joins_again(store):
    async with store.open_node(Counter) as entities, entities.subscribe_events(Counter, "a") as events:
        counter = entities.get_proxy(Counter, "a")
        await counter.add()
        running = asyncio.create_task(counter.add_slowly(0.5))
        await asyncio.sleep(0)
        await store.run_sql("DELETE FROM uvactor_nodes")
        await store.run_sql("UPDATE uvactor_shards SET node_id = NULL")
        await store.run_sql("UPDATE uvactor_metadata SET epoch = epoch + 1")
        with pytest.raises(OutcomeUnknown):
            await running
        assert await counter.add() == 2
        assert await anext(events) == 1
        with pytest.raises(SubscriptionLost):
            await anext(events)


async def test_every_spelling_of_a_long_path_leads_to_the_same_entities(tmp_path, monkeypatch):
    directory = tmp_path / ("long name " * 20)
    directory.mkdir()
    (tmp_path / "link.db").symlink_to(directory / "entities.db")
    monkeypatch.chdir(directory)
    async with (
        Store("entities.db").open_node(Counter, dependencies="host"),
        Store(str(tmp_path / "link.db")).open_node(Counter, client_only=True) as client,
    ):
        assert await get_owners(client) == {"host"}
        assert stat.S_IMODE(Path("entities.db-nodes").stat().st_mode) == 0o700
    assert [path.name for path in Path("entities.db-nodes").iterdir()] == ["writer"]


async def test_nodes_can_create_one_store_together(store):
    all_open = asyncio.Barrier(4)

    async def run_node():
        async with store.open_node(Counter) as entities:
            await all_open.wait()
            return await entities.get_proxy(Counter, "a").add()

    assert sorted(await asyncio.gather(*(run_node() for _ in range(4)))) == [1, 2, 3, 4]
