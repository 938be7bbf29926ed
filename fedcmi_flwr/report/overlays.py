"""Figures that put several points on one axis: methods against a key, and over the rounds."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from fedcmi_flwr.analysis.gaps import RISKS
from fedcmi_flwr.analysis.intervals import Estimate
from fedcmi_flwr.analysis.pooled import LEVELS
from fedcmi_flwr.report import curves
from fedcmi_flwr.report.style import (
    LINES,
    LOOKS,
    SERIES,
    Picture,
    arrays,
    canvas,
    first_of,
    is_stacked,
    legend,
    shorten,
    with_bars,
    zero_line,
)
from fedcmi_flwr.report.words import loss_name
from fedcmi_flwr.results.objects import Analysis, PointResult

METHODS = ("strategy", "method", "optimizer", "model")
MOST_NAMED, MOST_PARTS = 24, 3
TITLES = {
    "train": "Training records",
    "val": "Held-out records",
    "unseen": "Unseen clients",
    "participation": "Participation gap",
    "out_of_sample": "Out-of-sample gap",
}


def overlay(number: int, panel: Mapping[str, Any], analysis: Analysis) -> Iterator[Picture]:
    """A sweep of several keys: one on the axis, and a line for each setting of the others."""
    points = [analysis.points[at] for at in panel["points"]]
    if len(panel["keys"]) < 2 or not any(point.runs for point in points):
        return
    key, names = _on_the_axis(panel["keys"], points), points[0]._names
    others = [own for own in panel["keys"] if own != key]
    series: dict[str, list[PointResult]] = defaultdict(list)
    for point in points:
        settings = {own: point.settings[own] for own in others}
        by_itself = (
            len(others) == 1 and others[0].startswith(METHODS) and _is_word(*settings.values())
        )
        series[names.value(*settings.popitem()) if by_itself else names.describe(settings)].append(
            point
        )
    shown, quantities = list(series)[: len(SERIES)], _quantities(points)
    figure, (row,) = canvas(1, len(quantities))
    firsts = {repr(point.settings[key]): point.point for point in points}
    members, x, joined = curves.x_axis(row, key, list(firsts.values()), analysis.points)
    place = {
        repr(analysis.points[at].settings[key]): own for at, own in zip(members, x, strict=True)
    }
    for axes, quantity in zip(row, quantities, strict=True):
        handles = []
        for at, (label, look) in enumerate(zip(shown, SERIES, strict=False)):
            own = sorted(series[label], key=lambda point: place[repr(point.settings[key])])
            places = np.array([place[repr(point.settings[key])] for point in own], float)
            # Side by side, or one series' bars would hide another's.
            aside = (at - (len(shown) - 1) / 2) * (0.014 if joined else 0.6 / len(shown))
            if axes.get_xscale() == "log":
                places *= (x[-1] / x[0]) ** aside
            else:
                places += aside * (x[-1] - x[0] if joined else 1)
            line = look if joined else look | {"linestyle": "none"}
            handles.append(with_bars(axes, places, [_of(p, quantity) for p in own], **line))
        axes.set_title(TITLES[quantity])
        if quantity in LEVELS:
            zero_line(axes)
    _label(row, curves.axis_name(key, points[0]), points)
    legend(figure, handles, shown)
    caption = curves.against(key, panel, points) + first_of(shown, series, "series")
    yield Picture(f"overlay-{number}", caption, figure)


def _label(row: NDArray[Any], x_label: str, points: Sequence[PointResult]) -> None:
    for axes in row[-1:] if is_stacked(row) else row:
        axes.set_xlabel(shorten(x_label, 34))
    curves.label_rows(row, "", points)


def _is_word(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, dict) and "name" in value)


def _on_the_axis(keys: Sequence[str], points: Sequence[PointResult]) -> str:
    """The first key of numbers, and otherwise the first that is no method."""

    def is_numeric(key: str) -> bool:
        return all(curves.is_number(point.settings[key]) for point in points)

    return min(keys, key=lambda key: (not is_numeric(key), key.startswith(METHODS)))


def _quantities(points: Sequence[PointResult]) -> list[str]:
    """Clients that train alone have no unseen risk, and compare on held-out records."""
    risks = ["val"] * any(point._way == "alone" for point in points) + ["unseen"]
    every = [*risks, *LEVELS]
    return [own for own in every if any(_of(point, own).value is not None for point in points)]


def _of(point: PointResult, quantity: str) -> Estimate:
    return (point.risk | point.gap)[quantity]


def named(analysis: Analysis, panels: Sequence[Mapping[str, Any]]) -> Iterator[Picture]:
    """All the points in one figure, where the study names each and no one sweep holds them all."""
    every = analysis.points
    is_list = len(panels) > 1 and all(len(panel["keys"]) == 1 for panel in panels)
    numeric = (curves.is_number(every[p["points"][0]].settings[p["keys"][0]]) for p in panels)
    if not (is_list and all(p._name for p in every) and any(p.runs for p in every)) or any(numeric):
        return
    points, quantities = every[:MOST_NAMED], _quantities(every)
    figure, (row,) = canvas(1, len(quantities), height=0.8 + 0.22 * len(points), sharey=True)
    for axes, quantity in zip(row, quantities, strict=True):
        value, low, high = arrays([_of(point, quantity) for point in points])
        _, color, marker = LOOKS[quantity]
        axes.hlines(range(len(points)), low, high, color=color)
        axes.plot(value, range(len(points)), marker, color=color)
        if quantity in LEVELS:
            axes.axvline(0, color="#777777", linewidth=0.7, zorder=1)
        axes.set(title=TITLES[quantity], xlabel=shorten(loss_name(points), 26))
    row[0].set_yticks(range(len(points)), [shorten(point._name, 24) for point in points])
    row[0].set_ylim(len(points) - 0.5, -0.5)
    caption = f"{curves.bars(points)}{first_of(points, every, 'points')}"
    yield Picture("points", f"Every point side by side. {caption}", figure)


def over_rounds(analysis: Analysis) -> Iterator[Picture]:
    """The learning curves, and then the gaps over the rounds."""
    every = [point for point in analysis.points if len(point.by_round) > 1]
    shown = every[: MOST_PARTS * len(SERIES)]
    parts = math.ceil(len(shown) / len(SERIES))
    for name, quantities in (("learning", RISKS), ("rounds", LEVELS)):
        for part in range(parts):
            size = math.ceil(len(shown) / parts)
            points, suffix = shown[part * size : (part + 1) * size], f"-{part + 1}" * bool(part)
            cut = first_of(points, every, "points")
            yield from _over_rounds(
                name + suffix, points, quantities, len(analysis.points) == 1, cut
            )


def _over_rounds(
    name: str, points: Sequence[PointResult], quantities: Sequence[str], is_only: bool, cut: str
) -> Iterator[Picture]:
    """A study's only point has one panel. Several points have a panel for each quantity."""
    bands = " Bands are 95% intervals."
    if any(point._in_blocks for point in points):
        bands = " They are the pool's own, by client size. Any bands show only the folds' luck."
    measured = [own for own in quantities if any(_of(p, own).value is not None for p in points)]
    if not measured:
        return
    what = "risks" if measured[0] in RISKS else "gaps"
    if is_only:
        figure, (row,) = canvas(1, 1, widest=4.5, height=2.3)
        labels = [LOOKS[own][0] for own in measured]
        handles = [_curve(row[0], points[0], own, _look(own)) for own in measured]
    else:
        figure, (row,) = canvas(1, len(measured), widest=3.4, sharey=True)
        labels = [point.label for point in points]
        for axes, own in zip(row, measured, strict=True):
            handles = [_curve(axes, p, own, look) for p, look in zip(points, SERIES, strict=False)]
            axes.set_title(TITLES[own])
    for axes in row:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        if what == "gaps":
            zero_line(axes)
    _label(row, "round", points)
    guessing = _trivial(row, points) if what == "risks" else []
    legend(figure, handles + guessing, labels + ["trivial predictor"] * len(guessing))
    yield Picture(name, f"The {what} over the rounds.{bands}{cut}", figure)


