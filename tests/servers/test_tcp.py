"""TCP servers: Connection and LineConnection."""

import asyncio
import contextlib
import contextvars
import random
import select
import socket
import time

import pytest

from tests.servers.wire import get_error_records, start_tcp_server, wait_until, wait_until_stable
from uvactor import Actor, ActorSystem, State
from uvactor_servers import ClientDisconnected, Connection, Echo, LineConnection, listen


class SlowEcho(Connection):
    async def on_data(self, data):
        await asyncio.sleep(0.001)
        self.write(data)


class RegisteredConnection(Connection):
    """A connection that appends its ref to `refs` and writes every message that it receives."""

    def __init__(self, refs):
        refs.append(self.context.ref)

    def receive(self, data):
        self.write(data)


class LineEcho(LineConnection):
    def on_line(self, line):
        self.write(b"<%b>" % line)
        if line == b"quit":
            self.close()


@pytest.mark.parametrize("echo", [Echo, SlowEcho])
async def test_half_closed_peer_receives_all_replies_in_order(echo):
    data = random.Random(0).randbytes(10_000_000)
    async with start_tcp_server(echo) as harness:
        client = await harness.connect()
        client.send(data)
        client.half_close()
        assert await client.read_until_eof() == data


async def test_connection_actor_can_be_told_and_watched():
    refs, terminations = [], []
    async with start_tcp_server(RegisteredConnection, refs) as harness:
        client = await harness.connect()
        await wait_until(lambda: refs)
        assert [actor.name for actor in harness.system.snapshot()] == [refs[0].name]
        assert refs[0].name.startswith("RegisteredConnection-")
        refs[0].add_watcher(terminations.append)
        refs[0].tell(b"news")
        assert await client.read_exactly(4) == b"news"
        client.reset()
        await wait_until(lambda: terminations)
        assert terminations[0].state is State.COMPLETED


async def test_stopping_actor_flushes_output_and_closes():
    class WriteOnStop(RegisteredConnection):
        def on_stop(self):
            self.write(b" bye")

    refs = []
    async with start_tcp_server(WriteOnStop, refs) as harness:
        client = await harness.connect()
        await wait_until(lambda: refs)
        refs[0].tell(b"queued")
        await refs[0].stop()
        assert await client.read_until_eof() == b"queued bye"


async def test_write_and_peer_work_in_init_and_input_waits_for_on_start():
    class Greeter(Echo):
        def __init__(self):
            self.write(b"%d " % self.peer[1])

        async def on_start(self):
            await asyncio.sleep(0.02)
            self.write(b"started ")

    async with start_tcp_server(lambda: Greeter()) as harness:
        client = await harness.connect()
        client.send(b"early")
        client.half_close()
        assert (
            await client.read_until_eof() == b"%d started early" % client.writer.get_extra_info("sockname")[1]
        )


async def test_handler_exception_closes_only_its_connection(caplog):
    class FailingConnection(Connection):
        def on_data(self, data):
            self.write(data)
            assert data != b"fail", "handler error"

    async with start_tcp_server(FailingConnection) as harness:
        failing_client, other_client = await harness.connect(), await harness.connect()
        failing_client.send(b"fail")
        assert await failing_client.read_until_eof() == b"fail"
        other_client.send(b"ok")
        assert await other_client.read_exactly(2) == b"ok"
    assert "handler error" in caplog.text


@pytest.mark.parametrize(
    ("factory", "expected_log"),
    [(lambda: 1 / 0, "division by zero"), (lambda: Actor(), "must return a new Connection")],
)
async def test_factory_failure_closes_connection(factory, expected_log, caplog):
    async with start_tcp_server(factory) as harness:
        assert await (await harness.connect()).read_until_eof() == b""
    assert expected_log in caplog.text


async def test_listen_rejects_non_connection_factory():
    async with ActorSystem() as system:
        for invalid_factory in (Actor, Echo()):
            with pytest.raises(TypeError, match="requires a Connection class"):
                listen(system, invalid_factory)


