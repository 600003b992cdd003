"""The parent's metrics page, which merges the metrics of all workers and adds a `worker` label."""

import asyncio
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from uvactor import ActorSystem

from .._server import Server
from ..metrics._endpoint import render_families, serve_metrics_page
from .handle import WorkerHandle

if TYPE_CHECKING:
    from .manager import Slot, WorkerManager

# Well below Prometheus's default scrape timeout of 10 s, so that one blocked worker does not hide the others.
_WORKER_TIMEOUT = 3.0


def serve_worker_metrics(system: ActorSystem, manager: WorkerManager) -> AbstractAsyncContextManager[Server]:
    """Return a context manager that serves the merged metrics on the configured address."""

    async def render_page() -> bytes:
        workers = {slot: slot.worker for slot in manager.slots if slot.worker is not None}
        texts = dict(zip(workers, await asyncio.gather(*map(_fetch_metrics, workers.values())), strict=True))
        return render_families([*_create_worker_families(texts), *_merge_families(texts)])

    config = manager.config
    return serve_metrics_page(system, render_page, host=config.metrics_host, port=config.metrics_port or 0)


async def _fetch_metrics(worker: WorkerHandle) -> str:
    """Return the metrics of `worker`, or an empty string if it is not serving or does not answer in time."""
    try:
        return await asyncio.wait_for(worker.fetch_metrics(), _WORKER_TIMEOUT) if worker.is_serving else ""
    except TimeoutError:
        return ""


def _create_worker_families(texts: dict[Slot, str]) -> Iterator[Metric]:
    up = GaugeMetricFamily("uvactor_worker_up", "Whether the worker answered this scrape.", labels=["worker"])
    restarts = CounterMetricFamily(
        "uvactor_worker_restarts", "Replacements of the worker.", labels=["worker"]
    )
    for slot, text in texts.items():
        up.add_metric([str(slot.index)], bool(text))
        restarts.add_metric([str(slot.index)], slot.restart_count)
    yield from (up, restarts)


def _merge_families(texts: dict[Slot, str]) -> Iterator[Metric]:
    # Samples are labelled and not summed, because a sum of counters would decrease when a worker is replaced.
    families: dict[str, Metric] = {}
    for slot, text in texts.items():
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                if "worker" in sample.labels:  # the application's own label, renamed as Prometheus does
                    sample.labels["exported_worker"] = sample.labels["worker"]
                sample.labels["worker"] = str(slot.index)
            if families.setdefault(family.name, family) is not family:
                families[family.name].samples += family.samples
    yield from families.values()
