"""Figures of risks, gaps and bounds: against a swept key, against epsilon, and at one point."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from fedcmi_flwr.analysis.gaps import GAPS, LEVELS, RISKS
from fedcmi_flwr.analysis.intervals import Estimate
from fedcmi_flwr.report.formatting import loss_name, scope_of
from fedcmi_flwr.report.plots import style
from fedcmi_flwr.report.plots.style import LOOKS, SERIES, TITLES, Plot, first_of, shorten
from fedcmi_flwr.report.tables import bounds_given
from fedcmi_flwr.results.objects import Analysis, PointResult

Panel = Mapping[str, Any]  # a sweep's "keys", and the positions of its "points"
Points = Sequence[PointResult]
AXIS_NAMES = {"population.clients": "clients, K", "population.samples": "samples per client, n"}
METHODS = ("strategy", "method", "optimizer", "model")
MOST_ROWS, MOST_NAMED = 8, 24
SLANTED: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
BY_CHANCE = "what the paper's estimator gives for unrelated bits."


def sweep(number: int, panel: Panel, analyses: Sequence[Analysis]) -> Plot:
    """Draw the paper's Figure 1 for one sweep, with a row for each setting of its further keys."""
    analysis, key = analyses[0], panel["keys"][0]
    points, groups = _members(panel, analysis), _rows_of(panel, analysis)
    rows = dict(list(groups.items())[:MOST_ROWS])
    estimators = analyses if bounds_given(points) else []
    titles = ["Gaps", *(f"Bounds, {each.estimator} estimator" for each in estimators)]
    if len(estimators) < 2:
        titles.insert(0, "Risks")
    figure, grid = style.canvas(len(rows), len(titles), sharey="col")
    for axes, (title, members) in zip(grid, rows.items(), strict=True):
        row, x, joined = _x_axis(axes, key, members, analysis)
        if "Risks" in titles:
            _draw_risks(axes[0], x, row, joined)
        gap_axes, *bound_axes = axes[titles.index("Gaps") :]
        _draw_series(gap_axes, x, _reported(row, LEVELS), joined)
        for panel_axes, each in zip(bound_axes, estimators, strict=True):
            _draw_bounds(panel_axes, x, [each.points[point.point] for point in row], joined)
        style.label_axes(axes, "", _y_label(row, title))
    caption = _against(key, panel, analysis)
    if len(estimators) > 1:  # side by side, they need one scale
        ends = [*grid[0, -2].get_ylim(), *grid[0, -1].get_ylim()]
        for axes in grid[0, -2:]:
            axes.set_ylim(min(ends), max(ends))
        caption += f" Dotted lines are {BY_CHANCE}"
    _finish(grid, titles, _axis_name(key, analysis))
    return Plot(f"sweep-{number}", caption + first_of(rows, groups, "rows"), figure)


def privacy(number: int, panel: Panel, analysis: Analysis) -> Iterator[Plot]:
    """Draw a sweep's private points against their epsilon."""
    groups = {
        title: [(point.privacy, point) for point in row if point.privacy]
        for title, row in _rows_of(panel, analysis).items()
    }
    rows = [(title, pairs) for title, pairs in groups.items() if pairs][:MOST_ROWS]
    if not rows:
        return
    figure, grid = style.canvas(len(rows), 3, sharey="col")
    for axes, (title, pairs) in zip(grid, rows, strict=True):
        pairs.sort(key=lambda pair: pair[0].epsilon)
        row, x = [point for _, point in pairs], np.array([limits.epsilon for limits, _ in pairs])
        gaps = _reported(row, LEVELS)
        _draw_risks(axes[0], x, row, joined=True)
        _draw_series(axes[1], x, gaps, joined=True)
        for name in LEVELS:
            label, color, marker = LOOKS[name]
            limit = [getattr(limits, name) for limits, _ in pairs]
            look = {"color": color, "marker": marker, "mfc": "white"}
            axes[2].plot(x, limit, ":", label=f"{label.removesuffix(' gap')} limit", **look)
            style.draw(axes[2], x, gaps[name], name, label=None)
        for each in axes:
            each.set_xscale("log" if x[0] > 0 else "linear")
            each.set_xticks(x, [f"{epsilon:.3g}" for epsilon in x])
            each.minorticks_off()
        style.label_axes(axes, "", _y_label(row, title))
    _finish(grid, ["Risks", "Gaps", "Gaps and their limits"], "epsilon")
    caption = f"Against epsilon. The limits are known before training. {_bars(row)}"
    yield Plot(f"privacy-{number}", caption + first_of(rows, groups, "rows"), figure)


