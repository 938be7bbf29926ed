"""Figures of a pool's sites: forest plots, and a calibration plot."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from fedcmi_flwr.analysis.intervals import Estimate
from fedcmi_flwr.ledger import Ledger, Role
from fedcmi_flwr.report.plots import style
from fedcmi_flwr.report.plots.style import LOOKS, SERIES, PaperFigure, Plot, shorten
from fedcmi_flwr.report.tables import MOST_SITES, site_columns
from fedcmi_flwr.results.objects import Sites
from fedcmi_flwr.results.sites import reliability

MOST_CURVES, LEAST_FOR_CURVE = 6, 100
SITE_LOOKS = {
    "left_out": ("left out", *LOOKS["unseen"][1:]),
    "federated": ("federated", *LOOKS["val"][1:]),
    "federated_less_alone": ("federated", *LOOKS["val"][1:]),
    "alone": ("alone", "#009e73", "s"),
    "pooled": ("pooled", "#cc79a7", "D"),
}


def site_plots(sites: Sites, ledger: Ledger) -> Iterator[Plot]:
    """Draw each site's values, what federating changes there, and the calibration."""
    if not (columns := site_columns(sites)):
        return
    top, point = sites.table.head(MOST_SITES), sites.point
    footnote = style.first_of(top, sites.table, "sites")
    if top.too_small.any():
        footnote += " A site marked * is too small to rank."
    means = {}
    if point.these_sites and "left_out" in columns:
        means["mean of these sites"] = point.these_sites["risk"]["unseen"]
    if (beyond := point.beyond_pool) and beyond.risk["unseen"].low is not None:
        means["mean of new sites"] = beyond.risk["unseen"]
    figure, axes = _forest(sites, columns, means)
    if top.trivial.notna().any():
        axes.plot(top.trivial, range(len(top)), "|k", markersize=10, label="trivial predictor")
    axes.set_xlabel(shorten(point.loss_name, 40))
    style.legend(figure, *axes.get_legend_handles_labels())
    caption = "The worst site first. Bars are 95% intervals."
    yield Plot(f"sites-{point.point}", caption + footnote, figure)

    if "alone" in sites.baselines:
        means = {"mean of these sites": sites.change_here["alone"]}
        if sites.mean_change["alone"].low is not None:
            means["mean of new sites"] = sites.mean_change["alone"]
        figure, axes = _forest(sites, ["federated_less_alone"], means)
        axes.axvline(0, **style.GUIDE)
        axes.set_xlabel(f"{shorten(point.loss_name, 40)}, federated less alone")
        caption = "Bars are 95% intervals, paired record by record."
        if side := {"lowest": "Left", "highest": "Right"}.get(point.best):
            caption += f" {side} of the line, a site gains by federating."
        yield Plot(f"sites-federating-{point.point}", caption + footnote, figure)

    facts = ledger.manifest.points[point.point].facts
    if point.details.has_predictions and facts.classes:
        yield _calibration(sites, ledger, facts.classes, facts.pool or [])


def _forest(
    sites: Sites, columns: list[str], means: dict[str, Estimate]
) -> tuple[PaperFigure, Axes]:
    """Draw a row for each site with a bar for each column, and then a row for each mean."""
    top = sites.table.head(MOST_SITES)
    height = 0.6 + (0.09 + 0.08 * len(columns)) * (len(top) + len(means))
    figure, ((axes,),) = style.canvas(1, 1, widest=5.5, height=height)

    def bars(y: ArrayLike, estimates: list[Estimate], column: str, *, named: bool) -> None:
        (value, low, high), (label, color, marker) = style.as_arrays(estimates), SITE_LOOKS[column]
        axes.hlines(y, low, high, color=color, linewidth=1.2)
        axes.plot(value, y, marker, color=color, label=label if named else None)

    for index, column in enumerate(columns):
        y = np.arange(len(top)) + 0.24 * (index - (len(columns) - 1) / 2)
        bars(y, sites.estimates(column, MOST_SITES), column, named=True)
    bars(len(top) + np.arange(len(means)), list(means.values()), columns[0], named=False)
    labels = [
        f"{_one_line(site)}{'*' if is_small else ''} ({records:,})"
        for site, is_small, records in zip(top.site, top.too_small, top.records, strict=True)
    ]
    style.as_rows(axes, [*labels, *means])
    axes.axhline(len(top) - 0.5, **style.GUIDE)
    return figure, axes


def _calibration(sites: Sites, ledger: Ledger, classes: list[str], pool: Sequence[str]) -> Plot:
    point, table = sites.point, sites.table
    names = table.site[table.records >= LEAST_FOR_CURVE].head(MOST_CURVES).tolist()
    roles = {point.training: Role.VAL}
    if sites.ranked_by == "left_out":
        roles = {"left_out": Role.UNSEEN} | roles
    figure, (row,) = style.canvas(1, len(roles), widest=3.4, height=2.7, sharey=True)
    for axes, (column, role) in zip(row, roles.items(), strict=True):
        predicted, observed = reliability(ledger, point, role, list(map(pool.index, names)))
        axes.plot([0, 1], [0, 1], **style.GUIDE)
        lines = []
        for index, (x, y) in enumerate(zip(predicted, observed, strict=True)):
            look = SERIES[index] | {"linewidth": 0.9 if index else 1.6}
            lines += axes.plot(x[~np.isnan(x)], y[~np.isnan(x)], **look)
        axes.set_title(SITE_LOOKS[column][0].capitalize())
    what = f"class {_one_line(classes[1])}" if len(classes) == 2 else "the likeliest class"
    style.label_axes(row, f"predicted probability of\n{what}", "observed rate")
    style.legend(figure, lines, ["all sites", *map(_one_line, names)])
    caption = (
        "Calibration, in fifths of the predictions. Above the diagonal the model predicts too "
        f"little. Beside all sites together, it shows the worst of {LEAST_FOR_CURVE}+ records."
    )
    return Plot(f"sites-calibration-{point.point}", caption, figure)


def _one_line(name: str) -> str:
    return shorten(" ".join(name.split()), 22)
