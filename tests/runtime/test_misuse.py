"""Invalid use of the API raises an error that states the correct use."""

import re
import subprocess
import sys

import pytest

from tests.runtime.support import AsyncWorker, RecordingSystem, Worker
from uvactor import Actor, ActorFailed, ActorSystem, Restart
from uvactor.extras import MissingExtra, require


async def run_function_actor(ctx):
    pass


@pytest.mark.parametrize(
    ("invalid_call", "error_class", "expected_text"),
    [
        (lambda system: system.spawn(Worker()), TypeError, "spawn(Worker, *args), not Worker(...)"),
        (lambda system: system.spawn(run_function_actor(None)), TypeError, "without calling it"),
        (lambda system: system.spawn(dict), TypeError, "derive it from uvactor.Actor"),
        (lambda system: system.spawn(3), TypeError, "an Actor subclass or an `async def`"),
        (lambda system: system.spawn(Worker, received=[]), TypeError, "functools.partial"),
        (lambda system: system.spawn(Worker, mailbox=0), ValueError, "mailbox must be at least 1"),
        (lambda system: system.spawn(Worker, mailbox=1.5), TypeError, "mailbox must be an int"),
        (lambda system: system.spawn(Worker, on_failure="restart"), ValueError, "Restart(...)"),
        (lambda system: system.spawn(Worker, on_failure=Restart), ValueError, "Restart(...)"),
        (lambda system: system.spawn(Worker, timeout=-1), ValueError, "timeout must be at least 0"),
        (lambda system: system.spawn(Worker, timeout=float("nan")), ValueError, "timeout"),
        (lambda system: system.spawn(Worker, name="two\nlines"), ValueError, "printable"),
        (lambda system: system.spawn(Worker, name=3), TypeError, "name must be a str"),
        (lambda system: system.spawn(run_function_actor, on_failure="resume"), ValueError, "can't resume"),
        (lambda system: system.spawn(run_function_actor, thread=True), ValueError, "blocking `def receive`"),
        (lambda system: system.spawn(AsyncWorker, thread=True), ValueError, "blocking `def receive`"),
        (lambda system: system.pool(Worker, size=0), ValueError, "size must be at least 1"),
        (lambda system: system.pool(Worker, size=1, key="id"), TypeError, "function of the message"),
        (lambda system: system.scope(strategy="all"), ValueError, "one_for_all"),
        (lambda system: system.scope().spawn(Worker), RuntimeError, "`async with`"),
        (lambda system: ActorSystem().spawn(Worker), RuntimeError, "`async with`"),
        (lambda system: ActorSystem(on_crash=run_function_actor), TypeError, "plain `def`"),
        (lambda system: Restart(limit=-1), ValueError, "limit"),
        (lambda system: Restart(within=0), ValueError, "within"),
        (lambda system: Restart(backoff="1s"), TypeError, "backoff must be a number of seconds"),
        (lambda system: Worker().context, AttributeError, "spawn(Worker)"),
    ],
)
async def test_an_invalid_call_raises_immediately(invalid_call, error_class, expected_text):
    async with RecordingSystem() as system:
        with pytest.raises(error_class, match=re.escape(expected_text)):
            invalid_call(system)
        assert len(system.snapshot()) == 0


async def test_a_closed_scope_rejects_spawn_and_reentry():
    async with RecordingSystem() as system:
        ref = system.spawn(Worker)
        context = await ref.ask(lambda worker: worker.context)
    for scope in (system, context):
        with pytest.raises(RuntimeError, match="closed"):
            scope.spawn(Worker)
    with pytest.raises(RuntimeError, match="only once"):
        await system.__aenter__()


async def test_invalid_calls_inside_an_actor_raise_descriptive_errors():
    async with RecordingSystem() as system:
        with pytest.raises(NotImplementedError, match="defines no receive"):
            await system.spawn(Actor).ask(1)
        with pytest.raises(RuntimeError, match="replies by returning"):
            await system.spawn(Worker).ask(lambda worker: worker.context.reply(1))
        with pytest.raises(ValueError, match="more than 0"):
            await system.spawn(Worker).ask(lambda worker: worker.context.every(0, 1))
        with pytest.raises(ActorFailed) as raised:
            await system.spawn(lambda: 3, on_failure="stop").result()
        assert "returned a int, not an Actor" in str(raised.value.__cause__)


@pytest.mark.parametrize("timeout", ["5", float("nan")])
async def test_an_invalid_timeout_is_rejected_before_the_message_is_sent(timeout):
    received = []
    async with RecordingSystem() as system:
        with pytest.raises((TypeError, ValueError)):
            await system.spawn(Worker, received).ask(1, timeout=timeout)
    assert (received, system.dead_messages) == ([], [])


def test_a_missing_extra_names_its_install_command():
    with pytest.raises(MissingExtra, match=re.escape("pip install 'uvactor[agents]'")):
        require("agents", "sys", "no_such_module")


def test_importing_the_runtime_loads_no_extra():
    program = "import sys, uvactor; print(*sys.modules)"
    completed_process = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    optional_modules = {
        "aiohttp",
        "pydantic",
        "nats",
        "click",
        "uvactor.agents",
        "uvactor_servers",
        "uvactor_bench",
    }
    assert "uvactor" in completed_process.stdout.split()
    assert optional_modules.isdisjoint(completed_process.stdout.split())


async def test_assigning_to_the_context_attribute_is_rejected():
    class Chat(Worker):
        def __init__(self):
            self.context = ["earlier messages"]

    async with RecordingSystem() as system:
        with pytest.raises(ActorFailed) as failure:
            await system.spawn(Chat, on_failure="stop").result()
    assert "rename yours" in str(failure.value.__cause__)
