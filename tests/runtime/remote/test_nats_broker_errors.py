"""Every error from the broker reaches a caller or causes a retry."""

import signal
from contextlib import contextmanager, suppress

import pytest

from tests.runtime.remote.support import DEAD_AFTER, Echo, open_node, require_nats_server
from tests.runtime.support import wait_until
from uvactor.remote import NotDelivered, Unreachable
from uvactor.remote.lowlevel import is_connected, start_remote_ask
from uvactor_bench.reference.remote.broker import NatsServer

RESTRICTED_USER = {"user": "restricted", "password": "secret", "dead_after": DEAD_AFTER}
ADMIN_USER = {"user": "admin", "password": "secret", "dead_after": DEAD_AFTER}


class ConfiguredBroker:
    """A broker with two users, whose configuration can be reloaded."""

    def __init__(self, config_path):
        self.config_path = config_path

    def write_config(self, password="secret", deny_publish="none", deny_subscribe="none", settings=""):
        permissions = f"publish: {{deny: ['{deny_publish}']}}, subscribe: {{deny: ['{deny_subscribe}']}}"
        self.config_path.write_text(
            f"{settings}\nauthorization {{ users = [{{user: admin, password: secret}}, "
            f"{{user: restricted, password: {password}, permissions: {{{permissions}}}}}] }}"
        )

    @contextmanager
    def run_server(self, **config):
        self.write_config(**config)
        with NatsServer("--config", str(self.config_path)) as self.server:
            yield self.server.url

    def reload_config(self, **config):
        self.write_config(**config)
        self.server.process.send_signal(signal.SIGHUP)


@pytest.fixture
def broker(tmp_path):
    require_nats_server()
    return ConfiguredBroker(tmp_path / "nats.conf")


async def ask_until_success(ref):
    while True:
        with suppress(NotDelivered, Unreachable):
            return await ref.ask(1)


async def test_node_reconnects_after_a_temporary_authorization_error(broker):
    with broker.run_server() as url:
        async with open_node(url, **RESTRICTED_USER) as exporter, open_node(url, **ADMIN_USER) as caller:
            await exporter.export_actor(Echo, "echo")
            broker.reload_config(password="mistyped")
            await wait_until(lambda: not is_connected(exporter.cluster))
            broker.reload_config()
            await wait_until(lambda: is_connected(exporter.cluster))
            assert await ask_until_success(caller.cluster.ref("echo")) == 1


@pytest.mark.parametrize("name", ["secret", 'Mixed"Case\\é'])
async def test_denied_call_fails_immediately_with_the_reason(broker, name):
    with broker.run_server(deny_publish="uvactor.call.private.*") as url:
        async with open_node(url, **RESTRICTED_USER | {"dead_after": 1000}) as node:
            await node.export_actor(Echo, "public")
            denied = node.cluster.ref(f"private.{name}")
            denied.tell("told")
            for reply in [start_remote_ask(denied, number) for number in range(5)]:
                with pytest.raises(NotDelivered, match="permissions violation"):
                    await reply
            assert node.dead_letters == ["told"]
            assert await node.cluster.ref("public").ask(1) == 1


async def test_call_accepted_before_a_denial_is_not_reported_as_undelivered(broker, start_node, caplog):
    with broker.run_server() as url:
        process = await start_node(url.replace("//", "//admin:secret@"), "worker")
        async with open_node(url, **RESTRICTED_USER) as node:
            worker = node.cluster.ref("worker")
            accepted = start_remote_ask(worker, "defer")
            await process.stdout.readline()
            broker.reload_config(deny_publish="uvactor.call.>")
            with pytest.raises(Unreachable, match="permissions violation"):  # noqa: PT012
                while True:
                    await worker.ask("pid")
            assert not accepted.done()
            accepted.cancel()


async def test_denied_probe_terminates_the_watch(broker):
    with broker.run_server(deny_publish="uvactor.probe.>") as url:
        async with open_node(url, **RESTRICTED_USER | {"dead_after": 1000}) as node:
            assert "permissions violation" in str((await node.start_watch("any")).error)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"deny_subscribe": "uvactor.call.>"}, "permissions violation"),
        ({"deny_subscribe": "uvactor.probe.>"}, "permissions violation"),
        ({"deny_publish": "uvactor.probe.>"}, "permissions violation"),
        ({"settings": "max_subscriptions: 6"}, "maximum subscriptions"),
    ],
)
async def test_refused_export_raises_and_releases_the_name(broker, config, reason):
    with broker.run_server(**config) as url:
        async with open_node(url, **RESTRICTED_USER) as node:
            with pytest.raises(ConnectionError, match=f"cannot export 'echo'.*{reason}"):
                await node.export_actor(Echo, "echo")
            assert not node.cluster._exports_by_name
            with pytest.raises(NotDelivered, match="not exported"):
                await node.cluster.ref("echo").ask(1)


async def test_denied_inbox_fails_connect(broker):
    with (
        broker.run_server(deny_subscribe="_INBOX.>") as url,
        pytest.raises(ConnectionError, match="permissions violation"),
    ):
        async with open_node(url, **RESTRICTED_USER):
            pass


async def test_revoked_subscription_is_restored_when_permitted_again(broker, caplog):
    with broker.run_server() as url:
        async with open_node(url, **RESTRICTED_USER) as exporter, open_node(url, **ADMIN_USER) as caller:
            await exporter.export_actor(Echo, "echo")
            broker.reload_config(deny_subscribe="uvactor.call.>")
            await wait_until(lambda: "permissions violation" in caplog.text)
            broker.reload_config()
            assert await ask_until_success(caller.cluster.ref("echo")) == 1


async def test_denied_reply_fails_the_call_within_dead_after(broker, caplog):
    with broker.run_server(deny_publish="_INBOX.>") as url:
        async with open_node(url, **RESTRICTED_USER) as exporter, open_node(url, **ADMIN_USER) as caller:
            await exporter.export_actor(Echo, "echo")
            for node in (caller, exporter):
                with pytest.raises(Unreachable, match="may have been handled"):
                    await node.cluster.ref("echo").ask(1, timeout=None)
            assert "permissions violation" in caplog.text
