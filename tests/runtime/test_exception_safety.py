"""No exception leaves an actor between states, and no cancellation reaches another message."""

import asyncio
import gc
import logging
import re
import sys
import weakref
from pathlib import Path

import pytest

import uvactor
from tests.runtime.support import AsyncWorker, InjectedError, RecordingSystem, Worker, in_virtual_time
from uvactor import ActorSystem, State
from uvactor.testing import run_virtual

CORE_DIRECTORY = Path(uvactor.__file__).parent / "_core"


@pytest.mark.parametrize("hook_name", ["on_crash", "on_dead_letter", "on_message"])
@in_virtual_time
async def test_system_exit_in_a_hook_exits_the_system(hook_name):
    async def run_system():
        async with ActorSystem(**{hook_name: lambda *_: sys.exit(3)}) as system:
            ref = system.spawn(Worker, on_failure="stop")
            ref.tell(InjectedError())
            ref.tell("undelivered")

    with pytest.raises(SystemExit, match="3"):
        await run_system()


@in_virtual_time
async def test_a_cancelled_error_in_a_watcher_is_logged(caplog):
    future = asyncio.Future()
    future.cancel()
    async with RecordingSystem() as system:
        ref = system.spawn(Worker)
        ref.add_watcher(lambda _: future.result())
    assert ref.state is State.COMPLETED
    assert "raised CancelledError" in caplog.text


@in_virtual_time
async def test_a_failing_log_filter_is_reported_on_stderr(capsys):
    def reject_record(record):
        raise LookupError

    logging.getLogger("uvactor").addFilter(reject_record)
    try:
        async with RecordingSystem() as system:
            ref = system.spawn(Worker, on_failure="resume")
            ref.tell(InjectedError())
            assert await ref.ask("next") == "next"
    finally:
        logging.getLogger("uvactor").removeFilter(reject_record)
    assert "raised InjectedError and resumes" in capsys.readouterr().err


@in_virtual_time
async def test_a_reply_is_passed_on_without_being_inspected():
    async with RecordingSystem() as system:
        reply = await system.spawn(Worker).ask(lambda _: weakref.proxy(Worker()))
    assert type(reply) is weakref.ProxyType


@in_virtual_time
async def test_watching_an_invalid_object_leaves_the_actor_usable():
    async with RecordingSystem() as system:
        ref = system.spawn(Worker)
        with pytest.raises(AttributeError):
            await ref.ask(lambda worker: worker.context.watch("name"))
    assert ref.state is State.COMPLETED


@in_virtual_time
async def test_a_withdrawn_cancellation_reaches_no_later_await():
    async def cancel_empty_group(worker):
        async with asyncio.TaskGroup() as group:
            group.cancel()

    async def cancel_then_sleep(worker):
        await cancel_empty_group(worker)
        return await asyncio.sleep(1, "done")

    async with RecordingSystem() as system:
        ref = system.spawn(AsyncWorker)
        for _ in range(2):
            ref.tell(cancel_empty_group)
            assert await ref.ask(lambda _: asyncio.sleep(1, "done")) == "done"
            assert await ref.ask(cancel_then_sleep) == "done"


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_asynchronous_exception_in_any_runtime_frame_ends_the_program(caplog):
    """Raise `SystemExit` on entry to the n-th function of the core, as a signal handler could, for each n."""

    async def forward_message(worker):
        await asyncio.sleep(0)
        await worker.received.ask(lambda _: asyncio.sleep(1))
        worker.received.tell("told")

    async def run_scenario(call_index):
        def interrupt(frame, event, argument):
            nonlocal call_index
            if event == "call" and frame.f_code.co_filename.startswith(str(CORE_DIRECTORY)):
                call_index -= 1
                if call_index < 0:
                    raise SystemExit  # which also removes this profile function

        # A hang would leave the virtual clock with this timer alone.
        asyncio.get_running_loop().call_later(1000, hangs.append, call_index)
        asyncio.get_running_loop().call_later(1001, sys.exit)
        async with ActorSystem() as system:
            ref = system.spawn(AsyncWorker, system.spawn(AsyncWorker))
            sys.setprofile(interrupt)
            try:
                await ref.ask(forward_message)
                await ref.stop()
            finally:
                sys.setprofile(None)

    caplog.set_level(logging.CRITICAL)
    hangs = []
    for call_index in range(1000):
        try:
            run_virtual(run_scenario(call_index))
            break
        except SystemExit:
            pass
    gc.collect()  # interrupted coroutines warn when they are collected
    assert call_index > 0
    assert hangs == []


def test_only_the_state_machine_assigns_an_actors_state():
    assignment = re.compile(r"\.(phase|status|exit_reason|is_open|is_interrupted)(: [\w |]+)? = ")
    counts = {path.name: len(assignment.findall(path.read_text())) for path in CORE_DIRECTORY.rglob("*.py")}
    assert {name for name, count in counts.items() if count} == {"states.py", "cell.py"}
    assert counts["cell.py"] == 5  # the initial values


async def test_attributes_of_compiled_classes_can_be_deleted_without_a_crash():
    async with RecordingSystem() as system:
        ref = system.spawn(Worker)
        for name in ("name", "state"):
            with pytest.raises(AttributeError):
                delattr(ref, name)
        assert await ref.ask(1) == 1
