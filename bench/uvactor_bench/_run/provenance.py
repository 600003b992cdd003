"""Describes the machine and the commit of a run, without host names or directory paths."""

import os
import platform
import re
import socket
import subprocess
from contextlib import suppress
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import msgspec
import psutil

from .._processes import CoreAssignment
from .._results.schema import Machine

_DIRECTORY_PREFIX = re.compile(r"(?<![\w.:/])(?:file://)?(?:/[^\s/\"':]+)+/(?=[^\s/])")
_CONTROL_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")


def describe_machine() -> Machine:
    cpu = platform.processor()
    with suppress(OSError):
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        cpu = model[1] if model else cpu
    return Machine(
        system=f"{platform.system()} {platform.release().partition('-')[0]} {platform.machine()}",
        cpu=cpu or platform.machine(),
        cores=os.cpu_count() or 1,
        memory_gb=round(psutil.virtual_memory().total / 2**30, 1),
        pinned=bool(CoreAssignment.choose_cores().server),
    )


def get_installed_commit() -> str | None:
    """Return the commit that uvactor was installed from, with "-dirty" if its source is modified."""
    origin = msgspec.json.decode(distribution("uvactor").read_text("direct_url.json") or "{}")
    if "vcs_info" in origin:
        return str(origin["vcs_info"]["commit_id"])
    if "dir_info" not in origin:
        return None

    def run_git(*arguments: str) -> str:
        directory = url2pathname(urlsplit(origin["url"]).path)
        return subprocess.check_output(
            ["git", "-C", directory, *arguments], text=True, stderr=subprocess.DEVNULL
        )

    try:
        modified_files = run_git("status", "--porcelain", "runtime", "servers", "bench")
        return run_git("rev-parse", "HEAD").strip() + ("-dirty" if modified_files else "")
    except OSError, subprocess.CalledProcessError:
        return None


def redact_output(text: str) -> str:
    """Remove terminal control sequences, the host name and directory paths from a program's output."""
    text = _CONTROL_SEQUENCE.sub("", text)
    for directory in (Path.cwd(), Path.home()):
        if directory != directory.parent:
            text = re.sub(rf"{re.escape(str(directory))}(?![\w.-])", "/…", text)
    text = _DIRECTORY_PREFIX.sub("…/", text).replace("/…", "…")
    return re.sub(rf"\b{re.escape(socket.gethostname())}\b", "HOST", text)
