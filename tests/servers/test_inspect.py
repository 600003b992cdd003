"""`uvactor inspect`, against real processes."""

import asyncio
import json
import os
import re
import signal
import socket
import sys
import threading

import psutil
import pytest
from click.testing import CliRunner

from tests.runtime.isolated_actors import CommandActor
from tests.servers.command import UVACTOR, start_app, start_process
from tests.servers.wire import build_request
from uvactor import Actor, ActorSystem
from uvactor._inspection.address import get_socket_address
from uvactor.inspection import InspectionError, fetch_report
from uvactor_servers import cli

PROGRAM = """
import asyncio, re, sys, time
from uvactor import Actor, ActorSystem

class Secret(str):
    pass

class Forwarder(Actor):
    def __init__(self, target):
        self.target = target

    async def receive(self, message):
        await self.target.ask(message)

class Culprit(Actor):
    async def receive(self, message):
        await asyncio.sleep(0.01)
        print("stuck", flush=True)
        {statement}  # the culprit

async def main():
    async with ActorSystem() as system:
        culprit = system.spawn(Culprit, name="culprit")
        middle = system.spawn(Forwarder, culprit, name="middle")
        victim = system.spawn(Forwarder, middle, name="victim")
        for _ in range(8):
            victim.tell(Secret("confidential"))

asyncio.run(main())
"""
CULPRIT_LINE = PROGRAM[: PROGRAM.index("# the culprit")].count("\n") + 1
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="requires /proc")


def start_program(directory, statement):
    (directory / "program.py").write_text(PROGRAM.format(statement=statement))
    return start_process(sys.executable, directory / "program.py")


def run_inspect(*arguments):
    return CliRunner().invoke(cli.main, ["inspect", *map(str, arguments)], catch_exceptions=False)


async def test_a_chain_of_waits_is_followed_to_its_last_line(tmp_path):
    async with start_program(tmp_path, "await asyncio.Event().wait()") as program:
        await program.wait_for_output("stuck")
        text, json_text = (
            run_inspect(program.pid).output,
            run_inspect(program.pid, "--json", "--limit=1").output,
        )
    assert re.search(r"MESSAGE\n  victim +7 .* s  Secret\n +waits for a reply from middle\n", text), text
    assert f"chain: middle -> culprit at {tmp_path}/program.py:{CULPRIT_LINE} in " in text
    assert "confidential" not in text + json_text
    [process] = json.loads(json_text)["processes"]
    [system] = process["systems"]
    victim, culprit = system["actors"]
    assert (process["pid"], system["actor_count"], system["is_loop_blocked"]) == (program.pid, 3, False)
    assert (victim["queued"], victim["wait_chain"]) == (7, ["middle", "culprit"])
    assert (culprit["message_type"], culprit["stack"][-1]["line"]) == ("Secret", CULPRIT_LINE)


@pytest.mark.parametrize("statement", ["time.sleep(600)", "while True: time.sleep(0.001)"])
async def test_the_actor_that_blocks_the_loop_is_named(tmp_path, statement):
    async with start_program(tmp_path, statement) as program:
        await program.wait_for_output("stuck")
        text = run_inspect(program.pid).output
    assert re.search(rf"blocked by actor culprit:\n(.*\n)*? +\S+program.py:{CULPRIT_LINE} in ", text), text


@linux_only
async def test_a_call_that_holds_the_gil_is_located(tmp_path):
    async with start_program(tmp_path, "re.fullmatch('(a+)+b', 'a' * 64)") as program:
        await program.wait_for_output("stuck")
        text = run_inspect(program.pid).output
    assert f'program.py", line {CULPRIT_LINE} in receive' in text


async def test_all_workers_are_reported_also_if_one_is_blocked_or_stopped():
    async with start_app("app", "--workers=3") as server:
        (await server.connect()).send(build_request("/block"))
        blocked_pid = int((await server.wait_for_output(r"handler started in (\d+)\n"))[1])
        stopped_pid, healthy_pid = server.get_worker_pids() - {blocked_pid}
        os.kill(stopped_pid, signal.SIGSTOP)
        processes = json.loads(run_inspect(server.pid, "--json").output)["processes"]
    reports = {process["pid"]: process for process in processes}
    assert reports.keys() == {blocked_pid, stopped_pid, healthy_pid}
    assert reports[blocked_pid]["systems"][0]["loop_stack"][-1]["function"].endswith("block_loop")
    assert "stopped" in reports[stopped_pid]["error"]
    assert reports[healthy_pid]["error"] is None


async def test_watch_repeats_until_interrupted():
    async with (
        start_app("app") as server,
        start_process(*UVACTOR, "inspect", server.pid, "--watch") as watcher,
    ):
        await watcher.wait_for_output(f"process {server.pid}: actors=0", count=2)
        watcher.send_signal(signal.SIGINT)
        assert await watcher.wait_for_exit() == 0


