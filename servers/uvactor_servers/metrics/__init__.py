"""Prometheus metrics of an actor system and its servers. Requires the `metrics` extra."""

from uvactor.extras import require

require("metrics", "prometheus_client")

from ._collector import Collector  # noqa: E402
from ._endpoint import serve_metrics  # noqa: E402

__all__ = ["Collector", "serve_metrics"]
