"""Checks out the base commit, builds both sides, and defines the targets to measure."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from .._errors import BenchError
from .._processes import HOST, Command, Process
from ..load import Echo, Http, Traffic

BASE, WORKING_TREE = "the base", "the working tree"

_BUILD_INPUTS = ("pyproject.toml", "setup.py", "runtime", "servers", "bench")
_BUILD_VARIABLES = ("UVACTOR_PURE", "MYPYC_OPT_LEVEL", "CC", "CFLAGS")
_MAX_CACHED_BUILDS = 8


@dataclass(frozen=True)
class Target:
    """One load on one server, with the server's command for each side.

    For a user's server, `name` and `traffic` are None unless a path is given, and the protocol is detected.
    """

    name: str | None
    commands: dict[str, Command]
    traffic: Traffic | None


def prepare_uvactor_targets(base_ref: str, directory: Path, log: Callable[[str], None]) -> list[Target]:
    """Build uvactor at `base_ref` and from the working tree, and return the targets that both support."""
    root = _find_repository_root()
    if not (root / "servers/uvactor_servers").is_dir():
        raise BenchError("this is not uvactor's repository; give --command to start your own server")
    builds = _build_uvactor(
        {BASE: _check_out(root, base_ref, directory / "base"), WORKING_TREE: root}, directory, log
    )

    def create_target(name: str, traffic: Traffic, *arguments: str) -> Target:
        address = ["--host", HOST, "--port", "{port}"]
        commands = {
            side: Command(
                [sys.executable, str(build / "bin/uvactor"), *arguments, *address], {"PYTHONPATH": str(build)}
            )
            for side, build in builds.items()
        }
        return Target(name, commands, traffic)

    def create_app_target(name: str, module: str, path: str) -> Target:
        app_directory = str(Path(__file__).with_name("apps"))
        return create_target(
            name, Http(path, expected_body=b""), "http", f"{module}:app", "--app-dir", app_directory
        )

    targets = [
        create_target("echo", Echo(), "echo"),
        create_target("http", Http(expected_body=b""), "http"),
        create_app_target("suspend", "gate_actors", "/suspend"),
        create_app_target("messages", "gate_actors", "/messages"),
    ]
    if all((build / "uvactor/durable").is_dir() for build in builds.values()):
        return [*targets, create_app_target("entities", "gate_entities", "/counters/{random:100}")]
    log("Skipping entities: uvactor.durable is not in both builds")
    return targets


def prepare_user_targets(
    base_ref: str,
    command_line: str,
    build_line: str | None,
    paths: Sequence[str],
    directory: Path,
    log: Callable[[str], None],
) -> list[Target]:
    """Run `build_line` on both sides, and return a target for each of `paths`, or one if there are none."""
    shell_arguments = Command.from_shell_line(command_line).arguments
    requests = [Http(path) for path in dict.fromkeys(paths)]
    root = _find_repository_root()
    checkout, subdirectory = _check_out(root, base_ref, directory / "base"), Path.cwd().relative_to(root)
    if not (checkout / subdirectory).is_dir():
        raise BenchError(f"{base_ref} has no directory {subdirectory}")
    commands = {}
    for side, tree in {BASE: checkout, WORKING_TREE: root}.items():
        environment = {"PYTHONPATH": _create_import_path(tree, root)}
        commands[side] = Command(shell_arguments, environment, tree / subdirectory)
        if build_line:
            log(f"Building {side}")
            with Process(Command(["/bin/sh", "-c", build_line], environment, tree / subdirectory)) as builder:
                if builder.popen.wait():
                    raise builder.create_error(f"building {side} failed")
    # A name omits the query, which may contain a secret. The number tells equal paths apart.
    names = [request.path.partition("?")[0] for request in requests]
    return [
        Target(name if names.count(name) == 1 else f"{name} ({number})", commands, request)
        for number, (name, request) in enumerate(zip(names, requests, strict=True), 1)
    ] or [Target(None, commands, None)]


def _find_repository_root() -> Path:
    return Path(
        _run_git(Path.cwd(), "rev-parse", "--show-toplevel", error_message="run the gate in a git repository")
    )


def _run_git(directory: Path, *arguments: str, error_message: str | None = None) -> str:
    # In a git hook, these variables would direct every command at the user's index and working tree.
    excluded = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    environment = {name: value for name, value in os.environ.items() if name not in excluded}
    try:
        process = subprocess.run(["git", *arguments], cwd=directory, env=environment, capture_output=True)
    except FileNotFoundError:
        raise BenchError("the gate needs git, which is not on PATH") from None
    if process.returncode:
        raise BenchError(error_message or f"git {arguments[0]} failed: {os.fsdecode(process.stderr).strip()}")
    return os.fsdecode(process.stdout).rstrip("\n")


def _check_out(root: Path, ref: str, directory: Path) -> Path:
    """Check `ref` out in a clone that shares the objects of `root`, so that `root` is only read."""
    message = f"there is no commit {ref!r}; if this is a shallow clone, fetch the history"
    commit = _run_git(
        root, "rev-parse", "--verify", "--end-of-options", f"{ref.strip()}^{{commit}}", error_message=message
    )
    _run_git(root, "clone", "--quiet", "--shared", "--no-checkout", ".", str(directory))
    _run_git(directory, "checkout", "--quiet", "--detach", commit)
    return directory


def _create_import_path(tree: Path, root: Path) -> str:
    """Put the packages of `tree` first. Otherwise an editable install would give both sides the same code."""
    inherited = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    editable = [Path(entry) for entry in (*inherited, *sys.path) if Path(entry).is_relative_to(root)]
    relocated = [tree / entry.relative_to(root) for entry in (*editable, root / "src", root)]
    return os.pathsep.join(
        [*(str(entry) for entry in relocated if "site-packages" not in entry.parts), *inherited]
    )


def _build_uvactor(trees: dict[str, Path], directory: Path, log: Callable[[str], None]) -> dict[str, Path]:
    """Install the trees into the cache concurrently, except those whose source is already cached."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "uvactor-bench/builds"
    cache.mkdir(parents=True, exist_ok=True)
    sources = {
        side: _copy_source(tree, Path(tempfile.mkdtemp(dir=directory))) for side, tree in trees.items()
    }
    builds = {side: cache / _hash_source(source) for side, source in sources.items()}
    with ExitStack() as stack:
        installers: dict[Path, tuple[str, Path, Process]] = {}
        for side, build in builds.items():
            if not build.exists() and build not in installers:
                log(f"Building {side}")
                output = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".", dir=cache))) / "new"
                command = Command(
                    [*_get_install_command(), "--no-deps", "--target", str(output), str(sources[side])]
                )
                installers[build] = side, output, stack.enter_context(Process(command))
        for build, (side, output, installer) in installers.items():
            if installer.popen.wait():
                raise installer.create_error(f"building {side} failed")
            if not build.exists():  # a concurrent gate may have built it
                output.rename(build)
    for build in builds.values():
        build.touch()
    for stale_build in sorted(cache.glob("[!.]*"), key=os.path.getmtime)[:-_MAX_CACHED_BUILDS]:
        shutil.rmtree(stale_build, ignore_errors=True)
    return builds


def _get_install_command() -> list[str]:
    uv = shutil.which("uv", path=Path(sys.executable).parent)
    if uv is None and find_spec("pip"):
        return [sys.executable, "-m", "pip", "install"]
    return [uv or "uv", "pip", "install", "--python", sys.executable]


def _copy_source(tree: Path, directory: Path) -> Path:
    """Copy the files that git tracks or would add, which excludes the output of earlier builds."""
    listing = _run_git(
        tree, "ls-files", "-z", "--cached", "--others", "--exclude-standard", *_BUILD_INPUTS, "README.md"
    )
    for name in listing.split("\0"):
        if (tree / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(tree / name, directory / name)
    return directory


def _hash_source(source: Path) -> str:
    digest = hashlib.sha256(repr([sys.version, *map(os.environ.get, _BUILD_VARIABLES)]).encode())
    for path in sorted(source.rglob("*")):
        name = path.relative_to(source)
        if path.is_file() and name.parts[0] in _BUILD_INPUTS:
            digest.update(bytes(name) + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:20]
