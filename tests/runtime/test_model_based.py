"""Random programs on the virtual clock terminate, lose no message and report no false deadlock.

`UVACTOR_MODEL_SEEDS=START:STOP` selects the seeds. A failure prints a minimised program, which
`find_violations` runs again.
"""

import asyncio
import contextlib
import logging
import os
from collections import Counter, defaultdict
from dataclasses import dataclass

import pytest

from tests.runtime.random_programs import ActorDefinition, Program, Step, generate_program, minimize_program
from tests.runtime.support import InjectedError, get_loop_time
from uvactor import Actor, ActorError, ActorFailed, ActorSystem, Deadlock, Ref, Restart, State
from uvactor.testing import run_virtual

SEEDS = range(*map(int, os.environ.get("UVACTOR_MODEL_SEEDS", "0:600").split(":")))
SEEDS_PER_TEST = 200
HANG_TIMEOUT = 300  # Virtual seconds; far longer than the sum of any program's delays.


@dataclass(eq=False)
class Message:
    number: int
    steps: tuple[Step, ...]
    is_accepted: bool = False  # The sender was told that it is enqueued, so it must be accounted for.
    handler_ref: Ref | None = None
    handled_count: int = 0
    dead_letter_count: int = 0
    is_completed: bool = False


@dataclass(eq=False)
class Wait:
    caller: Ref | None
    target: Ref
    message: Message | None = None  # None for a wait for termination.
    end_time: float = float("inf")


class WaitForModel:
    """An independent wait-for graph, built only from what the program observes.

    It has every edge of the real graph and possibly more, so a `Deadlock` for a wait that is not
    blocked in this graph is certainly false.
    """

    def __init__(self):
        self.waits = []
        self.children = defaultdict(list)
        self.pools = {}  # Maps each pool to whether it routes by key. Its members are its children.
        self.restart_group = []
        self.terminating = set()  # Actors that have been asked to stop, or have failed, at any time.

    def get_subtrees(self, roots):
        refs = set(roots)
        return refs.union(*(self.get_subtrees(self.children[ref]) for ref in refs))

    def is_deadlocked(self, victim_wait):
        """Compute the greatest set of actors that each wait for a member of the set."""
        # A wait that ended at this instant may have been pending when the detector ran.
        waits = [wait for wait in self.waits if wait.end_time >= get_loop_time()]
        is_group_restarting = not self.terminating.isdisjoint(self.restart_group)
        terminating = self.get_subtrees(
            [*self.terminating, *(self.restart_group if is_group_restarting else [])]
        )
        blocked = {wait.caller for wait in waits if wait.caller} | terminating

        def is_wait_blocked(wait):
            if wait.message and wait.message.handler_ref:
                return wait.message.handler_ref in blocked
            if wait.message is None:  # An actor terminates after its descendants.
                return not blocked.isdisjoint(self.get_subtrees([wait.target]))
            if wait.target in blocked or wait.target not in self.pools:
                return wait.target in blocked
            members = [member for member in self.children[wait.target] if member.state is State.RUNNING]
            if self.pools[wait.target]:
                return not blocked.isdisjoint(members)
            return all(member in blocked or member in self.terminating for member in members)

        def is_blocked_by_own_work(ref):
            if ref in terminating and not blocked.isdisjoint(self.children[ref]):
                return True
            return any(wait.caller is ref and is_wait_blocked(wait) for wait in waits)

        def is_actor_blocked(ref):
            is_in_group = ref in terminating and ref in self.restart_group
            return any(map(is_blocked_by_own_work, self.restart_group if is_in_group else [ref]))

        while unblocked := {ref for ref in blocked if not is_actor_blocked(ref)}:
            blocked -= unblocked
        return victim_wait.caller is not None and is_wait_blocked(victim_wait)


class ScriptedActor(Actor):
    def __init__(self, execution, index, members):
        self.execution = execution
        self.definition = execution.start_instance(self.context, index, members)

    def on_start(self):
        self.execution.running_instances[self] += 1

    async def receive(self, message):
        return await self.execution.handle_message(self.context, message)

    async def on_stop(self):
        self.execution.running_instances[self] -= 1
        await self.execution.run_steps(self.context, self.definition.on_stop)


async def run_scripted_function(ctx, execution, index, members):
    definition = execution.start_instance(ctx, index, members)
    try:
        async for message in ctx:
            ctx.reply(await execution.handle_message(ctx, message))
    finally:
        execution.model.terminating.add(ctx.ref)
        await execution.run_steps(ctx, definition.on_stop)


