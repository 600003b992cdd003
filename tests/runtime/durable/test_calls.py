"""A call is a transaction, and its outcome leaves only once it is on disk."""

import asyncio
from contextlib import suppress

import pytest

from tests.runtime.durable.support import Counter, CounterState, Rejected, Scripted
from tests.runtime.support import wait_until
from uvactor import ActorStopped, Deadlock
from uvactor.durable import OutcomeUnknown, admin


async def test_state_survives_a_restart(store):
    async with store.open_node(Counter) as entities:
        assert await entities.get_proxy(Counter, "a").add(2) == 2
        assert await entities.get_proxy(Counter, "b").add(amount=5) == 5
    async with store.open_node(Counter) as entities:
        assert await entities.get_proxy(Counter, "a").add() == 3
        assert [key async for key in entities.list_keys(Counter)] == ["a", "b"]


async def test_calls_to_one_key_run_one_at_a_time_in_order(store):
    async with store.open_node(Counter) as entities:
        counter = entities.get_proxy(Counter, "a")
        assert await asyncio.gather(*(counter.add_slowly(0) for _ in range(200))) == list(range(1, 201))


async def test_an_exception_rolls_back_state_alarms_and_events(store):
    async with store.open_node(Counter) as entities, entities.subscribe_events(Counter, "a") as events:
        counter = entities.get_proxy(Counter, "a")
        with pytest.raises(Rejected, match="over 7") as raised:
            await counter.add_and_raise()
        assert (raised.value.limit, raised.value.hint) == (7, "bid less")
        assert "in add_and_raise" in str(raised.value.__cause__)
        assert await counter.add() == 1
        assert await anext(events) == 1
        assert await counter.get_state() == CounterState(1, [])
    assert await store.run_sql("SELECT * FROM uvactor_alarms") == []


async def test_concurrent_calls_share_commits_and_reads_commit_nothing(store):
    async with store.open_node(Counter) as entities:
        counters = [entities.get_proxy(Counter, str(index)) for index in range(300)]
        before = admin.get_statistics()
        await asyncio.gather(*(counter.get_count() for counter in counters))
        assert admin.get_statistics().commit_count == before.commit_count
        async with store.block_commits():
            adding = asyncio.gather(*(counter.add() for counter in counters))
            await wait_until(lambda: admin.get_statistics().call_count == before.call_count + 600)
            await asyncio.sleep(0.1)
        await adding
        after = admin.get_statistics()
    assert after.committed_write_count - before.committed_write_count == 300
    assert after.commit_count - before.commit_count < 10


async def test_no_output_leaves_before_the_commit_but_the_next_call_starts(store):
    started = []

    async def increment(entity):
        started.append("increment")
        entity.state.count += 1
        entity.publish_event("incremented")

    async def raise_count(entity):
        started.append("raise")
        raise Rejected(entity.state.count)

    async def call_other(entity):
        started.append("call")
        await asyncio.gather(entity.entities.get_proxy(Scripted, "other").run("record"))

    async def record(entity):
        started.append("other")

    scripts = {function.__name__: function for function in (increment, raise_count, call_other, record)}
    async with (
        store.open_node(Scripted, dependencies=scripts) as entities,
        entities.subscribe_events(Scripted, "a") as events,
    ):
        proxy = entities.get_proxy(Scripted, "a")
        async with store.block_commits():
            calls = (
                proxy.run("increment"),
                proxy.get_count(),
                proxy.run("raise_count"),
                proxy.run("call_other"),
            )
            tasks = [asyncio.create_task(call) for call in (*calls, anext(events))]
            await wait_until(lambda: len(started) == 3)
            assert await entities.get_proxy(Scripted, "unrelated").get_count() == 0
            await asyncio.sleep(0.1)
            assert not any(task.done() for task in tasks)
            assert started == ["increment", "raise", "call"]
        _, count, error, _, event = await asyncio.gather(*tasks, return_exceptions=True)
        assert (count, error.limit, event, started[-1]) == (1, 1, "incremented", "other")


