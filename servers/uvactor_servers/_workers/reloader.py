"""The policy of `--reload`: one worker, which is replaced when a source file changes."""

import asyncio
import glob
import logging
import os
from collections.abc import Iterable
from contextlib import aclosing
from pathlib import Path, PurePath

import watchfiles

from .._errors import StartupError
from .._process.config import Config, WorkerStartupError
from .handle import WorkerHandle
from .manager import WorkerManager, run_parent

log = logging.getLogger("uvactor.servers")

# The watcher yields an empty batch at this interval. Its first batch shows that it has started to watch.
_POLL_INTERVAL_MS = 100


def run_with_reload(config: Config) -> None:
    """Serve with one worker until shutdown, and replace the worker whenever a watched file changes."""
    run_parent(config, _reload_on_change)


async def _reload_on_change(manager: WorkerManager) -> None:
    file_filter = FileFilter(manager.config)
    batches = watchfiles.awatch(
        *file_filter.directories,
        watch_filter=lambda change, path: file_filter.is_watched(Path(path)),
        step=max(1, round(manager.config.reload_delay * 1000)),
        rust_timeout=_POLL_INTERVAL_MS,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    )
    async with aclosing(batches):
        await anext(batches)
        log.info("Watching %s", ", ".join(map(str, file_filter.directories)))
        slot = manager.add_slot()
        slot.worker = manager.start_worker(slot)
        status_task = asyncio.create_task(_log_worker_status(slot.worker, is_first_worker=True))
        try:
            async for changes in batches:
                if status_task.done():
                    status_task.result()
                if changes:
                    log.info("Reloading: %r changed", min(path for _, path in changes))
                    status_task.cancel()
                    # The old worker exits first, so that no request reaches the old code after an edit.
                    await slot.worker.stop()
                    slot.worker = manager.start_worker(slot)
                    slot.restart_count += 1
                    status_task = asyncio.create_task(_log_worker_status(slot.worker, is_first_worker=False))
        finally:
            status_task.cancel()


async def _log_worker_status(worker: WorkerHandle, is_first_worker: bool) -> None:
    """Log the start and exit of `worker`. The first worker's `StartupError`, a command-line error, is raised."""
    try:
        await worker.wait_until_ready()
    except (StartupError, WorkerStartupError) as error:
        if is_first_worker and isinstance(error, StartupError):
            raise
        log.error("%s\nWaiting for a change", error)
    else:
        log.info("Listening on %s", worker.url)
        log.warning("the worker %s; waiting for a change", await worker.wait_for_exit())


class FileFilter:
    """Selects the files whose change causes a reload."""

    def __init__(self, config: Config) -> None:
        directories = config.reload_dirs or filter(os.path.isdir, (".", config.app_dir))
        self.directories = sorted({Path(directory).resolve() for directory in directories})
        self._include_patterns = _parse_patterns(["*.py", *config.reload_includes], directory_suffix="**")
        self._exclude_patterns = _parse_patterns(config.reload_excludes, directory_suffix="")

    def is_watched(self, path: Path) -> bool:
        """Return whether a change of the file at the absolute `path` causes a reload."""
        # Only components below a watched directory count, as the project itself may be in a hidden directory.
        candidates = [candidate for candidate in (path, *path.parents) if self._is_below_directory(candidate)]
        if any(
            candidate.full_match(pattern) for candidate in candidates for pattern in self._exclude_patterns
        ):
            return False
        # A hidden or third-party component, such as an editor's lock file, must be named by the pattern.
        skipped_names = [
            candidate.name
            for candidate in candidates
            if candidate.name.startswith(".") or candidate.name in ("site-packages", "__pycache__")
        ]
        return any(
            path.full_match(pattern)
            and all(_matches_component_explicitly(pattern, name) for name in skipped_names)
            for pattern in self._include_patterns
        )

    def _is_below_directory(self, path: Path) -> bool:
        return path not in self.directories and any(map(path.is_relative_to, self.directories))


def _parse_patterns(texts: Iterable[str], directory_suffix: str) -> list[PurePath]:
    """Convert globs to patterns for absolute paths. A relative glob matches at any depth.

    The path of an existing directory stands for that directory, with `directory_suffix` appended.
    """
    patterns = []
    for text in filter(None, map(os.path.expanduser, texts)):
        if os.path.isdir(text):
            patterns.append(PurePath(glob.escape(os.path.realpath(text)), directory_suffix))
        elif text.startswith(("./", "../")):
            patterns.append(PurePath(os.path.normpath(os.path.join(glob.escape(os.getcwd()), text))))
        else:
            patterns.append(PurePath("**", text))  # an absolute `text` replaces the prefix
    return patterns


def _matches_component_explicitly(pattern: PurePath, name: str) -> bool:
    """Return whether a part of `pattern` that does not start with a wildcard matches the component `name`."""
    return any(part[0] == name[0] and PurePath(name).full_match(part) for part in pattern.parts)
