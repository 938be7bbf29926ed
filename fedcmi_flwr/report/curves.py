"""Figures of gaps and bounds: against a sweep, against epsilon, and at one point."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from fedcmi_flwr.analysis.gaps import GAPS, RISKS
from fedcmi_flwr.analysis.intervals import Estimate
from fedcmi_flwr.analysis.pooled import LEVELS
from fedcmi_flwr.report.style import (
    LOOKS,
    Picture,
    arrays,
    canvas,
    draw,
    first_of,
    is_stacked,
    shorten,
    zero_line,
)
from fedcmi_flwr.report.tables import bounds_given
from fedcmi_flwr.report.words import loss_name
from fedcmi_flwr.results.objects import Analysis, PointResult

AXIS_NAMES = {"population.clients": "clients, K", "population.samples": "samples per client, n"}
MOST_ROWS = 8
SLANTED: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
CHANCE = " Dotted lines are what the paper's estimator gives for unrelated bits."


def sweep(number: int, panel: Mapping[str, Any], analyses: Sequence[Analysis]) -> Iterator[Picture]:
    """The paper's Figure 1 for one panel: a row for each setting of its further keys."""
    key, *further = panel["keys"]
    describe = analyses[0].points[0]._names.describe
    groups: dict[str, list[int]] = defaultdict(list)
    for at in panel["points"]:
        settings = analyses[0].points[at].settings
        groups[describe({k: settings[k] for k in further}) if further else ""].append(at)
    rows = dict(list(groups.items())[:MOST_ROWS])
    cut = first_of(rows, groups, "rows")
    points = [analyses[0].points[at] for at in panel["points"]]
    if not any(point.runs for point in points):
        return
    if any(point.privacy for point in points):
        results = analyses[0].points
        yield _privacy(number, {name: [results[at] for at in row] for name, row in groups.items()})
    bounded = analyses if bounds_given(points) else []
    with_risks = len(bounded) < 2
    figure, grid = canvas(len(rows), with_risks + 1 + len(bounded), sharey="col")
    for axes, (title, members) in zip(grid, rows.items(), strict=True):
        members, x, joined = x_axis(axes, key, members, analyses[0].points)
        row = [analyses[0].points[at] for at in members]
        if with_risks:
            _risks(axes[0], x, row, joined)
        _gaps(axes[int(with_risks)], x, row, joined)
        for each, analysis in zip(axes[with_risks + 1 :], bounded, strict=True):
            _bounds(each, x, [analysis.points[at] for at in members], joined)
        label_rows(axes, title, row)
    if len(bounded) > 1:  # side by side, the estimators need one scale
        ends = [*grid[0, -2].get_ylim(), *grid[0, -1].get_ylim()]
        for each in grid[0, -2:]:
            each.set_ylim(min(ends), max(ends))
    titles = (
        ["Risks"] * with_risks + ["Gaps"] + [f"Bounds, {a.estimator} estimator" for a in bounded]
    )
    _finish(grid, titles, axis_name(key, points[0]))
    caption = against(key, panel, points) + CHANCE * (len(bounded) > 1) + cut
    yield Picture(f"sweep-{number}", caption, figure)


def axis_name(key: str, point: PointResult) -> str:
    return point._names.key(key, AXIS_NAMES.get(key, key))


def against(key: str, panel: Mapping[str, Any], points: Sequence[PointResult]) -> str:
    """A caption: the key on the axis, what stays fixed, and what the bars are."""
    names, settings = points[0]._names, points[0].settings
    fixed = {k: v for k, v in settings.items() if k not in panel["keys"] and v is not None}
    where = f", at {names.describe(fixed)}" if fixed else ""
    return f"Against {names.key(key, key)}{where}. {bars(points)}"


def bars(points: Sequence[PointResult], name: str = "Bars") -> str:
    blocks = " For a design of blocks they are beyond the pool, each client counting once."
    return f"{name} are 95% intervals." + blocks * any(point._in_blocks for point in points)


def is_number(value: Any) -> bool:
    """Whether a setting has a place on an axis, which a seed of 128 bits has not."""
    return type(value) in (int, float) and abs(value) < 2**53


