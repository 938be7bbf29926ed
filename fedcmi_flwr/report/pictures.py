"""Which figures a ledger's report has."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

from matplotlib.figure import Figure

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.ledger import Facts, Ledger, Manifest
from fedcmi_flwr.report import Images, curves, forest, overlays, portraits, words
from fedcmi_flwr.report.style import WIDTH, Picture, paper, with_fonts
from fedcmi_flwr.results import Analysis, PointResult, analyze
from fedcmi_flwr.results.sites import Sites, sites

MOST_PREVIEWS, MOST_POOLS, MOST_MISSING = 5, 2, 8
WIDTHS = 2.5, 20  # inches
SECTIONS = ("gaps", "sweeps", "rounds", "clients", "labels", "audit")


def figures_of(analysis: Analysis, width: float | None) -> dict[str, Figure]:
    width = WIDTH if width is None else width
    if not WIDTHS[0] <= width <= WIDTHS[1]:
        raise InputError(f"width is in inches, from {WIDTHS[0]} to {WIDTHS[1]}, not {width}")
    with paper(width):
        if not analysis.ledger:  # of arrays, which have one point and one round
            return {"point-0": curves.overview([analysis], 0).figure}
        ledger, pools = Ledger(analysis.ledger), list(itertools.islice(sites(analysis), MOST_POOLS))
        found = pictures(ledger, with_estimators(analysis, ledger), pools, None)
        return {picture.name: picture.figure for _, picture in found}


def with_estimators(analysis: Analysis, ledger: Ledger) -> list[Analysis]:
    """A pooled analysis, and beside it the paper's where the design allows that."""
    repeats = any(entry.facts.design.repeats for entry in ledger.manifest.points)
    if not repeats or analysis.estimator == "paper":
        return [analysis]
    # Points that sweep the data may differ in their default loss, and then none was chosen.
    losses, rounds = ({getattr(p, own) for p in analysis.points} for own in ("loss", "round"))
    loss, round_ = (own.pop() if len(own) == 1 else None for own in (losses, rounds))
    return [analysis, analyze(ledger.path, estimator="paper", loss=loss, round=round_)]


def pictures(
    ledger: Ledger, analyses: Sequence[Analysis], pools: Sequence[Sites], images: Images | None
) -> Iterator[tuple[str, Picture]]:
    """Each figure with its section of the page. Iterate inside `style.paper`."""
    missing = ""
    for section, picture in _pictures(ledger, analyses, pools, images):
        lacking = with_fonts(picture.figure)
        missing += lacking
        caption = f"{picture.caption} {_no_font(lacking)}" if lacking else picture.caption
        yield section, replace(picture, caption=caption)
    if missing:
        logging.getLogger("fedcmi").warning("Warning: %s", _no_font(missing))


def _no_font(letters: str) -> str:
    own = sorted(set(letters))
    some = " ".join(own[:MOST_MISSING]) + " and more" * (len(own) > MOST_MISSING)
    return (
        f"No installed font has {some}, so figures show boxes there. Install one that does, such "
        "as Noto Sans CJK for Chinese, Japanese and Korean, and run `fedcmi report`."
    )


def _pictures(
    ledger: Ledger, analyses: Sequence[Analysis], pools: Sequence[Sites], images: Images | None
) -> Iterator[tuple[str, Picture]]:
    analysis, manifest = analyses[0], ledger.manifest
    for own in pools:
        yield from ((f"sites-{own.point.point}", found) for found in forest.pictures(own, ledger))
    yield from _of_gaps(manifest, list(map(words.beyond_blocks, analyses)))
    sections = {
        "rounds": overlays.over_rounds(analysis),
        "clients": (*portraits.spread(analysis), *portraits.both_ways(analysis)),
        "labels": _previews(manifest, analysis, images),
        "audit": (
            portraits.most_exposed(point, point.audit, images)
            for point in analysis.points
            if point.audit and images
        ),
    }
    yield from ((section, found) for section, own in sections.items() for found in own)


def _of_gaps(manifest: Manifest, analyses: Sequence[Analysis]) -> Iterator[tuple[str, Picture]]:
    """Where one figure holds a sweep's points together, the sweep's own goes to "sweeps"."""
    named = list(overlays.named(analyses[0], manifest.panels))
    yield from (("gaps", picture) for picture in named)
    for number, panel in enumerate(manifest.panels):
        overlaid = list(overlays.overlay(number, panel, analyses[0]))
        yield from (("gaps", picture) for picture in overlaid)
        for picture in curves.sweep(number, panel, analyses):
            is_detail = (named or overlaid) and picture.name.startswith("sweep")
            yield "sweeps" if is_detail else "gaps", picture
    swept = {at for panel in manifest.panels for at in panel["points"]}
    for point in analyses[0].points:
        if point.point not in swept and point.runs:
            yield "sweeps" if named else "gaps", curves.overview(analyses, point.point)


def _previews(manifest: Manifest, analysis: Analysis, images: Images | None) -> Iterator[Picture]:
    """One for each kind of client, which K and n do not change."""
    kinds: dict[str, tuple[PointResult, Facts]] = {}
    for point, entry in zip(analysis.points, manifest.points, strict=True):
        population = entry.study["population"] | {"clients": 0, "samples": 0}
        kinds.setdefault(repr((entry.facts.data_hash, population)), (point, entry.facts))
    for point, facts in list(kinds.values())[:MOST_PREVIEWS]:
        yield from portraits.label_mix(point, facts, images)
