"""Figures over the rounds: the learning curves, and the gaps."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from fedcmi_flwr.analysis.gaps import LEVELS, RISKS
from fedcmi_flwr.report.formatting import loss_name, scope_of
from fedcmi_flwr.report.plots import style
from fedcmi_flwr.report.plots.style import LINES, LOOKS, SERIES, TITLES, Plot
from fedcmi_flwr.results.objects import Analysis, PointResult

MOST_FIGURES = 3  # of each kind


def over_rounds(analysis: Analysis) -> Iterator[Plot]:
    """Draw the risks and then the gaps, with the points shared evenly among a few figures."""
    every = [point for point in analysis.points if len(point.by_round) > 1]
    shown = every[: MOST_FIGURES * len(SERIES)]
    parts = math.ceil(len(shown) / len(SERIES))
    for name, what, quantities in (("learning", "risks", RISKS), ("rounds", "gaps", LEVELS)):
        for part in range(parts):
            size = math.ceil(len(shown) / parts)
            points = shown[part * size : (part + 1) * size]
            measured = [
                q for q in quantities if any(p.reported[q].value is not None for p in points)
            ]
            if not measured:
                continue
            bands = "Bands are 95% intervals."
            if scope_of(points):
                bands = "They are these sites', weighted by their size."
            caption = (
                f"The {what} over the rounds. {bands}{style.first_of(points, every, 'points')}"
            )
            figure = _curves(points, measured, is_only_point=len(analysis.points) == 1)
            yield Plot(f"{name}-{part + 1}" if part else name, caption, figure)


def _curves(
    points: Sequence[PointResult], quantities: Sequence[str], *, is_only_point: bool
) -> style.PaperFigure:
    """Draw a study's only point in one panel, or several points in a panel for each quantity."""
    if is_only_point:
        figure, (row,) = style.canvas(1, 1, widest=4.5, height=2.3)
        labels, handles = [], []
        for quantity in quantities:
            label, color, marker = LOOKS[quantity]
            look = {"color": color, "marker": marker, "linestyle": LINES.get(quantity, "-")}
            labels.append(label)
            handles.append(_curve(row[0], points[0], quantity, look))
    else:
        figure, (row,) = style.canvas(1, len(quantities), widest=3.4, sharey=True)
        labels = [point.label for point in points]
        for axes, quantity in zip(row, quantities, strict=True):
            looks = zip(points, SERIES, strict=False)
            handles = [_curve(axes, point, quantity, look) for point, look in looks]
            axes.set_title(TITLES[quantity])
    for axes in row:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        if quantities[0] in LEVELS:
            style.zero_line(axes)
    style.label_axes(row, "round", style.shorten(loss_name(points), 30))
    if quantities[0] in RISKS and (lines := _draw_trivial(row, points)):
        handles.append(lines[0])
        labels.append("trivial predictor")
    style.legend(figure, handles, labels)
    return figure


def _curve(axes: Axes, point: PointResult, quantity: str, look: Mapping[str, Any]) -> Any:
    by_round = point.risk_by_round if quantity in RISKS else point.by_round
    value, low, high = style.as_arrays([estimates[quantity] for estimates in by_round.values()])
    axes.fill_between(list(by_round), low, high, color=look["color"], alpha=0.12, linewidth=0)
    every = max(len(by_round) // 10, 1)
    return axes.plot(list(by_round), value, markersize=3, markevery=every, **look)[0]


def _draw_trivial(row: NDArray[Any], points: Sequence[PointResult]) -> list[Any]:
    """Draw the trivial predictor's risks and return their lines, but none far off the scale."""
    low, high = row[0].get_ylim()
    top = max(2 * high - low, 2 * high) if points[0].best == "lowest" else high
    levels: list[float] = []
    for level in (point.trivial for point in points if point.trivial is not None):
        is_new = all(abs(level - other) > 0.05 * abs(other) for other in levels)
        if is_new and 2 * low - high <= level <= top:
            levels.append(level)
    look = {"color": "#aaaaaa", "linewidth": 2.5, "alpha": 0.6, "zorder": 1}
    lines = [axes.axhline(level, **look) for axes in row for level in levels]
    for axes in row:
        axes.autoscale(axis="y")
    return lines