async def test_write_copies_buffer_and_rejects_str(caplog):
    class BufferReuser(Connection):
        def on_data(self, data):
            buffer = bytearray(b"a" * 8_000_000)
            self.write(memoryview(buffer))
            buffer[-1:] = b"b"
            self.write("text")

    async with start_tcp_server(BufferReuser) as harness:
        client = await harness.connect()
        client.send(b"go")
        assert await client.read_until_eof() == b"a" * 8_000_000
    assert "write() takes bytes, not str" in caplog.text


async def test_close_flushes_large_reply_to_peer_that_is_still_sending():
    class LargeReply(Connection):
        def on_data(self, data):
            for _ in range(20):
                self.write(b"x" * 1_000_000)
            self.close()
            self.write(b"too late")

    async with start_tcp_server(LargeReply, limit_output=1000) as harness:
        client = await harness.connect()
        client.send(b"?" * 8_000_000)
        await client.writer.drain()
        assert await client.read_until_eof() == b"x" * 20_000_000


async def test_on_eof_can_keep_connection_open():
    class DelayedClose(Connection):
        def on_eof(self):
            self.context.after(0.02, b"later")

        def receive(self, data):
            self.write(data)
            self.close()

    async with start_tcp_server(DelayedClose) as harness:
        client = await harness.connect()
        client.half_close()
        assert await client.read_until_eof() == b"later"


class BlockedConnection(Connection):
    async def on_data(self, data):
        await asyncio.sleep(600)


@pytest.mark.parametrize("factory", [BlockedConnection, Echo], ids=["actor", "peer"])
async def test_reading_pauses_under_actor_or_peer_backpressure(factory):
    async with start_tcp_server(factory, timeout_graceful_shutdown=0) as harness:
        client = await harness.connect()
        client.send(b"x" * 50_000_000)
        assert await wait_until_stable(client.writer.transport.get_write_buffer_size) > 20_000_000


async def test_write_backpressure_pauses_lines_but_not_mailbox():
    handled, refs = [], []

    class Amplifier(LineConnection, RegisteredConnection):
        def on_line(self, line):
            handled.append(line)
            self.write(b"x" * 1_000_000)

    async with start_tcp_server(Amplifier, refs) as harness:
        client = await harness.connect()
        client.send(b"more\n" * 10_000)
        await client.read_exactly(1)
        assert await wait_until_stable(lambda: len(handled)) < 30
        await asyncio.wait_for(refs[0].ask(b"still here"), 20)
        client.reset()


async def test_exceeding_limit_output_closes_connection_and_logs(caplog):
    refs = []
    async with start_tcp_server(RegisteredConnection, refs, limit_output=100_000) as harness:
        await harness.connect()
        await wait_until(lambda: refs)
        for _ in range(20_000):
            refs[0].tell(b"x" * 1000)
        await wait_until(lambda: harness.server.open_connections == 0)
    assert caplog.text.count("exceeds limit_output=100000 bytes") == 1


async def test_drain_applies_backpressure_and_raises_on_disconnect(caplog):
    written, raised = [], []

    class UnboundedWriter(Connection):
        async def on_data(self, data):
            try:
                while True:
                    self.write(b"x" * 65536)
                    written.append(1)
                    await self.drain()
            except ClientDisconnected as error:
                raised.append(error)
                raise

    async with start_tcp_server(UnboundedWriter) as harness:
        client = await harness.connect()
        client.send(b"go")
        await client.read_exactly(20_000_000)
        assert await wait_until_stable(lambda: len(written)) < 700
        client.reset()
        await wait_until(lambda: raised)
    assert not get_error_records(caplog)


@pytest.mark.parametrize("chunk_size", [1, 3, 1000])
async def test_lines_are_independent_of_read_boundaries(chunk_size):
    data = b"one\r\n\ntwo\rthree\nlast"

    class PartialLineEcho(LineEcho):
        async def on_partial_line(self, data):
            self.write(b"[%b]" % data)

    async with start_tcp_server(PartialLineEcho) as harness:
        client = await harness.connect()
        for start in range(0, len(data), chunk_size):
            client.send(data[start : start + chunk_size])
            await asyncio.sleep(0.001)
        client.half_close()
        assert await client.read_until_eof() == b"<one><><two\rthree>[last]"