def x_axis(
    row: Sequence[Axes], key: str, members: list[int], points: Sequence[PointResult]
) -> tuple[list[int], NDArray[Any], bool]:
    """Set the ticks. Returns the points in order, their places, and whether lines may join them."""
    value = {at: points[at].settings[key] for at in members}
    numeric = all(map(is_number, value.values()))
    members = sorted(members, key=value.__getitem__) if numeric else members
    x = np.array([value[at] for at in members]) if numeric else np.arange(len(members))
    names = points[0]._names
    every = {names.value(key, point.settings.get(key)) for point in points}
    labels = [names.value(key, value[at]) for at in members]
    if not any(names.is_given(key, value[at]) for at in members):
        labels = _ticks(labels, every)
    labels = ["\n".join(shorten(line, 22) for line in own.split("\n")) for own in labels]
    longest = max(len(line) for own in labels for line in own.split("\n"))
    if tight := (longest + 1) * len(labels) > 32:  # slanted labels would take the panels' height
        figure = cast(Figure, row[0].figure)
        lines = len(row) if is_stacked(np.asarray(row)) else 1
        figure.set_figheight(figure.get_figheight() + 0.035 * longest * lines)
    for axes in row:
        if numeric and x[0] > 0 and x[-1] >= 8 * x[0]:
            axes.set_xscale("log")
        elif not numeric:
            axes.set_xlim(-0.5, len(x) - 0.5)
        axes.set_xticks(x, labels, **SLANTED if tight else {})
        axes.minorticks_off()
    return members, x, numeric


def _ticks(labels: list[str], others: Iterable[str] = ()) -> list[str]:
    """Short labels that still tell the values apart, also from the `others` of other panels.
    A name's options go under it, if needed.

    >>> _ticks(["sgd", "sam (rho = 0.1)"]), _ticks(["sam (rho = 0.1)", "sam (rho = 0.2)"])
    (['sgd', 'sam'], ['sam\\nrho = 0.1', 'sam\\nrho = 0.2'])
    """
    parts = [
        label.removesuffix(")").split(" (", 1) if " (" in label else [label] for label in labels
    ]
    names = Counter(label.partition(" (")[0] for label in {*labels, *others})
    lines = [
        [name, *", ".join(rest).split(", ")] if names[name] > 1 else [name] for name, *rest in parts
    ]
    return ["\n".join(filter(None, own)) for own in lines]


def label_rows(row: NDArray[Any], title: str, points: Sequence[PointResult]) -> None:
    for axes in row if is_stacked(row) else row[:1]:
        axes.set_ylabel(f"{shorten(title, 30)}\n{shorten(loss_name(points), 30)}".strip())


def _lines(axes: Axes, x: NDArray[Any], series: Mapping[str, list[Estimate]], joined: bool) -> None:
    for position, (name, estimates) in enumerate(series.items()):
        aside = 0 if joined else 0.14 * (position - (len(series) - 1) / 2)
        draw(axes, x + aside, estimates, name, **{} if joined else {"linestyle": "none"})
    zero_line(axes)


def _risks(axes: Axes, x: NDArray[Any], row: Sequence[PointResult], joined: bool) -> None:
    _lines(axes, x, {name: [point.risk[name] for point in row] for name in RISKS}, joined)
    if any(point.shared for point in row):
        unseen = [point.shared["risk"]["unseen"] if point.shared else Estimate() for point in row]
        look = {"label": "unseen, shared model", "mfc": "white", "linestyle": "none"}
        draw(axes, x + 0.28 * (not joined), unseen, "unseen", **look)


def _gaps(axes: Axes, x: NDArray[Any], row: Sequence[PointResult], joined: bool) -> None:
    _lines(axes, x, {name: [point.gap[name] for point in row] for name in LEVELS}, joined)


def _bounds(axes: Axes, x: NDArray[Any], row: Sequence[PointResult], joined: bool) -> None:
    names = bounds_given(row)[:2]
    series = {name: [point.gap_bound[name] for point in row] for name in names}
    _lines(axes, x, series | {"total": [point.gap["total"] for point in row]}, joined)
    for name in names:
        chance = np.array([point.bias.get(name, {}).get("by_chance", np.nan) for point in row])
        if not np.isnan(chance).all():
            axes.plot(x, chance, ":_" if joined else "_", color=LOOKS[name][1])


