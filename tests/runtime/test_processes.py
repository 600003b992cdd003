"""Process actors: serialization, crashes, kills and the lifetime of the child process."""

import asyncio
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import traceback

import numpy
import psutil
import pytest
from opentelemetry import baggage, context
from opentelemetry.sdk.trace import TracerProvider

from tests.runtime.isolated_actors import (
    CommandActor,
    FailsToUnpickle,
    FormattingError,
    HookRecorder,
    TraceReader,
    TwoArgumentError,
    UnpicklableAttributeError,
    raise_exception_group,
    raise_local_error,
    request_id,
    terminate_forked_process,
)
from tests.runtime.support import RecordingSystem, has_exited, on_both_loops, wait_until
from tests.runtime.test_batching import grow_batch_size
from uvactor import ActorFailed, ActorStopped, Restart, State, lowlevel


@on_both_loops
async def test_hooks_run_in_a_child_that_is_reaped_with_its_descriptors_and_subprocesses(tmp_path):
    async with RecordingSystem() as system:
        await system.spawn(CommandActor, process=True).stop()  # The loop opens some descriptors lazily.
        descriptor_count = psutil.Process().num_fds()
        ref = system.spawn(HookRecorder, tmp_path / "hooks", process=True)
        pid, subprocess_pid = await ref.ask(("get_pid",)), await ref.ask(("start_subprocess",))
        assert psutil.Process(pid).ppid() == os.getpid()
        await ref.stop()
        assert (psutil.pid_exists(pid), psutil.Process().num_fds()) == (False, descriptor_count)
        await wait_until(lambda: has_exited(subprocess_pid))
    assert (tmp_path / "hooks").read_text().split() == ["__init__", "on_start", "on_stop"]
    assert await ref.result() == subprocess_pid


async def test_large_buffers_arrive_intact():
    array = numpy.random.default_rng(0).random((1000, 750))
    read_only = array.copy()
    read_only.flags.writeable = False
    arrays = [array, array.T, array[::2, ::3], read_only, numpy.empty(0)]
    others = [bytes(range(256)) * 20_000, bytearray(b"x" * 100_000), [b"y" * 40_000] * 3]
    many_arrays = [numpy.full(5000, number) for number in range(1100)]  # More buffers than IOV_MAX.
    async with RecordingSystem() as system:
        ref = system.spawn(CommandActor, process=True)
        for original, copy in zip(arrays, await system.map(ref.ask, arrays), strict=True):
            assert numpy.array_equal(original, copy)
            assert (copy.flags.writeable, copy.flags.aligned) == (original.flags.writeable, True)
        assert await system.map(ref.ask, others) == others
        assert numpy.array_equal(await ref.ask(many_arrays), many_arrays)


async def test_a_value_that_cannot_be_transferred_fails_only_its_own_message(caplog):
    async with RecordingSystem() as system:
        ref = system.spawn(CommandActor, process=True, name="child")
        await grow_batch_size(system, ref)
        for message, expected_text in [
            (threading.Lock(), "can't pickle a message of type lock for process actor 'child'"),
            ([ref], "Ref"),
            (FailsToUnpickle(), "can't unpickle a message in process actor 'child'"),
            (("create_lambda",), "can't pickle the reply of type function"),
            (("call_function", FailsToUnpickle), "can't unpickle the reply"),
        ]:
            ref.tell(("append_value", "before"))
            reply = lowlevel.start_ask(ref, message)
            ref.tell(("append_value", "after"))
            with pytest.raises(TypeError, match=expected_text):
                await reply
        invalid_messages = [threading.Lock(), FailsToUnpickle()]
        for message in [*invalid_messages, ("create_lambda",)]:
            ref.tell(message)
        assert await ref.ask(("get_values",)) == ["before", "after"] * 5
    assert (system.dead_messages, system.crashes) == (invalid_messages, [])
    assert "can't pickle a message of type lock" in caplog.text


