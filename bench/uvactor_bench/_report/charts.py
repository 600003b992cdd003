"""Draws the charts as PNG images."""

import io
import math
import statistics
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from PIL import Image

from .._results.schema import MAIN_PEERS, SUBJECT, Cell, Results, ScenarioResult, SuiteResult
from .._results.statistics import Estimate, estimate_median
from ..load import PERCENTILES
from .document import HEADLINE_CHART, get_chart_name
from .formatting import SATURATION_MARK, format_number
from .metrics import (
    BANDWIDTH,
    CPU,
    FIRST_BYTE,
    MEMORY,
    P50,
    P99,
    THROUGHPUT,
    CellMetric,
    is_generator_saturated,
)
from .tables import format_metric_label

# Colours from Okabe and Ito's palette and Paul Tol's muted one. Markers differ too, for monochrome print.
_MAIN_STYLES = {SUBJECT: ("#0072B2", "o"), "node": ("#009E73", "s"), "go": ("#E69F00", "^")}
_OTHER_STYLES = (
    ("#D55E00", "v"), ("#CC79A7", "D"), ("#332288", "P"), ("#999933", "X"), ("#777777", "<"), ("#882255", ">"),
)  # fmt: skip
_VARIANT_COLOR, _PEER_COLOR = "#56B4E9", "#A6A6A6"
_DISPLAY_NAMES = {"node": "Node.js", "go": "Go"}
_MAX_BAR_GROUPS = 3  # more connection counts than this are drawn as lines
_RC_PARAMS: dict[Any, object] = {
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "text.parse_math": False,
}


@dataclass(frozen=True)
class _Bar:
    name: str
    estimate: Estimate
    color: str
    is_marked: bool = False
    group: str = ""


def draw_charts(results: Results) -> dict[str, bytes]:
    """Return each chart by its file name."""
    figures: dict[str, tuple[Figure, list[Cell]]] = {}
    with matplotlib.rc_context(_RC_PARAMS):
        for scenario in results.scenarios:
            figures[get_chart_name(scenario)] = (
                _draw_scenario(scenario, results.settings.p99_limit_ms),
                scenario.cells,
            )
        for suite in results.suites:
            figures[get_chart_name(suite)] = _draw_suite(suite), []
        if headline := _select_headline_scenarios(results):
            figures[HEADLINE_CHART] = (
                _draw_headline(headline),
                [cell for part in headline for cell in part.cells],
            )
        return {
            name: _encode_png(figure, _create_caption(results, cells))
            for name, (figure, cells) in figures.items()
        }


def _select_headline_scenarios(results: Results) -> list[ScenarioResult]:
    """Return the HTTP and echo scenarios, reduced to uvactor, Node.js and Go if any of those took part."""
    return [
        ScenarioResult(
            scenario.name,
            scenario.title,
            scenario.kind,
            [cell for cell in scenario.cells if cell.server in (SUBJECT, *MAIN_PEERS)] or scenario.cells,
        )
        for name in ("http", "echo")
        for scenario in results.scenarios
        if scenario.name == name
    ]


def _draw_headline(scenarios: list[ScenarioResult]) -> Figure:
    figure, panels = _create_figure(2 * len(scenarios), 2, (5.2, 3.2))
    for scenario, throughput_axes, latency_axes in zip(scenarios, panels[::2], panels[1::2], strict=True):
        for metric, axes in ((THROUGHPUT, throughput_axes), (P99, latency_axes)):
            _draw_connection_curves(axes, scenario, metric, has_error_bars=True)
            axes.set_title(f"{scenario.title}\n{_format_title(metric)}")
    _add_legend(figure)
    return figure


def _draw_scenario(scenario: ScenarioResult, p99_limit_ms: float) -> Figure:
    level_count = len(scenario.group_by_load())
    if scenario.kind == "sweep":
        figure, panels = _create_figure(3, 3, (4.2, 3.8))
        for metric, axes in zip((P50, P99, CPU), panels, strict=True):
            _draw_rate_curves(axes, scenario, metric)
        panels[1].axhline(p99_limit_ms, color="#555555", linestyle=":", label="p99 limit")
    else:
        metrics = {
            "stream": (FIRST_BYTE, BANDWIDTH, CPU),
            "connect": (FIRST_BYTE, THROUGHPUT, P99),
            "rate": (P99, P50, CPU),
            "overload": (THROUGHPUT, CPU, MEMORY),
            "wrk": (THROUGHPUT, CPU, MEMORY),
        }.get(scenario.kind, (THROUGHPUT, CPU, P99))
        has_curves = level_count > _MAX_BAR_GROUPS
        height = 3.4 if has_curves else max(2.4, 0.8 + 0.24 * (len(scenario.cells) + level_count))
        figure, panels = _create_figure(4, 2, (5.4, height))
        for metric, axes in zip(metrics, panels, strict=False):
            if has_curves:
                _draw_connection_curves(axes, scenario, metric, has_error_bars=len(scenario.servers) <= 3)
            else:
                _draw_bars(axes, _create_cell_bars(scenario, metric))
            axes.set_title(_format_title(metric))
        _draw_percentiles(panels[3], scenario)
    _add_legend(figure)
    figure.suptitle(scenario.title, x=0.01, ha="left", fontsize=13, fontweight="bold")
    return figure


