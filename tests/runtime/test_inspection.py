"""Observability: logs, hooks and snapshots."""

import logging

from tests.runtime.support import InjectedError, RecordingSystem, Worker, block_actor, on_both_loops
from uvactor import Restart

pytestmark = on_both_loops


async def test_on_message_is_called_once_per_message_with_a_unique_id():
    envelopes = []
    async with RecordingSystem(on_message=envelopes.append) as system:
        a, b = system.spawn(Worker), system.spawn(Worker)
        pool = system.pool(Worker, size=1)

        def forward_message(worker):
            b.tell("forwarded")

        await a.ask(forward_message)
        member = await pool.ask(lambda worker: worker.context.ref)
    assert [(e.message, e.sender, e.target) for e in envelopes[:2]] == [
        (forward_message, None, a),
        ("forwarded", a, b),
    ]
    assert [e.target for e in envelopes[2:]] == [member]
    assert len({e.id for e in envelopes}) == 3


async def test_log_records_include_the_actor_name_without_interpolating_it(caplog):
    def write_log(worker):
        worker.context.log.info("plain")
        worker.context.log.info("with %s", "arguments")

    caplog.set_level(logging.INFO)
    async with RecordingSystem() as system:
        await system.spawn(Worker, name="100%s").ask(write_log)
    assert caplog.messages == ["[100%s] plain", "[100%s] with arguments"]
    assert {(record.actor, record.funcName) for record in caplog.records} == {("100%s", "write_log")}


async def test_a_snapshot_prints_as_a_tree():
    async with RecordingSystem() as system, system.scope() as scope:
        parent = scope.spawn(Worker, name="parent", on_failure=Restart())
        parent.tell(InjectedError())
        await parent.ask(lambda worker: worker.context.spawn(Worker, name="child"))
        busy = system.spawn(Worker, name="busy")
        blocker = await block_actor(busy)
        busy.tell(1)
        snapshot = system.snapshot()
        blocker.release()
    assert [actor.name for actor in snapshot] == ["parent", "child", "busy"]
    assert [line.partition("  BlockingMessage for ")[0] for line in str(snapshot).splitlines()] == [
        "system  actors=3 dead_letters=1 restarts=1",
        "├── parent  running, idle  queued=0 handled=2 restarts=1",
        "│   └── child  running, idle  queued=0 handled=0 restarts=0",
        "└── busy  running, busy  queued=1 handled=1 restarts=0",
    ]