def overlay(number: int, panel: Panel, analysis: Analysis) -> Plot:
    """Draw a sweep of several keys: one on the axis, and a line for each setting of the others."""
    points, names = _members(panel, analysis), analysis.names
    # The first key of numbers goes on the axis, and otherwise the first that is no method.
    key = min(
        panel["keys"], key=lambda key: (not _is_numeric(key, points), key.startswith(METHODS))
    )
    others = [other for other in panel["keys"] if other != key]
    series: dict[str, list[PointResult]] = defaultdict(list)
    for point in points:
        settings = {other: point.settings[other] for other in others}
        if len(others) == 1 and others[0].startswith(METHODS) and _is_name(settings[others[0]]):
            series[names.value(*settings.popitem())].append(point)
        else:
            series[names.describe(settings)].append(point)
    shown, quantities = list(series)[: len(SERIES)], _quantities(points)
    figure, (row,) = style.canvas(1, len(quantities))
    distinct = {repr(point.settings[key]): point for point in points}
    ordered, x, joined = _x_axis(row, key, list(distinct.values()), analysis)
    place = {repr(point.settings[key]): tick for point, tick in zip(ordered, x, strict=True)}
    for axes, quantity in zip(row, quantities, strict=True):
        handles = []
        for index, (label, look) in enumerate(zip(shown, SERIES, strict=False)):
            line = sorted(series[label], key=lambda point: place[repr(point.settings[key])])
            places = np.array([place[repr(point.settings[key])] for point in line], float)
            # Side by side, or one series' bars would hide another's.
            aside = (index - (len(shown) - 1) / 2) * (0.014 if joined else 0.6 / len(shown))
            if axes.get_xscale() == "log":
                places *= (x[-1] / x[0]) ** aside
            else:
                places += aside * (x[-1] - x[0] if joined else 1)
            estimates = [point.reported[quantity] for point in line]
            options = look if joined else look | {"linestyle": "none"}
            handles.append(style.with_bars(axes, places, estimates, **options))
        axes.set_title(TITLES[quantity])
        if quantity in LEVELS:
            style.zero_line(axes)
    style.label_axes(row, _axis_name(key, analysis), _y_label(points))
    style.legend(figure, handles, shown)
    caption = _against(key, panel, analysis) + first_of(shown, series, "series")
    return Plot(f"overlay-{number}", caption, figure)


def side_by_side(analysis: Analysis, panels: Sequence[Panel]) -> Iterator[Plot]:
    """Draw all the points in one figure, if they are methods and no one sweep holds them all."""
    every = analysis.points
    if len(every) < 2 or any(len(panel["points"]) == len(every) for panel in panels):
        return
    for panel in (panel for panel in panels if len(panel["points"]) > 1):
        if len(panel["keys"]) > 1 or _is_numeric(panel["keys"][0], _members(panel, analysis)):
            return
    points = every[:MOST_NAMED]
    figure = _forest([p.label for p in points], _reported(points, _quantities(every)), points)
    caption = f"Every point side by side. {_bars(points)}{first_of(points, every, 'points')}"
    yield Plot("points", caption, figure)


def differences(analysis: Analysis) -> Iterator[Plot]:
    """Draw each point less its baseline. Pairing can show what overlapping bars hide."""
    every, points = analysis.comparisons, analysis.points
    shown = every[:MOST_NAMED]
    columns = {name: [each.reported[name] for each in shown] for name in _quantities(points)}
    if all(change.value is None for changes in columns.values() for change in changes):
        return
    labels = [points[each.point].label for each in shown]
    baselines = [points[each.baseline].label for each in shown]
    less = baselines[0] if len(set(baselines)) == 1 else "the baseline"
    if len(set(baselines)) > 1:
        labels = [f"{new}\nless {old}" for new, old in zip(labels, baselines, strict=True)]
    figure = _forest(labels, columns, points, less)
    paired = ", on the same draws" if all(each.paired for each in shown) else ""
    caption = (
        f"Each point less {less}{paired}. {_bars(points)} They do not allow for the number of "
        f"comparisons. A filled mark's excludes zero.{first_of(shown, every, 'comparisons')}"
    )
    yield Plot("differences", caption, figure)


