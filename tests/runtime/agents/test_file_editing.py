"""Paged reads, edits, and the preservation of a file's metadata and encoding."""

import asyncio
import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.runtime.agents.support import get_tool_results, open_agent, run_tool_calls
from uvactor.agents import ToolError, Workspace
from uvactor.agents._tools import workspace as workspace_module
from uvactor_servers.scripted_model import Call

LARGE_TEXT = "".join(f"row {number}\n" for number in range(8000))


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "file"


@given(
    st.lists(st.text("aé", max_size=6), min_size=1),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.none() | st.integers(1, 4),
)
def test_pages_concatenate_to_the_file(tmp_path_factory, lines, newline, limit):
    file = tmp_path_factory.getbasetemp() / "paged"
    text = "".join(line + newline for line in lines)
    file.write_bytes(text.encode("utf-8-sig"))
    pages, offset = [], 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workspace_module, "_MAX_PAGE_LENGTH", 8)
        while offset:
            page, _, notice = Workspace(file.parent).read_file("paged", offset, limit).partition("[truncated")
            pages.append(page)
            offset = notice and int(re.search(r"offset=(\d+)", notice)[1])
    assert "".join(pages) == text


def test_line_longer_than_a_page_is_truncated_and_can_be_skipped(workspace, file):
    file.write_bytes(b"x" * (2 * workspace_module._MAX_PAGE_LENGTH - 1) + b"\r\nsecond")
    assert workspace.read_file("file").endswith("the next is offset=2]")
    assert workspace.read_file("file", offset=2) == "second"
    with pytest.raises(ToolError, match="offset=3 is past the end"):
        workspace.read_file("file", offset=3)


@pytest.mark.parametrize(
    ("text", "reads", "is_overwritten"),
    [
        (LARGE_TEXT, [], False),
        (LARGE_TEXT, [{}], False),
        (LARGE_TEXT, [{"limit": 4000}, {"offset": 4002}], False),
        (LARGE_TEXT, [{"limit": 4000}, {"offset": 4001}], True),
        ("a\nb\n", [{"limit": 1}], False),
        ("a\nb\n", [{}], True),
    ],
    ids=["unread", "first page", "gap", "all pages", "small, in part", "small"],
)
async def test_partly_read_file_is_not_overwritten(workspace, file, text, reads, is_overwritten):
    file.write_text(text)
    script = [Call("read_file", {"path": "file"} | arguments) for arguments in reads]
    script += [Call("write_file", {"path": "file", "content": "new"}), "done"]
    async with open_agent(script, workspace.read_file, workspace.write_file, approve=lambda call: True) as (
        agent,
        server,
    ):
        await agent.ask("go")
    assert file.read_text() == ("new" if is_overwritten else text)
    assert ("use edit_file" in get_tool_results(server.requests[-1])[-1]) != is_overwritten


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
async def test_write_and_edit_preserve_byte_order_mark_and_line_endings(workspace, file, encoding, newline):
    file.write_text("old\n", encoding=encoding, newline=newline)
    await workspace.write_file("file", "é\nb\nc\n")
    await workspace.edit_file("file", "é\nb", "b\né")
    assert file.read_bytes() == "b\né\nc\n".replace("\n", newline).encode(encoding)


async def test_edit_of_a_large_file_preserves_the_rest_and_concurrent_edits(workspace, file):
    file.write_text(LARGE_TEXT)
    await asyncio.gather(
        *(workspace.edit_file("file", f"row {number}\n", "edited\n") for number in range(10))
    )
    assert file.read_text() == "edited\n" * 10 + LARGE_TEXT[LARGE_TEXT.index("row 10") :]


@pytest.mark.parametrize(
    ("old_text", "message"), [("b", "does not occur"), ("aa", "more than once"), ("", "empty")]
)
async def test_edit_requires_exactly_one_match(workspace, file, old_text, message):
    file.write_text("aaa")
    with pytest.raises(ToolError, match=message):
        await workspace.edit_file("file", old_text, "x")
    assert file.read_text() == "aaa"


async def test_edit_requires_approval(workspace, file):
    file.write_text("a")
    call = Call("edit_file", {"path": "file", "old_text": "a", "new_text": "b"})
    assert "requires approval" in (await run_tool_calls(call, workspace.edit_file))[0]
    assert file.read_text() == "a"


@pytest.mark.parametrize("content", ["x", "longer than the original"])
async def test_overwrite_preserves_hard_links(workspace, file, content):
    file.write_text("original")
    file.with_name("link").hardlink_to(file)
    await workspace.write_file("file", content)
    assert file.with_name("link").read_text() == content


async def test_overwrite_preserves_owner_mode_and_extended_attributes(workspace, file):
    file.write_text("original")
    try:
        os.setxattr(file, "user.label", b"value")
    except AttributeError, OSError:
        pytest.skip("the file system has no extended attributes")
    if os.geteuid() == 0:
        os.chown(file, 1234, 5678)
    file.chmod(0o2750)
    before = file.stat()
    await workspace.write_file("file", "new")
    after = file.stat()
    assert (after.st_uid, after.st_gid, after.st_mode) == (before.st_uid, before.st_gid, before.st_mode)
    assert os.getxattr(file, "user.label") == b"value"


async def test_binary_file_is_not_edited(workspace, file):
    file.write_text("abc", encoding="utf-16-le")
    with pytest.raises(ToolError, match="file is binary"):
        await workspace.edit_file("file", "a", "xy")
    assert file.read_text(encoding="utf-16-le") == "abc"


def test_path_with_a_nul_character_is_a_tool_error(workspace):
    with pytest.raises(ToolError, match="contains a NUL"):
        workspace.read_file("a\0b")