async def test_an_exception_keeps_its_class_message_and_attributes_and_shows_the_childs_traceback():
    async with RecordingSystem() as system:
        ref = system.spawn(CommandActor, process=True)
        for error_class, *arguments in [
            (KeyError, "key"),
            (FileNotFoundError, 2, "No such file", "path"),
            (TwoArgumentError, 404, "not found"),
            (FormattingError, 404),
            (UnpicklableAttributeError, 404),
        ]:
            with pytest.raises(error_class) as raised:
                await ref.ask(("raise_error", error_class, *arguments))
            expected = error_class(*arguments)
            assert str(raised.value) == str(expected)
            assert getattr(raised.value, "code", None) == getattr(expected, "code", None)
            assert "in raise_error" in "".join(traceback.format_exception(raised.value))
        with pytest.raises(RuntimeError, match="LocalError: details"):
            await ref.ask(("call_function", raise_local_error))


async def test_a_segfault_fails_the_pending_ask_and_the_restarted_actor_keeps_the_mailbox():
    segfault = ("call_function", ctypes.string_at, 0)
    async with RecordingSystem() as system:
        ref = system.spawn(CommandActor, process=True, on_failure=Restart())
        await grow_batch_size(system, ref)
        ref.tell("first")
        messages = [("append_value", 1), segfault, ("append_value", 2), ("get_values",)]
        replies = [lowlevel.start_ask(ref, message) for message in messages]
        before, error, after, values = await asyncio.gather(*replies, return_exceptions=True)
    assert (before, type(error), after, values) == (1, ActorFailed, 2, [2])
    assert isinstance(error.__cause__, ChildProcessError)
    assert "SIGSEGV" in str(error.__cause__)
    assert system.dead_messages == [segfault]


async def test_a_message_sent_to_a_child_that_has_just_died_goes_to_the_next_instance():
    async with RecordingSystem() as system:
        ref = system.spawn(CommandActor, process=True, on_failure=Restart())
        pid = await ref.ask(("get_pid",))
        os.kill(pid, signal.SIGKILL)
        assert await ref.ask(("get_pid",)) != pid
    assert (system.dead_messages, len(system.crashes)) == ([], 1)


@pytest.mark.parametrize("policy", ["stop", "resume"])
async def test_the_death_of_an_idle_child_is_a_failure(policy):
    async with RecordingSystem() as system:
        ref = system.spawn(CommandActor, process=True, on_failure=policy)
        os.kill(await ref.ask(("get_pid",)), signal.SIGKILL)
        with pytest.raises(ActorFailed) as raised:
            await ref.result(timeout=30)
    assert "SIGKILL" in str(raised.value.__cause__)


async def test_other_pool_members_handle_the_batch_of_a_member_that_crashed():
    async with RecordingSystem() as system:
        pool = system.pool(CommandActor, size=2, process=True, on_failure="stop")
        await system.settle()
        await grow_batch_size(system, pool)
        pool.tell(("kill_process",))
        replies = [lowlevel.start_ask(pool, number) for number in range(500)]
        assert await asyncio.gather(*replies) == list(range(500))
    assert (system.dead_messages, len(system.crashes)) == ([], 1)


@pytest.mark.parametrize("hook", ["__init__", "on_start", "on_stop"])
@pytest.mark.parametrize(("crashes", "error_class"), [(False, ValueError), (True, ChildProcessError)])
async def test_a_failure_in_a_hook_fails_the_actor(hook, crashes, error_class, tmp_path):
    async with RecordingSystem() as system:
        ref = system.spawn(HookRecorder, tmp_path / "hooks", hook, crashes, process=True, on_failure="stop")
        ref.tell("message")
        await ref.stop()
    assert (ref.state, [type(error) for _, error in system.crashes]) == (State.FAILED, [error_class])
    assert (tmp_path / "hooks").read_text().split()[-1] == hook


