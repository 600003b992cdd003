"""The generator against a mock server with known delays and faults."""

import os
import random
import selectors
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc

import psutil
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.bench.support import get_stats, start_mock_server
from uvactor_bench.load import (
    Echo,
    GeneratorUsage,
    Http,
    Latency,
    Measurement,
    find_highest_rate,
    measure_with_wrk,
)
from uvactor_bench.load._histogram import LatencyHistogram

OK = Http(expected_body=b"ok")


def measure_server(server, traffic=OK, connections=4, duration=0.15, warmup=0.0, rate=None, timeout=20):
    with server.open_generator(traffic, connections, timeout) as generator:
        return generator.measure_interval(duration, warmup, rate, server)


def test_generator_opens_the_requested_connections_and_counts_every_reply():
    with start_mock_server("http") as server:
        result = measure_server(server, connections=150)
        assert get_stats(server) == {"connections": 150, "requests": 150 + result.samples}
    assert result.errors == 0


def test_a_connection_that_is_never_answered_stops_the_run_before_timing():
    with start_mock_server("http", unresponsive_connection=4) as server:
        result = measure_server(server, connections=8, timeout=1)
        assert get_stats(server)["requests"] == 8
    assert (result.errors, result.samples, result.throughput) == (1, 0, 0)
    assert "timeout" in result.describe_errors()


@pytest.mark.parametrize(
    ("behaviour", "cause"),
    [
        ({"reply": "500"}, "status 500"),
        ({"corrupt": 6}, "status 500 (1x)"),
        ({"reply": "other-body"}, "differs from the expected body"),
        ({"reply": "short-body"}, "differs from the expected body"),
        ({"reply": "garbage"}, "not an HTTP response"),
        ({"reply": "twice"}, "more data than was requested"),
        ({"reply": "trailing"}, "more data than was requested"),
        ({"reply": "truncated-close"}, "connection lost"),
        ({"drop": 6}, "connection lost"),
        ({"ignore": 6}, "timeout"),
    ],
    ids=str,
)
def test_every_http_reply_is_checked(behaviour, cause):
    with start_mock_server("http", **behaviour) as server:
        assert cause in measure_server(server, timeout=1 if "ignore" in behaviour else 20).describe_errors()


@pytest.mark.parametrize(
    "traffic", [Echo(100), Echo(100, stream_seconds=0.05)], ids=["round trips", "stream"]
)
@pytest.mark.parametrize("behaviour", [{"corrupt": 6}, {"stale": 1}], ids=str)
def test_one_wrong_bit_or_a_stale_echo_is_an_error(traffic, behaviour):
    with start_mock_server("echo", **behaviour) as server:
        assert "wrong bytes" in measure_server(server, traffic, duration=0.3).describe_errors()


@pytest.mark.parametrize("reply", ["chunked", "early-hints", "close", "until-close", "head"])
def test_every_valid_response_framing_is_accepted(reply):
    with start_mock_server("http", reply=reply) as server:
        result = measure_server(server, Http(method="HEAD") if reply == "head" else OK)
        assert get_stats(server)["requests"] == 4 + result.samples
    assert result.errors == 0
    assert (result.reconnects > 0) == reply.endswith("close")


@pytest.mark.parametrize("epoll", [True, False], ids=["epoll", "selectors"])
def test_messages_larger_than_the_socket_buffers_are_echoed_completely(epoll, monkeypatch):
    if not epoll:
        monkeypatch.delattr("select.epoll", raising=False)
        monkeypatch.setattr("uvactor_bench.load._poller.DefaultSelector", selectors.SelectSelector)
    with start_mock_server("echo") as server:
        result = measure_server(server, Echo(8_000_001), connections=2)
    assert (result.errors, result.samples >= 2) == (0, True)


def test_a_pipelined_batch_counts_each_of_its_replies():
    with start_mock_server("http") as server:
        result = measure_server(server, Http(expected_body=b"ok", pipeline=16))
        assert get_stats(server)["requests"] == 4 * 16 + result.samples
    assert result.errors == 0


def test_a_known_delay_is_the_median_and_obeys_littles_law():
    def is_measurement_accurate():
        result = measure_server(server, connections=5, duration=0.6, warmup=0.05)
        assert result.latency_ms.spectrum[0] >= 19.9
        return (
            result.latency_ms.p50 <= 22
            and result.latency_ms.mean / 1000 * result.throughput == pytest.approx(5, 0.1)
        )

    with start_mock_server("http", delay=0.02) as server:
        assert any(is_measurement_accurate() for _ in range(20))  # a loaded machine adds delay of its own


