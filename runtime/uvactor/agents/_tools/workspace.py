"""The tools that operate in a directory. The model reads the docstrings of `Workspace`'s public methods."""

import codecs
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO

from uvactor.agents._errors import ToolError
from uvactor.agents._redaction import KEY_MASK, redact_text
from uvactor.agents._threads import run_in_thread
from uvactor.agents._tools.approval import active_call, require_approval
from uvactor.agents._tools.command import run_command
from uvactor.agents._tools.file_writer import write_contents
from uvactor.agents._tools.results import MAX_RESULT_LENGTH, slice_text

_MAX_PAGE_LENGTH = MAX_RESULT_LENGTH - 500  # The remainder is for the notice at the end of a page.
_MAX_EDITABLE_SIZE = 64 * 2**20

# The calls of one step run concurrently, and may change the same file. A path's hash selects its lock.
_file_locks = [threading.Lock() for _ in range(64)]

# Takes a file's resolved path and its current contents, or None if it does not exist. Returns the new contents.
type _Update = Callable[[Path, bytes | None], bytes]


class Workspace:
    """A directory whose methods are tools. The file tools reject every path that resolves outside it.

    A command only starts in the directory. It has all of the user's permissions, so it requires approval.
    """

    def __init__(self, root: str | os.PathLike[str] = ".", *, command_timeout: float = 120.0) -> None:
        self.root: Path = Path(root)
        self.command_timeout: float = command_timeout
        if not self.root.is_dir():
            raise ValueError(f"the workspace root {root} is not a directory")

    def read_file(self, path: str, offset: int = 1, limit: int | None = None) -> str:
        """Read a text file, or `limit` lines of it starting at line `offset` (the first line is 1).

        The path is relative to the workspace. A partial result ends with the offset of the next line.
        """
        if offset < 0 or (limit is not None and limit < 1):
            raise ToolError(f"offset and limit must be at least 1; got offset={offset}, limit={limit}")
        offset = offset or 1
        with self._resolve_path(path) as target:
            _require_regular_file(target, path)
            try:
                # Line endings are not translated, so that an edit can preserve them.
                with target.open(encoding="utf-8-sig", newline="") as file:
                    text, next_line = _read_page(file, offset, limit)
            except UnicodeError:
                raise ToolError(f"{path} is binary, or text that is not UTF-8") from None
        if "\0" in text:
            raise ToolError(f"{path} is binary")
        if (state := active_call.get(None)) is not None:
            first_unread_lines = state.conversation.first_unread_lines
            first_unread = first_unread_lines.setdefault(str(target), 1)
            if offset == 1 or (first_unread is not None and offset <= first_unread):
                first_unread_lines[str(target)] = next_line
        return text

    def list_files(self, path: str = ".") -> str:
        """List a directory, one name on each line; subdirectories end in /. The path is relative to the workspace."""
        with self._resolve_path(path) as target, os.scandir(target) as entries:
            names = sorted(entry.name + "/" * os.path.isdir(entry) for entry in entries)
        return "\n".join(names) or "(empty)"

    async def write_file(self, path: str, content: str) -> str:
        """Write a complete text file, creating its directories. The path is relative to the workspace."""

        def replace_contents(target: Path, original: bytes | None) -> bytes:
            if original is None:
                return content.encode()
            text = original.decode(errors="replace")
            _require_complete_read(target, path, len(text))
            if KEY_MASK in content and redact_text(text) != text:
                raise ToolError(
                    f"{path} contains an API key, which {KEY_MASK} would overwrite; use edit_file"
                )
            if original.startswith(codecs.BOM_UTF8):
                return _match_line_endings(content, text).removeprefix("\ufeff").encode("utf-8-sig")
            return _match_line_endings(content, text).encode()

        size = await self._update_file(path, replace_contents)
        return f"wrote {size} bytes to {path}"

    async def edit_file(self, path: str, old_text: str, new_text: str) -> str:
        """Replace `old_text`, which must occur exactly once in a text file, with `new_text`.

        The path is relative to the workspace.
        """

        def replace_match(target: Path, original: bytes | None) -> bytes:
            if original is None:
                raise ToolError(f"{path} does not exist; use write_file to create it")
            try:
                text = original.decode()  # A byte order mark is decoded as a character, and so preserved.
            except UnicodeError:
                raise ToolError(f"{path} is binary, or text that is not UTF-8") from None
            if "\0" in text:  # UTF-16 without a byte order mark can be valid UTF-8.
                raise ToolError(f"{path} is binary")
            old, new = _match_line_endings(old_text, text), _match_line_endings(new_text, text)
            if (index := text.find(old)) < 0:
                raise ToolError(
                    f"old_text does not occur in {path}; it must match exactly, including whitespace"
                )
            if text.find(old, index + 1) >= 0:
                raise ToolError(
                    f"old_text occurs more than once in {path}; include more of the surrounding text"
                )
            return (text[:index] + new + text[index + len(old) :]).encode()

        if not old_text:
            raise ToolError("old_text must not be empty")
        await self._update_file(path, replace_match)
        return f"replaced one occurrence in {path}"

    async def execute_command(self, command: str, arguments: list[str] = []) -> str:  # noqa: B006
        """Run a program in the workspace, and return its exit status and output.

        There is no shell: `command` is only the program, and each of `arguments` is passed unchanged.
        """
        await require_approval()
        return await run_command([command, *arguments], self.root.resolve(), self.command_timeout)

    @contextmanager
    def _resolve_path(self, path: str) -> Iterator[Path]:
        """Yield the real path of `path`, and convert OSError to a `ToolError` that omits the workspace root."""
        if "\0" in path:
            raise ToolError(f"path {path!r} contains a NUL character")
        try:
            root = self.root.resolve()
            target = Path(os.path.realpath(root / os.path.expanduser(path), strict=os.path.ALLOW_MISSING))
            if not target.is_relative_to(root):
                raise ToolError(f"{path} is outside the workspace")
            yield target
        except OSError as error:
            raise ToolError(f"{path}: {error.strerror}") from None

    async def _update_file(self, path: str, update: _Update) -> int:
        """Write the contents that `update` returns, with approval if the file exists. Returns their size."""
        size = await run_in_thread(partial(self._apply_update, path, update, is_approved=False))
        if size is None:
            await require_approval()
            # The update is computed again, since the file may have changed during the wait.
            size = await run_in_thread(partial(self._apply_update, path, update, is_approved=True))
        assert size is not None
        return size

    def _apply_update(self, path: str, update: _Update, is_approved: bool) -> int | None:
        """Return the number of bytes written, or None if the update is valid but requires approval."""
        with self._resolve_path(path) as target, _file_locks[hash(target) % len(_file_locks)]:
            _require_regular_file(target, path)
            original = None
            if target.exists():
                if not os.access(target, os.W_OK):
                    raise ToolError(f"{path} is read-only")
                if target.stat().st_size > _MAX_EDITABLE_SIZE:
                    raise ToolError(
                        f"{path} exceeds the limit of {_MAX_EDITABLE_SIZE // 2**20} MiB for changes"
                    )
                original = target.read_bytes()
            data = update(target, original)
            if original is not None and not is_approved:
                return None
            write_contents(target, data)
        return len(data)


