"""The Prometheus metrics of a system, of the command, and of its workers."""

import asyncio
import signal
import time

import httpx
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from tests.servers.command import APP_DIR_FLAGS, start_app, start_server
from tests.servers.wire import build_request, create_echo_app, start_http_server
from uvactor import Actor, ActorSystem, Restart
from uvactor_servers.metrics import Collector, serve_metrics


class MetricsPage:
    def __init__(self, text):
        families = list(text_string_to_metric_families(text))
        assert len(families) == len({family.name for family in families})
        self.samples = [sample for family in families for sample in family.samples]

    def get_values(self, name, **labels):
        return [
            sample.value
            for sample in self.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]


async def fetch_metrics(url):
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=20) as client:
        return MetricsPage((await client.get(f"{url}/metrics")).raise_for_status().text)


async def wait_for_metrics_url(server):
    return (await server.wait_for_output(r"Metrics on (\S+)/metrics"))[1]


class Worker(Actor):
    async def receive(self, message):
        if message == "crash":
            raise ValueError
        await message.wait()


async def test_the_page_counts_connections_requests_mailboxes_restarts_and_dead_letters():
    async with (
        start_http_server(create_echo_app()) as site,
        serve_metrics(site.system, site.server, port=0) as metrics,
    ):
        client = await site.connect()
        for method in ("GET", "GET", "DELETE"):
            await client.ask(build_request(method=method))
        site.system.spawn(Worker, on_failure=Restart()).tell("crash")
        release_event = asyncio.Event()
        for name, count in (("room-lobby", 4), ("room-games", 3)):
            room = site.system.spawn(Worker, name=name)
            for _ in range(count):
                room.tell(release_event)
        page = await fetch_metrics(metrics.url)
        release_event.set()
    assert page.get_values("uvactor_connections_open", server=site.url) == [1]
    assert page.get_values("uvactor_connections_total") == [1]
    assert page.get_values("uvactor_http_requests_total") == [0, 2, 0, 1, 0]
    assert page.get_values("uvactor_actors", kind="room") == [2]
    assert page.get_values("uvactor_mailbox_messages", kind="room") == [5]
    assert page.get_values("uvactor_mailbox_depth_max", kind="room") == [3]
    assert page.get_values("uvactor_restarts_total") == page.get_values("uvactor_dead_letters_total") == [1]


async def test_the_number_of_kind_labels_is_bounded_for_any_actor_names():
    kinds = set()
    async with ActorSystem() as system:
        registry = CollectorRegistry()
        registry.register(Collector(system))
        for batch in "abc":
            async with system.scope() as scope:
                for index in range(200):
                    scope.spawn(Worker, name=f'{batch}{index}x"')
                page = MetricsPage((await asyncio.to_thread(generate_latest, registry)).decode())
            assert sum(page.get_values("uvactor_actors")) == 200
            kinds |= {sample.labels["kind"] for sample in page.samples if "kind" in sample.labels}
    assert len(kinds) == 50
    assert "other" in kinds


async def test_event_loop_lag_records_a_blocking_call():
    async with ActorSystem() as system, serve_metrics(system, port=0) as metrics:
        time.sleep(0.4)
        page = await fetch_metrics(metrics.url)
    [count] = page.get_values("uvactor_event_loop_lag_seconds_count")
    assert page.get_values("uvactor_event_loop_lag_seconds_bucket", le="0.25")[0] < count
    assert page.get_values("uvactor_event_loop_lag_seconds_sum")[0] > 0.25


@pytest.mark.parametrize("app", ["asgi_app_with_actor", "asgi_app_with_own_system"])
async def test_the_actors_of_an_asgi_lifespan_are_counted(app):
    async with start_app(app, "--metrics-port=0") as server:
        page = await fetch_metrics(await wait_for_metrics_url(server))
        assert page.get_values("uvactor_actors", kind="sleeper") == [1]


async def test_entity_metrics_add_up_over_the_workers(tmp_path):
    flags = [*APP_DIR_FLAGS, "--workers=2", "--metrics-port=0"]
    async with start_server("http", "deployed_entities:app", *flags, cwd=tmp_path) as server:
        for key in "abcabc":
            await server.fetch_text(f"/{key}")
        page = await fetch_metrics(await wait_for_metrics_url(server))
    assert sum(page.get_values("uvactor_entities_active")) == 3
    assert sum(page.get_values("uvactor_entity_calls_total")) == 6
    assert sum(page.get_values("uvactor_entity_commit_duration_seconds_count")) == 6
    assert sum(page.get_values("uvactor_entity_commit_batch_size_bucket", le="1.0")) == 6


async def test_the_command_serves_metrics_on_their_own_port():
    async with start_server("http", "--metrics-port=0") as server:
        await server.fetch_text()
        page = await fetch_metrics(await wait_for_metrics_url(server))
        assert page.get_values("uvactor_http_requests_total", status="2xx") == [1]
        assert (await (await server.connect()).ask(build_request("/metrics"))).status == 404


async def test_one_scrape_covers_every_worker_and_survives_a_dead_or_blocked_one():
    async with start_app("app", "--workers=2", "--metrics-port=0") as server:
        url = await wait_for_metrics_url(server)
        for _ in range(40):
            await server.fetch_text()
        counts = (await fetch_metrics(url)).get_values("uvactor_http_requests_total", status="2xx")
        assert (len(counts), sum(counts)) == (2, 40)

        server.get_workers()[0].kill()
        await server.wait_for_output("is now process")
        server.get_workers()[0].suspend()
        page = await fetch_metrics(url)
        assert sorted(page.get_values("uvactor_worker_restarts_total")) == [0, 1]
        assert sorted(page.get_values("uvactor_worker_up")) == [0, 1]

        for worker in server.get_workers():
            worker.resume()
        assert (await fetch_metrics(url)).get_values("uvactor_worker_up") == [1, 1]
        server.send_signal(signal.SIGTERM)
        assert await server.wait_for_exit() == 0
