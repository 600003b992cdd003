"""Execution of one command, with a timeout and a limit on its output."""

import asyncio
import subprocess
from contextlib import suppress
from pathlib import Path

from uvactor.agents._errors import ToolError
from uvactor.agents._redaction import build_child_environment
from uvactor.agents._threads import run_in_thread
from uvactor.agents._tools.results import MAX_RESULT_LENGTH, truncate_result
from uvactor.agents._tools.subprocesses import read_pipe, supervise_process_group

_MAX_OUTPUT_SIZE = 4 * (MAX_RESULT_LENGTH + 1)  # A UTF-8 character has up to four bytes.


async def run_command(argv: list[str], directory: Path, timeout: float) -> str:
    """Run `argv` in `directory`, and return its exit status and output. Its process group is always killed."""
    # asyncio's subprocess API is unsuitable: its start-up can be cancelled midway, and uvloop connects the
    # child to sockets, on which opening /dev/stdout fails.
    try:
        process = subprocess.Popen(
            argv,
            cwd=directory,
            env=build_child_environment() | {"PWD": str(directory)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        hint = "; there is no shell, so put each argument in `arguments`" if " " in argv[0] else ""
        raise ToolError(f"can't run {argv[0]}: {error.strerror}{hint}") from None
    assert process.stdout is not None
    output = bytearray()
    status = None

    def append_output(chunk: bytes) -> None:
        output.extend(chunk[: _MAX_OUTPUT_SIZE - len(output)])

    try:
        with (
            process.stdout as pipe,
            read_pipe(pipe.fileno(), append_output),
            supervise_process_group(process.pid),
            suppress(TimeoutError),
        ):
            async with asyncio.timeout(timeout):
                status = await run_in_thread(process.wait)
    finally:
        if status is None:
            await run_in_thread(process.wait)
    text = output.decode(errors="replace")
    if status is None:
        raise ToolError(
            truncate_result(f"the command timed out after {timeout:g} s and was killed. Output:\n{text}")
        )
    summary = f"exit status {status}" if status >= 0 else f"killed by signal {-status}"
    return truncate_result(f"{summary}\n{text}")
