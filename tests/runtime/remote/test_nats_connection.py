"""Connecting to NATS, and messages from other clients of the broker."""

import asyncio
import socket
import ssl

import msgspec
import nats
import pytest
import trustme

from tests.runtime.remote.support import DEAD_AFTER, Echo, Recorder, open_node, require_nats_server
from tests.runtime.support import wait_until
from uvactor.remote import Unreachable
from uvactor.remote._nats.client import parse_server_urls
from uvactor.remote.lowlevel import is_connected
from uvactor_bench.reference.remote.broker import NatsServer


@pytest.fixture(autouse=True)
def _require_nats_server():
    require_nats_server()


async def check_round_trip(servers, **options):
    async with open_node(servers, **options) as node:
        await node.export_actor(Echo, "echo")
        assert await node.cluster.ref("echo").ask("hello") == "hello"


async def test_connection_error_names_the_server_but_not_the_password(broker):
    broker.kill()
    with pytest.raises(ConnectionError, match=f"cannot connect to NATS at {broker.url[7:]}") as raised:
        await check_round_trip(broker.url.replace("//", "//user:secret@"))
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    "combine_urls", [list, ",".join, ", ".join], ids=["list", "comma", "comma and space"]
)
async def test_first_available_server_is_used(broker, combine_urls):
    with NatsServer() as stopped_server:
        pass
    await check_round_trip(combine_urls([stopped_server.url, broker.url]), dont_randomize=True)


@pytest.mark.parametrize(
    ("servers", "expected_urls"),
    [
        (" nats://a:1\n", ["nats://a:1"]),
        ("a:1, b:2,", ["a:1", "b:2"]),
        (["nats://a,tls://b", "c"], ["nats://a", "tls://b", "c"]),
        ("nats://user:p,ss@a", ["nats://user:p,ss@a"]),
        ("nats://u:1@a,nats://v:2@b", ["nats://u:1@a", "nats://v:2@b"]),
        ("nats://u:1@a,b", ["nats://u:1@a", "nats://u:1@b"]),
    ],
)
def test_server_list_is_split_outside_passwords(servers, expected_urls):
    assert parse_server_urls(servers) == expected_urls


@pytest.mark.parametrize("servers", ["", " , ", []])
def test_empty_server_list_is_rejected(servers):
    with pytest.raises(ValueError, match="at least one URL"):
        parse_server_urls(servers)


async def test_credentials_are_passed_as_options_or_percent_encoded_in_the_url():
    with NatsServer("--user", "a@b", "--pass", "p#s/,s") as broker:
        await check_round_trip(broker.url, user="a@b", password="p#s/,s")
        await check_round_trip(broker.url.replace("//", "//a%40b:p%23s%2F,s@"))
        with pytest.raises(ConnectionError, match=r"Authorization Violation|refused the credentials"):
            await check_round_trip(broker.url, user="a@b", password="wrong")


