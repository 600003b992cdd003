"""Storage of a conversation in a JSON Lines file: a header, then one record on each line.

The file is only appended to, so the cost of a step does not depend on the length of the conversation, and a
killed process can leave at most the last line incomplete. Version 1 is the subset of version 2 that has no
images and no control records.
"""

import codecs
import fcntl
import logging
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import override

import msgspec

from uvactor.agents._conversation.history import FORMAT_VERSION, Conversation, FragmentRecord, History
from uvactor.agents._errors import ConversationError
from uvactor.agents._events import JsonObject
from uvactor.agents._threads import run_in_thread

_FORMAT_NAME = "uvactor-conversation"
_HEADERS = [
    msgspec.json.encode({"format": _FORMAT_NAME, "version": version})
    for version in range(1, FORMAT_VERSION + 1)
]
_VERSION_1_FIELD = re.compile(rb'[^\n]*?"version"\s*:\s*(1)')
_DECODE_ERRORS = (msgspec.DecodeError, ValueError, RecursionError)

_logger = logging.getLogger("uvactor.agents")


def _replay_file(path: Path, data: bytes, history: History) -> int:
    """Apply the records in `data` to `history`. Returns the size of `data` without an incomplete last line."""
    text = data.removeprefix(codecs.BOM_UTF8)
    if not text.strip() or any(header.startswith(data) and header != data for header in _HEADERS):
        return 0
    header, *lines = text.split(b"\n")
    _validate_header(path, header)
    for line_number, line in enumerate(lines, start=2):
        try:
            if line.strip():
                history.apply_record(line.strip())
        except _DECODE_ERRORS as error:
            if line_number == len(lines) + 1 and _is_truncated_record(line):
                return len(data) - len(line)
            raise ConversationError(f"{path} is corrupt at line {line_number}: {error}") from None
    return len(data)


def _is_truncated_record(line: bytes) -> bool:
    """Return True if `line` is a prefix of a JSON object, as an interrupted write leaves it.

    Any other syntax error comes from an edit, and must be reported.
    """
    try:
        msgspec.json.decode(line, type=msgspec.Raw)
    except _DECODE_ERRORS as error:
        return line.startswith(b"{") and "truncated" in str(error)
    return False


def _validate_header(path: Path, line: bytes) -> None:
    try:
        header = msgspec.json.decode(line, type=dict[str, object])
    except _DECODE_ERRORS:
        header = {}
    if header.get("format") != _FORMAT_NAME:
        raise ConversationError(f"{path} is not a conversation file: line 1 is not {_HEADERS[-1].decode()}")
    if header.get("version") not in range(1, FORMAT_VERSION + 1):
        raise ConversationError(
            f"{path} has format version {header.get('version')!r}, and this uvactor reads versions 1 to "
            f"{FORMAT_VERSION}; upgrade uvactor if a newer release wrote it"
        )


@contextmanager
def _translate_os_errors(operation: str, path: Path) -> Iterator[None]:
    try:
        yield
    except BlockingIOError:
        raise ConversationError(f"{path} is in use by another agent") from None
    except OSError as error:
        raise ConversationError(f"can't {operation} {path}: {error.strerror}") from error


class FileConversation(Conversation):
    """A conversation in a file, which stays locked until `close` is called or the process exits."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._last_record_offset = 0
        self._needs_sync = False
        with _translate_os_errors("open", path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0)  # noqa: SIM115
            try:
                self._load_file()
            except BaseException:
                self.close()
                raise

    def _load_file(self) -> None:
        if not stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
            raise ConversationError(f"{self._path} is not a regular file")
        fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        data = self._file.readall()
        valid_size = _replay_file(self._path, data, self.history)
        if valid_size < len(data):
            self._truncate_file(valid_size)
        if not valid_size:
            self._store_record(_HEADERS[-1])
            return
        if version_field := _VERSION_1_FIELD.match(data):  # Overwriting one byte is atomic.
            os.pwrite(self._file.fileno(), b"%d" % FORMAT_VERSION, version_field.start(1))
        if fragment := data[valid_size:]:
            self.add_record(FragmentRecord(fragment.decode(errors="backslashreplace")))
            _logger.warning(
                "%s: line %d is incomplete; it is preserved as a fragment record and not sent to the model",
                self._path,
                data.count(b"\n") + 1,
            )
        elif not data.endswith(b"\n"):
            self._store_record(b"")

    @override
    def _store_record(self, line: bytes) -> None:
        unwritten = line + b"\n"
        with _translate_os_errors("write", self._path):
            offset = self._verify_file_size()
            try:
                while unwritten:
                    unwritten = unwritten[self._file.write(unwritten) :]
            except OSError:
                self._truncate_file(offset)  # A partial line would also corrupt the next record.
                raise
        self._last_record_offset = offset
        self._needs_sync = True

    @override
    def _remove_last_record(self) -> None:
        with _translate_os_errors("write", self._path):
            self._verify_file_size()
            self._truncate_file(self._last_record_offset)

    def _verify_file_size(self) -> int:
        """Return the file's size. Raises `ConversationError` if another program changed or removed the file.

        Editors ignore the lock, and records that are appended after an editor's save would be lost.
        """
        status = os.fstat(self._file.fileno())
        if not status.st_nlink or status.st_size != self._file.tell():
            raise ConversationError(
                f"{self._path} was changed or removed by another program; restart the agent to reopen it"
            )
        return status.st_size

    def _truncate_file(self, size: int) -> None:
        self._file.truncate(size)
        self._file.seek(size)

    @override
    async def sync_records(self) -> None:
        if self._needs_sync:
            size = self._file.tell()
            with _translate_os_errors("write", self._path):
                await run_in_thread(lambda: os.fsync(self._file))
            self._needs_sync = self._file.tell() != size

    @override
    def close(self) -> None:
        self._file.close()


def read_conversation(path: str | os.PathLike[str]) -> list[JsonObject]:
    """Return every message in a conversation file, in Chat Completions format.

    An agent may have the file open. Raises `ConversationError`.
    """
    path, history = Path(path), History(keep_transcript=True)
    with _translate_os_errors("read", path):
        _replay_file(path, path.read_bytes(), history)
    return history.decode_transcript()