class Execution:
    """One run of a `Program`, and the violations that it observed."""

    def __init__(self, program):
        self.program = program
        self.model = WaitForModel()
        self.refs = {}  # The latest reference for each index of `program.actors`.
        self.messages = []
        self.running_instances = Counter()
        self.deadlock_count = 0
        self.violations = []

    def spawn_actor(self, scope, index):
        definition = self.program.actors[index]
        options = {name: getattr(definition, name) for name in ("on_failure", "mailbox", "daemon", "timeout")}
        members = []
        if "pool" in definition.kind:
            key = (lambda message: message.number) if definition.kind == "keyed pool" else None
            ref = scope.pool(ScriptedActor, self, index, members, size=2, key=key, **options)
            self.model.children[ref] = members
            self.model.pools[ref] = key is not None
        else:
            factory = run_scripted_function if definition.kind == "function" else ScriptedActor
            ref = scope.spawn(factory, self, index, members, **options)
        self.refs[index] = ref
        return ref

    def start_instance(self, ctx, index, members):
        """Register a new instance, spawn its children, and return its definition."""
        members.append(ctx.ref)
        if index is None:
            return ActorDefinition()
        for child_index, child in enumerate(self.program.actors):
            if child.parent == index:
                self.model.children[ctx.ref].append(self.spawn_actor(ctx, child_index))
        return self.program.actors[index]

    def create_message(self, steps):
        self.messages.append(Message(len(self.messages), steps))
        return self.messages[-1]

    def record_dead_letter(self, envelope):
        envelope.message.dead_letter_count += 1

    async def handle_message(self, ctx, message):
        message.handled_count += 1
        message.handler_ref = ctx.ref
        await self.run_steps(ctx, message.steps)
        message.is_completed = True
        return message

    async def run_steps(self, ctx, steps):
        for step in steps:
            await self.run_step(ctx, step)

    async def run_step(self, ctx, step):
        match step.operation:
            case "sleep":
                await asyncio.sleep(step.seconds)
            case "raise":
                raise InjectedError
            case "stop self":
                self.model.terminating.add(ctx.ref)
                ctx.stop()
            case "gather":
                await asyncio.gather(*(self.run_step(ctx, branch) for branch in step.steps))
            case "task group":
                async with asyncio.TaskGroup() as group:
                    for branch in step.steps:
                        group.create_task(self.run_step(ctx, branch))
            case "scope":
                await self.run_nested_scope(ctx, step)
            case _ if step.target in self.refs:  # A child exists only once its parent has started.
                await self.call_actor(ctx, step, self.refs[step.target])

    async def run_nested_scope(self, ctx, step):
        async with contextlib.AsyncExitStack() as stack:
            try:
                scope = await stack.enter_async_context(ctx.scope())
            except RuntimeError:  # A terminating actor cannot open a scope.
                return
            ref = scope.spawn(ScriptedActor, self, None, [], on_failure="stop")
            ref.tell(message := self.create_message(step.steps))
            message.is_accepted = True
            with self.record_wait(Wait(ctx.ref, ref)):
                await stack.aclose()

    async def call_actor(self, ctx, step, ref):
        message = self.create_message(step.steps) if step.operation in ("tell", "send", "ask") else None
        if step.operation == "tell":
            with contextlib.suppress(ActorError):
                ref.tell(message)
                message.is_accepted = True
            return
        if step.operation in ("stop", "kill"):
            self.model.terminating.add(ref)
        with self.record_wait(Wait(ctx and ctx.ref, ref, message)):
            if step.operation == "ask":
                await self.ask_actor(ref, message, step.seconds)
            elif step.operation == "send":
                await ref.send(message)
                message.is_accepted = True
            else:
                await (
                    ref.result(step.seconds) if step.operation == "result" else getattr(ref, step.operation)()
                )
                if ref.state is State.RUNNING:
                    self.violations.append(f"early return: {step.operation}() of a running actor")

    async def ask_actor(self, ref, message, timeout):
        try:
            reply = await ref.ask(message, timeout)
        except TimeoutError:
            message.is_accepted = True
            raise
        if reply is not message:
            self.violations.append(f"wrong reply: {reply} for {message}")

    @contextlib.contextmanager
    def record_wait(self, wait):
        """Add `wait` to the model, suppress the errors that it may raise, and verify a `Deadlock`."""
        self.model.waits.append(wait)
        try:
            yield
        except Deadlock as error:
            self.deadlock_count += 1
            if not self.model.is_deadlocked(wait):
                self.violations.append(f"false deadlock: {error}")
        except ActorError, InjectedError, TimeoutError:
            pass
        finally:
            wait.end_time = get_loop_time()

    def record_crash(self, ref, error):
        self.model.terminating.add(ref)
        if not isinstance(error, InjectedError | TimeoutError | ActorError):
            self.violations.append(f"unexpected crash: {error!r}")

    async def run_scope_body(self, system, scope, tasks):
        for index, definition in enumerate(self.program.actors):
            if definition.parent is None:
                ref = self.spawn_actor(scope if definition.in_nested_scope else system, index)
                is_restartable = isinstance(definition.on_failure, Restart)
                if definition.in_nested_scope and is_restartable and self.program.strategy != "one_for_one":
                    self.model.restart_group.append(ref)
        try:
            for step in self.program.steps:
                if step.operation == "sleep":
                    await asyncio.sleep(step.seconds)
                else:
                    tasks.append(asyncio.create_task(self.run_step(None, step)))
            await asyncio.sleep(0)
            if self.program.body_raises:
                raise InjectedError
        finally:
            self.model.terminating.update(self.refs.values())

    def abort_hung_program(self, system):
        loop = asyncio.get_running_loop()
        self.violations.append(f"hang: {system.snapshot()}")
        loop.call_later(HANG_TIMEOUT, self.abort_hung_program, system)  # Closing the loop may hang as well.
        loop.stop()

    async def run_program(self):
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda _, context: self.violations.append(f"loop error: {context}"))
        system = ActorSystem(on_dead_letter=self.record_dead_letter, on_crash=self.record_crash)
        loop.call_later(HANG_TIMEOUT, self.abort_hung_program, system)
        tasks = []
        with contextlib.suppress(InjectedError, ActorFailed):
            async with system, system.scope(strategy=self.program.strategy) as scope:
                await self.run_scope_body(system, scope, tasks)
        await asyncio.gather(*tasks)
        if len(system.snapshot()) or any(self.running_instances.values()):
            self.violations.append(f"missing on_stop: {system.snapshot()}")
        for message in self.messages:
            outcome_count = message.handled_count + message.dead_letter_count
            if message.is_accepted and outcome_count == 0:
                self.violations.append(f"lost message: {message}")
            # The message that a restart interrupts is both handled and a dead letter.
            if message.handled_count > 1 or message.dead_letter_count + message.is_completed > 1:
                self.violations.append(f"duplicate message: {message}")


