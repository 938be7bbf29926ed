"""Figures of a pool's sites: forest plots, and a calibration plot."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from fedcmi_flwr.analysis.calibration import curve
from fedcmi_flwr.analysis.intervals import Estimate
from fedcmi_flwr.ledger import Ledger
from fedcmi_flwr.report.plots import style
from fedcmi_flwr.report.plots.style import LOOKS, SERIES, PaperFigure, Plot, shorten
from fedcmi_flwr.report.tables import MOST_SITES, site_columns
from fedcmi_flwr.results.comparisons import selection_of
from fedcmi_flwr.results.objects import Sites, Validation
from fedcmi_flwr.results.site_sums import calibration_bins

MOST_IN_A_FOREST, MOST_CURVES, LEAST_FOR_CURVE = 40, 3, 100
SITE_LOOKS = {
    "left_out": ("left out", *LOOKS["unseen"][1:]),
    "federated": ("federated", *LOOKS["val"][1:]),
    "federated_less_alone": ("federated", *LOOKS["val"][1:]),
    "alone": ("alone", "#009e73", "s"),
    "pooled": ("pooled", "#cc79a7", "D"),
}


def site_plots(sites: Sites, ledger: Ledger | None) -> Iterator[Plot]:
    """Draw each site's values, what federating changes there, and with a ledger calibration."""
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

    if ledger:
        yield from _calibration(sites, ledger)


def validation_plots(validation: Validation, ledger: Ledger) -> Iterator[Plot]:
    """Draw a forest plot of the left-out sites for each measure, and then the calibration."""
    for name, sites in validation.tables.items():
        point, ranked = sites.point, sites.table[sites.table["rank"].notna()]
        if not len(top := ranked.head(MOST_IN_A_FOREST)):
            continue
        top = top.sort_values("left_out", ascending=False)
        names = [f"{_one_line(row.site)} ({row.records:,})" for row in top.itertuples()]
        values = top[["left_out", "left_out_low", "left_out_high"]].to_numpy().T
        means = {"these sites, by size": point.reported["unseen"]}
        if pooled := point.random_effects:
            means["pooled mean"] = pooled.mean
            means["a new site"] = Estimate(None, None, pooled.new_site.low, pooled.new_site.high)
        figure, ((axes,),) = style.canvas(
            1, 1, widest=5, height=0.6 + 0.15 * (len(top) + len(means))
        )
        value, low, high = np.hstack([values, style.as_arrays([*means.values()])])
        y, colors = (
            np.arange(len(value)),
            [LOOKS["unseen"][1]] * len(top) + ["#222222"] * len(means),
        )
        axes.hlines(y, low, high, color=colors, linewidth=1.2)
        axes.scatter(value, y, 14, colors, marker="s", zorder=3)
        style.as_rows(axes, [*names, *means])
        axes.axhline(len(top) - 0.5, **style.GUIDE)
        if point.target is not None:
            axes.axvline(point.target, **style.GUIDE)
        axes.set_xlabel(point.loss_name)
        caption = f"The {point.loss_name} at each site, with its records and a 95% interval."
        if len(top) < len(sites.table):
            caption += f" Of {len(sites.table):,} sites, {len(ranked):,} are large enough to rank."
        if len(top) < len(ranked):
            caption += f" These are the {len(top)} worst."
        yield Plot(f"validation-{name}", caption, figure)
    if "observed_over_expected" in validation.tables:
        yield from _calibration(validation.tables["observed_over_expected"], ledger)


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


def _calibration(sites: Sites, ledger: Ledger) -> Iterator[Plot]:
    """Draw observed against predicted rates, for all the sites together and for the worst."""
    point, facts = sites.point, ledger.manifest.points[sites.point.point].facts
    if not (point.details.has_predictions and facts.classes and facts.pool):
        return
    is_left_out = sites.ranked_by == "left_out"
    if (bins := calibration_bins(selection_of(replace(point, loss="auc"), ledger))) is None:
        return
    bins, table = bins[:, int(is_left_out)], sites.table
    worst = table.site[(table.records >= LEAST_FOR_CURVE) & ~table.too_small].head(MOST_CURVES)
    curves = {"All sites": [curve(bins.sum(axis=0), 10)]}
    if len(worst):
        curves["The worst sites"] = [curve(bins[facts.pool.index(site)], 5) for site in worst]
    figure, (row,) = style.canvas(1, len(curves), widest=3.2, height=3)
    for axes, (title, panel) in zip(row, curves.items(), strict=True):
        top = 1.05 * max(np.max(each, initial=0.01) for each in panel)
        axes.plot([0, top], [0, top], **style.GUIDE)
        looks = SERIES[1:] if axes is not row[0] else SERIES
        lines = [
            axes.errorbar(x, y, np.abs([y - low, high - y]), capsize=1.5, elinewidth=0.7, **look)
            for (x, y, low, high), look in zip(panel, looks, strict=False)
        ]
        axes.set(title=title, xlim=(0, min(top, 1)), ylim=(0, min(top, 1)))
    what = "the likeliest class"
    if len(facts.classes) == 2:
        what = f"{_one_line(facts.label or 'class')} = {_one_line(facts.classes[1])}"
    style.label_axes(row, f"predicted probability of {what}", "observed rate")
    if len(worst):
        style.legend(figure, lines, list(map(_one_line, worst)))
    caption = (
        f"Calibration {'when left out' if is_left_out else 'on held-out records'}, in groups of "
        "similar predictions, with 95% intervals. Above the diagonal the model predicts too little."
    )
    yield Plot(f"sites-calibration-{point.point}", caption, figure)


def _one_line(name: str) -> str:
    return shorten(" ".join(name.split()), 22)
