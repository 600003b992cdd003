"""The check that several workers do not silently hold separate copies of the application's actors."""

from uvactor.inspection import get_open_systems

from .._app.app import App
from .._errors import StartupError
from .config import Config

# `uvactor.durable` gives this prefix to its top-level actors. All workers share the entities below them.
_ENTITY_ACTOR_PREFIX = "entities:"
_MAX_LISTED_NAMES = 3


def check_actor_state(app: object, config: Config) -> None:
    """Raise `StartupError` if there are several workers and start-up left actors other than entities running.

    It covers every system on the running loop, including one that the lifespan opened itself.
    `App(per_worker_state=True)` and `--per-worker-state` disable the check.
    """
    if config.workers == 1 or config.per_worker_state or (isinstance(app, App) and app.per_worker_state):
        return
    names = [
        actor.name
        for system in get_open_systems()
        for actor in system.snapshot().actors
        if not actor.name.startswith(_ENTITY_ACTOR_PREFIX)
    ]
    if names:
        listed_names = ", ".join(map(repr, names[:_MAX_LISTED_NAMES]))
        suffix = ", ..." if len(names) > _MAX_LISTED_NAMES else ""
        declaration = "App(per_worker_state=True) or " if isinstance(app, App) else ""
        raise StartupError(
            f"{config.app} spawns actors at start-up ({listed_names}{suffix}), and each of the {config.workers} "
            "workers would have a separate copy of their state; use uvactor.durable entities or --workers 1, "
            f"or declare {declaration}--per-worker-state"
        )
