"""Runs wrk as an independent load generator, to cross-check this package's."""

import json
import math
import os
import resource
import shutil
import subprocess
import tempfile
from pathlib import Path

from .._errors import TargetFailed
from ..suite import Unavailable
from ._connection_pool import raise_descriptor_limit
from ._measurement import PERCENTILES, GeneratorUsage, Latency, Measurement, ResourceMeter
from ._traffic import Endpoint, Http

_CAUSES = {"refused": "connection refused", "lost": "connection lost", "status": "status 400 or above"}


def get_wrk_version() -> str:
    """Return the version of the wrk on PATH, or raise `Unavailable`."""
    if shutil.which("wrk") is None:
        raise Unavailable("wrk is not on PATH; run: conda install -c conda-forge wrk (or apt install wrk)")
    return subprocess.run(["wrk", "--version"], capture_output=True, text=True).stdout.split()[1]


def measure_with_wrk(
    endpoint: Endpoint,
    traffic: Http,
    connection_count: int,
    duration: float,
    timeout: float,
    meter: ResourceMeter,
) -> Measurement:
    """Run wrk's closed loop for `duration`, rounded up to whole seconds.

    wrk validates only the status, includes connecting in its time, and adds synthetic latency samples.
    """
    raise_descriptor_limit(connection_count)
    command = ["wrk", "-t1", f"-c{connection_count}", f"-d{math.ceil(duration)}s"]
    command += [f"--timeout={math.ceil(timeout)}s", "--script", str(Path(__file__).with_name("wrk.lua"))]
    command.append(f"http://{endpoint.authority}/")
    with tempfile.NamedTemporaryFile() as request_file:
        request_file.write(traffic.create_http1_encoder(endpoint.authority)())
        request_file.flush()
        variables = {"REQUEST_FILE": request_file.name, "PERCENTILES": " ".join(map(str, PERCENTILES))}
        wrk_cpu_start, server_cpu_start = _get_children_cpu_seconds(), meter.get_cpu_seconds()
        process = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
        wrk_cpu = _get_children_cpu_seconds() - wrk_cpu_start
        server_cpu = meter.get_cpu_seconds() - server_cpu_start
    if process.returncode:
        raise TargetFailed(f"wrk exited with status {process.returncode}: {process.stderr.strip()}")
    report = json.loads(process.stdout.splitlines()[-1])
    seconds, reply_count = report["duration"] / 1e6, report["requests"]
    causes = {cause: report[key] for key, cause in _CAUSES.items() if report[key]}
    if not reply_count:
        causes["timeout: no reply on any connection"] = connection_count
    nanoseconds = dict(zip(PERCENTILES, (1e3 * value for value in report["percentiles"]), strict=True))
    utilization = round(wrk_cpu / seconds, 3)
    return Measurement(
        connections=connection_count,
        seconds=seconds,
        throughput=round(reply_count / seconds, 2),
        samples=reply_count,
        latency_ms=Latency.from_percentiles(nanoseconds, 1e3 * report["mean"], 1e3 * report["max"]),
        generator=GeneratorUsage(cpu=utilization, busy=utilization),
        errors=sum(causes.values()),
        causes=causes,
        server_cpu_us=round(1e6 * server_cpu / reply_count, 3) if reply_count else None,
        server_busy=round(server_cpu / seconds, 3),
        server_memory_mb=meter.get_peak_memory_mb(),
    )


def _get_children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
