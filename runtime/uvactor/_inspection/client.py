"""The inspecting side: requests the reports of a process and of its child processes."""

import json
import os
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec

from . import address
from .report import ProcessReport

_ACKNOWLEDGEMENT_TIMEOUT = 2.0
_THREAD_DUMP_TIMEOUT = 1.0
_THREAD_DUMP_POLL_INTERVAL = 0.05
_MAX_CONCURRENT_REQUESTS = 32


class InspectionError(Exception):
    """A process cannot be inspected. The message is one line that states the reason."""


def fetch_report(pid: int, *, max_actors: int = 20, timeout: float = 30.0) -> ProcessReport:
    """Return the report of process `pid`, with the `max_actors` most loaded actors of each of its systems.

    The call blocks. If the process does not finish its answer within `timeout` seconds, or cannot run Python code
    at all, the report has an `error`.

    Raises:
        InspectionError: The process does not exist, belongs to another user, or has no open `ActorSystem`.
    """
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(min(timeout, _ACKNOWLEDGEMENT_TIMEOUT))
        try:
            connection.connect(address.get_socket_address(pid))
            if not address.is_trusted_peer(connection, pid):
                raise InspectionError(f"process {pid} belongs to another user; run the command as that user")
            connection.sendall(b"%d\n" % max_actors)
            connection.recv(len(address.ACKNOWLEDGEMENT))
            connection.settimeout(timeout)
            with connection.makefile("rb") as reader:
                return msgspec.convert(json.loads(reader.read()), ProcessReport)
        except TimeoutError, BlockingIOError:  # the latter means that its backlog is full
            return _create_unresponsive_report(pid)
        except (ConnectionRefusedError, FileNotFoundError, PermissionError) as error:
            raise InspectionError(_describe_missing_endpoint(pid)) from error
        except (OSError, ValueError) as error:
            raise InspectionError(f"process {pid} sent no valid report: {error}") from error


def fetch_reports(pid: int, *, max_actors: int = 20) -> list[ProcessReport]:
    """Return the reports of process `pid` and of its workers, omitting those that have no open `ActorSystem`.

    The workers are the children of `pid`, and the children of each of those that runs a system. Raises
    `InspectionError` if there is no report at all.
    """

    def try_fetch(process_id: int) -> ProcessReport | InspectionError:
        try:
            return fetch_report(process_id, max_actors=max_actors)
        except InspectionError as error:
            return error

    child_pids = _get_child_pids()
    results: list[ProcessReport | InspectionError] = []
    pending_pids = [pid, *child_pids.pop(pid, [])]
    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as executor:
        while pending_pids:
            results += executor.map(try_fetch, pending_pids)
            reports = [result for result in results if isinstance(result, ProcessReport)]
            pending_pids = [child for report in reports for child in child_pids.pop(report.pid, [])]
    if not reports and isinstance(results[0], InspectionError):
        raise results[0]
    return reports


def _describe_missing_endpoint(pid: int) -> str:
    try:
        os.kill(pid, 0)
    except ProcessLookupError, OverflowError:
        return f"process {pid} does not exist"
    except PermissionError:
        return f"process {pid} belongs to another user; run the command as that user"
    return f"process {pid} is not running a uvactor ActorSystem"


def _get_child_pids() -> dict[int, list[int]]:
    """Return the ids of all processes by the id of their parent."""
    pairs = []
    if address.IS_LINUX:  # a minimal container has no ps(1)
        for name in filter(str.isdecimal, os.listdir("/proc")):
            with suppress(OSError, IndexError):  # the process has exited
                # The fields after the command name, which may itself contain ")", are the state and the parent.
                pairs.append(
                    (int(name), int(Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()[1]))
                )
    else:
        output = subprocess.run(["ps", "-A", "-o", "pid=,ppid="], capture_output=True, check=True).stdout
        pairs = [(int(child), int(parent)) for child, parent in map(bytes.split, output.splitlines())]
    child_pids: dict[int, list[int]] = {}
    for child, parent in sorted(pairs):
        child_pids.setdefault(parent, []).append(child)
    return child_pids


def _create_unresponsive_report(pid: int) -> ProcessReport:
    with suppress(OSError):
        if thread_dump := _fetch_thread_dump(pid):
            error = "no answer, usually because a call holds the GIL; the stacks of its threads follow"
            return ProcessReport(pid, error=error, thread_dump=thread_dump)
    return ProcessReport(pid, error="no answer; the process is stopped, or a call holds the GIL")


def _fetch_thread_dump(pid: int) -> str:
    """Signal process `pid` to dump its stacks, and return the text that it appends to its dump file."""
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # the descriptor has been closed
            if os.readlink(link).startswith(address.THREAD_DUMP_PATH_PREFIX):
                break
    else:
        return ""
    with open(link, errors="replace") as file:
        file.seek(0, os.SEEK_END)
        os.kill(pid, address.THREAD_DUMP_SIGNAL)
        text, deadline = "", time.monotonic() + _THREAD_DUMP_TIMEOUT
        while time.monotonic() < deadline:
            time.sleep(_THREAD_DUMP_POLL_INTERVAL)
            if chunk := file.read():
                text += chunk
            elif text:
                break
    return "\n".join(stack for stack in text.split("\n\n") if f"[{address.THREAD_NAME}]" not in stack)