async def test_tls_options_are_passed_through(tmp_path):
    authority, pem_path = trustme.CA(), str(tmp_path / "server.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem_path)
    ssl_context = ssl.create_default_context()
    authority.configure_trust(ssl_context)
    with NatsServer("--tls", "--tlscert", pem_path, "--tlskey", pem_path) as broker:
        await check_round_trip(broker.url, tls=ssl_context)
        with pytest.raises(ConnectionError, match="certificate verify failed"):
            await check_round_trip(broker.url)


@pytest.mark.filterwarnings("ignore:parameter 'timeout':DeprecationWarning")  # nats-py's use of aiohttp
async def test_node_connects_by_websocket(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        host_and_port = f"127.0.0.1:{placeholder.getsockname()[1]}"
    config_path = tmp_path / "nats.conf"
    config_path.write_text(f'websocket {{ listen: "{host_and_port}", no_tls: true }}')
    with NatsServer("--config", str(config_path)):
        async with open_node(f"ws://{host_and_port}") as node:
            ref = await node.export_actor(Echo, "echo")
            termination = await node.establish_watch("echo")
            assert [await node.cluster.ref("echo").ask(number) for number in range(3)] == [0, 1, 2]
            await ref.stop()
            assert (await termination).error is None


@pytest.mark.parametrize(
    ("options", "error_type"),
    [
        ({"dead_after": 0}, ValueError),
        ({"drain_timeout": -1}, ValueError),
        ({"no_echo": True}, ValueError),
        ({"misspelled": 1}, TypeError),
    ],
)
async def test_invalid_option_is_named(broker, options, error_type):
    with pytest.raises(error_type, match=next(iter(options))):
        await check_round_trip(broker.url, **options)


async def test_invalid_control_message_is_logged_and_ignored(broker, caplog):
    async with open_node(broker.url) as node, await nats.connect(broker.url) as client:
        await node.export_actor(Echo, "echo")
        await client.publish("uvactor.cancel.echo", b"\xff")
        await wait_until(lambda: "can't decode" in caplog.text)
        assert await node.cluster.ref("echo").ask(1) == 1


async def test_invalid_call_becomes_a_dead_letter(broker):
    async with open_node(broker.url) as node, await nats.connect(broker.url) as client:
        await node.export_actor(Echo, "echo")
        for payload, reply_subject in [(b"", ""), (b"a\x01", ""), (b"?\x01", "x.1"), (b"t\xc1", "x.2")]:
            await client.publish("uvactor.call.echo", payload, reply_subject)
        await wait_until(lambda: len(node.dead_letters) == 4)
        assert await node.cluster.ref("echo").ask(1) == 1


async def test_duplicate_or_reordered_call_is_not_handled(broker):
    async with open_node(broker.url) as node, await nats.connect(broker.url) as client:
        received = []
        await node.export_actor(Recorder, "log", received)
        for call_id in (1, 3, 3, 2, 4):
            await client.publish("uvactor.call.log", b"t" + bytes([call_id]), f"sender.{call_id}")
        await wait_until(lambda: 4 in received)
        assert received == [1, 3, 4]
        assert len(node.dead_letters) == 2


async def test_wire_field_names_are_stable(broker):
    async with open_node(broker.url) as node, await nats.connect(broker.url) as client:
        ref = await node.export_actor(Echo, "echo")
        notices = await client.subscribe("uvactor.ended.echo")
        status = msgspec.msgpack.decode(
            (await client.request("uvactor.probe.echo", b"sender", timeout=30)).data
        )
        assert status.keys() >= {"identity", "group", "established", "lag", "held"}
        await ref.stop()
        notice = msgspec.msgpack.decode((await notices.next_msg(timeout=30)).data)
        expected = {"identity": status["identity"], "group": False, "state": "COMPLETED", "failure": None}
        assert notice.items() >= expected.items()


async def test_closing_without_a_broker_reports_undelivered_tells(broker):
    async with open_node(broker.url, dead_after=DEAD_AFTER) as node:
        await node.export_actor(Echo, "echo")
        broker.kill()
        await wait_until(lambda: not is_connected(node.cluster))
        node.cluster.ref("echo").tell("lost")
        with pytest.raises(ConnectionError, match="not connected"):
            await node.export_actor(Echo, "other")
    assert node.dead_letters == ["lost"]


async def test_permanently_closed_connection_fails_pending_calls(broker, caplog):
    async with open_node(broker.url, dead_after=DEAD_AFTER, allow_reconnect=False) as node:
        received = []
        await node.export_actor(Recorder, "blocked", received, asyncio.Event(), daemon=True)
        ask_task = asyncio.create_task(node.cluster.ref("blocked").ask(1, timeout=None))
        await wait_until(lambda: received)
        broker.kill()
        with pytest.raises(Unreachable):
            await ask_task
    assert "closed permanently" in caplog.text