def _forest(
    labels: Sequence[str], columns: Mapping[str, list[Estimate]], points: Points, less: str = ""
) -> style.PaperFigure:
    """Draw a row for each label and a panel for each quantity, or for its change from `less`."""
    labels = [style.wrap(label, 28) for label in labels]
    lines = max(label.count("\n") for label in labels) + 1
    height = 0.85 + (0.12 + 0.11 * lines) * len(labels)
    figure, (row,) = style.canvas(1, len(columns), height=height, sharey=True)
    for axes, (quantity, estimates) in zip(row, columns.items(), strict=True):
        _, color, marker = LOOKS[quantity]
        for y, estimate in enumerate(estimates):
            value, low, high = style.as_arrays([estimate])
            face = "white" if less and not estimate.excludes_zero else color
            axes.hlines([y], low, high, color=color)
            axes.plot(value, [y], marker, color=color, mfc=face, markersize=4.5)
        if less or quantity in LEVELS:
            axes.axvline(0, **style.GUIDE)
        axes.set_title(TITLES[quantity])
        axes.locator_params(axis="x", nbins=3)
        style.as_rows(axes, labels)
    name = shorten(loss_name(points), 26)
    figure.supxlabel(
        f"{name}, less that of {shorten(less, int(16 * style.text_width()) - 30)}"
        if less
        else name,
        fontsize=8,
    )
    return figure


def one_point(analyses: Sequence[Analysis], position: int) -> Plot:
    """Draw the gaps and bounds of a point that is in no sweep."""
    point = analyses[0].points[position]
    rows: list[tuple[str, str, Estimate, float | None]]  # label, look, estimate, value by chance
    rows = [(LOOKS[name][0], name, point.reported[name], None) for name in GAPS]
    for analysis in analyses:
        result = analysis.points[position]
        suffix = f", {analysis.estimator}" if len(analyses) > 1 else ""
        for name in bounds_given([result])[:2]:
            by_chance = result.bias.get(name, {}).get("by_chance")
            rows.append((LOOKS[name][0] + suffix, name, result.gap_bound[name], by_chance))
    if point.shared:
        gaps = point.shared["gap"]
        rows += [(f"{LOOKS[name][0]}, shared model", name, gaps[name], None) for name in LEVELS]
    figure, ((axes,),) = style.canvas(1, 1, widest=5, height=0.5 + 0.24 * len(rows))
    for y, (_, name, estimate, by_chance) in enumerate(rows):
        value, low, high = style.as_arrays([estimate])
        sides = [value - low, high - value]
        axes.barh(y, value, 0.6, xerr=sides, color=LOOKS[name][1], alpha=0.75, capsize=3)
        if by_chance is not None:
            axes.barh(y, by_chance, 0.6, fill=False, hatch="///", edgecolor="white", linewidth=0)
    style.as_rows(axes, [label for label, *_ in rows])
    axes.set_xlabel(shorten(point.loss_name, 40))
    caption = f"{point.label}. {_bars([point], 'Whiskers')}"
    if len(analyses) > 1:
        caption += f" Hatching is {BY_CHANCE}"
    return Plot(f"point-{position}", caption, figure)


def _members(panel: Panel, analysis: Analysis) -> list[PointResult]:
    return [analysis.points[position] for position in panel["points"]]


def _rows_of(panel: Panel, analysis: Analysis) -> dict[str, list[PointResult]]:
    """Group a sweep's points by all its keys but the first, under a title for each group."""
    rows = defaultdict(list)
    for point in _members(panel, analysis):
        further = {key: point.settings[key] for key in panel["keys"][1:]}
        rows[analysis.names.describe(further) if further else ""].append(point)
    return rows


def _quantities(points: Points) -> list[str]:
    """Return what to compare. Clients that train alone have no unseen risk, so `val` joins in."""
    names = ["unseen", *LEVELS]
    if any(point.training == "alone" for point in points):
        names.insert(0, "val")
    return [name for name in names if any(p.reported[name].value is not None for p in points)]


def _reported(row: Points, names: Iterable[str]) -> dict[str, list[Estimate]]:
    return {name: [point.reported[name] for point in row] for name in names}


def _is_numeric(key: str, points: Points) -> bool:
    """Whether all the key's values have a place on an axis, which a seed of 128 bits has not."""
    values = (point.settings[key] for point in points)
    return all(type(value) in (int, float) and abs(value) < 2**53 for value in values)


def _is_name(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, dict) and "name" in value)


def _axis_name(key: str, analysis: Analysis) -> str:
    return shorten(analysis.names.key(key, AXIS_NAMES.get(key, key)), 34)


def _y_label(points: Points, title: str = "") -> str:
    return f"{shorten(title, 30)}\n{shorten(loss_name(points), 30)}".strip()


def _against(key: str, panel: Panel, analysis: Analysis) -> str:
    """Return a caption: the key on the axis, what stays fixed, and what the bars are."""
    names, points = analysis.names, _members(panel, analysis)
    settings = points[0].settings.items()
    fixed = {name: value for name, value in settings if name not in panel["keys"]}
    is_fixed = any(value is not None for value in fixed.values())
    where = f", at {names.describe(fixed)}" if is_fixed else ""
    return f"Against {names.key(key, key)}{where}. {_bars(points)}"


