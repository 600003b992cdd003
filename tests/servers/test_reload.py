"""`--reload`: replacement of the worker, and the selection of watched files."""

import signal
from pathlib import Path

import pytest

from tests.servers.command import is_alive, start_server
from uvactor_servers._process.config import Config
from uvactor_servers._workers.reloader import FileFilter

SOURCE = """
from uvactor_servers import App, Response
app = App()
app.get("/")(lambda request: Response({!r}))
"""


async def test_an_edit_is_served_on_the_same_port_and_an_error_waits_for_the_next_edit(tmp_path):
    main_path = tmp_path / "main.py"
    main_path.write_text(SOURCE.format("first"))
    async with start_server("http", "main:app", "--reload", cwd=tmp_path) as server:
        assert await server.fetch_text() == "first"
        main_path.write_text("def invalid(:")
        await server.wait_for_output(r"(?s)SyntaxError.*Waiting for a change")
        main_path.write_text(SOURCE.format("second"))
        assert await server.fetch_text() == "second"  # the request waits in the backlog
        [worker] = server.get_workers()
        server.send_signal(signal.SIGHUP)
        assert await server.wait_for_exit() == 0
        assert not is_alive(worker)


@pytest.mark.parametrize(
    ("include", "exclude", "path", "is_watched"),
    [
        ("", "", "main.py", True),
        ("", "", "notes.txt", False),
        ("", "", ".#main.py", False),
        ("", "", ".venv/lib/module.py", False),
        ("", "", "env/lib/site-packages/module.py", False),
        ("*.html", "", "pages/index.html", True),
        ("*", "", "__pycache__/main.cpython-315.pyc", False),
        (".env", "", ".env", True),
        (".config/*.toml", "", ".config/app.toml", True),
        ("pages/**/*.html", "", "pages/index.html", True),
        ("pages/**/*.html", "", "pages/a/b/index.html", True),
        ("./pages/*.html", "", "pages/index.html", True),
        ("pages/", "", "pages/a/style.css", True),
        ("", "tests", "tests/unit/test_main.py", False),
        ("", "./tests/", "tests/unit/test_main.py", False),
        ("", "tests/*", "tests/unit/test_main.py", False),
        ("", "tests/**", "tests/unit/test_main.py", False),
        ("", "tests/**/*.py", "tests/test_main.py", False),
        ("", "tests/**/*.py", "tests/a/b/test_main.py", False),
        ("", "**/migrations/*.py", "migrations/first.py", False),
        ("", "{project}/tests/*.py", "tests/test_main.py", False),
        ("", "*_pb2.py", "api/schema_pb2.py", False),
        ("", "project", "main.py", True),
        ("", "tests", "tests_helper.py", True),
    ],
)
def test_file_filter(include, exclude, path, is_watched, tmp_path, monkeypatch):
    project = tmp_path.resolve() / ".hidden" / "project"
    for name in ("tests", "pages"):
        (project / name).mkdir(parents=True)
    monkeypatch.chdir(project)
    excludes = (exclude.format(project=project),)
    config = Config(command="http", options={}, reload_includes=(include,), reload_excludes=excludes)
    assert FileFilter(config).is_watched(Path(path).resolve()) == is_watched