def execute_program(program):
    execution = Execution(program)
    try:
        run_virtual(execution.run_program())
    except RuntimeError:
        if not execution.violations:  # `abort_hung_program` stops the loop, which raises this error.
            raise
    return execution


def find_violations(program):
    return execute_program(program).violations


@pytest.fixture(autouse=True)
def disable_runtime_log(caplog):
    caplog.set_level(logging.CRITICAL, "uvactor")


@pytest.mark.parametrize("first_seed", SEEDS[::SEEDS_PER_TEST])
def test_random_programs_terminate_without_lost_messages_or_false_deadlocks(first_seed):
    for seed in range(first_seed, min(first_seed + SEEDS_PER_TEST, SEEDS.stop)):
        program = generate_program(seed)
        if violations := find_violations(program):
            category = violations[0].partition(":")[0]
            program = minimize_program(
                program,
                lambda candidate, category=category: category in "".join(find_violations(candidate)[:1]),
            )
            pytest.fail(f"seed {seed}: {program}\n{find_violations(program)[0]}", pytrace=False)


MUTUAL_ASK = Program(
    actors=(ActorDefinition(), ActorDefinition()),
    steps=(Step("ask", 0, steps=(Step("ask", 1, steps=(Step("ask", 0),)),)), Step("sleep", seconds=1)),
)


def test_the_model_accepts_a_real_deadlock():
    execution = execute_program(MUTUAL_ASK)
    assert (execution.deadlock_count, execution.violations) == (1, [])


def test_the_model_rejects_a_deadlock_error_without_a_cycle():
    async def raise_false_deadlock(ref, message, timeout):
        if message.number == 1:
            raise Deadlock("injected")
        await ref.ask(message)

    execution = Execution(MUTUAL_ASK)
    execution.ask_actor = raise_false_deadlock
    run_virtual(execution.run_program())
    assert execution.violations == ["false deadlock: injected"]