def _read_page(file: TextIO, offset: int, limit: int | None) -> tuple[str, int | None]:
    """Return a page of lines, and the number of the first line that it lacks, or None at the end of the file.

    Lines are read in bounded chunks, so memory use does not depend on their length.
    """
    for _ in range(offset - 1):
        if not _skip_line(file):
            break
    lines: list[str] = []
    remaining_length = _MAX_PAGE_LENGTH
    while line := file.readline(remaining_length + 1):
        next_line = offset + len(lines)
        if len(line) > _MAX_PAGE_LENGTH and not lines:
            notice = f"[truncated: line {offset} exceeds the page size; the next is offset={offset + 1}]"
            return f"{slice_text(line, _MAX_PAGE_LENGTH)}\n{notice}", offset
        if len(line) > remaining_length or len(lines) == limit:
            notice = (
                f"[truncated: lines {offset} to {next_line - 1} are shown; continue with offset={next_line}]"
            )
            return "".join(lines) + notice, next_line
        lines.append(line)
        remaining_length -= len(line)
    if not lines and offset > 1:
        raise ToolError(f"offset={offset} is past the end of the file")
    return "".join(lines), None


def _skip_line(file: TextIO) -> bool:
    """Advance `file` to the start of its next line. Returns False at the end of the file."""
    while chunk := file.readline(_MAX_PAGE_LENGTH):
        if len(chunk) == _MAX_PAGE_LENGTH and chunk.endswith("\r"):  # The size limit may have split a CRLF.
            position = file.tell()
            if file.read(1) != "\n":
                file.seek(position)
        if chunk.endswith(("\n", "\r")):
            return True
    return False


def _require_complete_read(target: Path, path: str, length: int) -> None:
    """Raise `ToolError` if the model has seen only part of a file: its replacement would lack the rest."""
    if (state := active_call.get(None)) is None:
        return
    # A file that is longer than a page may have been read in part before the agent was restarted.
    first_unread = state.conversation.first_unread_lines.get(
        str(target), 1 if length > _MAX_PAGE_LENGTH else None
    )
    if first_unread is not None:
        raise ToolError(
            f"refused: you have not read all of {path}, so overwriting it would lose data; use edit_file, or "
            f"first read it to the end, starting at offset={first_unread}"
        )


def _match_line_endings(text: str, original: str) -> str:
    """Convert the LF line endings of `text` to CRLF or CR if every line of `original` ends that way."""
    if "\r" in text or "\r" not in original:
        return text
    if "\n" not in original:
        return text.replace("\n", "\r")
    return text.replace("\n", "\r\n") if original.count("\r\n") == original.count("\n") else text


def _require_regular_file(target: Path, path: str) -> None:
    if target.exists() and not target.is_file():  # Opening a named pipe would block indefinitely.
        raise ToolError(f"{path} is a directory" if target.is_dir() else f"{path} is not a regular file")


_current_directory = Workspace()
read_file = _current_directory.read_file
list_files = _current_directory.list_files
write_file = _current_directory.write_file
edit_file = _current_directory.edit_file
execute_command = _current_directory.execute_command
