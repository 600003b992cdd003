"""Timers, the virtual clock and `Probe`."""

import asyncio
import time

import pytest

from tests.runtime.support import (
    InjectedError,
    RecordingSystem,
    Worker,
    block_actor,
    get_loop_time,
    in_virtual_time,
    on_both_loops,
)
from uvactor import Actor, Restart
from uvactor.testing import Probe


class TimestampRecorder(Worker):
    def receive(self, message):
        return message(self) if callable(message) else self.received.append((message, get_loop_time()))


@in_virtual_time
async def test_after_fires_once_and_every_keeps_its_rate_until_cancelled():
    received = []
    async with RecordingSystem() as system:
        ref = system.spawn(TimestampRecorder, received)
        await ref.ask(lambda recorder: recorder.context.after(3600, "once"))
        await ref.ask(lambda recorder: recorder.context.after(10, "never").cancel())
        timer = await ref.ask(lambda recorder: recorder.context.every(1000, "tick"))
        await asyncio.sleep(2500)
        timer.cancel()
        await asyncio.sleep(10_000)
    assert (received, system.dead_messages) == ([("tick", 1000), ("tick", 2000), ("once", 3600)], [])


@on_both_loops
async def test_timers_fire_on_a_real_clock():
    async def wait_for_timers(ctx):
        ctx.after(0.002, "once")
        ctx.every(0.001, "tick")
        return [await ctx.receive(where=expected.__eq__) for expected in ("once", "tick", "tick")]

    async with RecordingSystem() as system:
        assert await system.spawn(wait_for_timers).result() == ["once", "tick", "tick"]


@in_virtual_time
async def test_scope_exit_cancels_timers_and_a_pending_after_is_a_dead_letter():
    class SlowTickHandler(Actor):
        def on_start(self):
            self.context.every(1, "tick")
            self.context.after(5.5, "during the wait")
            self.context.after(3600, "long after")

        async def receive(self, message):
            await asyncio.sleep(3)

    async with RecordingSystem() as system:
        system.spawn(SlowTickHandler)
        await asyncio.sleep(2.5)
    assert (get_loop_time(), system.dead_messages) == (7, ["during the wait", "long after"])


@in_virtual_time
async def test_timers_of_an_actor_with_a_deferred_reply_fire_during_scope_exit():
    def reply_from_timer(worker):
        reply = worker.context.defer_reply()
        worker.context.after(1, lambda _: reply.set_result("batched"))

    async with RecordingSystem() as system:
        batcher, client = system.spawn(Worker), system.spawn(Worker)
        client.tell(lambda _: batcher.ask(reply_from_timer))
    assert await client.result() == "batched"


@in_virtual_time
async def test_a_restart_cancels_the_old_instances_timers():
    received, error = [], InjectedError()
    async with RecordingSystem() as system:
        ref = system.spawn(Worker, received, on_failure=Restart())
        ref.tell(lambda worker: (worker.context.every(1, "tick"), worker.context.after(1, "once")))
        ref.tell(error)
        await asyncio.sleep(10)
    assert (received, system.dead_messages) == ([], ["once", error])


@in_virtual_time
async def test_at_a_full_mailbox_after_is_delivered_and_a_tick_is_a_dead_letter():
    received = []
    async with RecordingSystem() as system:
        ref = system.spawn(Worker, received, mailbox=1)
        await ref.ask(lambda worker: (worker.context.every(2, "tick"), worker.context.after(3, "once")))
        blocker = await block_actor(ref)
        await asyncio.sleep(5)
        blocker.release()
    assert (received, system.dead_messages) == (["tick", "once"], ["tick"])


@in_virtual_time
async def test_the_virtual_clock_waits_for_a_thread_actor():
    async with RecordingSystem() as system:
        ref = system.spawn(Worker, thread=True)
        assert await ref.ask(lambda _: time.sleep(0.02) or "in time", timeout=3600) == "in time"


@in_virtual_time
async def test_a_probe_replies_and_reports_failed_expectations():
    async with RecordingSystem() as system:
        probe = Probe(system, name="probe", reply=str.upper)
        assert await probe.ref.ask("a") == "A"
        await probe.expect("a")
        await probe.expect_nothing(3600)
        with pytest.raises(AssertionError, match="probe got no message in 3 s"):
            await probe.expect("b")
        probe.ref.tell("c")
        with pytest.raises(AssertionError, match="expected 'b', but got 'c'"):
            await probe.expect("b")
        probe.ref.tell("d")
        with pytest.raises(AssertionError, match="expected nothing, but got 'd'"):
            await probe.expect_nothing()


