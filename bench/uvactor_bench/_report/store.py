"""Writes a run to its output directory, without overwriting earlier runs or other files."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec

from .._errors import BenchError
from .._results.schema import RESULTS_FILE, Results, read_results
from .document import HEADLINE_CHART, get_chart_name, render_html, render_markdown
lazy from .charts import draw_charts  # matplotlib is slow to import

MARKDOWN_FILE, HTML_FILE = "report.md", "report.html"
_ARCHIVE_DIRECTORY, _FAILED_DIRECTORY = "earlier", "failed"


def check_output_directory(directory: Path, scenario_names: Iterable[str]) -> None:
    """Raise `BenchError` if `directory` is not writable, or if a run would overwrite a file that no run wrote."""
    with _convert_write_errors(directory), _stage_files(directory, {}):
        names = {MARKDOWN_FILE, HTML_FILE, HEADLINE_CHART, *(f"{name}.png" for name in scenario_names)}
        _check_files_absent(directory, names - _list_stored_files(directory))


def save_results(
    results: Results, directory: Path, with_report: bool = True, is_appended: bool = False
) -> Path:
    """Write a run, move the previous run to earlier/, and return the directory written.

    A run with a failure goes to failed/ rather than replace a previous run, unless it includes that run.
    """
    with _convert_write_errors(directory):
        if results.has_failures and not is_appended and (directory / RESULTS_FILE).exists():
            directory = _create_ignored_directory(directory / _FAILED_DIRECTORY)
        # results.json is moved last, so that a directory that has it also has the other files.
        files = {
            **(_render_files(results) if with_report else {}),
            RESULTS_FILE: _encode_results(results),
        }
        with _stage_files(directory, files) as staging_directory:
            _archive_stored_run(directory)
            for name in files:
                os.replace(staging_directory / name, directory / name)
    return directory


class Checkpoint:
    """The results of an unfinished run, in a new subdirectory that the first `save_results` creates."""

    def __init__(self, parent_directory: Path) -> None:
        self._parent_directory = parent_directory
        self.directory: Path | None = None

    def save_results(self, results: Results) -> None:
        """Replace the checkpoint atomically."""
        with _convert_write_errors(self._parent_directory):
            if self.directory is None:
                prefix = f"partial-{results.created:%Y-%m-%d-%H%M%S}-"
                self.directory = Path(tempfile.mkdtemp(prefix=prefix, dir=self._parent_directory))
            with _stage_files(self.directory, {RESULTS_FILE: _encode_results(results)}) as staging_directory:
                os.replace(staging_directory / RESULTS_FILE, self.directory / RESULTS_FILE)

    def remove_directory(self) -> None:
        if self.directory is not None:
            shutil.rmtree(self.directory, ignore_errors=True)
            self.directory = None


def write_report(results: Results, directory: Path) -> None:
    """Write the charts and reports of stored results."""
    files = _render_files(results)
    with _convert_write_errors(directory), _stage_files(directory, files) as staging_directory:
        if not (directory / RESULTS_FILE).exists():
            _check_files_absent(
                directory, {name for name in files if not _has_content(directory / name, files[name])}
            )
        elif read_results(directory) != results:
            raise BenchError(f"{directory} contains another run; choose another directory with --out")
        for name in files:
            os.replace(staging_directory / name, directory / name)


def _encode_results(results: Results) -> bytes:
    return msgspec.json.encode(results) + b"\n"


def _render_files(results: Results) -> dict[str, bytes]:
    charts = draw_charts(results)
    markdown = render_markdown(results, charts)
    return {**charts, MARKDOWN_FILE: markdown.encode(), HTML_FILE: render_html(markdown, charts).encode()}


def _archive_stored_run(directory: Path) -> None:
    if names := _list_stored_files(directory):
        prefix = f"{read_results(directory).runs[-1].created:%Y-%m-%d-%H%M%S}-"
        archive = Path(
            tempfile.mkdtemp(prefix=prefix, dir=_create_ignored_directory(directory / _ARCHIVE_DIRECTORY))
        )
        for name in names:
            if (directory / name).exists():
                os.replace(directory / name, archive / name)


def _list_stored_files(directory: Path) -> set[str]:
    """Return the names of the files that belong to the run stored in `directory`."""
    if not (directory / RESULTS_FILE).exists():
        return set()
    stored = read_results(directory)
    chart_names = [*map(get_chart_name, stored.scenarios), *map(get_chart_name, stored.suites)]
    return {RESULTS_FILE, MARKDOWN_FILE, HTML_FILE, HEADLINE_CHART, *chart_names}


def _check_files_absent(directory: Path, names: set[str]) -> None:
    for name in sorted(names):
        if (directory / name).exists():
            raise BenchError(f"{directory / name} would be overwritten; move it, or choose another --out")


def _has_content(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


def _create_ignored_directory(directory: Path) -> Path:
    if not directory.exists():
        directory.mkdir()
        (directory / ".gitignore").write_text("*\n")
    return directory


@contextmanager
def _stage_files(directory: Path, files: Mapping[str, bytes]) -> Iterator[Path]:
    """Write `files` to a temporary subdirectory, so that a full disk or Ctrl-C leaves `directory` unchanged."""
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=directory) as staging_directory:
        for name, content in files.items():
            Path(staging_directory, name).write_bytes(content)
        yield Path(staging_directory)


@contextmanager
def _convert_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BenchError(f"can't write to {directory}: {error.strerror}") from None
