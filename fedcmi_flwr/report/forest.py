"""Figures of a pool's sites: forest plots, and a calibration plot."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes

from fedcmi_flwr.analysis.intervals import Estimate
from fedcmi_flwr.ledger import Ledger, Role
from fedcmi_flwr.report.sites import estimates, measured
from fedcmi_flwr.report.style import (
    LOOKS,
    SERIES,
    PaperFigure,
    Picture,
    arrays,
    canvas,
    first_of,
    is_stacked,
    legend,
    shorten,
)
from fedcmi_flwr.results.reliability import reliability
from fedcmi_flwr.results.sites import Sites

MOST_SITES, MOST_CURVES = 20, 6
WAYS = {
    "left_out": ("left out", *LOOKS["unseen"][1:]),
    "federated": ("federated", *LOOKS["val"][1:]),
    "alone": ("alone", "#009e73", "s"),
    "pooled": ("pooled", "#cc79a7", "D"),
}
SMALL = " A site marked * is too small to rank."


def pictures(found: Sites, ledger: Ledger) -> Iterator[Picture]:
    if not (ways := measured(found)):
        return
    top, point = found.table.head(MOST_SITES), found.point
    rest = SMALL * bool(top.too_small.any()) + first_of(top, found.table, "sites")
    ways = [way for way in ways if way != "pooled" or point._way == "pooled"]
    more = {}
    if (wider := point.beyond_pool) and "left_out" in ways:
        risk, ends = wider.risk["unseen"], wider.new_client
        more = {
            "mean of new sites": risk,
            "one new site": Estimate(risk.value, None, ends.low, ends.high),
        }
    figure, axes = _forest(found, {way: way for way in ways}, more, "left_out")
    if top.trivial.notna().any():
        axes.plot(top.trivial, range(len(top)), "|k", markersize=10, label="trivial predictor")
    axes.set_xlabel(shorten(point._loss_name, 40))
    legend(figure, *axes.get_legend_handles_labels())
    caption = "The worst site first. A site's bars are 95% intervals over its records."
    yield Picture(f"sites-{point.point}", caption + rest, figure)

    if "alone" in found.twins:
        more = {"mean of new sites": found.mean_change["alone"]}
        figure, axes = _forest(found, {"federated_less_alone": "federated"}, more, "federated")
        axes.axvline(0, color="#777777", linewidth=0.7, zorder=1)
        axes.set_xlabel(f"{shorten(point._loss_name, 40)}, federated less alone")
        side = {"lowest": "Left", "highest": "Right"}.get(point._best)
        caption = f"{side} of the line, a site gains by federating. " * bool(side)
        caption += "Bars are 95% intervals, paired record by record."
        yield Picture(f"sites-federating-{point.point}", caption + rest, figure)

    facts = ledger.manifest.points[point.point].facts
    if facts.scores and facts.classes:
        yield _calibration(found, ledger, facts.classes)


def _forest(
    found: Sites, columns: dict[str, str], more: dict[str, Estimate], look: str
) -> tuple[PaperFigure, Axes]:
    """A row for each site with a bar for each of `columns`, then a row for each of `more`."""
    top = found.table.head(MOST_SITES)
    height = 0.6 + (0.09 + 0.08 * len(columns)) * (len(top) + len(more))
    figure, ((axes,),) = canvas(1, 1, widest=5.5, height=height)

    def bars(y: np.ndarray, own: list[Estimate], way: str, *, named: bool) -> None:
        (value, low, high), (label, color, marker) = arrays(own), WAYS[way]
        axes.hlines(y, low, high, color=color, linewidth=1.2)
        axes.plot(value, y, marker, color=color, label=label if named else None)

    for at, (name, way) in enumerate(columns.items()):
        y = np.arange(len(top)) + 0.24 * (at - (len(columns) - 1) / 2)
        bars(y, estimates(top, name), way, named=True)
    bars(len(top) + np.arange(len(more)), list(more.values()), look, named=False)
    sites = zip(top.site, top.too_small, top.records, strict=True)
    labels = [f"{_name(site)}{'*' * small} ({size:,})" for site, small, size in sites]
    axes.set_yticks(range(len(top) + len(more)), [*labels, *more])
    axes.axhline(len(top) - 0.5, color="#777777", linewidth=0.7)
    axes.set_ylim(len(top) + len(more) - 0.5, -0.5)
    axes.yaxis.grid(False)
    axes.xaxis.grid(True)
    return figure, axes


def _calibration(found: Sites, ledger: Ledger, classes: list[str]) -> Picture:
    point, table = found.point, found.table
    names = table.site[table.records >= 100].head(MOST_CURVES).tolist()
    position = {name: at for at, name in enumerate(point._pool or ())}
    roles = {point._way: Role.VAL}
    if found.ranked_by == "left_out":
        roles = {"left_out": Role.UNSEEN} | roles
    figure, (row,) = canvas(1, len(roles), widest=3.4, height=2.7, sharey=True)
    two = len(classes) == 2
    for axes, (way, role) in zip(row, roles.items(), strict=True):
        predicted, observed = reliability(ledger, point, role, [position[name] for name in names])
        axes.plot([0, 1], [0, 1], color="#777777", linewidth=0.7)
        lines = []
        for at, (x, y) in enumerate(zip(predicted, observed, strict=True)):
            look = SERIES[at] | {"linewidth": 0.9 if at else 1.6}
            lines += axes.plot(x[~np.isnan(x)], y[~np.isnan(x)], **look)
        what = f"class {_name(classes[1])}" if two else "the likeliest class"
        axes.set(title=WAYS[way][0].capitalize(), xlabel=f"predicted chance of\n{what}")
    for axes in row if is_stacked(row) else row[:1]:
        axes.set_ylabel("observed rate")
    legend(figure, lines, ["all sites", *map(_name, names)])
    caption = (
        "Calibration, in fifths of the predictions. Above the diagonal the model predicts too "
        "little. Beside all sites together, it shows the worst that have 100 records or more."
    )
    return Picture(f"sites-calibration-{point.point}", caption, figure)


def _name(text: str) -> str:
    return shorten(" ".join(text.split()), 22)
