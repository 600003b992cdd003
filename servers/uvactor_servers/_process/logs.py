"""Logging configuration of the command, applied in the parent process and in every worker."""

import logging
import sys
from pathlib import Path
lazy import json
lazy from logging.config import dictConfig, fileConfig

lazy import yaml

from uvactor.extras import require

from .._errors import StartupError
from .config import Config
from .environment import add_app_dir_to_path

LOG_LEVELS = {
    "critical": logging.CRITICAL,
    "error": logging.ERROR,
    "warning": logging.WARNING,
    "info": logging.INFO,
    "debug": logging.DEBUG,
    "trace": logging.DEBUG,
}
_UVICORN_LOGGER_NAMES = {"uvactor": "uvicorn.error", "uvactor.access": "uvicorn.access"}


class _AlwaysEnabledLogger(logging.Logger):
    """A logger that `disable_existing_loggers` does not affect. Its level and handlers still apply."""

    @property
    def disabled(self) -> bool:
        return False

    @disabled.setter
    def disabled(self, value: bool) -> None:
        pass


def configure_logging(config: Config) -> None:
    """Configure the `uvactor` loggers from `config.log_config`, or to write to the standard streams.

    The root logger is changed only by `log_config`. Raises `StartupError` if that file is invalid.
    """
    if config.log_config is None:
        logging.getLogger("uvactor").setLevel(logging.INFO)
        for name, stream in (("uvactor", sys.stderr), ("uvactor.access", sys.stdout)):
            handler = logging.StreamHandler(stream)
            handler.setFormatter(logging.Formatter("%(levelname)s: %(message)s"))
            logger = logging.getLogger(name)
            logger.handlers = [handler]
            logger.propagate = False
    else:
        add_app_dir_to_path(config)  # the file may name the application's formatters and handlers
        _apply_log_config(Path(config.log_config))
        _inherit_uvicorn_configuration()
    if config.log_level is not None:
        for name in _UVICORN_LOGGER_NAMES:
            logging.getLogger(name).setLevel(LOG_LEVELS[config.log_level])
    keep_loggers_enabled()


def keep_loggers_enabled() -> None:
    """Enable every existing `uvactor` logger, and make it immune to later `dictConfig` and `fileConfig` calls.

    By default both functions disable every logger that they do not name. An application can call them at any
    time, as Django and Alembic do, and would then lose the tracebacks of its own handlers.
    """
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if name.partition(".")[0] == "uvactor" and isinstance(logger, logging.Logger):
            logger.disabled = False
            if type(logger) is logging.Logger:
                logger.__class__ = _AlwaysEnabledLogger


def _apply_log_config(path: Path) -> None:
    """Pass a JSON or YAML file to `dictConfig`, and any other file to `fileConfig`."""
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        require("yaml", "yaml")
    try:
        if suffix == ".json":
            _apply_dict_config(json.loads(path.read_bytes()))
        elif suffix in (".yaml", ".yml"):
            _apply_dict_config(yaml.safe_load(path.read_bytes()))
        else:
            fileConfig(path, disable_existing_loggers=False, encoding="utf-8-sig")
    except Exception as error:  # both functions run code that the file names
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        reason = " ".join(f"{type(error).__name__}: {error}{cause}".split())
        raise StartupError(f"invalid --log-config {str(path)!r}: {reason}") from error


def _apply_dict_config(document: object) -> None:
    """Pass `document` to `dictConfig`. Raises `ValueError` if it is not a mapping."""
    if not isinstance(document, dict):
        actual = "an empty document" if document is None else type(document).__name__
        raise ValueError(f"expected a mapping with the key 'version', not {actual}")
    dictConfig(document)


def _inherit_uvicorn_configuration() -> None:
    """Apply the configuration of uvicorn's loggers to ours, unless the file configures a `uvactor` logger."""
    loggers = {logging.getLogger(name): uvicorn_name for name, uvicorn_name in _UVICORN_LOGGER_NAMES.items()}
    if not any(logger.handlers or logger.level for logger in loggers):
        for logger, uvicorn_name in loggers.items():
            logger.parent = logging.getLogger(uvicorn_name)
            logger.filters += logger.parent.filters  # unlike handlers and levels, these are not inherited
            logger.setLevel(logging.NOTSET)  # clears the cached effective levels
