"""The regression gate: its decision rule by simulation, and the command on a real repository."""

import json
import random
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from itertools import islice

import pytest

from tests.bench.support import MOCK_SERVER, run_cli
from uvactor_bench._errors import BenchError
from uvactor_bench.gate import (
    DEFAULT_LIMITS,
    Comparison,
    _builds,
    parse_limits,
    prepare_user_targets,
    prepare_uvactor_targets,
)
from uvactor_bench.gate._pairs import generate_balanced_orders

SERVE = f"exec {shlex.quote(sys.executable)} -S server.py http {{port}} $(cat settings)"


def decide_metric(metric, sample_pair):
    """Return the verdict under the default limit, and the number of pairs that it took."""
    comparison = Comparison("http", metric, parse_limits(DEFAULT_LIMITS)[metric])
    while comparison.verdict is None:
        comparison.add_pair(*sample_pair())
    return comparison.verdict, len(comparison.base_values)


def simulate_verdicts(metric, true_ratio, noise, run_count=200):
    """Count the verdicts when each side has log-normal noise, and one value in twenty has four times as much."""
    rng = random.Random(1)

    def sample_value(level):
        return level * rng.lognormvariate(0, noise * (4 if rng.random() < 0.05 else 1))

    def sample_pair():
        return sample_value(10), sample_value(10 * true_ratio)

    return Counter(decide_metric(metric, sample_pair)[0] for _ in range(run_count))


def run_git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *identity, *arguments], text=True)


def commit_all():
    run_git("add", ".")
    run_git("commit", "--quiet", "--message=base")


@pytest.fixture
def repository(tmp_path, monkeypatch):
    directory = tmp_path / "my service"
    directory.mkdir()
    monkeypatch.chdir(directory)
    run_git("init", "--quiet")
    shutil.copy(MOCK_SERVER, "server.py")
    (directory / "settings").write_text("cpu=0.0005")
    commit_all()
    return directory


def run_gate(*arguments):
    limits = "--max-regression=p50=100000%,p99=100000%,cpu=100%"  # the machine may be loaded
    return run_cli(
        "gate", "--base=HEAD", "--command", SERVE, "--warmup=0", "--duration=0.04", "-c2", limits, *arguments
    )


def test_each_side_goes_first_equally_often():
    firsts = [first for first, _ in islice(generate_balanced_orders(), 20)]
    assert all(firsts[pair] != firsts[pair + 1] for pair in range(0, 20, 2))


def test_limits_ignore_case_and_spaces():
    assert parse_limits(" P50 = 5 %, p99=12.5%") == {"p50": 0.05, "p99": 0.125, "cpu": 0.07}
    for invalid in ("p50=10", "p90=10%", "10%", "p50=-1%"):
        with pytest.raises(BenchError, match="invalid limit"):
            parse_limits(invalid)


def test_errors_fail_the_gate_and_name_the_side(repository):
    (repository / "settings").write_text("reply=500")
    result = run_gate()
    assert result.exit_code == 1
    assert (
        result.stdout
        == "the working tree: status 500 (2x); received status 500 with the 2-byte body 'ok'\nfail\n"
    )


def test_each_side_is_built_and_imports_its_own_code(repository, tmp_path, monkeypatch):
    (repository / "lib").mkdir()
    (repository / "lib/version.py").write_text("print('old')")
    commit_all()
    (repository / "lib/version.py").write_text("print('newer')")
    monkeypatch.setenv("PYTHONPATH", str(repository / "lib"))
    build = f"{shlex.quote(sys.executable)} -m version > built"
    (target,) = prepare_user_targets("HEAD", SERVE, build, (), tmp_path, print)
    assert [(command.directory / "built").read_text() for command in target.commands.values()] == [
        "old\n",
        "newer\n",
    ]


def test_uvactor_builds_are_reused_until_the_source_changes(repository, tmp_path, monkeypatch):
    source = repository / "servers/uvactor_servers/echo.py"
    source.parent.mkdir(parents=True)
    source.write_text("one")
    commit_all()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(_builds, "_get_install_command", lambda: ["sh", "-c", 'cp -R "$3" "$2"'])

    def list_builds(name):
        (tmp_path / name).mkdir()
        messages = []
        prepare_uvactor_targets("HEAD", tmp_path / name, messages.append)
        return [message for message in messages if message.startswith("Building")]

    assert list_builds("first") == ["Building the base"]
    (repository / "README.md").write_text("no part of the build")
    assert list_builds("second") == []
    source.write_text("two")
    assert list_builds("third") == ["Building the working tree"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--base=no-such-branch", "--command", SERVE], "there is no commit 'no-such-branch'"),
        (["--base=HEAD"], "give --command"),
        (["--base=HEAD", "--command=serve"], "must contain {port}"),
    ],
)
def test_a_gate_that_cannot_start_exits_2(repository, arguments, message):
    result = run_cli("gate", *arguments)
    assert result.exit_code == 2
    assert message in result.stderr


def test_a_clear_result_is_decided_early():
    assert decide_metric("cpu", lambda: (10, 10)) == ("pass", 6)
    assert decide_metric("cpu", lambda: (10, 13)) == ("fail", 11)


def test_a_regression_within_the_limit_or_below_the_minimum_difference_passes():
    assert decide_metric("p99", lambda: (5, 6.2))[0] == "pass"
    assert decide_metric("p99", lambda: (0.05, 0.2))[0] == "pass"


@pytest.mark.parametrize(("true_ratio", "noise"), [(1.15, 0.06), (1.10, 0.03)])
def test_a_cpu_regression_fails_nine_times_in_ten(true_ratio, noise):
    assert simulate_verdicts("cpu", true_ratio, noise)["fail"] >= 180


@pytest.mark.parametrize(("metric", "noise"), [("cpu", 0.06), ("cpu", 0.2), ("p99", 0.5)])
def test_unchanged_code_does_not_fail_however_noisy_the_machine(metric, noise):
    assert simulate_verdicts(metric, 1, noise)["fail"] == 0


def test_an_unchanged_server_passes_on_every_path_and_the_repository_is_unmodified(repository):
    (repository / "notes").write_text("not committed")
    result = run_gate("--path=/a?key=secret", "--path=/b", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["verdict"]) == (0, "pass")
    assert [metric["target"] for metric in report["metrics"]] == ["/a"] * 3 + ["/b"] * 3
    assert run_git("status", "--porcelain") == "?? notes\n"


def test_an_uncommitted_regression_fails(repository, tmp_path):
    (repository / "settings").write_text("cpu=0.003")
    result = run_gate("--markdown", tmp_path / "summary.md")
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (1, "fail")
    summary = (tmp_path / "summary.md").read_text().splitlines()
    assert summary[0] == "### Performance gate: fail"
    assert next(line for line in summary if "CPU" in line).endswith("| fail |")
