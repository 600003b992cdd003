"""Generate random actor programs from a seed, and minimise a failing one.

A program is plain data. `test_model_based.py` executes it.
"""

import dataclasses
import random
from dataclasses import dataclass

from uvactor import Restart

# 0.1 s is also the interval of the deadlock detector, so events coincide with its passes.
DELAYS = [0, 0, 0.01, 0.1, 0.1, 0.25, 1]
CALL_TIMEOUTS = [None] * 6 + [0, 0.05, 0.1, 2]
# The restart window is longer than any program, so the number of restarts is finite.
POLICIES = ["escalate", "stop", "stop", "resume", Restart(2, 3600), Restart(4, 3600), Restart(3, 3600, 0.1)]
ACTOR_KINDS = ["class"] * 4 + ["function", "pool", "pool", "keyed pool"]
STRATEGIES = ["one_for_one", "one_for_all", "rest_for_one"]
CALL_OPERATIONS = ["ask"] * 6 + ["tell"] * 3 + ["send", "stop", "kill", "result"]
HANDLER_OPERATIONS = [*CALL_OPERATIONS, "sleep", "sleep", "raise", "raise", "stop self"]
HANDLER_OPERATIONS += ["gather", "task group", "scope"]
MAX_STEP_DEPTH = 3


def format_non_default_fields(instance):
    fields = [
        field for field in dataclasses.fields(instance) if getattr(instance, field.name) != field.default
    ]
    arguments = ", ".join(f"{field.name}={getattr(instance, field.name)!r}" for field in fields)
    return f"{type(instance).__name__}({arguments})"


@dataclass(frozen=True)
class Step:
    """One operation of a handler, an `on_stop` or the scope's body.

    `steps` is what the receiver of the message runs, or the concurrent branches of "gather" and
    "task group". `seconds` is the duration of "sleep", or the timeout of "ask" and "result".
    """

    operation: str
    target: int = 0
    seconds: float | None = None
    steps: tuple[Step, ...] = ()

    __repr__ = format_non_default_fields


@dataclass(frozen=True)
class ActorDefinition:
    """One actor or pool. With `parent`, the actor of that index spawns it each time it starts."""

    kind: str = "class"
    parent: int | None = None
    in_nested_scope: bool = False
    on_failure: object = "stop"
    mailbox: int = 100
    daemon: bool = False
    timeout: float | None = None
    on_stop: tuple[Step, ...] = ()

    __repr__ = format_non_default_fields


@dataclass(frozen=True)
class Program:
    """Actors, and the steps that the scope's body starts. `strategy` applies to the nested scope."""

    actors: tuple[ActorDefinition, ...]
    steps: tuple[Step, ...]
    strategy: str = "one_for_one"
    body_raises: bool = False

    __repr__ = format_non_default_fields


def generate_step(rng, actor_count, operations, depth):
    operation = rng.choice(operations)
    target = rng.randrange(actor_count)
    match operation:
        case "sleep":
            return Step(operation, seconds=rng.choice(DELAYS))
        case "result":
            # Without a timeout, waiting for an actor that nothing stops is a hang in the program itself.
            return Step(operation, target, seconds=rng.choice([0.05, 0.5]))
        case "gather" | "task group":
            branches = [generate_step(rng, actor_count, CALL_OPERATIONS, depth) for _ in range(2)]
            return Step(operation, steps=tuple(branches))
        case "ask" | "tell" | "send" | "scope":
            timeout = rng.choice(CALL_TIMEOUTS) if operation == "ask" else None
            return Step(operation, target, timeout, generate_steps(rng, actor_count, depth + 1))
    return Step(operation, target)


def generate_steps(rng, actor_count, depth):
    step_count = rng.choice([0, 1, 1, 2]) if depth <= MAX_STEP_DEPTH else 0
    return tuple(generate_step(rng, actor_count, HANDLER_OPERATIONS, depth) for _ in range(step_count))


def generate_program(seed):
    rng = random.Random(seed)
    actor_count = rng.randint(2, 5)
    actors = []
    for _ in range(actor_count):
        kind, policy = rng.choice(ACTOR_KINDS), rng.choice(POLICIES)
        parents = [index for index, actor in enumerate(actors) if "pool" not in actor.kind]
        actors.append(
            ActorDefinition(
                kind=kind,
                parent=rng.choice(parents) if parents and rng.random() < 0.3 else None,
                in_nested_scope=rng.random() < 0.6,
                on_failure="stop" if (kind, policy) == ("function", "resume") else policy,
                mailbox=rng.choice([1, 2, 100]),
                daemon=rng.random() < 0.15,
                timeout=rng.choice(DELAYS) if rng.random() < 0.1 else None,
                on_stop=generate_steps(rng, actor_count, MAX_STEP_DEPTH - 1) if rng.random() < 0.5 else (),
            )
        )
    body_operations = [*CALL_OPERATIONS, "sleep", "sleep", "sleep"]
    steps = [generate_step(rng, actor_count, body_operations, 0) for _ in range(rng.randint(2, 7))]
    return Program(tuple(actors), tuple(steps), rng.choice(STRATEGIES), body_raises=rng.random() < 0.1)


def generate_simplifications(value):
    """Yield copies of `value` with one item removed or one field reset to its default."""
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            if isinstance(item, Step) or index == len(value) - 1:  # Other actors keep their indexes.
                yield value[:index] + value[index + 1 :]
            for simpler_item in generate_simplifications(item):
                yield (*value[:index], simpler_item, *value[index + 1 :])
    elif isinstance(value, Program | ActorDefinition | Step):
        for field in dataclasses.fields(value):
            current = getattr(value, field.name)
            if field.name != "seconds" and field.default not in (current, dataclasses.MISSING):
                yield dataclasses.replace(value, **{field.name: field.default})
            for simpler_value in generate_simplifications(current):
                yield dataclasses.replace(value, **{field.name: simpler_value})


def minimize_program(program, is_failing):
    """Simplify `program` for as long as `is_failing(program)` stays true."""
    while simpler_program := next(filter(is_failing, generate_simplifications(program)), None):
        program = simpler_program
    return program