def _bars(points: Points, marks: str = "Bars") -> str:
    return f"{marks} are 95% intervals {scope_of(points)}".strip() + "."


def _x_axis(
    row: Sequence[Axes], key: str, points: Points, analysis: Analysis
) -> tuple[Points, NDArray[Any], bool]:
    """Set the ticks. Return the points in order, their places, and whether lines may join them."""
    if numeric := _is_numeric(key, points) and key != "seed":
        points = sorted(points, key=lambda point: point.settings[key])
    values, names = [point.settings[key] for point in points], analysis.names
    x = np.array(values) if numeric else np.arange(len(points))
    labels = [names.value(key, value) for value in values]
    if not any(names.is_given(key, value) for value in values):
        every = {names.value(key, point.settings.get(key)) for point in analysis.points}
        labels = _short_ticks(labels, every)
    labels = ["\n".join(shorten(line, 22) for line in label.split("\n")) for label in labels]
    longest = max(len(line) for label in labels for line in label.split("\n"))
    if tight := (longest + 1) * len(labels) > 32:  # slanted labels would take the panels' height
        figure = cast(Figure, row[0].figure)
        lines = len(row) if style.is_stacked(np.asarray(row)) else 1
        figure.set_figheight(figure.get_figheight() + 0.035 * longest * lines)
    for axes in row:
        if numeric and x[0] > 0 and x[-1] >= 8 * x[0]:
            axes.set_xscale("log")
        elif not numeric:
            axes.set_xlim(-0.5, len(x) - 0.5)
        axes.set_xticks(x, labels, **SLANTED if tight else {})
        axes.minorticks_off()
    return points, x, numeric


def _short_ticks(labels: list[str], others: Iterable[str] = ()) -> list[str]:
    """Drop each name's options, unless they tell it from another label. Then they go under it.

    >>> _short_ticks(["sgd", "sam (rho = 0.1)"]), _short_ticks(["sam (rho = 1)", "sam (rho = 2)"])
    (['sgd', 'sam'], ['sam\\nrho = 1', 'sam\\nrho = 2'])
    """
    counts = Counter(label.partition(" (")[0] for label in {*labels, *others})
    ticks = []
    for label in labels:
        name, _, options = label.partition(" (")
        if counts[name] > 1 and options:
            name = "\n".join([name, *options.removesuffix(")").split(", ")])
        ticks.append(name)
    return ticks


def _draw_series(
    axes: Axes, x: NDArray[Any], series: Mapping[str, list[Estimate]], joined: bool
) -> None:
    for position, (name, estimates) in enumerate(series.items()):
        if joined:
            style.draw(axes, x, estimates, name)
        else:
            aside = 0.14 * (position - (len(series) - 1) / 2)
            style.draw(axes, x + aside, estimates, name, linestyle="none")
    style.zero_line(axes)


def _draw_risks(axes: Axes, x: NDArray[Any], row: Points, joined: bool) -> None:
    _draw_series(axes, x, _reported(row, RISKS), joined)
    if any(point.shared for point in row):
        unseen = [point.shared["risk"]["unseen"] if point.shared else Estimate() for point in row]
        look = {"label": "unseen, shared model", "mfc": "white", "linestyle": "none"}
        style.draw(axes, x if joined else x + 0.28, unseen, "unseen", **look)


def _draw_bounds(axes: Axes, x: NDArray[Any], row: Points, joined: bool) -> None:
    names = bounds_given(row)[:2]
    series = {name: [point.gap_bound[name] for point in row] for name in names}
    _draw_series(axes, x, series | _reported(row, ["total"]), joined)
    for name in names:
        by_chance = np.array([point.bias.get(name, {}).get("by_chance", np.nan) for point in row])
        if not np.isnan(by_chance).all():
            axes.plot(x, by_chance, ":_" if joined else "_", color=LOOKS[name][1])


def _finish(grid: NDArray[Any], titles: Sequence[str], x_label: str) -> None:
    """Give each column of panels its label, and above it its legend and title."""
    handles = [column[0].get_legend_handles_labels() for column in grid.T]
    lines = max(len(labels) for _, labels in handles)
    for column, title in zip(grid.T, titles, strict=True):
        for axes in column[1:] if style.is_stacked(grid) else ():
            axes.set_title(title)
        column[0].set_title(title, pad=8 + 9.2 * lines)
        column[0].legend(loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0.2, borderpad=0)
        column[-1].set_xlabel(x_label)
    figure, count = grid.flat[0].figure, grid.shape[1] if style.is_stacked(grid) else 1
    figure.set_figheight(figure.get_figheight() + 0.13 * lines * count)