async def test_no_line_is_handled_after_close():
    async with start_tcp_server(LineEcho) as harness:
        client = await harness.connect()
        client.send(b"quit\nmore\n")
        assert await client.read_until_eof() == b"<quit>"


@pytest.mark.parametrize("oversized_line", [b"123456\n", b"123456"])
async def test_line_over_limit_closes_connection(oversized_line, caplog):
    async with start_tcp_server(LineEcho, limit_line=5) as harness:
        client = await harness.connect()
        client.send(b"12345\r\n" + oversized_line)
        assert await client.read_until_eof() == b"<12345>"
    assert "a line exceeds limit_line=5 bytes" in caplog.text


async def test_connections_do_not_share_context_variables():
    previous_data = contextvars.ContextVar("last", default=b"-")

    class ContextVarEcho(Connection):
        def on_data(self, data):
            self.write(previous_data.get())
            previous_data.set(data)

    async with start_tcp_server(ContextVarEcho) as harness:
        first, second = await harness.connect(), await harness.connect()
        for client, expected in [(first, b"-"), (second, b"-"), (first, b"x")]:
            client.send(b"x")
            assert await client.read_exactly(1) == expected


async def test_connections_over_limit_concurrency_are_closed():
    async with start_tcp_server(Echo, limit_concurrency=1) as harness:
        first, second = await harness.connect(), await harness.connect()
        assert await second.read_until_eof() == b""
        first.send(b"x")
        assert await first.read_exactly(1) == b"x"


async def test_shutdown_handles_received_lines_before_closing():
    class SlowConnection(LineConnection):
        async def on_line(self, line):
            await asyncio.sleep(0.1)
            self.write(line)

    async with start_tcp_server(SlowConnection) as harness:
        client = await harness.connect()
        client.send(b"a\nb\nc\nunfinished")
        shutdown = asyncio.create_task(harness.shutdown())
        assert await client.read_until_eof() == b"abc"
        client.close()
        await shutdown
        assert not len(harness.system.snapshot())


async def test_linger_timeout_closes_peer_that_never_closes():
    async with start_tcp_server(LineEcho) as harness:
        client = await harness.connect()
        client.send(b"quit\n")
        assert await client.read_until_eof() == b"<quit>"
        await wait_until(lambda: harness.server.open_connections == 0)


async def test_reply_is_sent_before_actors_told_by_handler_run():
    class Blocker(Actor):
        def receive(self, client):
            return client.recv(100)  # blocks the event loop, so no later write can be flushed

    class JobSubmitter(Connection):
        def on_data(self, data):
            blocker.tell(client)
            self.write(b"accepted")

    async with start_tcp_server(JobSubmitter) as harness:
        blocker = harness.system.spawn(Blocker)
        with socket.create_connection(("127.0.0.1", harness.server.port), timeout=5) as client:
            await wait_until(lambda: len(harness.system.snapshot()) == 2)
            await harness.system.settle()
            client.sendall(b"job")
            await wait_until(lambda: next(iter(harness.system.snapshot())).handled)
            await blocker.stop()
    assert await blocker.result() == b"accepted"


async def test_slow_handler_reply_is_sent_before_next_connection_handler_runs():
    clients, earlier_replies = [], []

    class SlowConnection(Connection):
        def on_data(self, data):
            earlier_replies.append(len(select.select(clients, [], [], 0.05)[0]))
            time.sleep(0.01)
            self.write(data)

    async with start_tcp_server(SlowConnection) as harness:
        with contextlib.ExitStack() as stack:
            address = "127.0.0.1", harness.server.port
            clients += [stack.enter_context(socket.create_connection(address)) for _ in range(2)]
            await wait_until(lambda: len(harness.system.snapshot()) == 2)
            await harness.system.settle()
            for client in clients:
                client.sendall(b"x")
            await wait_until(lambda: len(earlier_replies) == 2)
    assert earlier_replies == [0, 1]
