"""The file, command, calculator and search tools."""

import asyncio
import os
import sys
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.runtime.agents.support import (
    COMMAND_WITH_CHILD,
    KEY,
    run_tool_calls,
    wait_for_child_pid,
)
from tests.runtime.support import has_exited, wait_until
from uvactor import ActorSystem
from uvactor.agents import (
    Model,
    SearchEngine,
    ToolError,
    Workspace,
    calculator,
    execute_command,
    list_files,
    read_file,
    web_search,
    write_file,
)
from uvactor_servers import App, Response, serve
from uvactor_servers.scripted_model import Call, Reply


@pytest.fixture
def root(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def workspace(root):
    return Workspace(root)


async def test_module_level_tools_use_the_current_directory(root, monkeypatch):
    monkeypatch.chdir(root)
    assert list_files() == "(empty)"
    await write_file("b/c.txt", "é\n")
    await write_file("a.txt", "")
    assert (list_files("."), read_file("b/c.txt"), read_file(str(root / "a.txt"))) == ("a.txt\nb/", "é\n", "")
    assert await execute_command("cat", ["b/c.txt"]) == "exit status 0\né\n"


@pytest.mark.parametrize(
    "path",
    [
        "../work-2/secret",
        "{outside}/secret",
        "file",
        "directory/secret",
        "dangling",
        "loop/../directory/secret",
    ],
)
async def test_paths_outside_the_workspace_are_rejected(root, workspace, path):
    outside = root.with_name("work-2")
    outside.mkdir()
    (outside / "secret").write_text("secret")
    links = {"file": outside / "secret", "directory": outside, "dangling": outside / "new", "loop": "loop"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    path = path.format(outside=outside)
    for tool in (workspace.read_file, workspace.list_files):
        with pytest.raises(ToolError, match=r"outside the workspace|symbolic links"):
            tool(path)
    with pytest.raises(ToolError, match=r"outside the workspace|symbolic links"):
        await workspace.write_file(path, "changed")
    assert {each.name: each.read_text() for each in outside.iterdir()} == {"secret": "secret"}


async def test_symlink_loops_do_not_escape_the_workspace(root, workspace):
    (root.parent / "secret").write_text("secret")
    for name, target in {"loop": "loop", "out": "..", "hop": "loop/../out", "far": "loop/../hop"}.items():
        (root / name).symlink_to(target)
    for path in ("hop/secret", "far/secret", "loop/../far/secret"):
        with pytest.raises(ToolError):
            workspace.read_file(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_read_preserves_line_endings_and_omits_the_byte_order_mark(root, workspace, encoding, newline):
    (root / "f").write_text("café\n€5\n", encoding=encoding, newline=newline)
    assert workspace.read_file("f") == f"café{newline}€5{newline}"


async def test_tilde_is_expanded_to_the_home_directory(root, workspace, monkeypatch):
    monkeypatch.setenv("HOME", str(root.parent))
    with pytest.raises(ToolError, match="outside the workspace"):
        await workspace.write_file("~/notes", "")


def test_non_text_file_is_rejected_with_the_reason(root, workspace):
    (root / "legacy").write_bytes("café au lait".encode("cp1252"))
    (root / "binary").write_bytes(b"GIF89a\0\0")
    os.mkfifo(root / "pipe")
    reasons = {
        "legacy": "UTF-8",
        "binary": "binary",
        "pipe": "not a regular",
        ".": "directory",
        "x": "No such",
    }
    for path, reason in reasons.items():
        with pytest.raises(ToolError, match=reason):
            workspace.read_file(path)


async def test_large_file_and_output_are_truncated_in_bounded_memory(root, workspace):
    with (root / "huge").open("wb") as file:
        file.write(b"x" * 2**20)
        file.truncate(2**27)
    step = Reply(
        calls=[
            Call("read_file", {"path": "huge"}),
            Call("execute_command", {"command": "cat", "arguments": ["huge"]}),
        ]
    )
    tracemalloc.start()
    results = await run_tool_calls(
        step, workspace.read_file, workspace.execute_command, approve=lambda call: True
    )
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert ["[truncated" in each[-100:] for each in results] == [True, True]
    assert peak < 2**25
    for direct in (workspace.read_file("huge"), await workspace.execute_command("head", ["-c99999", "huge"])):
        assert "[truncated" in direct


async def test_overwrite_is_atomic_and_preserves_mode_and_symlinks(root, workspace, monkeypatch):
    (root / "run").write_text("old")
    (root / "run").chmod(0o750)
    (root / "link").symlink_to("run")
    await workspace.write_file("link", "new")

    def raise_disk_full(file):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(ToolError, match="No space"):
        await workspace.write_file("run", "newer")
    assert ((root / "run").read_text(), (root / "run").stat().st_mode & 0o777) == ("new", 0o750)
    assert (workspace.list_files(), (root / "link").is_symlink()) == ("link\nrun", True)


async def test_command_and_overwrite_are_denied_without_an_approver(root, workspace):
    calls = [Call("write_file", {"path": "f", "content": str(n)}) for n in range(8)]
    calls.append(Call("execute_command", {"command": "touch", "arguments": ["ran"]}))
    results = await run_tool_calls(Reply(calls=calls), workspace.write_file, workspace.execute_command)
    [winner] = [n for n, result in enumerate(results) if "refused" not in result]
    assert {each.name: each.read_text() for each in root.iterdir()} == {"f": str(winner)}


async def test_command_has_no_shell_no_input_and_merged_output(workspace):
    run = workspace.execute_command
    assert await run("echo", ["$HOME; *"]) == "exit status 0\n$HOME; *\n"
    assert (
        await run("sh", ["-c", "cat; echo a; echo b >/dev/stderr; echo c; exit 3"])
        == "exit status 3\na\nb\nc\n"
    )
    assert await run("sh", ["-c", "kill -9 $$"]) == "killed by signal 9\n"
    with pytest.raises(ToolError, match="there is no shell"):
        await run("echo hi")


async def test_command_environment_contains_no_key(workspace, monkeypatch):
    Model("m", "http://127.0.0.1", KEY)
    for name, value in {
        "OPENAI_API_KEY": "a",
        "GH_TOKEN": "b",
        "HEADER": f"Bearer {KEY}",
        "PLAIN": "c",
    }.items():
        monkeypatch.setenv(name, value)
    names = (await workspace.execute_command(sys.executable, ["-c", "import os; print(*os.environ)"])).split()
    assert {"OPENAI_API_KEY", "GH_TOKEN", "HEADER", "PLAIN"}.intersection(names) == {"PLAIN"}


async def test_timeout_kills_the_process_group(root):
    with pytest.raises(ToolError, match=r"(?s)timed out after 1 s.*started"):
        await Workspace(root, command_timeout=1).execute_command(**COMMAND_WITH_CHILD)
    pid = await wait_for_child_pid(root)
    await wait_until(lambda: has_exited(pid))


async def test_cancellation_kills_the_process_group(root, workspace):
    task = asyncio.create_task(workspace.execute_command(**COMMAND_WITH_CHILD))
    pid = await wait_for_child_pid(root)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await wait_until(lambda: has_exited(pid))


async def test_background_process_is_killed_when_the_command_exits(workspace):
    pid = int((await workspace.execute_command("sh", ["-c", "sleep 1000 & echo $!"])).split()[-1])
    await wait_until(lambda: has_exited(pid))


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        (" (15 + 25)\n* 2", "80"),
        ("2 * 3^2 + 1", "19"),
        ("-7 // 2 % 3", "2"),
        ("round(sqrt(2) * pi, 2)", "4.44"),
        ("factorial(20) / 2**-1", "4.86580401635328e+18"),
        ("1 ** 10 ** 100", "1"),
    ],
)
def test_calculator_evaluates_arithmetic(expression, value):
    assert calculator(expression) == value


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        *(
            (each, "too large")
            for each in ("10**10**8", "pow(9, 9**9)", "factorial(10**9)", "round(5, -10**9)")
        ),
        ("10**3000 * 10**3000", "too large"),
        ("1e308 * 10", "too large"),
        ("1 / 0", "division by zero"),
        ("(-1) ** 0.5", "not a real number"),
        *((each, "not allowed") for each in ("open('f')", "'a' * 9", "(1).real", "1 << 99", "1,000 + 1")),
        ("2 +", "not an arithmetic expression"),
        ("-" * 999 + "1", "nested too deeply"),
        ("1+" * 1000 + "1", "longer than"),
    ],
    ids=lambda value: value[:20],
)
def test_calculator_rejects_unsupported_or_unbounded_expressions(expression, message):
    with pytest.raises(ToolError, match=message):
        calculator(expression)


