"""`uvactor-bench load` over plain TCP and HTTP/1.1."""

import json
import signal
import socket
import subprocess
import sys
import threading
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.bench.support import get_stats, run_cli, start_mock_server

SHORT_RUN = ("--duration=0.1", "--warmup=0", "--connections=2")


@pytest.mark.parametrize(("mode", "scheme"), [("echo", "tcp"), ("http", "http")])
def test_json_output_is_one_object(mode, scheme):
    with start_mock_server(mode) as server:
        result = run_cli("load", f"{scheme}://localhost:{server.port}", "--json", *SHORT_RUN)
    report = json.loads(result.stdout)
    assert (result.exit_code, report["errors"], report["samples"] >= 2) == (0, 0, True)
    assert report["latency_ms"].keys() >= {"mean", "p50", "p99", "p999", "max"}


def test_a_sweep_shows_each_rate_and_the_highest_that_met_the_limit():
    with start_mock_server("http", delay=0.005) as server:
        result = run_cli("load", f"http://127.0.0.1:{server.port}", "--sweep", "--p99-limit=1", *SHORT_RUN)
    assert "closed loop" in result.stdout
    assert "Highest rate with p99 within 1 ms: none" in result.stdout


def test_an_invalid_run_exits_1_and_names_the_cause():
    with start_mock_server("http", reply="500") as server:
        result = run_cli("load", f"http://127.0.0.1:{server.port}", "--json", *SHORT_RUN)
    assert (result.exit_code, json.loads(result.stdout)["errors"]) == (1, 2)
    assert (
        result.stderr
        == "Error: the run is invalid: status 500 (2x); received status 500 with the 2-byte body 'ok'\n"
    )


def test_redirects_produce_a_warning():
    with start_mock_server("http", reply="307") as server:
        result = run_cli("load", f"http://127.0.0.1:{server.port}/a/", *SHORT_RUN)
    assert result.exit_code == 0
    assert "Note: the replies are redirects" in result.stdout


def test_a_refused_connection_is_named():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        result = run_cli(
            "load", f"tcp://127.0.0.1:{bound_socket.getsockname()[1]}", "--timeout=1", *SHORT_RUN
        )
    assert result.exit_code == 1
    assert ("refused" if sys.platform == "linux" else "invalid") in result.stderr


def test_times_may_have_a_unit():
    with start_mock_server("echo") as server:
        result = run_cli(
            "load", f"tcp://127.0.0.1:{server.port}", "-d100ms", "--warmup=0s", "--timeout=1m", "--json"
        )
    assert json.loads(result.stdout)["seconds"] == 0.1


@pytest.mark.parametrize("body", ["né", "@body.txt"])
def test_the_request_is_the_one_described(body, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "body.txt").write_bytes("né".encode())
    seen = set()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            seen.add((self.path, *self.headers.get_all("Host"), self.headers["X-Note"], body.decode()))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/café au%20lait?x=1"
        result = run_cli(
            "load", url, "-H", "host: shop.example", "-H", "X-Note: a: b", f"--body={body}", *SHORT_RUN
        )
        server.shutdown()
    assert result.exit_code == 0
    assert seen == {("/caf%C3%A9%20au%20lait?x=1", "shop.example", "a: b", "né")}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["{address}"], "must be tcp://HOST:PORT"),
        (["ftp://{address}"], "or wss:// URL"),
        (["http://{address}/{{random:0}}"], "must be a positive integer"),
        (["http://{address}", "--body={{random:x}}"], "must be a positive integer"),
        (["ws://{address}", "--http2"], "--http2 needs a URL that starts with http://"),
        (["http://{address}", "--ca-file", sys.executable], "starts with https://"),
        (["https://{address}", "--ca-file", sys.executable], "can't load CA certificates"),
        (["http://{address}x"], "is not a URL"),
        (["http://me:secret@{address}"], "credentials"),
        (["http://{address}", "-H", "X: a\r\nY: b"], "must be one line"),
        (["http://{address}", "-H", "no colon"], "'Name: value'"),
        (["http://{address}", "-H", "Content-Length: 3"], "computed from the body"),
        (["http://{address}", "--method=G T"], "not an HTTP method"),
        (["http://{address}", "--path=users"], "must start with /"),
        (["http://{address}", "--size=10"], "--size needs a URL that starts with tcp://"),
        (["http://{address}", "--rate=10", "--pipeline=2"], "only one of"),
        (["tcp://{address}", "--path=/"], "--path needs a URL that starts with http://"),
        (["tcp://{address}", "--duration=nan"], "not a number"),
        (["tcp://{address}", "--duration=3d"], "not a valid"),
        (["http://{address}", "--body=@absent.json"], "No such file"),
        (["tcp://{address}", "--rate=0"], "not in the range"),
        (["tcp://{address}", "--connections=1000000"], "not in the range"),
    ],
)
def test_bad_input_is_refused_with_its_cause(arguments, message):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{bound_socket.getsockname()[1]}"
        result = run_cli("load", *(argument.format(address=address) for argument in arguments))
    assert result.exit_code != 0
    assert message in result.stderr


