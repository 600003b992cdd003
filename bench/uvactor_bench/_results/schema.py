"""The contents of results.json, and reading it."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from .._errors import BenchError
from ..load import Measurement

FORMAT = 1

#: A closed loop, the same under wrk, the streaming echo test, a fixed rate, or a sweep of rates.
Kind = Literal["closed", "wrk", "stream", "rate", "sweep"]
#: Charts' files are named after these.
Slug = Annotated[str, Meta(pattern=r"\A[a-z0-9][a-z0-9-]*\Z", max_length=60)]


class Cell(Struct):
    """One server under one load, with a measurement for each round. `share` of a capacity sets the rate."""

    server: str
    connections: int
    share: float | None
    rounds: Annotated[list[Measurement], Meta(min_length=1)]


class ScenarioResult(Struct):
    name: Slug
    title: str
    kind: Kind
    cells: Annotated[list[Cell], Meta(min_length=1)]

    @property
    def servers(self) -> list[str]:
        return list(dict.fromkeys(cell.server for cell in self.cells))

    def cells_of(self, server: str) -> list[Cell]:
        return [cell for cell in self.cells if cell.server == server]

    def by_load(self) -> dict[tuple[int, float | None], dict[str, Cell]]:
        """The cells that can be compared with each other, by connections and share."""
        groups: dict[tuple[int, float | None], dict[str, Cell]] = {}
        for cell in self.cells:
            groups.setdefault((cell.connections, cell.share), {})[cell.server] = cell
        return groups


class MetricResult(Struct):
    """One metric of one workload, with each contender's value in each round."""

    workload: str
    title: str
    metric: str
    unit: str
    higher_is_better: bool
    rounds: Annotated[dict[str, Annotated[list[float], Meta(min_length=1)]], Meta(min_length=1)]


class SuiteResult(Struct):
    name: Slug
    title: str
    metrics: Annotated[list[MetricResult], Meta(min_length=1)]


class Problem(Struct):
    """Why a server has no figures in a scenario."""

    scenario: str
    server: str
    status: Literal["missing", "failed"]
    message: str


class Machine(Struct):
    system: str
    cpu: str
    cores: int
    memory_gb: float
    pinned: bool


class Settings(Struct):
    preset: str
    rounds: int
    duration: float
    warmup: float
    timeout: float
    scale: float
    p99_limit_ms: float


class Results(Struct):
    format: int
    created: datetime
    commit: str | None
    compiled: bool
    machine: Machine
    versions: dict[str, str]
    settings: Settings
    scenarios: list[ScenarioResult]
    suites: list[SuiteResult]
    problems: list[Problem]

    @property
    def failed(self) -> bool:
        return any(problem.status == "failed" for problem in self.problems)


class _Versioned(Struct):
    format: int


def read_results(path: Path) -> Results:
    """Read a results.json, or the one in a folder."""
    if path.is_dir():
        path /= "results.json"
    try:
        text = path.read_text(encoding="utf-8-sig")
        found = msgspec.json.decode(text, type=_Versioned).format
        if found > FORMAT:
            raise BenchError(
                f"{path} has format {found}, newer than this version's {FORMAT}; upgrade uvactor"
            )
        if found != FORMAT:
            raise BenchError(f"{path} is damaged: there is no format {found}")
        return msgspec.json.decode(text, type=Results)
    except OSError as error:
        raise BenchError(f"can't read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BenchError(f"{path} is damaged, or isn't a results file: {error}") from None