def _draw_suite(suite: SuiteResult) -> Figure:
    figure, panels = _create_figure(len(suite.metrics), 3, (4.4, 2.8))
    for metric, axes in zip(suite.metrics, panels, strict=True):
        _draw_bars(
            axes,
            [
                _Bar(name, estimate_median(values), _get_implementation_color(name))
                for name, values in metric.rounds.items()
            ],
        )
        axes.set_title(textwrap.fill(metric.title, 34))
        axes.set_xlabel(
            f"{format_metric_label(metric)} ({'higher' if metric.higher_is_better else 'lower'} is better)"
        )
    figure.suptitle(suite.title, x=0.01, ha="left", fontsize=13, fontweight="bold")
    return figure


def _create_cell_bars(scenario: ScenarioResult, metric: CellMetric) -> list[_Bar]:
    return [
        _Bar(
            cell.server,
            estimate_median(metric.get_rounds(cell)),
            _get_line_style(scenario, cell.server)[0],
            metric.higher_is_better and is_generator_saturated(cell),
            f"{cell.connections:,} connection{'s' * (cell.connections > 1)}",
        )
        for cells in scenario.group_by_load().values()
        for cell in cells.values()
    ]


def _draw_bars(axes: Axes, bars: Sequence[_Bar]) -> None:
    labels: list[str] = []
    for index, bar in enumerate(bars):
        if bar.group and (index == 0 or bar.group != bars[index - 1].group):
            axes.annotate(
                bar.group, (0, len(labels)), (3, 0), textcoords="offset points", va="center", style="italic"
            )
            labels.append("")
        estimate, row = bar.estimate, len(labels)
        errors = [[estimate.value - estimate.low], [estimate.high - estimate.value]]
        axes.barh(
            row, estimate.value, 0.7, xerr=errors, color=bar.color, error_kw={"ecolor": "#333333", "lw": 1}
        )
        text = _format_bar_value(estimate.value) + SATURATION_MARK * bar.is_marked
        axes.annotate(text, (estimate.high, row), (4, 0), textcoords="offset points", va="center", fontsize=9)
        labels.append(_DISPLAY_NAMES.get(bar.name, bar.name))
    axes.set_yticks(range(len(labels)), labels)
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.set_xlim(0, 1.25 * max(bar.estimate.high for bar in bars) or 1)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.xaxis.set_major_formatter(FuncFormatter(_format_tick))


def _draw_connection_curves(
    axes: Axes, scenario: ScenarioResult, metric: CellMetric, has_error_bars: bool
) -> None:
    for server in scenario.servers:
        cells = sorted(scenario.get_cells(server), key=lambda cell: cell.connections)
        _draw_curve(axes, scenario, cells, [cell.connections for cell in cells], metric, has_error_bars)
    counts = sorted({cell.connections for cell in scenario.cells})
    if counts[-1] > 20 * counts[0]:
        axes.set_xscale("log")
        axes.minorticks_off()
    axes.set_xticks(counts, [f"{count:,}" for count in counts])
    axes.set_xlabel("connections")
    axes.set_ylim(0, 1.08 * axes.dataLim.y1 or 1)
    axes.yaxis.set_major_formatter(FuncFormatter(_format_tick))


def _draw_rate_curves(axes: Axes, scenario: ScenarioResult, metric: CellMetric) -> None:
    for server, connections in dict.fromkeys((cell.server, cell.connections) for cell in scenario.cells):
        cells = [cell for cell in scenario.get_cells(server) if cell.connections == connections]
        _draw_curve(axes, scenario, cells, [THROUGHPUT.get_median(cell) for cell in cells], metric, False)
    _set_y_scale(axes, allow_log=metric is not CPU)
    axes.set_title(metric.title)
    axes.set_xlim(left=0)
    axes.set_xlabel("achieved replies per second")
    axes.xaxis.set_major_formatter(FuncFormatter(_format_tick))


def _draw_curve(
    axes: Axes,
    scenario: ScenarioResult,
    cells: list[Cell],
    x_values: Sequence[float],
    metric: CellMetric,
    has_error_bars: bool,
) -> None:
    server = cells[0].server
    color, marker = _get_line_style(scenario, server)
    estimates = [estimate_median(metric.get_rounds(cell)) for cell in cells]
    if has_error_bars:
        axes.vlines(
            x_values, [e.low for e in estimates], [e.high for e in estimates], color=color, alpha=0.45
        )
    label, width = _DISPLAY_NAMES.get(server, server), 2.8 if server == SUBJECT else 1.5
    axes.plot(
        x_values, [e.value for e in estimates], color=color, marker=marker, linewidth=width, label=label
    )
    for cell, x_value, estimate in zip(cells, x_values, estimates, strict=True):
        if metric.higher_is_better and is_generator_saturated(cell):
            axes.plot(x_value, estimate.value, color=color, marker=marker, markerfacecolor="white")
    axes.grid(True, axis="y")


