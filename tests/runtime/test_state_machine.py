"""Random programs over the whole runtime, checked against its guarantees."""

import asyncio
import contextlib
import logging
from collections import Counter
from dataclasses import dataclass, field

import pytest
import uvloop
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from tests.runtime.support import InjectedError, run_loop_iterations
from uvactor import Actor, ActorError, ActorSystem, MailboxFull, Restart, State

ACTOR_KINDS = st.sampled_from(["def", "async", "function", "pool", "keyed pool"])
POLICIES = st.sampled_from(["escalate", "stop", "resume", Restart(2, 3600), Restart(100, 3600)])
ACTIONS = st.sampled_from(["reply", "reply", "crash", "suspend", "defer", "timer", "child", "ask", "watch"])
ITERATION_COUNTS = st.integers(0, 3)


@dataclass(eq=False)
class Job:
    number: int
    action: str
    other: object = None
    outcomes: list = field(default_factory=list)


class ExecutionLog:
    """The jobs of one program, their outcomes, and the guarantee violations that actors observed."""

    def __init__(self):
        self.jobs = []
        self.last_job_numbers = {}
        self.running = set()
        self.live_instance_counts = Counter()
        self.violations = []

    def create_job(self, action, other=None):
        self.jobs.append(Job(len(self.jobs), action, other))
        return self.jobs[-1]

    def record_dead_letter(self, envelope):
        if isinstance(envelope.message, Job):
            envelope.message.outcomes.append("dead")

    def handle_job(self, ctx, job):
        if not isinstance(job, Job):
            return None
        job.outcomes.append("handled")
        if ctx in self.running:
            self.violations.append(f"job {job.number} overlapped another")
        if job.other is not None:  # Sent by the state machine, not by an actor.
            if job.number < self.last_job_numbers.get(ctx.ref, -1):
                self.violations.append(f"job {job.number} was handled out of order")
            self.last_job_numbers[ctx.ref] = job.number
        return self.perform_action(ctx, job)

    def perform_action(self, ctx, job):
        match job.action:
            case "crash":
                raise InjectedError
            case "suspend" | "ask":
                return self.suspend_handler(ctx, job)
            case "defer":
                asyncio.get_running_loop().call_soon(ctx.defer_reply().set_result, job)
            case "timer":
                ctx.after(3600, self.create_job("reply"))
            case "child":
                ctx.spawn(SyncActor, self).tell(
                    self.create_job("crash" if job.number % 3 == 0 else "suspend")
                )
            case "watch":
                ctx.watch(job.other)
        return job

    async def suspend_handler(self, ctx, job):
        self.running.add(ctx)
        try:
            await run_loop_iterations(job.number % 4)
            if job.action == "ask":
                await self.send_job(job.other.ask, self.create_job("reply"))
        finally:
            self.running.discard(ctx)
        return job

    async def send_job(self, method, job):
        try:
            if await method(job) not in (job, None):
                self.violations.append(f"job {job.number} got the reply of another job")
        except ActorError, InjectedError:
            job.outcomes.append("refused")
        except asyncio.CancelledError:
            job.outcomes.append("refused")
            raise


class SyncActor(Actor):
    def __init__(self, log):
        self.log = log

    def on_start(self):
        self.log.live_instance_counts[self] += 1

    def receive(self, job):
        return self.log.handle_job(self.context, job)

    def on_stop(self):
        self.log.live_instance_counts[self] -= 1


class AsyncActor(SyncActor):
    async def on_start(self):
        await run_loop_iterations(1)
        super().on_start()

    async def receive(self, job):
        result = super().receive(job)
        return await result if asyncio.iscoroutine(result) else result

    async def on_stop(self):
        await run_loop_iterations(2)
        super().on_stop()


async def run_function_actor(ctx, log):
    async for job in ctx:
        result = log.handle_job(ctx, job)
        ctx.reply(await result if asyncio.iscoroutine(result) else result)


