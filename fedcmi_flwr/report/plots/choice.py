"""Which figures a report has, and in which section of the page."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fedcmi_flwr.ledger import Ledger
from fedcmi_flwr.report.plots import clients, sweeps
from fedcmi_flwr.report.plots.attack import roc
from fedcmi_flwr.report.plots.rounds import over_rounds
from fedcmi_flwr.report.plots.sites import site_plots, validation_plots
from fedcmi_flwr.report.plots.style import Plot, apply_fonts
from fedcmi_flwr.results.objects import Analysis, Sites

MOST_MISSING = 8  # characters that a remark on fonts names
Placed = tuple[str, Plot]  # with its section


def plots(
    analyses: Sequence[Analysis], pools: Sequence[Sites], images: clients.Images | None = None
) -> Iterator[Placed]:
    """Draw every figure, one at a time. Iterate inside `style.paper`.

    Args:
        analyses: The pooled analysis, and any by the paper's estimator.
        pools: The sites to show.
        images: Fetches raw records, if they are to be shown.
    """
    missing = ""
    for section, plot in _plots(analyses, pools, images):
        lacking = apply_fonts(plot.figure)
        missing += lacking
        caption = f"{plot.caption} {_no_font(lacking)}" if lacking else plot.caption
        yield section, replace(plot, caption=caption)
    if missing:
        extra = {"code": "missing-font"}
        logging.getLogger("fedcmi").warning("Warning: %s", _no_font(missing), extra=extra)


def _no_font(letters: str) -> str:
    some = " ".join(sorted(set(letters))[:MOST_MISSING])
    return (
        f"No installed font has {some}, so figures show boxes there. Install one that does, such "
        "as Noto Sans CJK for Chinese, Japanese and Korean, and run `fedcmi report`."
    )


def _plots(
    analyses: Sequence[Analysis], pools: Sequence[Sites], images: clients.Images | None
) -> Iterator[Placed]:
    analysis = analyses[0]
    ledger = Ledger(analysis.ledger) if analysis.ledger else None
    if analysis.validation and ledger:
        yield from (("validation", plot) for plot in validation_plots(analysis.validation, ledger))
    for plot in sweeps.differences(analysis):
        yield "comparisons" if analysis.baseline is None else "gaps", plot
    if any(point.runs for point in analysis.points):
        yield from _gap_plots(analyses, ledger.manifest.panels if ledger else [])
    sections = {"rounds": over_rounds(analysis), "clients": clients.loss_plots(analysis)}
    sections["roc"] = roc(analysis)
    if ledger:
        sections["labels"] = clients.label_plots(analysis, ledger.manifest, images)
        sections |= {
            f"sites-{sites.point.point}": site_plots(sites, None if analysis.validation else ledger)
            for sites in pools
        }
    if images:
        sections["audit"] = clients.most_exposed(analysis, images)
    for section, members in sections.items():
        for plot in members:
            yield section, plot


def _gap_plots(analyses: Sequence[Analysis], panels: Sequence[sweeps.Panel]) -> Iterator[Placed]:
    """Where one figure holds a sweep's points together, the sweep's own goes to "sweeps"."""
    analysis, section = analyses[0], "gaps"
    for plot in sweeps.side_by_side(analysis, panels):
        section = "sweeps"
        yield "gaps", plot
    is_together = section == "sweeps"
    for number, panel in enumerate(panels):
        is_alone = is_together and len(panel["points"]) == 1
        if is_alone or not any(analysis.points[position].runs for position in panel["points"]):
            continue
        if has_overlay := len(panel["keys"]) > 1:
            yield "gaps", sweeps.overlay(number, panel, analysis)
        for plot in sweeps.privacy(number, panel, analysis):
            yield "gaps", plot
        yield "sweeps" if has_overlay else section, sweeps.sweep(number, panel, analyses)
    swept = {position for panel in panels for position in panel["points"]}
    for point in analysis.points:
        if point.point not in swept and point.runs and not is_together:
            yield section, sweeps.one_point(analyses, point.point)
