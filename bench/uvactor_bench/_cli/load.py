"""`uvactor-bench load`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import click
import msgspec

from .._errors import BenchError
from .._report.formatting import format_number
from .._report.tables import create_measurement_table
from .._report.terminal import print_table
from .._run.plan import TrafficOverrides
from ..load import (
    SWEEP_FRACTIONS,
    Echo,
    Endpoint,
    Http,
    LoadGenerator,
    Measurement,
    Traffic,
    WebSocketEcho,
    find_highest_rate,
)
from .options import (
    CONNECTION_COUNT,
    MILLISECONDS,
    POSITIVE_NUMBER,
    SECONDS,
    add_load_options,
    p99_limit_option,
)

_DEFAULT_PORTS = {"tcp": None, "http": 80, "https": 443, "ws": 80, "wss": 443}
_HTTP, _WEBSOCKET = ("http", "https"), ("ws", "wss")


@click.command("load")
@click.argument("url")
@click.option(
    "--connections", "-c", "connection_count", type=CONNECTION_COUNT, default=100, show_default=True
)
@click.option("--rate", type=POSITIVE_NUMBER, help="Requests per second in total.  [default: a closed loop]")
@click.option("--sweep", is_flag=True, help="Follow the closed loop with increasing fixed rates.")
@p99_limit_option
@add_load_options("5", "Seconds of load before measuring.  [default: 1]")
@click.option("--expect", help="The body that every HTTP response must have.")
@click.option(
    "--http2", is_flag=True, help="Use HTTP/2: by ALPN for https://, by prior knowledge for http://."
)
@click.option(
    "--pipeline",
    type=click.IntRange(1, 1024),
    default=1,
    help="Pipelined requests, or concurrent HTTP/2 streams.",
)
@click.option("--reconnect", is_flag=True, help="Open a new connection for each HTTP request.")
@click.option(
    "--stream", type=SECONDS, help="TCP: each client writes for this many seconds, then reconnects."
)
@click.option(
    "--ca-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The CA certificates to trust, as PEM.  [default: the system's]",
)
@click.option(
    "--processes", type=click.IntRange(1, 64), default=1, show_default=True, help="Generator processes."
)
@click.option("--max-p99", type=MILLISECONDS, help="Exit 1 if p99 latency is higher.")
@click.option("--min-throughput", type=POSITIVE_NUMBER, help="Exit 1 if there are fewer replies per second.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def load_server(
    url: str,
    connection_count: int,
    rate: float | None,
    sweep: bool,
    p99_limit: float,
    duration: float | None,
    warmup: float | None,
    timeout: float,
    overrides: TrafficOverrides,
    expect: str | None,
    http2: bool,
    pipeline: int,
    reconnect: bool,
    stream: float | None,
    ca_file: Path | None,
    processes: int,
    max_p99: float | None,
    min_throughput: float | None,
    as_json: bool,
) -> None:
    """Load one running server. URL starts with http://, https://, ws://, wss:// or, for TCP echo, tcp://."""
    scheme, endpoint, path = _parse_url(url, ca_file)
    for option, is_given, schemes in (
        ("--size", overrides.size, ("tcp", *_WEBSOCKET)),
        ("--stream", stream, ("tcp",)),
        ("--path", overrides.path, _HTTP + _WEBSOCKET),
        ("--header", overrides.headers, _HTTP + _WEBSOCKET),
        ("--method", overrides.method, _HTTP),
        ("--body", overrides.body is not None, _HTTP),
        ("--expect", expect is not None, _HTTP),
        ("--http2", http2, _HTTP),
        ("--pipeline", pipeline > 1, _HTTP),
        ("--reconnect", reconnect, _HTTP),
        ("--ca-file", ca_file, ("https", "wss")),
    ):
        if is_given and scheme not in schemes:
            raise click.UsageError(
                f"{option} needs a URL that starts with {' or '.join(f'{s}://' for s in schemes)}"
            )
    if sum(map(bool, (rate, sweep, stream, pipeline > 1))) > 1:
        raise click.UsageError("give only one of --rate, --sweep, --pipeline and --stream")

    traffic: Traffic
    if scheme in _HTTP:
        request = overrides.apply_to_request(Http(path, pipeline=pipeline, reconnect=reconnect, http2=http2))
        traffic = replace(request, expected_body=None if expect is None else os.fsencode(expect))
    else:
        traffic = overrides.apply_to(
            Echo(stream_seconds=stream or 0.0) if scheme == "tcp" else WebSocketEcho(path)
        )

    timing = (duration or 5.0, 1.0 if warmup is None else warmup)
    with LoadGenerator(endpoint, traffic, connection_count, timeout, processes) as generator:
        measurements = [generator.measure_interval(*timing, rate)]
        for fraction in SWEEP_FRACTIONS if sweep else ():
            if not measurements[-1].errors:
                step_rate = max(1, round(fraction * measurements[0].throughput))
                measurements.append(generator.measure_interval(*timing, step_rate))

    first, last = measurements[0], measurements[-1]
    highest_rate = find_highest_rate(measurements[1:], p99_limit)
    violations = _find_violations(first, max_p99, min_throughput)
    if as_json:
        report = msgspec.structs.asdict(first) | {"findings": first.get_warnings(), "violations": violations}
        if sweep:
            report |= {"errors": last.errors, "sweep": measurements[1:], "highest_rate": highest_rate}
        click.echo(msgspec.json.encode(report))
    else:
        _print_measurements(
            f"{traffic} to {endpoint.authority}, {connection_count:,} connections", measurements
        )
        if stream and not last.errors:
            click.echo("Latency runs from connecting to the first echoed byte.")
        if sweep and not last.errors:
            rate_text = format_number(highest_rate) if highest_rate else "none"
            click.echo(f"Highest rate with p99 within {p99_limit:g} ms: {rate_text}")
    if last.errors:
        raise BenchError(f"the run is invalid: {last.describe_errors()}")
    for warning in dict.fromkeys(
        warning for measurement in measurements for warning in measurement.get_warnings()
    ):
        click.echo(f"Note: {warning}", err=as_json)
    if violations:
        raise BenchError("; ".join(violations))