@pytest.mark.parametrize("timer", ["after", "every"])
@pytest.mark.parametrize("wait_start_time", [0, 5])
@in_virtual_time
async def test_timers_of_an_actor_that_a_handler_awaits_fire_during_scope_exit(timer, wait_start_time):
    async def run_job(ctx):
        getattr(ctx, timer)(1, "due")
        return await ctx.receive()

    async def wait_for_job(worker):
        await asyncio.sleep(wait_start_time)
        return await ref.result()

    async with RecordingSystem() as system:
        ref, client = system.spawn(run_job), system.spawn(Worker)
        client.tell(wait_for_job)
    assert (await client.result(), system.dead_messages) == ("due", [])


@in_virtual_time
async def test_a_tick_skipped_during_scope_exit_still_flushes_a_later_batch():
    class Batcher(Actor):
        def on_start(self):
            self.pending_replies = []
            self.context.every(1, "flush")

        def receive(self, message):
            if message != "flush":
                self.pending_replies.append(self.context.defer_reply())
            while message == "flush" and self.pending_replies:
                self.pending_replies.pop().set_result("flushed")

    async def ask_after_delay(worker):
        await asyncio.sleep(2.5)
        return await batcher.ask("item")

    async with RecordingSystem() as system:
        batcher, client = system.spawn(Batcher), system.spawn(Worker)
        client.tell(ask_after_delay)
    assert await client.result() == "flushed"


@pytest.mark.parametrize("delay", [0, 5], ids=["awaited first", "due first"])
@in_virtual_time
async def test_timers_of_an_awaited_actors_descendants_fire_during_scope_exit(delay):
    async def run_job(ctx):
        ctx.after(1, "done")
        await ctx.receive()

    async def wait_for_children(ctx):
        jobs = ctx.pool(run_job, size=2)
        await asyncio.sleep(delay)
        await jobs.result(timeout=60)

    async with RecordingSystem() as system:
        system.spawn(wait_for_children)
    assert get_loop_time() == max(delay, 1)


@in_virtual_time
async def test_child_timers_stop_once_an_awaited_parent_has_returned():
    async def handle_ticks_slowly(ctx):
        ctx.every(1, "tick")
        async for _ in ctx:
            await asyncio.sleep(2)

    async def run_parent(ctx):
        ctx.spawn(handle_ticks_slowly)
        await asyncio.sleep(5)

    async def wait_for_children(ctx):
        await ctx.spawn(run_parent).result(timeout=60)

    async with RecordingSystem() as system:
        system.spawn(wait_for_children)


@on_both_loops
async def test_timers_with_one_delay_fire_in_order_and_are_cancelled_separately():
    async def receive_uncancelled(ctx):
        timers = [ctx.after(0.002, index) for index in range(1000)]
        for timer in timers[::2]:
            timer.cancel()
        return [await ctx.receive() for _ in range(500)]

    async with RecordingSystem() as system:
        assert await system.spawn(receive_uncancelled).result() == list(range(1, 1000, 2))
    assert system.dead_messages == []


@on_both_loops
async def test_timer_fires_after_one_with_the_same_delay_was_cancelled_or_has_fired():
    async def restart_timer(ctx):
        ctx.after(0, "cancelled").cancel()
        messages = []
        for index in range(20):
            ctx.after(0, index)
            messages.append(await ctx.receive(timeout=10))
        return messages

    async with RecordingSystem() as system:
        assert await system.spawn(restart_timer).result() == list(range(20))


@on_both_loops
async def test_timer_started_after_a_blocking_call_waits_for_its_whole_delay():
    async def measure_second_timer(ctx):
        ctx.after(0.05, "first")
        time.sleep(0.04)
        start = time.monotonic()
        ctx.after(0.05, "second")
        await ctx.receive(where="second".__eq__)
        return time.monotonic() - start

    async with RecordingSystem() as system:
        assert await system.spawn(measure_second_timer).result() > 0.045
