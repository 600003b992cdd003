"""The validated command line, as plain values that can be sent to a worker."""

import math
import ssl
from dataclasses import dataclass, field
from typing import Any, Literal

from .._options import Options

type Command = Literal["echo", "http"]

MAX_WORKERS = 1024
# A worker that is being replaced keeps its idle connections open for this long; see `_workers.worker`.
RETIREMENT_DRAIN_TIMEOUT = 2.0
# Covers that time, and the time that cancelled handlers get for clean-up.
_SHUTDOWN_MARGIN = 10.0


class WorkerStartupError(Exception):
    """A worker failed to start for a reason other than a `StartupError`. The message is usually a traceback."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of one run of the command. `_cli.flags` describes the fields that are flags."""

    command: Command
    options: dict[str, Any]  # keyword arguments of `listen` and `serve`
    descriptors: tuple[int, ...] = ()  # inherited listening sockets, which replace the address in `options`
    loop: str = "uvloop"

    app: str | None = None
    app_dir: str = "."
    factory: bool = False
    env_file: str | None = None
    env_file_variables: tuple[str, ...] = ()  # the variables that `env_file` added to the environment

    workers: int = 1
    per_worker_state: bool = False
    limit_max_requests: int | None = None
    limit_max_requests_jitter: int = 0
    timeout_worker_healthcheck: float = 30.0
    timeout_lame_duck: float = 0.0

    reload: bool = False
    reload_dirs: tuple[str, ...] = ()
    reload_includes: tuple[str, ...] = ()
    reload_excludes: tuple[str, ...] = ()
    reload_delay: float = 0.05

    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_keyfile_password: str | None = field(default=None, repr=False)
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: ssl.VerifyMode = ssl.CERT_NONE
    ssl_ciphers: str | None = None

    log_level: str | None = None
    log_config: str | None = None
    metrics_host: str = "127.0.0.1"
    metrics_port: int | None = None

    def __post_init__(self) -> None:
        if not self.timeout_worker_healthcheck > 0:
            timeout = self.timeout_worker_healthcheck
            raise ValueError(f"timeout_worker_healthcheck must be greater than 0 seconds, not {timeout}")
        for name in ("timeout_lame_duck", "reload_delay"):
            if not 0 <= (seconds := getattr(self, name)) < math.inf:
                raise ValueError(f"{name} must be a finite number of seconds, 0 or greater, not {seconds}")

    @property
    def timeout_graceful_shutdown(self) -> float:
        """Seconds that requests get to finish at shutdown. The lifespan and the actors then get as long again."""
        return Options(**self.options).timeout_graceful_shutdown

    @property
    def max_shutdown_duration(self) -> float:
        """Seconds from the start of shutdown after which a process exits without further clean-up."""
        return self.timeout_lame_duck + 2 * self.timeout_graceful_shutdown + _SHUTDOWN_MARGIN