async def test_a_process_without_a_system_gets_one_line_and_is_unaffected():
    async with start_process("sleep", 600) as process:
        result = run_inspect(process.pid)
        assert result.output == f"Error: process {process.pid} is not running a uvactor ActorSystem\n"
        assert (result.exit_code, process.popen.poll()) == (1, None)
    assert run_inspect(process.pid).output == f"Error: process {process.pid} does not exist\n"
    assert run_inspect(10**30).output == f"Error: process {10**30} does not exist\n"


class Forwarder(Actor):
    def __init__(self, target):
        self.target = target

    async def receive(self, event):
        await (self.target.ask(event) if self.target else event.wait())


async def test_a_long_chain_is_abbreviated_and_control_characters_are_escaped():
    async with ActorSystem() as system:
        release_event = type("Event\x1b[2J\n", (asyncio.Event,), {})()
        actor = system.spawn(Forwarder, None, name="last")
        for _ in range(1200):
            actor = system.spawn(Forwarder, actor)
        for _ in range(2):
            actor.tell(release_event)
        while not all(info.message_type for info in system.snapshot()):
            await asyncio.sleep(0.01)
        report = await asyncio.to_thread(fetch_report, os.getpid(), max_actors=1)
        release_event.set()
    first_actor, last_actor = report.systems[0].actors
    assert (first_actor.name, len(first_actor.wait_chain)) == (actor.name, 10)
    assert first_actor.wait_chain[-2:] == ("...", last_actor.name)
    assert "-> ... -> last at " in str(report)
    assert r"Event\x1b[2J\n" in str(report)


async def fetch_blocked_report(directory):
    """Return this process's report once a `CommandActor` has created the file `entered` in `directory`."""
    while not (directory / "entered").exists():
        await asyncio.sleep(0.01)
    return await asyncio.to_thread(fetch_report, os.getpid())


@pytest.mark.parametrize("method_name", ["block_until_released", "sleep_until_cancelled", "block_in_c"])
async def test_a_process_actor_has_its_pid_and_its_stack_unless_it_holds_the_gil(method_name, tmp_path):
    async with ActorSystem() as system:
        ref = system.spawn(CommandActor, process=True)
        pid = await ref.ask(("get_pid",))
        ref.tell((method_name, tmp_path))
        is_stack_expected = method_name != "block_in_c"
        for _ in range(50):  # the child may be slow to answer, or may not have taken the GIL yet
            report = await fetch_blocked_report(tmp_path)
            [actor] = report.systems[0].actors
            if bool(actor.stack) == is_stack_expected:
                break
        await ref.kill()
    assert f"runs in process {pid}" in str(report)
    functions = [frame.function for frame in actor.stack]
    assert f"CommandActor.{method_name}" in functions if is_stack_expected else functions == []


async def test_a_chain_leads_from_a_thread_actors_own_line_through_a_pool_to_its_member(tmp_path):
    async with ActorSystem() as system:
        pool = system.pool(CommandActor, size=1, name="pool")
        pool.tell(("sleep_until_cancelled", tmp_path))
        client = system.spawn(CommandActor, thread=True, name="client", on_failure="resume")
        client.tell(("ask_actor", pool, "queued"))
        while not any(info.name == "client" and info.waiting_for for info in system.snapshot()):
            await asyncio.sleep(0.01)
        report = await fetch_blocked_report(tmp_path)
        await pool.kill()
    actors = {actor.name: actor for actor in report.systems[0].actors}
    pool_name, member_name = actors["client"].wait_chain
    assert (pool_name, actors[member_name].stack[-1].function) == (
        "pool",
        "CommandActor.sleep_until_cancelled",
    )
    assert actors["client"].stack[-1].function == "CommandActor.ask_actor"
    assert f"waits for its member {member_name}" in str(report)


@linux_only
async def test_the_endpoint_does_not_answer_another_user(monkeypatch):
    async with ActorSystem():
        other_uid = os.geteuid() + 1
        monkeypatch.setattr(os, "geteuid", lambda: other_uid)
        with pytest.raises(InspectionError, match="belongs to another user"):
            fetch_report(os.getpid())
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(get_socket_address(os.getpid()))
            assert client.recv(1) == b""


async def test_the_thread_and_descriptors_are_released_with_the_last_system():
    descriptor_count = psutil.Process().num_fds()
    async with ActorSystem():
        async with ActorSystem():
            assert len((await asyncio.to_thread(fetch_report, os.getpid())).systems) == 2
        assert len((await asyncio.to_thread(fetch_report, os.getpid())).systems) == 1
    assert "uvactor-inspect" not in [thread.name for thread in threading.enumerate()]
    assert psutil.Process().num_fds() <= descriptor_count
    with pytest.raises(InspectionError, match="not running"):
        fetch_report(os.getpid())
