"""`uvactor-bench run`: rounds, warm-up, failures and the selection of scenarios."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.bench.support import SAMPLE_V1, create_mock_command, run_cli, wait_until
from tests.runtime.support import has_exited
from uvactor_bench import _processes
from uvactor_bench._errors import TargetFailed
from uvactor_bench._processes import Command, CoreAssignment, Server
from uvactor_bench._report.tables import create_cell_table, create_suite_table
from uvactor_bench._report.terminal import create_console
from uvactor_bench._results.schema import read_results
from uvactor_bench._run import plan
from uvactor_bench._run.runner import Runner
from uvactor_bench._run.scenarios import FULL, QUICK
from uvactor_bench._run.server_rounds import ServerRounds
from uvactor_bench._run.servers import SERVERS
from uvactor_bench._run.warmup import warm_up_server
from uvactor_bench.suite import Implementation, Metric, Program, Suite, Unavailable, Workload

SHORT_RUN = ("--rounds=1", "--duration=0.1", "--warmup=0", "--connections=4")


def run_scenarios(*scenarios, rounds=1, **options):
    preset = replace(QUICK, scenarios=scenarios, rounds=rounds, duration=0.1, warmup=0)
    console = create_console()
    with console.capture() as output, tempfile.TemporaryDirectory() as directory:
        runner = Runner(
            plan.Plan(preset, timeout=30, connection_counts=[4], **options), console, Path(directory)
        )
        return runner.execute_plan(lambda results: None), output


def select_user_servers(**lines):
    commands = {name: Command.from_shell_line(line) for name, line in lines.items()}
    return {"servers": list(lines), "user_servers": commands}


def test_a_failed_server_is_reported_with_its_output_and_the_rest_still_run(tmp_path):
    crashing = f"--add=crashing={create_mock_command('echo', crash=7)}"
    servers = ["--server=uvactor", crashing, "--add=absent=no-such-program {port}"]
    result = run_cli("run", "--scenario=echo", *servers, *SHORT_RUN, "--out", tmp_path)
    assert (result.exit_code, result.stderr.splitlines()[-1]) == (1, "Error: failed: absent, crashing")
    results = read_results(tmp_path)
    assert results.scenarios[0].servers == ["uvactor"]
    assert "status 3" in results.problems[1].message
    assert "fatal error in …/mock_server.py" in results.problems[1].message
    files = {"results.json", "report.md", "report.html", "echo.png", "headline.png"}
    assert {path.name for path in tmp_path.iterdir()} == files
    for name in ("results.json", "report.md"):
        text = (tmp_path / name).read_text()
        assert "fatal error" in text
        assert not {socket.gethostname()} & set(text.split())
        assert os.getcwd() not in text


def test_a_wrong_path_is_named_whether_it_is_refused_or_redirected():
    results, _ = run_scenarios(
        "http",
        **select_user_servers(
            a=create_mock_command("http", reply=404), b=create_mock_command("http", reply=307)
        ),
    )
    assert "the request was GET /, which --path" in results.problems[0].message
    assert create_cell_table(results.scenarios[0]).notes[-1].startswith("b: the replies are redirects")


def test_a_server_that_listens_on_another_port_is_reported_with_that_port(monkeypatch, tmp_path):
    command = create_mock_command("http", pids=tmp_path / "pids").replace("{port}", "0")
    with Server(Command.from_shell_line(f"{command} # {{port}}")) as server:
        wait_until((tmp_path / "pids").exists)
        monkeypatch.setattr(_processes, "_START_TIMEOUT", 0)
        with pytest.raises(
            TargetFailed, match=rf"listening on 127.0.0.1:{server.port}, but on 127.0.0.1 port \d+"
        ):
            server.wait_until_listening()


def test_rounds_alternate_and_have_new_processes(tmp_path, monkeypatch):
    measured = []
    open_generator = Server.open_generator

    def record_server(server, *arguments):
        measured.append(("a" if "name=a" in server.popen.args[-1] else "b", server.popen.pid))
        return open_generator(server, *arguments)

    monkeypatch.setattr(Server, "open_generator", record_server)
    pids = tmp_path / "pids"
    commands = {name: create_mock_command("http", name=name, pids=pids) for name in "ab"}
    results, _ = run_scenarios("http", "echo", rounds=2, **select_user_servers(**commands))
    assert [name for name, _ in measured] == ["a", "b", "b", "a"]
    assert len({pid for _, pid in measured}) == 4
    assert [(s.name, [len(cell.rounds) for cell in s.cells]) for s in results.scenarios] == [("http", [2, 2])]
    wait_until(lambda: all(has_exited(int(pid)) for pid in pids.read_text().split()))


def test_a_fixed_rate_is_the_same_for_all_and_a_sweep_follows_each_server():
    results, _ = run_scenarios(
        "http-rate",
        "http-sweep",
        **select_user_servers(a=create_mock_command("http"), b=create_mock_command("http", delay=0.02)),
    )
    fixed, sweep = results.scenarios
    assert len({cell.rounds[0].rate for cell in fixed.cells}) == 1
    rates = {server: [cell.rounds[0].rate for cell in sweep.get_cells(server)] for server in "ab"}
    assert rates["b"] == sorted(rates["b"])
    assert len(rates["b"]) == 5
    assert rates["b"][-1] <= 4 / 0.02


def test_a_missing_tool_is_named_with_its_install_command(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    results, output = run_scenarios("echo", "http-wrk")
    assert [(p.server, p.status) for p in results.problems] == [(s, "missing") for s in ("node", "go", "all")]
    assert "conda install -c conda-forge nodejs" in output.get()
    assert (results.has_failures, results.scenarios[0].servers) == (False, ["uvactor"])


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_no_process_and_earlier_results_untouched(tmp_path, signal_number):
    out, pids = tmp_path / "out", tmp_path / "pids"
    out.mkdir()
    shutil.copy(SAMPLE_V1, out / "results.json")
    server = f"--add=mine={create_mock_command('http', pids=pids)} & wait"
    command = [sys.executable, "-m", "uvactor_bench", "run", "--server=mine", server, f"--out={out}", "-c1"]
    command.append("--duration=60")  # so that no scenario finishes

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as runner:
        wait_until(lambda: pids.exists() and len(pids.read_text().split()) == 2)
        runner.send_signal(signal_number)
        assert "Traceback" not in runner.communicate()[1]
    assert runner.returncode != 0
    wait_until(lambda: all(has_exited(int(pid)) for pid in pids.read_text().split()))
    assert [path.read_bytes() for path in out.iterdir()] == [SAMPLE_V1.read_bytes()]


def test_an_interruption_keeps_the_finished_scenarios(tmp_path, monkeypatch):
    run_rounds = ServerRounds.run_rounds

    def interrupt_second_scenario(rounds, round_indexes):
        if rounds.name == "http-json":
            raise KeyboardInterrupt
        run_rounds(rounds, round_indexes)

    monkeypatch.setattr(ServerRounds, "run_rounds", interrupt_second_scenario)
    server = f"--add=mine={create_mock_command('http')}"
    scenarios = "--scenario=http,http-json,actors:ring"
    result = run_cli("run", scenarios, "--server=mine,asyncio-queue", server, *SHORT_RUN, "--out", tmp_path)
    (checkpoint,) = tmp_path.iterdir()
    assert "3 measurements, in about 1 min" in result.stderr
    assert f"The finished scenarios are in {checkpoint}/results.json" in result.stderr
    results = read_results(checkpoint)
    assert ([scenario.name for scenario in results.scenarios], results.suites) == (["http"], [])


def test_a_full_run_includes_every_peer():
    full = plan.Plan(FULL)
    assert {name for scenario in full.get_scenarios() for name in full.select_servers(scenario, {})} == {
        *SERVERS
    }
    assert all(program.workloads for suite in full.get_suites() for program in suite.implementations)


@pytest.mark.parametrize(
    ("selections", "expected"),
    [
        ({}, (200,)),
        ({"servers": ["aiohttp"]}, (200, 400, 600, 800, 1000)),
        ({"connection_counts": [7]}, (7,)),
    ],
)
def test_an_explicit_selection_overrides_the_connection_counts_of_a_peer(selections, expected):
    (scenario,) = plan.Plan(replace(FULL, scenarios=("http",)), **selections).get_scenarios()
    assert scenario.get_connection_counts("aiohttp") == expected


@pytest.mark.parametrize(
    ("scenario", "servers", "is_selected"),
    [("remote", [], False), ("remote", ["ray"], True), ("remote:sequential", [], True)],
)
def test_an_optional_workload_runs_only_if_it_or_its_implementation_is_named(scenario, servers, is_selected):
    (suite,) = plan.Plan(replace(FULL, scenarios=(scenario,)), servers=servers).get_suites()
    assert ("sequential" in suite.implementations[-1].workloads) == is_selected


def test_a_peer_is_measured_only_at_its_connection_counts(monkeypatch, tmp_path):
    scenario = replace(
        plan.SCENARIOS["echo"],
        connection_counts=(1, 2),
        peers=("uvloop",),
        peer_connection_counts={"uvloop": (2,)},
    )
    monkeypatch.setitem(plan.SCENARIOS, "echo", scenario)
    run_cli("run", "--scenario=echo", *SHORT_RUN[:-1], "--no-report", "--out", tmp_path)
    cells = read_results(tmp_path).scenarios[0].cells
    assert [(cell.server, cell.connections) for cell in cells] == [
        ("uvactor", 1),
        ("uvactor", 2),
        ("uvloop", 2),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--scenario=htp"], "there is no scenario 'htp'"),
        (["--scenario=actors:rnig"], "actors has no workload 'rnig'"),
        (["--server=nginx"], "there is no server 'nginx'"),
        (["--add=mine"], "is not NAME=COMMAND"),
        (["--add=<b>=serve {port}"], "is not NAME=COMMAND"),
        (["--add=mine=serve"], "must contain {port}"),
        (["--add=go=serve {port}"], "choose another name"),
        (["--connections=1,000"], "write 1000"),
        (["--quick", "--full"], "not both"),
        (["--scenario=asgi", "--server=node"], "none of the selected servers"),
    ],
)
def test_invalid_selections_are_refused(arguments, message, tmp_path):
    result = run_cli("run", *arguments, "--out", tmp_path)
    assert result.exit_code != 0
    assert message in result.stderr
    assert not list(tmp_path.iterdir())


def test_programs_receive_their_workload_and_scale(monkeypatch):
    def create_builder(source):
        return lambda directory: Program([sys.executable, "-Sc", f"import sys; {source}"], {"library": "1.2"})

    def raise_unavailable(directory):
        raise Unavailable("run: pip install it")

    names = ["ring", "ask", "tell"]
    workloads = [Workload(name, name.title(), [Metric("speed", "1/s", True)]) for name in names]
    workloads[1] = replace(workloads[1], max_rounds=1)
    implementations = [
        Implementation("uvactor", names, create_builder("print('hi\\n{\"speed\": %s}' % sys.argv[2])")),
        Implementation(
            "partial", names, create_builder("print('{\"speed\": 2}' if sys.argv[1] == 'ask' else '{}')")
        ),
        Implementation("absent", ["ring"], raise_unavailable),
    ]
    monkeypatch.setattr(plan, "load_suite", lambda name: Suite(name, "Actors", workloads, implementations))
    results, _ = run_scenarios("actors:ring", "actors:ask", rounds=2)
    assert [metric.rounds for metric in results.suites[0].metrics] == [
        {"uvactor": [QUICK.scale] * 2},
        {"uvactor": [QUICK.scale], "partial": [2]},
    ]
    assert create_suite_table(results.suites[0]).notes[0].startswith("The ask workload has 1 rounds")
    assert [(p.server, p.status) for p in results.problems] == [("absent", "missing"), ("partial", "failed")]
    assert results.versions["library"] == "1.2"


def test_append_collects_several_runs_in_one_file(tmp_path):
    for protocol in ("http", "echo"):
        server = f"--add=mine={create_mock_command(protocol)}"
        options = ["--append", "--no-report", f"--out={tmp_path}", *SHORT_RUN]
        assert run_cli("run", f"--scenario={protocol}", "--server=mine", server, *options).exit_code == 0
    scenarios = read_results(tmp_path).scenarios
    assert [(scenario.name, scenario.cells[0].run_index) for scenario in scenarios] == [
        ("http", 0),
        ("echo", 1),
    ]


@pytest.mark.parametrize(
    ("throughputs", "min_requests", "expected_interval_count"),
    [([100, 100, 100], 0, 2), ([100, 150, 200, 201, 300], 0, 4), ([100] * 9, 450, 5), ([1] * 99, 1000, 25)],
)
def test_warmup_lasts_until_the_rate_is_steady(throughputs, min_requests, expected_interval_count):
    remaining = iter(throughputs)
    generator = SimpleNamespace(measure_interval=lambda seconds: SimpleNamespace(throughput=next(remaining)))
    warm_up_server(SimpleNamespace(check_measurement=lambda result: result), generator, 1, min_requests)
    assert len(throughputs) - len(list(remaining)) == expected_interval_count


@pytest.mark.skipif(sys.platform != "linux", reason="CPU affinity needs Linux")
@pytest.mark.parametrize(
    ("core_count", "server_core_count", "expected"),
    [(2, 1, ((1,), (0,))), (2, 2, ((), ())), (8, 1, ((7,), (6, 5))), (8, 2, ((7, 6), (5, 4, 3, 2)))],
)
def test_spare_cores_get_more_generator_processes(monkeypatch, core_count, server_core_count, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(core_count)))
    monkeypatch.setattr(_processes, "_get_sibling_cpus", str)
    assert CoreAssignment.choose_cores(server_core_count) == CoreAssignment(*expected)


def test_worker_scaling_is_reported_as_unmeasurable_without_four_cores(monkeypatch, tmp_path):
    monkeypatch.setattr(CoreAssignment, "choose_cores", lambda server_core_count=1: CoreAssignment())
    assert "it needs 4 cores" in run_cli("run", "--scenario=http-workers", "--out", tmp_path).stderr


def test_a_window_that_is_short_for_the_servers_latency_is_extended():
    results, _ = run_scenarios("http", **select_user_servers(slow=create_mock_command("http", delay=0.15)))
    assert results.scenarios[0].cells[0].rounds[0].seconds == 0.4