@pytest.mark.parametrize(
    ("method_name", "last_hook"), [("block_in_c", "on_start"), ("sleep_until_cancelled", "on_stop")]
)
async def test_kill_cancels_an_async_handler_and_ends_a_c_call(method_name, last_hook, tmp_path):
    async with RecordingSystem() as system:
        ref = system.spawn(HookRecorder, tmp_path / "hooks", process=True)
        pid = await ref.ask(("get_pid",))
        reply = lowlevel.start_ask(ref, (method_name, tmp_path))
        await wait_until((tmp_path / "entered").exists)
        await asyncio.wait_for(ref.kill(), 30)
        with pytest.raises(ActorStopped):
            await reply
    assert (ref.state, psutil.pid_exists(pid), system.crashes) == (State.CANCELLED, False, [])
    assert (tmp_path / "hooks").read_text().split()[-1] == last_hook


async def test_kill_ends_a_child_that_a_background_callback_blocks(tmp_path):
    async with RecordingSystem() as system:
        ref = system.spawn(CommandActor, process=True)
        await ref.ask(("block_in_background", tmp_path))
        await wait_until((tmp_path / "entered").exists)
        await asyncio.wait_for(ref.kill(), 30)
    assert (ref.state, system.crashes) == (State.CANCELLED, [])


@pytest.mark.parametrize("timeout", [0.01, 1])
async def test_the_timeout_ends_a_child_that_is_starting_or_in_a_c_call(timeout, tmp_path):
    async with RecordingSystem() as system:
        ref = system.spawn(CommandActor, process=True, timeout=timeout, on_failure="stop")
        with pytest.raises(ActorFailed, match="timed out"):
            await ref.ask(("block_in_c", tmp_path), timeout=30)
    assert ref.state is State.TIMED_OUT


async def test_a_propagated_value_reaches_the_child_for_one_message_if_it_can_be_pickled(caplog):
    async with RecordingSystem() as system:
        system.propagate_context_var(request_id)
        ref = system.spawn(CommandActor, process=True)
        with request_id.set("7f3a"):
            assert await ref.ask(("get_request_id",)) == "7f3a"
        assert await ref.ask(("get_request_id",)) is None
        with request_id.set(threading.Lock()):
            assert [await ref.ask(("get_request_id",)) for _ in range(2)] == [None, None]
        with request_id.set(FailsToUnpickle()):
            assert [await ref.ask(("get_request_id",)) for _ in range(2)] == [None, None]
    assert caplog.text.count("'request_id' can't be sent to a process actor") == 1
    assert caplog.text.count("'request_id' can't be unpickled in a process actor") == 1


async def test_the_opentelemetry_span_and_baggage_reach_the_child_for_one_message():
    token = context.attach(baggage.set_baggage("tenant", "a"))
    async with RecordingSystem() as system:
        system.propagate_context_var(token.var)
        ref = system.spawn(TraceReader, process=True)
        with TracerProvider().get_tracer("test").start_as_current_span("request") as span:
            expected = span.get_span_context()
            assert await ref.ask(None) == (expected.trace_id, expected.span_id, {"tenant": "a"})
        context.detach(token)
        assert await ref.ask(None) == (0, 0, {})


async def test_invalid_uses_raise_descriptive_errors():
    class LocalActor(CommandActor):
        pass

    async def run_function_actor(ctx):
        pass

    async with RecordingSystem() as system:
        with pytest.raises(TypeError, match="LocalActor"):
            system.pool(LocalActor, size=2, process=True)
        with pytest.raises(TypeError, match="lock"):
            system.spawn(HookRecorder, threading.Lock(), process=True)
        with pytest.raises(ValueError, match="Actor"):
            system.spawn(run_function_actor, process=True)
        with pytest.raises(ValueError, match="thread=True"):
            system.spawn(CommandActor, process=True, thread=True)
        assert len(system.snapshot()) == 0
        with pytest.raises(RuntimeError, match="process actor supports only"):
            await system.spawn(CommandActor, process=True).ask(("get_context_attribute", "ref"))