def _parse_url(url: str, ca_file: Path | None) -> tuple[str, Endpoint, str]:
    """Return the scheme, the endpoint, and the path with its query."""
    try:
        parts = urlsplit(url.strip())
        port = _DEFAULT_PORTS.get(parts.scheme) if parts.port is None else parts.port
    except ValueError as error:
        raise click.UsageError(f"{url!r} is not a URL: {error}") from None
    if parts.scheme not in _DEFAULT_PORTS or not parts.hostname or not port:
        raise click.UsageError(
            f"{url!r} must be tcp://HOST:PORT, or an http://, https://, ws:// or wss:// URL"
        )
    if parts.username is not None:
        raise click.UsageError("give credentials with --header 'Authorization: ...', not in the URL")
    endpoint = Endpoint(parts.hostname, port, parts.scheme in ("https", "wss"), ca_file)
    return parts.scheme, endpoint, (parts.path or "/") + (f"?{parts.query}" if parts.query else "")


def _find_violations(
    measurement: Measurement, max_p99: float | None, min_throughput: float | None
) -> list[str]:
    violations = []
    if max_p99 is not None and measurement.latency_ms.p99 > max_p99:
        violations.append(f"p99 is {measurement.latency_ms.p99:g} ms, above --max-p99 {max_p99:g}")
    if min_throughput is not None and measurement.throughput < min_throughput:
        violations.append(
            f"throughput is {measurement.throughput:g}/s, below --min-throughput {min_throughput:g}"
        )
    return violations


def _print_measurements(title: str, measurements: Sequence[Measurement]) -> None:
    first, last = measurements[0], measurements[-1]
    if not last.errors:
        print_table(create_measurement_table(title, measurements))
        if first.bytes_per_second is not None:
            click.echo(f"{format_number(first.bytes_per_second / 1e6)} MB echoed per second")
    if status_counts := (last if last.errors else first).status_counts:
        click.echo(
            "Status " + ", ".join(f"{status}: {count:,}" for status, count in sorted(status_counts.items()))
        )
