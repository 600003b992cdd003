"""The contents of an inspection report, and its text form. A report never contains a message or its fields."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from .._core.execution.stacks import StackFrame
from .._snapshot import WaitInfo

_MAX_PRINTED_WAITS = 5
_WAIT_DESCRIPTIONS = {
    "reply": "a reply from",
    "capacity": "mailbox capacity of",
    "termination": "the termination of",
    "scope": "a scope that contains",
    "member": "its member",
}


class ActorReport(Struct, frozen=True):
    """One actor. The fields up to `pid` are those of `ActorInfo`.

    `wait_chain` names the actor that this one waits for, the actor which that one waits for, and so on. In a long
    chain, `"..."` replaces the middle.
    """

    name: str
    state: str
    queued: int
    handled: int
    restarts: int
    running: bool
    handler_seconds: float | None
    message_type: str | None
    waiting_for: tuple[WaitInfo, ...]
    stack: tuple[StackFrame, ...]
    pid: int | None
    wait_chain: tuple[str, ...]


class SystemReport(Struct, frozen=True):
    """One `ActorSystem`, with its most loaded `actors` first and the end of each of their wait chains.

    If the event loop is blocked, `loop_stack` is the stack of its thread, outermost frame first, and
    `blocking_actor` names the actor whose handler is executing, if there is one.
    """

    actor_count: int
    dead_letters: int
    restarts: int
    is_loop_blocked: bool
    blocking_actor: str | None
    loop_stack: tuple[StackFrame, ...]
    actors: tuple[ActorReport, ...]


class ProcessReport(Struct, frozen=True):
    """One process. `str()` returns the text that `uvactor inspect` prints.

    If the process could not answer, `systems` is empty, `error` is the reason, and `thread_dump` has the output
    of `faulthandler` where that is available.
    """

    pid: int
    systems: tuple[SystemReport, ...] = ()
    error: str | None = None
    thread_dump: str | None = None

    def format_blocked_loops(self) -> str:
        """Return the text that describes what blocks the process, or an empty string if nothing does."""
        lines = [line for system in self.systems for line in _format_blocked_loop(system)]
        return _join_lines([*self._format_error(), *lines])

    def __str__(self) -> str:
        lines = list(self._format_error())
        for system in self.systems:
            counts = (
                f"actors={system.actor_count} dead_letters={system.dead_letters} restarts={system.restarts}"
            )
            lines += [f"process {self.pid}: {counts}", *_format_blocked_loop(system), *_format_actors(system)]
        return _join_lines(lines)

    def _format_error(self) -> Iterator[str]:
        if self.error is not None:
            yield f"process {self.pid}: {self.error}"
            yield from (f"  {line}" for line in (self.thread_dump or "").splitlines())


def _format_blocked_loop(system: SystemReport) -> Iterator[str]:
    if system.is_loop_blocked:
        cause = "outside any actor" if system.blocking_actor is None else f"by actor {system.blocking_actor}"
        yield f"  the event loop is blocked {cause}:"
        yield from _format_stack(system.loop_stack)


def _format_actors(system: SystemReport) -> Iterator[str]:
    actors_by_name = {actor.name: actor for actor in system.actors}
    width = max([len("ACTOR"), *map(len, actors_by_name)])
    if system.actors:
        yield f"  {'ACTOR':{width}}  {'QUEUED':>7}  {'HANDLED':>9}  {'BUSY FOR':>9}  MESSAGE"
    for actor in system.actors:
        duration = "-" if actor.handler_seconds is None else f"{actor.handler_seconds:.1f} s"
        message = (actor.message_type or "-") + ("" if actor.state == "running" else f" ({actor.state})")
        yield f"  {actor.name:{width}}  {actor.queued:>7}  {actor.handled:>9}  {duration:>9}  {message}"
        if actor.pid is not None:
            yield f"      runs in process {actor.pid}"
        for wait in actor.waiting_for[:_MAX_PRINTED_WAITS]:
            yield f"      waits for {_WAIT_DESCRIPTIONS[wait.kind]} {wait.actor}"
        if len(actor.waiting_for) > _MAX_PRINTED_WAITS:
            yield f"      and for {len(actor.waiting_for) - _MAX_PRINTED_WAITS} more"
        if actor.wait_chain:
            last_actor = actors_by_name.get(actor.wait_chain[-1])
            location = f" at {_format_frame(last_actor.stack[-1])}" if last_actor and last_actor.stack else ""
            yield f"      chain: {' -> '.join(actor.wait_chain)}{location}"
        yield from _format_stack(actor.stack)
    if system.actor_count > len(system.actors):
        yield f"  ({system.actor_count - len(system.actors)} less loaded actors are not shown)"


def _format_stack(stack: Iterable[StackFrame]) -> Iterator[str]:
    return (f"      {_format_frame(frame)}" for frame in stack)


def _format_frame(frame: StackFrame) -> str:
    return f"{frame.filename}:{frame.line} in {frame.function}"


def _join_lines(lines: Iterable[str]) -> str:
    """Join `lines` with control characters escaped, so that the inspected process cannot control a terminal."""
    return "\n".join(
        "".join(character if character.isprintable() else repr(character)[1:-1] for character in line)
        for line in lines
    )