async def test_each_member_of_an_exception_group_keeps_its_class_and_message():
    async with RecordingSystem() as system:
        with pytest.raises(ExceptionGroup, match="outer") as caught:
            await system.spawn(CommandActor, process=True).ask(("call_function", raise_exception_group))
    first_error, inner_group = caught.value.exceptions
    assert (type(first_error), str(first_error), first_error.code) == (TwoArgumentError, "7: denied", 7)
    assert [(type(error), str(error)) for error in inner_group.exceptions] == [
        (FormattingError, "status 404")
    ]


async def test_a_timer_message_that_cannot_be_pickled_raises_type_error():
    async with RecordingSystem() as system:
        with pytest.raises(TypeError, match=r"can't pickle a timer's message .* 'child'"):
            await system.spawn(CommandActor, process=True, name="child").ask(("start_unpicklable_timer",))


async def test_a_process_forked_by_the_child_obeys_sigterm_and_does_not_write_to_the_channel(caplog):
    async with RecordingSystem() as system:
        ref = system.spawn(CommandActor, process=True)
        assert await ref.ask(("call_function", terminate_forked_process)) == -signal.SIGTERM
    assert "from the forked process" not in caplog.messages


PROGRAM = """
import ctypes, dataclasses, os, sys, uvactor

@dataclasses.dataclass
class Reply:
    pid: int

class Child(uvactor.Actor):
    def receive(self, message):
        if message == "block":
            print("blocking", flush=True)
            ctypes.PyDLL(None).sleep(60)
        return Reply(os.getpid())

    def on_stop(self):
        print("stopped")

async def main():
    async with uvactor.ActorSystem() as system:
        ref = system.spawn(Child, process=True)
        reply = await ref.ask(None)
        assert type(reply) is Reply
        print(reply.pid, flush=True)
        if sys.argv[1] == "fork":
            if os.fork() == 0:
                print(os.getpid(), flush=True)
                ctypes.PyDLL(None).sleep(60)
                os._exit(0)
        await ref.ask(sys.argv[1])
        await ref.result()

if __name__ == "__main__":
    uvactor.run(main())
"""


@contextlib.contextmanager
def run_program(directory, source, *arguments):
    (directory / "program.py").write_text(source)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *arguments], cwd=directory, process_group=0, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the child must wait for the GIL")
async def test_a_child_in_a_c_call_dies_with_a_parent_that_gets_sigkill(tmp_path):
    with run_program(tmp_path, PROGRAM, "program.py", "block") as parent:
        pid = int(parent.stdout.readline())
        assert parent.stdout.readline() == "blocking\n"
        parent.kill()
        await wait_until(lambda: has_exited(pid))


async def test_a_child_dies_with_its_parent_although_a_fork_of_the_parent_survives(tmp_path):
    with run_program(tmp_path, PROGRAM, "program.py", "fork") as parent:
        child_pid, forked_pid = int(parent.stdout.readline()), int(parent.stdout.readline())
        try:
            parent.kill()
            await wait_until(lambda: has_exited(child_pid))
            assert not has_exited(forked_pid)
        finally:
            os.kill(forked_pid, signal.SIGKILL)


def test_ctrl_c_is_handled_by_the_parent_alone_and_runs_on_stop(tmp_path):
    with run_program(tmp_path, PROGRAM, "-m", "program", "idle") as parent:
        pid = int(parent.stdout.readline())
        os.kill(pid, signal.SIGTERM)
        os.killpg(parent.pid, signal.SIGINT)
        stdout, stderr = parent.communicate(timeout=30)
    assert (stdout, has_exited(pid)) == ("stopped\n", True)
    assert stderr.splitlines()[-1] == "KeyboardInterrupt"


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [(["program.py"], 'under `if __name__ == "__main__":`'), (["-c", PROGRAM], "move it to another module")],
    ids=["unguarded", "no file"],
)
def test_a_main_module_that_cannot_be_imported_is_explained(arguments, expected_text, tmp_path):
    with run_program(tmp_path, PROGRAM.replace('__name__ == "__main__"', "True"), *arguments) as parent:
        stdout, stderr = parent.communicate(timeout=30)
    assert (parent.returncode, stdout) == (1, "")
    assert expected_text in stderr