def test_a_reply_slower_than_the_whole_run_is_one_real_sample():
    with start_mock_server("http", slow=5) as server:
        result = measure_server(server, duration=0.2)
        assert get_stats(server)["requests"] == 4 + result.samples
    assert (result.errors, result.latency_ms.max >= 600) == (0, True)


def test_a_stall_shows_in_p99_at_a_fixed_rate():
    with start_mock_server("http", stall=100) as server:
        result = measure_server(server, connections=1, duration=1, rate=500)
    # Only one request was in the server during the stall. The others show it by their schedule.
    assert result.latency_ms.p99 >= 450
    assert result.samples + result.unsent == 500


def test_a_rate_that_the_server_cannot_achieve_is_a_warning_not_an_error():
    with start_mock_server("http", delay=0.02) as server:
        result = measure_server(server, connections=1, duration=0.3, rate=1000)
    assert (result.errors, result.missed_rate, result.lower_bound) == (0, True, False)
    assert result.samples + result.unsent == 300
    assert result.generator.lag_max_ms < result.latency_ms.max
    assert "missed the rate" in result.get_warnings()[0]


def test_send_lag_is_attributed_to_the_generator():
    with start_mock_server("http") as server:
        arguments = ["load", f"http://127.0.0.1:{server.port}", "--rate=100", "--duration=1.5", "--warmup=0"]
        command = [sys.executable, "-m", "uvactor_bench", *arguments, "--connections=100"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as generator:
            while get_stats(server)["requests"] <= 100:
                time.sleep(0.01)
            os.kill(generator.pid, signal.SIGSTOP)
            time.sleep(0.5)
            os.kill(generator.pid, signal.SIGCONT)
            assert "the generator's send lag" in generator.communicate()[0]


def test_a_preempted_generator_reports_a_warning():
    shared = replace(create_measurement(), generator=GeneratorUsage(cpu=0.4, busy=0.8))
    assert "idle machine" in shared.get_warnings()[0]
    assert create_measurement().get_warnings() == []


def test_the_servers_cpu_time_is_separate_from_the_generators():
    with start_mock_server("http", cpu=0.002) as server:
        result = measure_server(server, duration=0.3)
    assert 2000 <= result.server_cpu_us < 4000
    assert result.generator.cpu < result.server_busy
    assert result.server_memory_mb > 1


def test_churn_opens_a_connection_for_each_request_and_leaves_no_socket_in_time_wait():
    def get_client_addresses(port):
        return {c.laddr for c in psutil.net_connections("tcp") if c.raddr and c.raddr.port == port}

    with start_mock_server("http") as server:
        earlier_addresses = get_client_addresses(server.port)  # an earlier test may have used the same port
        result = measure_server(server, Http(reconnect=True), duration=0.3)
        remaining = get_client_addresses(server.port) - earlier_addresses
        assert get_stats(server)["connections"] == 4 + result.samples
    assert (result.errors, len(remaining) <= 1) == (0, True)


def test_streaming_clients_that_get_no_byte_are_counted_and_timed_until_their_first_byte():
    with start_mock_server("echo", first_reply_delay=0.25) as server:
        result = measure_server(server, Echo(1024, stream_seconds=0.1), duration=0.5)
    assert result.errors == 0
    assert result.starved == result.samples > 0
    assert result.latency_ms.spectrum[0] >= 249


def test_streaming_clients_reconnect_and_their_bytes_are_counted():
    with start_mock_server("echo") as server:
        result = measure_server(server, Echo(1024, stream_seconds=0.1), duration=0.5)
    assert (result.errors, result.samples >= 4) == (0, True)
    assert result.bytes_per_second == pytest.approx(1024 * result.throughput)


@pytest.mark.parametrize("traffic", [OK, Http(reconnect=True)], ids=["keep-alive", "churn"])
def test_memory_does_not_grow_with_the_length_of_a_run(traffic):
    with start_mock_server("http") as server, server.open_generator(traffic, 4, 20) as generator:
        tracemalloc.start()
        try:
            generator.measure_interval(0.3, warmup=0.1)
            _, short = tracemalloc.get_traced_memory()
            generator.measure_interval(0.3, warmup=0.8)
            _, long = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert long - short < 150_000


def test_histogram_size_is_independent_of_the_sample_count():
    histogram, rng = LatencyHistogram(), random.Random(1)
    for _ in range(100_000):
        histogram.record_value(rng.randrange(1_000_000, 8_000_000), 1)
    assert len(histogram.counts) <= 9 * 1024
    assert len(histogram.export_counts()[0]) <= 3 * 1024 + 1


@hypothesis_settings(max_examples=25)
@given(st.lists(st.integers(10_000, 10**11), min_size=1, max_size=201).filter(lambda times: len(times) % 2))
def test_latencies_keep_three_significant_figures(times):
    histogram = LatencyHistogram()
    for value in times:
        histogram.record_value(value, 1)
    latency = Latency.from_histograms([histogram.export_counts()])
    expected = (sum(times) / len(times), sorted(times)[len(times) // 2], max(times))
    assert [latency.mean, latency.p50, latency.max] == pytest.approx([t / 1e6 for t in expected], 2e-3, 2e-4)


def create_measurement(throughput=1000, p99=1, busy=0.5, **fields):
    latency, usage = Latency(1, 1, p99, p99, p99, []), GeneratorUsage(busy, busy)
    return Measurement(
        connections=1,
        seconds=1,
        throughput=throughput,
        samples=1,
        latency_ms=latency,
        generator=usage,
        **fields,
    )


def test_throughput_is_a_lower_bound_only_if_the_generator_is_saturated():
    assert create_measurement(busy=0.99).lower_bound
    assert create_measurement(busy=0.99, server_busy=0.6).lower_bound
    assert create_measurement(busy=0.99, rate=5000).lower_bound
    assert not create_measurement(busy=0.95, server_busy=0.99).lower_bound
    assert not create_measurement(busy=0.99, rate=1000).lower_bound
    assert not create_measurement(busy=0.5).lower_bound


def test_highest_rate_of_a_sweep_meets_both_the_rate_and_the_p99_limit():
    steps = [
        create_measurement(100, rate=100),
        create_measurement(200, rate=200),
        create_measurement(300, 50, rate=300),
        create_measurement(310, rate=400),
    ]
    assert find_highest_rate(steps, p99_limit_ms=10) == 200
    assert find_highest_rate(steps, p99_limit_ms=0.1) == 0


@pytest.mark.skipif(shutil.which("wrk") is None, reason="wrk is not on PATH")
def test_wrk_results_are_converted_to_a_measurement():
    with start_mock_server("http", delay=0.02, corrupt=20) as server:
        result = measure_with_wrk(server.endpoint, OK, 4, 1, 5, server)
    assert 0 < result.throughput <= 4 / 0.02
    assert result.latency_ms.p50 >= 20
    assert result.causes == {"status 400 or above": 1}


def test_several_processes_share_the_connections_and_their_counts_are_merged():
    with start_mock_server("http") as server:
        with server.open_generator(OK, 5, 20, process_count=2) as generator:
            result = generator.measure_interval(0.2, meter=server)
        assert get_stats(server) == {"connections": 5, "requests": 5 + result.samples}
    assert result.status_counts == {200: result.samples}
    assert result.server_cpu_us > 0


def test_only_the_reconnecting_probes_have_their_latency_recorded():
    with start_mock_server("http") as server:
        result = measure_server(server, Http(probe_count=2), connections=10)
        assert get_stats(server)["connections"] == 10 + 2 + result.samples
    assert result.status_counts[200] > result.samples > 0


@given(st.lists(st.integers(1, 10**20), min_size=1, max_size=4), st.sampled_from(["/a%20b/", "/%d/"]))
def test_each_placeholder_is_below_its_bound_and_content_length_matches_the_body(bounds, prefix):
    text = ",".join(f"{{random:{bound}}}" for bound in bounds)
    request = Http(prefix + text, "POST", body=text.encode()).create_http1_encoder("localhost")().decode()
    head, body = request.split("\r\n\r\n")
    assert head.endswith(f"Content-Length: {len(body)}")
    for values in (head.split()[1].removeprefix(prefix), body):
        assert all(0 <= int(value) < bound for value, bound in zip(values.split(","), bounds, strict=True))