@given(
    st.recursive(
        st.integers(-(10**9), 10**9).map(str),
        lambda inner: st.builds(
            "({}) {} ({})".format, inner, st.sampled_from(["+", "*", "/", "%", "**"]), inner
        ),
        max_leaves=8,
    )
)
def test_any_expression_returns_a_number_or_raises_tool_error(expression):
    try:
        value = calculator(expression)
    except ToolError:
        return
    assert value[-1].isdigit()


async def test_web_search_formats_results_answers_and_engine_failures(monkeypatch):
    app = App()

    @app.get("/search")
    def handle_search(request):
        assert request.query.get("format") == "json"
        query = request.query.get("q")
        page = {"results": [{"title": query, "url": f"/{n}", "content": None, "score": 1} for n in range(20)]}
        special_responses = {
            "forbidden": Response(status=403),
            "html": Response.text("<html>"),
            "!!g": Response(status=302, headers={"location": "/search?q=a&format=json"}),
            "blocked": Response.json({"results": [], "unresponsive_engines": [["first", "CAPTCHA"]]}),
            "sum": Response.json(
                {
                    "results": [],
                    "answers": ["3", {"answer": "three"}],
                    "unresponsive_engines": [["first", "timeout"]],
                }
            ),
        }
        return special_responses.get(query) or Response.json(page)

    with pytest.raises(ToolError, match="SEARXNG_URL is not set"):
        await web_search("a")
    async with ActorSystem() as system, serve(system, app, port=0) as server:
        url = f"http://127.0.0.1:{server.port}"
        monkeypatch.setenv("SEARXNG_URL", url)
        assert await web_search("c++ & é#") == "\n\n".join(f"c++ & é#\n/{n}" for n in range(10))
        assert (
            await web_search("sum")
            == "3\n\nthree\n\n[The results may be incomplete. These engines failed: first: timeout]"
        )
        errors = {
            "forbidden": "search.formats",
            "html": "not SearXNG JSON",
            "!!g": "not followed",
            "blocked": "first: CAPTCHA",
        }
        for query, message in errors.items():
            with pytest.raises(ToolError, match=message):
                await SearchEngine(f"{url}/search").web_search(query)