async def test_a_commit_that_times_out_fails_the_calls_that_saw_it_and_reloads(store):
    async with store.open_node(Counter, call_timeout=1) as entities:
        counter = entities.get_proxy(Counter, "a", timeout=30)
        await counter.add()
        async with store.block_commits():
            first = asyncio.create_task(counter.add())
            await asyncio.sleep(0.1)
            outcomes = await asyncio.gather(
                first, counter.add(10), counter.get_count(), return_exceptions=True
            )
        assert [type(outcome) for outcome in outcomes] == [OutcomeUnknown] * 3
        with suppress(OutcomeUnknown):  # the first write may still commit, after the reload
            await counter.add(100)
        count = await counter.add(1000)
    assert count in (1101, 1102, 1002)
    assert await store.run_sql("SELECT state FROM uvactor_entities") == [
        (f'{{"count":{count},"fired_alarms":[]}}',)
    ]


async def test_a_write_over_a_newer_version_is_refused_alone(store):
    async with store.open_node(Counter) as entities:
        stale, other = entities.get_proxy(Counter, "stale"), entities.get_proxy(Counter, "other")
        await asyncio.gather(stale.add(), other.add())
        await store.run_sql(
            """UPDATE uvactor_entities SET version = 9, state = '{"count":50}' WHERE key = 'stale'"""
        )
        error, count = await asyncio.gather(stale.add(), other.add(), return_exceptions=True)
        assert isinstance(error, OutcomeUnknown)
        assert count == 2
        assert await stale.add() == 51


async def test_save_state_is_kept_by_a_later_rollback(store):
    async def run_script(entity):
        entity.state.count = 1
        await entity.save_state()
        assert await store.run_sql("SELECT version FROM uvactor_entities") == [(1,)]
        entity.state.count = 2
        raise Rejected(0)

    async with store.open_node(Scripted, dependencies={"run": run_script}) as entities:
        with pytest.raises(Rejected):
            await entities.get_proxy(Scripted, "a").run()
        assert await entities.get_proxy(Scripted, "a").get_count() == 1


async def test_delete_state_removes_the_state_and_the_alarms(store):
    async def create_state(entity):
        entity.state.count += 5
        entity.set_alarm("later", 3600)

    async def delete_state(entity):
        entity.delete_state()

    async with store.open_node(
        Scripted, dependencies={"create": create_state, "delete": delete_state}
    ) as entities:
        proxy = entities.get_proxy(Scripted, "a")
        await proxy.run("create")
        await proxy.run("delete")
        assert await proxy.get_count() == 0
        assert [key async for key in entities.list_keys(Scripted)] == []
        assert await store.run_sql("SELECT * FROM uvactor_alarms") == []
        await asyncio.gather(proxy.run("create"), proxy.run("delete"), proxy.run("create"))
    async with store.open_node(Scripted) as entities:
        assert await entities.get_proxy(Scripted, "a").get_count() == 5
    assert await store.run_sql("SELECT name FROM uvactor_alarms") == [("later",)]


async def test_a_timeout_withdraws_only_a_call_that_has_not_started(store):
    may_finish = asyncio.Event()

    async def run_script(entity):
        entity.state.count += 1
        await may_finish.wait()

    async with store.open_node(Scripted, dependencies={"run": run_script}) as entities:
        await entities.get_proxy(Scripted, "a").get_count()
        proxy = entities.get_proxy(Scripted, "a", timeout=0.2)
        for _ in range(2):
            with pytest.raises(TimeoutError, match=r"Scripted\.run on key 'a' got no reply in 0\.2 s"):
                await proxy.run()
        may_finish.set()
        assert await entities.get_proxy(Scripted, "a").get_count() == 1