class RuntimeStateMachine(RuleBasedStateMachine):
    actors = Bundle("actors")

    def __init__(self, loop_factory):
        super().__init__()
        self.loop = loop_factory()
        self.log = ExecutionLog()
        self.refs = []
        self.call_tasks = []
        self.scope_tasks = []
        self.scopes = {}
        self.exit_requested = asyncio.Event()
        self.system = ActorSystem(on_dead_letter=self.log.record_dead_letter)
        self.loop.set_exception_handler(lambda _, context: self.log.violations.append(context))
        self.main = self.loop.create_task(self.run_system())
        self.run_iterations(2)

    async def run_system(self):
        async with self.system:
            await self.exit_requested.wait()

    async def run_scope(self, strategy):
        with contextlib.suppress(ExceptionGroup):
            async with self.system.scope(strategy=strategy) as self.scopes[strategy]:
                await self.exit_requested.wait()

    def run_iterations(self, iteration_count):
        self.loop.run_until_complete(run_loop_iterations(iteration_count))

    def start_call(self, coroutine, iteration_count):
        self.call_tasks.append(self.loop.create_task(coroutine))
        self.run_iterations(iteration_count)

    @rule(
        target=actors,
        actor_kind=ACTOR_KINDS,
        policy=POLICIES,
        mailbox=st.sampled_from([1, 3, 100]),
        daemon=st.booleans(),
        strategy=st.sampled_from(["one_for_one", "one_for_all", "rest_for_one"]),
    )
    def spawn(self, actor_kind, policy, mailbox, daemon, strategy):
        options = {"on_failure": policy, "mailbox": mailbox, "daemon": daemon, "timeout": 3600}
        while True:
            try:
                scope = self.scopes[strategy]
                if actor_kind == "function" and policy != "resume":
                    ref = scope.spawn(run_function_actor, self.log, **options)
                elif "pool" in actor_kind:
                    key = (lambda job: job.number) if actor_kind == "keyed pool" else None
                    ref = scope.pool(AsyncActor, self.log, size=2, key=key, **options)
                else:
                    ref = scope.spawn(AsyncActor if actor_kind == "async" else SyncActor, self.log, **options)
            except KeyError, RuntimeError:  # The scope has failed or has not been entered.
                self.scope_tasks.append(self.loop.create_task(self.run_scope(strategy)))
                self.run_iterations(1)
            else:
                self.refs.append(ref)
                return ref

    @rule(
        ref=actors,
        other=actors,
        actions=st.lists(ACTIONS, min_size=1, max_size=4),
        iteration_count=ITERATION_COUNTS,
    )
    def tell(self, ref, other, actions, iteration_count):
        async def tell_all():
            for job in [self.log.create_job(action, other) for action in actions]:
                try:
                    ref.tell(job)
                except MailboxFull:
                    job.outcomes.append("refused")

        self.loop.run_until_complete(tell_all())
        self.run_iterations(iteration_count)

    @rule(
        ref=actors,
        other=actors,
        method_name=st.sampled_from(["ask", "send"]),
        action=ACTIONS,
        iteration_count=ITERATION_COUNTS,
    )
    def ask_or_send(self, ref, other, method_name, action, iteration_count):
        # The call may yield to the loop before it enqueues; two extra iterations fix its order.
        self.start_call(
            self.log.send_job(getattr(ref, method_name), self.log.create_job(action, other)),
            iteration_count + 2,
        )

    @rule(
        ref=actors, method_name=st.sampled_from(["stop", "kill", "result"]), iteration_count=ITERATION_COUNTS
    )
    def terminate_or_join(self, ref, method_name, iteration_count):
        async def call():
            with contextlib.suppress(ActorError):
                await getattr(ref, method_name)()
            assert ref.state is not State.RUNNING

        self.start_call(call(), iteration_count)

    @rule(offset_from_end=st.integers(1, 3), iteration_count=ITERATION_COUNTS)
    def cancel_call(self, offset_from_end, iteration_count):
        for task in self.call_tasks[-offset_from_end:][:1]:
            task.cancel()
        self.run_iterations(iteration_count)

    @invariant()
    def check_order_and_single_delivery(self):
        assert self.log.violations == []
        assert all(
            job.outcomes.count("handled") <= 1 and job.outcomes.count("dead") <= 1 for job in self.log.jobs
        )

    def teardown(self):
        with contextlib.closing(self.loop):
            self.exit_requested.set()
            tasks = [self.main, *self.scope_tasks, *self.call_tasks]
            done, pending = self.loop.run_until_complete(asyncio.wait(tasks, timeout=20))
            assert not pending, self.system.snapshot()
            assert [task.exception() for task in done if not task.cancelled() and task.exception()] == []
            self.run_iterations(1)
            assert asyncio.all_tasks(self.loop) == set()
            assert all(timer.cancelled() for timer in getattr(self.loop, "_scheduled", []))
        assert len(self.system.snapshot()) == 0
        assert all(ref.state is not State.RUNNING for ref in self.refs)
        assert set(self.log.live_instance_counts.values()) <= {0}
        assert [job for job in self.log.jobs if not job.outcomes] == []
        self.check_order_and_single_delivery()


@pytest.mark.parametrize(
    "loop_factory", [uvloop.new_event_loop, asyncio.SelectorEventLoop], ids=["uvloop", "asyncio"]
)
def test_the_guarantees_hold_for_random_programs(loop_factory, caplog):
    caplog.set_level(logging.CRITICAL, "uvactor")
    run_state_machine_as_test(
        lambda: RuntimeStateMachine(loop_factory), settings=settings(stateful_step_count=40)
    )