def _finish(grid: NDArray[Any], titles: Sequence[str], x_label: str) -> None:
    for column, title in zip(grid.T, titles, strict=True):
        for axes in column if is_stacked(grid) else column[:1]:
            axes.set_title(title)
        low, high = column[0].get_ylim()
        lines = max(len(column[0].legend(loc="upper right", borderaxespad=0).get_texts()), 3)
        column[0].set_ylim(low, high + (0.2 * lines - 0.25) * (high - low))  # room for the legend
        column[-1].set_xlabel(shorten(x_label, 34))


def _privacy(number: int, groups: Mapping[str, list[PointResult]]) -> Picture:
    """Points without privacy have no epsilon, and stay in the sweep's own figure."""
    rows = {title: row for title, row in groups.items() if any(point.privacy for point in row)}
    rows = dict(list(rows.items())[:MOST_ROWS])
    figure, grid = canvas(len(rows), 3, sharey="col")
    for axes, (title, members) in zip(grid, rows.items(), strict=True):
        pairs = sorted(
            ((p.privacy, p) for p in members if p.privacy), key=lambda pair: pair[0].epsilon
        )
        row, x = [point for _, point in pairs], np.array([limits.epsilon for limits, _ in pairs])
        _risks(axes[0], x, row, True)
        _gaps(axes[1], x, row, True)
        for name in LEVELS:
            label, color, marker = LOOKS[name]
            limit = [getattr(limits, name) for limits, _ in pairs]
            look = {"color": color, "marker": marker, "mfc": "white"}
            axes[2].plot(x, limit, ":", label=f"{label.removesuffix(' gap')} limit", **look)
            draw(axes[2], x, [point.gap[name] for point in row], name, label=None)
        for each in axes:
            each.set_xscale("log" if x[0] > 0 else "linear")
            each.set_xticks(x, [f"{epsilon:.3g}" for epsilon in x])
            each.minorticks_off()
        label_rows(axes, title, row)
    _finish(grid, ["Risks", "Gaps", "Gaps and their limits"], "epsilon")
    shown = [point for row in rows.values() for point in row]
    caption = f"Against epsilon. The limits are known before training. {bars(shown)}"
    return Picture(f"privacy-{number}", caption + first_of(rows, groups, "rows"), figure)


def overview(analyses: Sequence[Analysis], at: int) -> Picture:
    """One point's gaps and bounds, for a study without a sweep."""
    point = analyses[0].points[at]
    rows: list[tuple[str, str, Estimate, float | None]]
    rows = [(LOOKS[name][0], name, point.gap[name], None) for name in GAPS]
    for analysis in analyses:
        result = analysis.points[at]
        for name in bounds_given([result])[:2]:
            label = LOOKS[name][0] + f", {analysis.estimator}" * (len(analyses) > 1)
            rows.append(
                (label, name, result.gap_bound[name], result.bias.get(name, {}).get("by_chance"))
            )
    if point.shared:
        gaps = point.shared["gap"]
        rows += [(f"{LOOKS[name][0]}, shared model", name, gaps[name], None) for name in LEVELS]
    figure, ((axes,),) = canvas(1, 1, widest=5, height=0.5 + 0.24 * len(rows))
    for y, (_, name, estimate, chance) in enumerate(rows):
        value, low, high = arrays([estimate])
        error = [value - low, high - value]
        axes.barh(y, value, 0.6, xerr=error, color=LOOKS[name][1], alpha=0.75, capsize=3)
        if chance is not None:
            axes.barh(y, chance, 0.6, fill=False, hatch="///", edgecolor="white", linewidth=0)
    axes.set_yticks(range(len(rows)), [label for label, *_ in rows])
    axes.set_xlabel(shorten(loss_name([point]), 40))
    axes.invert_yaxis()
    axes.yaxis.grid(False)
    axes.xaxis.grid(True)
    hatching = " Hatching is what the paper's estimator gives for unrelated bits."
    caption = f"{point.label}. {bars([point], 'Whiskers')}"
    caption += hatching * (len(analyses) > 1)
    return Picture(f"point-{at}", caption, figure)
