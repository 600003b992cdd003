"""The load generator: opens connections to one server, validates every reply, and measures its latency."""

from ._connection_pool import raise_descriptor_limit
from ._generator import SWEEP_FRACTIONS, LoadGenerator, find_highest_rate
from ._measurement import PERCENTILES, REDIRECT_WARNING, GeneratorUsage, Latency, Measurement, ResourceMeter
from ._traffic import Echo, Endpoint, Http, Traffic, WebSocketEcho
from ._wrk import get_wrk_version, measure_with_wrk

__all__ = [
    "PERCENTILES",
    "REDIRECT_WARNING",
    "SWEEP_FRACTIONS",
    "Echo",
    "Endpoint",
    "GeneratorUsage",
    "Http",
    "Latency",
    "LoadGenerator",
    "Measurement",
    "ResourceMeter",
    "Traffic",
    "WebSocketEcho",
    "find_highest_rate",
    "get_wrk_version",
    "measure_with_wrk",
    "raise_descriptor_limit",
]