def test_a_missing_extra_is_one_line():
    program = "import sys; sys.modules['hdrh'] = None; from uvactor_bench.__main__ import main; main()"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.stderr == "Error: hdrh is not installed; run: pip install 'uvactor[bench]'\n"


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_generator_in_its_busy_loop(signal_number):
    with start_mock_server("http") as server:
        url = f"http://127.0.0.1:{server.port}"
        with subprocess.Popen(
            [
                sys.executable,
                "-m",
                "uvactor_bench",
                "load",
                url,
                "--rate=1000",
                "--warmup=0",
                "--duration=60",
                "-c4",
            ],
            stderr=subprocess.PIPE,
            text=True,
        ) as load:
            while load.poll() is None and get_stats(server)["requests"] < 100:
                time.sleep(0.1)
            load.send_signal(signal_number)
            assert "Traceback" not in load.communicate(timeout=20)[1]
    assert load.returncode != 0


def test_random_placeholders_vary_between_requests():
    with start_mock_server("http") as server:
        run_cli(
            "load", f"http://127.0.0.1:{server.port}/keys/{{random:3}}", "--rate=400", *SHORT_RUN, "-d0.3"
        )
        connection = HTTPConnection("127.0.0.1", server.port)
        connection.request("GET", "/paths")
        assert json.load(connection.getresponse()) == ["/keys/0", "/keys/1", "/keys/2"]
        connection.close()


@pytest.mark.parametrize(
    ("threshold", "message"),
    [
        ("--max-p99=1", "above --max-p99 1\n"),
        ("--max-p99=0.002s", "above --max-p99 2\n"),
        ("--min-throughput=1000", "below --min-throughput 1000\n"),
        ("--max-p99=1m", ""),
    ],
)
def test_a_missed_threshold_exits_1(threshold, message):
    with start_mock_server("http", delay=0.01) as server:
        result = run_cli("load", f"http://127.0.0.1:{server.port}", threshold, *SHORT_RUN)
    assert result.exit_code == bool(message)
    assert result.stderr.endswith(message)
    assert "Status 200: " in result.stdout


@pytest.mark.parametrize(
    ("reply", "option", "received"),
    [
        ("other-body", "--expect=ok", "received status 200 with the 2-byte body 'no'"),
        ("garbage", "--expect=ok", r"received 'hello there\r\n\r\n'"),
        ("plain", "--http2", "does not support HTTP/2 (2x); received 'HTTP/1.1 200 OK"),
    ],
)
def test_an_invalid_reply_is_shown(reply, option, received):
    with start_mock_server("http", reply=reply) as server:
        assert received in run_cli("load", f"http://127.0.0.1:{server.port}", option, *SHORT_RUN).stderr