@pytest.mark.parametrize("keys", ["aa", "aba", "abca"])
async def test_a_cycle_of_calls_raises_deadlock(sqlite_store, keys):
    remaining_keys = list(keys)

    async def run_script(entity):
        entity.state.count += 1
        await entity.entities.get_proxy(Scripted, remaining_keys.pop(0)).run()

    async with sqlite_store.open_node(Scripted, dependencies={"run": run_script}) as entities:
        with pytest.raises(Deadlock, match="Scripted:'a'"):
            await entities.get_proxy(Scripted, remaining_keys.pop(0)).run()
        assert await entities.get_proxy(Scripted, "a").get_count() == 0


async def test_a_cancellation_inside_a_method_fails_only_that_call(sqlite_store):
    async def run_script(entity):
        entity.state.count += 1
        future = asyncio.Future()
        future.cancel()
        await future

    async with sqlite_store.open_node(Scripted, dependencies={"run": run_script}) as entities:
        with pytest.raises(RuntimeError, match="was cancelled"):
            await entities.get_proxy(Scripted, "a").run()
        assert await entities.get_proxy(Scripted, "a").get_count() == 0


async def test_leaving_the_block_finishes_running_calls_and_refuses_later_ones(store):
    async with store.open_node(Counter) as entities:
        counter = entities.get_proxy(Counter, "a")
        running = asyncio.create_task(counter.add_slowly(0.3))
        await asyncio.sleep(0.05)
    assert await running == 1
    with pytest.raises(ActorStopped, match="open_entities"):
        await counter.add()


async def test_cancelling_the_block_interrupts_a_call_that_does_not_finish(store):
    calls = []
    has_started = asyncio.Event()

    async def run_script(entity):
        entity.state.count += 1
        has_started.set()
        await asyncio.Future()

    async def run_node():
        async with store.open_node(Scripted, dependencies={"run": run_script}, call_timeout=0.2) as entities:
            calls.append(asyncio.create_task(entities.get_proxy(Scripted, "a", timeout=30).run()))
            await asyncio.Future()

    node = asyncio.create_task(run_node())
    await has_started.wait()
    node.cancel()
    await asyncio.wait([node])
    with pytest.raises(OutcomeUnknown):
        await calls[0]
    assert await store.run_sql("SELECT count(*) FROM uvactor_nodes") == [(0,)]
    assert await store.run_sql("SELECT count(*) FROM uvactor_entities") == [(0,)]


async def test_an_idempotent_call_takes_effect_once(store):
    async with store.open_node(Counter) as entities:
        counter = entities.get_proxy(Counter, "a", idempotency_key="order-1")
        assert await asyncio.gather(counter.add(5), counter.add(5), counter.add(amount=5)) == [5, 5, 5]
        assert await entities.get_proxy(Counter, "b", idempotency_key="order-1").add(7) == 7
    async with store.open_node(Counter) as entities:
        counter = entities.get_proxy(Counter, "a", idempotency_key="order-1")
        assert await entities.get_proxy(Counter, "a").add() == 6
        assert await counter.add(5) == 5
        for other_call in (counter.add(6), counter.get_count()):
            with pytest.raises(ValueError, match="'order-1' was already used"):
                await other_call


async def test_an_idempotency_key_is_rolled_back_with_its_call(store):
    async with store.open_node(Counter) as entities:
        counter = entities.get_proxy(Counter, "a", idempotency_key="order-1")
        with pytest.raises(Rejected):
            await counter.add_and_raise()
        assert await counter.add() == 1


async def test_an_idempotent_call_is_retried_after_an_unknown_outcome(store):
    async with store.open_node(Counter, call_timeout=1) as entities:
        async with store.block_commits():
            call = asyncio.create_task(entities.get_proxy(Counter, "a", "order-1", timeout=30).add())
            await asyncio.sleep(1.3)
        assert await call == 1
        assert await entities.get_proxy(Counter, "a", timeout=30).get_count() == 1
