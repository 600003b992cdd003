"""Stored results: reading, writing, drawing and comparing them."""

import json
import re
import shutil
import socket
from pathlib import Path

import msgspec
import pytest

from tests.bench.support import SAMPLE_V1, SAMPLE_V2, run_cli
from uvactor_bench._errors import BenchError
from uvactor_bench._report import store
from uvactor_bench._report.document import render_html, render_markdown
from uvactor_bench._report.summary import create_summary_table
from uvactor_bench._report.tables import create_cell_table, create_cross_check_table
from uvactor_bench._results.merge import merge_results
from uvactor_bench._results.schema import Problem, read_results
from uvactor_bench._run.provenance import redact_output
from uvactor_bench.load import GeneratorUsage


@pytest.fixture
def results():
    return read_results(SAMPLE_V1)


@pytest.fixture
def stub_charts(monkeypatch):
    monkeypatch.setattr(
        store, "draw_charts", lambda results: {f"{s.name}.png": b"png" for s in results.scenarios}
    )


def read_files(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def replace_throughputs(results, **throughputs):
    """Reduce `results` to the first load of the first scenario, with these throughputs in its rounds."""
    scenario = results.scenarios[0]
    cells = next(iter(scenario.group_by_load().values()))
    for name, values in throughputs.items():
        template = msgspec.structs.replace(cells[name].rounds[0], generator=GeneratorUsage(0.5, 0.5))
        cells[name].rounds = [msgspec.structs.replace(template, throughput=value) for value in values]
    scenario.cells = [cells[name] for name in throughputs]
    results.scenarios, results.suites = [scenario], []
    return results


def test_the_cross_check_is_the_ratio_of_the_two_generators(results):
    own = replace_throughputs(results, go=[90, 95]).scenarios[0]
    wrk = replace_throughputs(read_results(SAMPLE_V1), go=[100, 100], node=[1, 1]).scenarios[0]
    assert [row[1:] for row in create_cross_check_table(own, wrk).rows] == [
        ["go", "92.5", "100", "0.93x [0.90, 0.95]"]
    ]


@pytest.mark.parametrize(
    ("new", "change"),
    [
        ([150, 160, 170], "better"),
        ([50, 60, 70], "worse"),
        ([90, 105, 130], "within noise"),
        ([500], "too few"),
    ],
)
def test_compare_distinguishes_a_change_from_noise(tmp_path, new, change):
    for name, values in (("old", [100, 110, 120]), ("new", new)):
        (tmp_path / name).write_bytes(
            msgspec.json.encode(replace_throughputs(read_results(SAMPLE_V1), go=values))
        )
    lines = run_cli("compare", tmp_path / "old", tmp_path / "new").stdout.splitlines()
    assert change in next(line for line in lines if "replies/s" in line)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: text[:500], "is corrupt"),
        (lambda text: "", "is corrupt"),
        (lambda text: "[1]", "is not a results file"),
        (lambda text: '{"format": 3, "all": "new"}', "format 3, newer than this version's 2"),
        (lambda text: text.replace('"throughput"', '"speed"'), "missing required field `throughput`"),
        (lambda text: re.sub(r'"seconds":[\d.]+', '"seconds":0', text), "seconds"),
        (lambda text: text.replace('"name":"http"', '"name":"../http"'), "$.scenarios[0].name"),
    ],
)
def test_a_corrupt_or_newer_file_gets_one_clear_line(tmp_path, corrupt, message):
    path = tmp_path / "results.json"
    path.write_text(corrupt(SAMPLE_V1.read_text()))
    for arguments in (["plot", path], ["compare", SAMPLE_V1, path], ["run", "--out", tmp_path]):
        result = run_cli(*arguments)
        assert (result.exit_code, len(result.stderr.splitlines())) == (1, 1)
        assert message in result.stderr
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_saved_again_by_an_editor_reads_the_same(tmp_path, results):
    path = tmp_path / "results.json"
    path.write_text(
        json.dumps(json.loads(SAMPLE_V1.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n"
    )
    assert read_results(path) == results


def test_a_new_run_keeps_the_earlier_one_and_every_other_file(tmp_path, results, stub_charts):
    store.save_results(results, tmp_path)
    earlier = read_files(tmp_path)
    (tmp_path / "full").mkdir()
    others = {"gate-base": b"abc", "full/results.json": b"{}", "mine.png": b"mine"}
    for name, content in others.items():
        (tmp_path / name).write_bytes(content)
    store.check_output_directory(tmp_path, ["http"])
    store.save_results(replace_throughputs(results, go=[1]), tmp_path)
    (archive,) = (tmp_path / "earlier").glob("2*")
    assert read_files(archive) == earlier
    assert read_results(tmp_path) == results
    assert {path.name for path in tmp_path.glob("*.png")} == {"http.png", "mine.png"}
    assert others.items() <= read_files(tmp_path).items()


def test_a_run_with_a_failure_does_not_replace_an_earlier_one(tmp_path, results, stub_charts):
    store.save_results(results, tmp_path)
    earlier = read_files(tmp_path)
    results.problems.append(Problem("http", "go", "failed", "crashed"))
    assert store.save_results(results, tmp_path) == tmp_path / "failed"
    assert earlier.items() <= read_files(tmp_path).items()


def test_a_full_disk_leaves_the_directory_as_it_was(tmp_path, results, stub_charts, monkeypatch):
    store.save_results(results, tmp_path)
    earlier = read_files(tmp_path)

    def raise_disk_full(path, content):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    with pytest.raises(BenchError, match="No space left"):
        store.save_results(results, tmp_path)
    assert read_files(tmp_path) == earlier


def test_a_file_of_the_users_is_never_overwritten(tmp_path, stub_charts):
    (tmp_path / "report.md").write_text("mine")
    for arguments in (["run"], ["plot", SAMPLE_V1]):
        assert "report.md would be overwritten" in run_cli(*arguments, "--out", tmp_path).stderr
    assert read_files(tmp_path) == {"report.md": b"mine"}


def test_plot_redraws_a_run_in_place_but_not_over_another(tmp_path, results, stub_charts):
    store.save_results(replace_throughputs(results, go=[1]), tmp_path)
    drawn = read_files(tmp_path)
    (tmp_path / "report.md").write_text("stale")
    assert run_cli("plot", tmp_path / "results.json").exit_code == 0
    assert read_files(tmp_path) == drawn
    assert "another run" in run_cli("plot", shutil.copy(SAMPLE_V1, tmp_path / "old.json")).stderr


def test_server_output_is_escaped_in_the_page(results):
    markup = "<script>x</script> [a](b) ![c](d) | `e`\r\n```\r<img src=f>"
    results.scenarios[0].title = results.scenarios[0].cells[0].server = results.machine.cpu = markup
    results.problems.append(Problem(markup, markup, "failed", markup))
    page = render_html(render_markdown(results, {}), {})
    assert not re.search(r'<script|<a |<img src="?[df]\b', page)
    assert "&lt;script&gt;x&lt;/script&gt; [a](b) ![c](d) | `e`" in page


def test_stored_output_names_no_directory_or_host():
    output = f'\x1b[31mFile "/srv/me/app/main.py" on {socket.gethostname()}: GET /users, 3/4 in {Path.cwd()}'
    assert redact_output(output) == 'File "…/main.py" on HOST: GET /users, 3/4 in …'


def is_subset(stored, decoded):
    """Return True if every value of `stored` is in `decoded`, which may have more keys."""
    if isinstance(stored, dict):
        return all(is_subset(value, decoded[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return all(is_subset(*pair) for pair in zip(stored, decoded, strict=True))
    return stored == decoded


@pytest.mark.parametrize("sample", [SAMPLE_V1, SAMPLE_V2], ids=["v1", "v2"])
def test_every_released_format_is_read_completely_and_rendered(sample, tmp_path):
    results = read_results(sample)
    assert is_subset(json.loads(sample.read_text()), json.loads(msgspec.json.encode(results)))
    assert run_cli("plot", sample, "--out", tmp_path).exit_code == 0
    charts = {"headline.png", *(f"{part.name}.png" for part in (*results.scenarios, *results.suites))}
    assert read_files(tmp_path).keys() == charts | {"report.md", "report.html"}
    assert set(re.findall(r"\]\((.+?)\)", (tmp_path / "report.md").read_text())) == charts
    links = re.findall(r'(?:src|href)="(.{0,27})', (tmp_path / "report.html").read_text())
    assert links == ["data:image/png;base64,iVBOR"] * len(charts)


def test_the_summary_shows_wins_ties_and_losses(results):
    replace_throughputs(results, uvactor=[100, 200, 300], node=[50, 50, 50], go=[90, 250, 300])
    cells = results.scenarios[0].cells
    for name, throughput in (("slow", 10), ("fast", 400)):
        rounds = [msgspec.structs.replace(cells[0].rounds[0], throughput=throughput)] * 3
        cells.append(msgspec.structs.replace(cells[0], server=name, rounds=rounds))
    assert [row[2:] for row in create_summary_table(results).rows] == [
        ["replies/s", "200", "4.00x [2.00, 6.00]", "tie [0.80, 1.11]", "fast", "0.50x [0.25, 0.75]"]
    ]


@pytest.mark.parametrize(
    ("throughputs", "expected"),
    [
        ([1001, 1100, 1200], "tie [1.00, 1.20]"),
        ([800, 900, 999], "tie [0.80, 1.00]"),
        ([1006, 1100, 1200], "1.10x [1.01, 1.20]"),
    ],
)
def test_a_ratio_is_a_tie_if_its_printed_interval_includes_one(results, throughputs, expected):
    replace_throughputs(results, uvactor=throughputs, go=[1000] * 3)
    assert create_summary_table(results).rows[0][-1] == expected


@pytest.mark.parametrize(
    ("scenario_name", "server", "expected_count"),
    [("durable", "workerd", 1), ("durable-hot-key", "workerd", 0), ("http-stream", "fasthttp", 1)],
)
def test_a_known_bias_is_stated_in_both_tables(results, scenario_name, server, expected_count):
    (scenario,) = replace_throughputs(results, uvactor=[100], go=[50]).scenarios
    scenario.name, scenario.cells[1].server = scenario_name, server
    for table in (create_summary_table(results), create_cell_table(scenario)):
        assert sum(note.startswith(server) for note in table.notes) == expected_count


def test_a_saturated_generator_is_marked_and_cpu_per_reply_comes_first(results):
    _, go = replace_throughputs(results, uvactor=[100], go=[50]).scenarios[0].cells
    go.rounds[0].generator = GeneratorUsage(0.92, 0.92)
    cpu_row, throughput_row = create_summary_table(results).rows
    assert (cpu_row[2], throughput_row[2:]) == ("CPU µs/reply", ["replies/s", "100", "2.00x†"])


def test_without_uvactor_the_first_server_is_compared_with_the_others(results):
    table = create_cell_table(replace_throughputs(results, go=[300, 300], node=[100, 150]).scenarios[0])
    expected = ["go's advantage in replies/s", "", "2.50x [2.00, 3.00]"]
    assert [row[-2] for row in (table.header, *table.rows)] == expected


def test_appending_replaces_only_the_remeasured_cells_and_leaves_their_ratios_unpaired():
    stored = replace_throughputs(read_results(SAMPLE_V1), uvactor=[100, 200], node=[50, 100], go=[1, 1])
    stored.problems = [
        Problem("http", "go", "failed", "crashed"),
        Problem("http", "bun", "missing", "install"),
    ]
    new = replace_throughputs(read_results(SAMPLE_V1), go=[50, 100])
    new.problems = []
    merged = merge_results(stored, new)
    table = create_cell_table(merged.scenarios[0])
    assert [(row[1], row[-2]) for row in table.rows] == [
        ("uvactor", ""),
        ("node", "2.00x [2.00, 2.00]"),
        ("go", "tie [1.00, 4.00]"),
    ]
    assert (merged.format, len(merged.runs), merged.problems) == (2, 2, stored.problems[1:])


def test_appending_to_another_machines_results_is_refused(tmp_path, results):
    results.machine.cpu = "another processor"
    store.save_results(results, tmp_path, with_report=False)
    assert "from another machine" in run_cli("run", "--append", "--out", tmp_path).stderr
