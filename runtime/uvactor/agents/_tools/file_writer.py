"""Replacement of a file's contents that preserves its metadata."""

import errno
import os
import secrets
import stat
from contextlib import suppress
from pathlib import Path


def write_contents(path: Path, data: bytes) -> None:
    """Create `path` or replace its contents, preserving its owner, mode, extended attributes and hard links.

    The write is atomic if a new file can have the same metadata. Otherwise the file is overwritten in place.
    """
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        _replace_atomically(path, data, original=None)
        return
    status = path.stat()
    if status.st_nlink == 1 and hasattr(os, "listxattr"):  # macOS has no API for extended attributes in `os`.
        with suppress(PermissionError):  # The directory is read-only, or the file belongs to another user.
            _replace_atomically(path, data, status)
            return
    _overwrite_in_place(path, data, status.st_size)


def _replace_atomically(path: Path, data: bytes, original: os.stat_result | None) -> None:
    temporary_path = path.with_name(f".uvactor-{secrets.token_hex(8)}.tmp")
    # The contents of a private file must not be readable before its mode is copied.
    descriptor = os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if original else 0o666)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            if original:
                os.fchown(descriptor, original.st_uid, original.st_gid)
                _copy_extended_attributes(path, descriptor)
                # The mode is set last, because `fchown` clears the set-id bits.
                os.fchmod(descriptor, stat.S_IMODE(original.st_mode))
            os.fsync(file)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _copy_extended_attributes(source: Path, descriptor: int) -> None:
    """Give the open file exactly the extended attributes of `source`, which include its ACL."""
    try:
        names = os.listxattr(source)
    except OSError as error:
        if error.errno == errno.ENOTSUP:
            return
        raise
    # A new file inherits attributes from the directory's default ACL.
    for name in set(os.listxattr(descriptor)).difference(names):
        os.removexattr(descriptor, name)
    for name in names:
        os.setxattr(descriptor, name, os.getxattr(source, name))


def _overwrite_in_place(path: Path, data: bytes, original_size: int) -> None:
    # The file is extended first, so that a full disk fails the write before any existing byte has changed.
    try:
        with path.open("ab") as file:
            file.write(data[original_size:])
    except OSError:
        os.truncate(path, original_size)
        raise
    with path.open("r+b") as file:
        file.write(data[:original_size])
        file.truncate(len(data))
        os.fsync(file)
