"""Alarms commit with the state, and fire at least once."""

import asyncio
from datetime import UTC, datetime

import pytest

from tests.runtime.durable.support import Counter, Scripted, Store
from tests.runtime.support import wait_until
from uvactor.durable import admin
from uvactor.testing import run_virtual

MEMORY = Store(":memory:")


def run_alarm_script(run, on_alarm, duration):
    """Call `run` on one entity, and return the (name, virtual time) of each alarm within `duration` seconds."""
    fired = []

    async def record_alarm(entity, name):
        fired.append((name, round(asyncio.get_running_loop().time(), 1)))
        await on_alarm(entity, name)

    async def run_scenario():
        async with MEMORY.open_node(
            Scripted, dependencies={"run": run, "on_alarm": record_alarm}
        ) as entities:
            await entities.get_proxy(Scripted, "a").run()
            await asyncio.sleep(duration)

    run_virtual(run_scenario())
    return fired


async def do_nothing(entity, name):
    pass


def test_alarms_fire_on_time_and_can_be_replaced_or_cancelled():
    async def run_script(entity):
        entity.set_alarm("in a week", 7 * 86400)
        entity.set_alarm("replaced", 5)
        entity.set_alarm("cancelled", 5)
        await entity.save_state()
        entity.set_alarm("replaced", delay=10)
        entity.cancel_alarm("cancelled")
        entity.set_alarm("past", at=datetime(2000, 1, 1, tzinfo=UTC))

    assert run_alarm_script(run_script, do_nothing, 8 * 86400) == [
        ("past", 0),
        ("replaced", 10),
        ("in a week", 604800),
    ]


def test_an_alarm_that_is_cancelled_while_it_waits_for_the_entity_does_not_fire():
    async def run_script(entity):
        entity.set_alarm("cancelled", 1)
        entity.set_alarm("moved", 1)
        await entity.save_state()
        await asyncio.sleep(2)
        entity.cancel_alarm("cancelled")
        entity.set_alarm("moved", 3)

    assert run_alarm_script(run_script, do_nothing, 10) == [("moved", 5)]


def test_an_alarm_can_set_itself_again():
    async def run_script(entity, name="tick"):
        entity.set_alarm(name, 100)

    assert run_alarm_script(run_script, run_script, 350) == [("tick", 100), ("tick", 200), ("tick", 300)]


def test_a_failing_alarm_is_logged_and_retried_with_backoff(caplog):
    failures = [KeyError("first"), KeyError("second"), KeyError("third")]

    async def run_script(entity):
        entity.set_alarm("flaky", 1)

    async def on_alarm(entity, name):
        await entity.save_state()
        if failures:
            raise failures.pop(0)

    assert [time for _, time in run_alarm_script(run_script, on_alarm, 100)] == [1, 2, 4, 8]
    assert [record.exc_info[1].args for record in caplog.records] == [("first",), ("second",), ("third",)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one of delay and at"),
        ({"delay": 1, "at": 1}, "exactly one of delay and at"),
        ({"delay": float("nan")}, "before the year 10000"),
        ({"at": 1.8e12}, "before the year 10000"),
        ({"at": datetime(2030, 1, 1)}, "must have a time zone"),
    ],
)
def test_an_invalid_due_time_is_refused(arguments, message):
    async def run_script(entity):
        entity.set_alarm("invalid", **arguments)

    with pytest.raises((TypeError, ValueError), match=message):
        run_alarm_script(run_script, do_nothing, 0)


async def test_overdue_alarms_fire_at_start_up_and_pending_ones_activate_nothing(store):
    async with store.open_node(Counter) as entities:
        keys = [f"{prefix}-{index}" for prefix in ("due", "pending") for index in range(1200)]
        await asyncio.gather(*(entities.get_proxy(Counter, key).start_alarm("wake", 3600) for key in keys))
    await store.run_sql("UPDATE uvactor_alarms SET due_at = 1 WHERE key LIKE 'due%'")
    before = admin.get_statistics()
    async with store.open_node(Counter):
        await wait_until(
            lambda: admin.get_statistics().committed_write_count == before.committed_write_count + 1200
        )
        assert admin.get_statistics().active_count == before.active_count + 1200
    assert await store.run_sql("SELECT count(*) FROM uvactor_alarms") == [(1200,)]
    rows = await store.run_sql("SELECT state, count(*) FROM uvactor_entities WHERE state != '' GROUP BY 1")
    assert rows == [('{"count":0,"fired_alarms":["wake"]}', 1200)]


def test_idempotency_keys_expire_after_a_day():
    async def run_scenario():
        async with MEMORY.open_node(Counter) as entities:
            counter = entities.get_proxy(Counter, "a", idempotency_key="order-1")
            counts = []
            for delay in (0, 86_000, 1000):
                await asyncio.sleep(delay)
                counts.append(await counter.add())
            return counts

    assert run_virtual(run_scenario()) == [1, 1, 2]