def _look(quantity: str) -> dict[str, Any]:
    _, color, marker = LOOKS[quantity]
    return {"color": color, "marker": marker, "linestyle": LINES.get(quantity, "-")}


def _curve(axes: Axes, point: PointResult, quantity: str, look: Mapping[str, Any]) -> Any:
    by_round = point.risk_by_round if quantity in RISKS else point.by_round
    value, low, high = arrays([own[quantity] for own in by_round.values()])
    axes.fill_between(list(by_round), low, high, color=look["color"], alpha=0.12, linewidth=0)
    every = max(len(by_round) // 10, 1)
    return axes.plot(list(by_round), value, markersize=3, markevery=every, **look)[0]


def _trivial(row: NDArray[Any], points: Sequence[PointResult]) -> list[Any]:
    """Draw the trivial predictor's risk, unless the model is so far ahead that it would squeeze
    the curves. Returns the line for the legend, or none."""
    low, high = row[0].get_ylim()
    top = max(2 * high - low, 2 * high) if points[0]._best == "lowest" else high
    levels: list[float] = []
    for level in (point.trivial for point in points if point.trivial is not None):
        is_new = all(abs(level - other) > 0.05 * abs(other) for other in levels)
        levels += [level] * bool(is_new and 2 * low - high <= level <= top)
    look = {"color": "#aaaaaa", "linewidth": 2.5, "alpha": 0.6, "zorder": 1}
    lines = [axes.axhline(level, **look) for axes in row for level in levels]
    for axes in row:
        axes.autoscale(axis="y")
    return lines[:1]
