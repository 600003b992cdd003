"""The command's input and output. Control characters from a model or a file never reach a terminal."""

import asyncio
import importlib
import io
import json
import os
import re
import signal
import sys
import termios
from contextlib import suppress
from typing import TextIO

from uvactor.agents._events import ContextCompacted, Event, StepDone, Text, ToolCall, ToolResult
from uvactor.agents._redaction import redact_text

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# An undecodable byte becomes a surrogate. NUL indicates UTF-16, whose ASCII text is also valid UTF-8.
_MISDECODED_CHARACTER = re.compile(r"[\x00\udc80-\udcff]")
_MAX_PREVIEW_LENGTH = 200


def escape_line(text: str) -> str:
    """Return `text` with every line break, control character and invisible character escaped."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def validate_encoding(prompt: str) -> None:
    """Raise UnicodeError if `prompt` was decoded with the wrong encoding."""
    if _MISDECODED_CHARACTER.search(prompt):
        raise UnicodeError("the prompt is not valid UTF-8; convert it, for example with iconv")


def _format_preview(text: str) -> str:
    return escape_line(text[:_MAX_PREVIEW_LENGTH]) + "..." * (len(text) > _MAX_PREVIEW_LENGTH)


def _format_call(call: ToolCall) -> str:
    return redact_text(f"{call.name} {json.dumps(call.arguments, ensure_ascii=False)}")


def _write_text(stream: TextIO, text: str) -> None:
    stream.write(text)
    stream.flush()


class Terminal:
    """Prints events and answers, and reads prompts and approvals, on the standard streams."""

    def __init__(self, approve_all: bool) -> None:
        self.is_interactive = sys.stdin is not None and sys.stdin.isatty()
        if isinstance(sys.stdin, io.TextIOWrapper):
            if self.is_interactive:
                sys.stdin.reconfigure(errors="surrogateescape")
            else:
                sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # The terminal's encoding may lack a character.
        self._approve_all = approve_all
        # Only the end of a reply shows whether its text is the answer or precedes a tool call. A terminal gets
        # both as they arrive, but a pipe must get only the answer.
        self._text_stream = sys.stdout if sys.stdout.isatty() else sys.stderr
        self._is_line_open = False
        self._approval_lock = asyncio.Lock()
        self._pending_notices: list[str] = []

    def print_event(self, event: Event) -> None:
        """Print generated text as it arrives, and one line for each other step."""
        match event:
            case Text(text=text):
                _write_text(self._text_stream, _CONTROL_CHARACTER.sub("", text))
                self._is_line_open = not text.endswith("\n")
            case StepDone():
                self.finish_line()
            case ToolCall():
                self.print_notice(f"> {_format_preview(_format_call(event))}")
            case ToolResult(call=call, content=content):
                self.print_notice(f"< {call.name}: {_format_preview(content.strip())}")
            case ContextCompacted():
                self.print_notice("the context was compacted")

    def print_answer(self, answer: str) -> None:
        """Write `answer` verbatim to a pipe or file, as UTF-8 with a final newline. A terminal already has it."""
        if self._text_stream is not sys.stdout:
            sys.stdout.buffer.write(answer.removesuffix("\n").encode() + b"\n")
            sys.stdout.buffer.flush()

    def finish_line(self) -> None:
        """Terminate the current line of generated text, if there is one."""
        if self._is_line_open:
            self._is_line_open = False
            _write_text(self._text_stream, "\n")

    def print_notice(self, line: str) -> None:
        """Print a line of progress. During an approval prompt, it is buffered until the user has replied."""
        self._pending_notices.append(f"{escape_line(line)}\n")
        if not self._approval_lock.locked():
            self._flush_notices()

    def _flush_notices(self) -> None:
        self.finish_line()
        _write_text(sys.stderr, "".join(self._pending_notices))
        self._pending_notices.clear()

    async def request_approval(self, call: ToolCall) -> bool | str:
        """Approve `call` by the flag or by a typed `y`. Text other than `y` or `n` is the reason for a denial."""
        if self._approve_all:
            return True
        if not self.is_interactive:
            self.print_notice(f"{call.name} needs --allow-commands, because standard input is not a terminal")
            return False
        if call.name == "write_file":
            action = f"overwriting {json.dumps(call.arguments['path'], ensure_ascii=False)}"
        else:
            action = _format_call(call)  # Never truncated: the user must see everything that would run.
        async with self._approval_lock:
            # Input that was typed before the prompt is discarded.
            termios.tcflush(sys.stdin, termios.TCIFLUSH)
            _write_text(sys.stderr, f"Allow {escape_line(action)}? [y/N] ")
            try:
                reply = (await _read_line()).decode(errors="replace").strip()
            except asyncio.CancelledError:
                _write_text(sys.stderr, "\n")
                raise
            self._flush_notices()
        if reply.lower() in ("y", "yes"):
            return True
        return False if reply.lower() in ("", "n", "no") else f"the user replied: {reply}"

    def read_piped_input(self) -> str:
        """Return all of standard input."""
        return sys.stdin.read() if sys.stdin else ""

    def read_prompt(self) -> str | None:
        """Return the user's next prompt, or None after Ctrl-D.

        This blocks the event loop, which is idle between turns, because line editing needs the main thread.
        """
        with suppress(ImportError):
            importlib.import_module("readline")  # Adds editing, history and unlimited line length to `input`.
        previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            if self._text_stream is sys.stdout:
                return input("you> ")
            _write_text(sys.stderr, "you> ")
            return input()
        except EOFError:
            _write_text(sys.stderr, "\n")
            return None
        except KeyboardInterrupt:
            _write_text(sys.stderr, "\n")
            raise asyncio.CancelledError from None  # At any other time, Ctrl-C also cancels the main Task.
        finally:
            signal.signal(signal.SIGINT, previous_handler)


async def _read_line() -> bytes:
    """Read a line from the terminal without blocking the step's other tool calls."""
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    descriptor = sys.stdin.fileno()
    was_blocking = os.get_blocking(descriptor)
    loop.add_reader(descriptor, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(descriptor)
        # libuv sets O_NONBLOCK, which also affects standard output and the parent shell.
        os.set_blocking(descriptor, was_blocking)
    return os.read(descriptor, 4096)