def _draw_percentiles(axes: Axes, scenario: ScenarioResult) -> None:
    connection_count = max(cell.connections for cell in scenario.cells)
    for cell in scenario.cells:
        if cell.connections == connection_count:
            spectra = zip(*(measurement.latency_ms.spectrum for measurement in cell.rounds), strict=True)
            # A percentile with no sample above it would only repeat the maximum.
            sample_count = min(measurement.samples for measurement in cell.rounds)
            point_count = max(3, sum(sample_count * (100 - percentile) >= 100 for percentile in PERCENTILES))
            values = [statistics.median(rounds) for rounds in spectra][1:point_count]
            color, marker = _get_line_style(scenario, cell.server)
            label, x_values = (
                _DISPLAY_NAMES.get(cell.server, cell.server),
                _count_nines(PERCENTILES[1:point_count]),
            )
            axes.plot(x_values, values, color=color, marker=marker, markersize=4, label=label)
    ticks = (50, 90, 99, 99.9, 99.99)
    axes.set_xticks(_count_nines(ticks), [f"{tick:g}" for tick in ticks])
    _set_y_scale(axes, allow_log=True)
    axes.grid(axis="y")
    axes.set_xlabel(f"percentile, at {connection_count:,} connections")
    axes.set_title(f"{'Time to first byte' if scenario.kind in ('stream', 'connect') else 'Latency'} (ms)")


def _get_implementation_color(name: str) -> str:
    if name in _MAIN_STYLES:
        return _MAIN_STYLES[name][0]
    return _VARIANT_COLOR if name.startswith(SUBJECT) else _PEER_COLOR


def _get_line_style(scenario: ScenarioResult, server: str) -> tuple[str, str]:
    others = [name for name in scenario.servers if name not in _MAIN_STYLES]
    return _MAIN_STYLES.get(server) or _OTHER_STYLES[others.index(server) % len(_OTHER_STYLES)]


def _create_figure(
    panel_count: int, max_columns: int, panel_size: tuple[float, float]
) -> tuple[Figure, list[Axes]]:
    column_count = min(panel_count, max_columns)
    row_count = math.ceil(panel_count / column_count)
    figure = Figure((max(7, panel_size[0] * column_count), panel_size[1] * row_count + 0.6))
    figure.set_layout_engine("constrained", hspace=0.08, wspace=0.05)
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]


def _add_legend(figure: Figure) -> None:
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.get_lines()}
    labelled = {label: line for label, line in lines.items() if not label.startswith("_")}
    figure.legend(labelled.values(), labelled.keys(), loc="outside right center")


def _create_caption(results: Results, cells: list[Cell]) -> str:
    machine = results.machine
    caption = f"{machine.cpu}, {'pinned' if machine.pinned else 'not pinned'} to cores. "
    round_counts = {len(cell.rounds) for cell in cells}
    if len(round_counts) == 1 and (count := round_counts.pop()) > 1:
        caption += (
            f"Medians of {count} rounds, with {estimate_median(range(count)).confidence:.0%} intervals. "
        )
    if not all(run.compiled for run in results.runs):
        caption += "Interpreted build. "
    if any(map(is_generator_saturated, cells)):
        caption += f"Hollow marker or {SATURATION_MARK}: the load generator was over 90% busy."
    return caption


def _encode_png(figure: Figure, caption: str) -> bytes:
    figure.supxlabel(caption, x=0.01, ha="left", fontsize=8, color="#555555", wrap=True)
    true_color, indexed = io.BytesIO(), io.BytesIO()
    figure.savefig(true_color, format="png", dpi=110)
    # An indexed palette cuts the size to a third, and the published charts are committed.
    Image.open(true_color).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(indexed, "png")
    return indexed.getvalue()


def _set_y_scale(axes: Axes, allow_log: bool) -> None:
    low, high = axes.dataLim.intervaly
    if allow_log and 0 < 4 * low < high:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(FuncFormatter(_format_tick))


def _count_nines(percentiles: Iterable[float]) -> list[float]:
    """Map percentiles to an axis on which 90, 99 and 99.9 are evenly spaced."""
    return [-math.log10(1 - percentile / 100) for percentile in percentiles]


def _format_title(metric: CellMetric) -> str:
    return f"{metric.title}, {'higher' if metric.higher_is_better else 'lower'} is better"


def _format_tick(value: float, position: int | None) -> str:
    return EngFormatter(sep="")(value) if value >= 1000 else f"{value:g}"


def _format_bar_value(value: float) -> str:
    return _format_tick(float(f"{value:.3g}"), None) if value >= 10_000 else format_number(value)
