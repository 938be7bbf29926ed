"""The report's files: the page, its figures, and the tables as CSV."""

import base64
import csv
import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib.style
import pandas as pd

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.ledger import Facts, Ledger, Manifest
from fedcmi_flwr.report import Images, curves, forest, portraits, style, words
from fedcmi_flwr.report.page import render
from fedcmi_flwr.results import Analysis, PointResult, analyze
from fedcmi_flwr.results.objects import named_clients
from fedcmi_flwr.results.sites import Sites, named_sites, sites

MOST_PREVIEWS, MOST_POOLS = 5, 2


def write_report(analysis: Analysis, images: Images | None = None) -> Path:
    """Write the report of a ledger's pooled analysis into that ledger."""
    assert analysis.ledger
    path, analyses = analysis.ledger, [analysis]
    manifest = Ledger(path).manifest
    if any(entry.facts.design.repeats for entry in manifest.points):
        # Points that sweep the data may differ in their default loss, and then none was chosen.
        one_loss = all(point.loss == analysis.loss for point in analysis.points)
        analyses.append(analyze(path, estimator="paper", loss=analysis.loss if one_loss else None))
    try:
        _write_tables(path, analyses)
        pools = _write_sites(path, analysis)
        figures = _write_figures(path, manifest, analyses, pools, images)
        page = render(manifest, analyses, pools, figures)
        (path / "report.html").write_text(page, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write the report in {path}: {error.strerror or error}") from None
    return path / "report.html"


def _write_tables(path: Path, analyses: Sequence[Analysis]) -> None:
    first, *others = (analysis.to_frame() for analysis in analyses)
    # Only these differ between estimators, and a tidy table has each estimate once.
    own = ["information", "gap_bound", "sqrt_bias", "fast_bias"]
    _write_csv(pd.concat([first, *(f[f.quantity.isin(own)] for f in others)]), path / "results.csv")
    for point in analyses[0].points:  # one at a time, since each names a whole pool
        _write_csv(named_clients(point), path / "clients.csv", more=point.point > 0)
    if audits := {point.point: point.audit for point in analyses[0].points if point.audit}:
        for level in ("clients", "records"):
            frames = {at: getattr(audit, level) for at, audit in audits.items()}
            _write_csv(
                pd.concat(frames, names=["point"]).reset_index(0), path / f"audit-{level}.csv"
            )


def _write_sites(path: Path, analysis: Analysis) -> list[Sites]:
    """Write every point's sites, and return those that the page has room for."""
    shown: list[Sites] = []
    for found in sites(analysis):
        _write_csv(named_sites(found), path / "sites.csv", more=bool(shown))
        shown = [*shown, found][:MOST_POOLS]
    return shown


def _write_csv(frame: pd.DataFrame, file: Path, *, more: bool = False) -> None:
    def inert(cell: Any) -> Any:
        """An apostrophe keeps a spreadsheet from running a name as a formula."""
        risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if risky else cell

    text = frame.select_dtypes(exclude=["number", "bool"])
    frame = frame.assign(**{str(name): text[name].map(inert) for name in text})
    mode = "a" if more else "w"
    frame.to_csv(file, mode=mode, header=not more, index=False, quoting=csv.QUOTE_NONNUMERIC)


def _write_figures(
    path: Path,
    manifest: Manifest,
    analyses: Sequence[Analysis],
    pools: Sequence[Sites],
    images: Images | None,
) -> dict[str, list[dict[str, Any]]]:
    """Save every figure, and return what each section of the page shows."""
    folder = path / "figures"
    folder.mkdir(exist_ok=True)
    for stale in folder.glob(f"{portraits.RAW}-*"):  # raw records stay only while asked for
        stale.unlink()
    analysis = analyses[0]

    def save(pictures: Iterable[style.Picture]) -> list[dict[str, Any]]:
        return [_save(picture, folder) for picture in pictures]

    with matplotlib.style.context(["default", style.RC]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # in a client's name
        return {
            **{
                f"sites-{own.point.point}": save(forest.pictures(own, Ledger(path)))
                for own in pools
            },
            "gaps": save(_gap_pictures(manifest, list(map(words.beyond_blocks, analyses)))),
            "rounds": save(curves.rounds(analysis)),
            "clients": save([*portraits.spread(analysis), *portraits.both_ways(analysis)]),
            "labels": save(_previews(manifest, analysis, images)),
            "audit": save(
                portraits.most_exposed(point, point.audit, images)
                for point in analysis.points
                if point.audit and images
            ),
        }


def _gap_pictures(manifest: Manifest, analyses: Sequence[Analysis]) -> Iterator[style.Picture]:
    for number, panel in enumerate(manifest.panels):
        yield from curves.sweep(number, panel, analyses)
    swept = {at for panel in manifest.panels for at in panel["points"]}
    for point in analyses[0].points:
        if point.point not in swept and point.runs:
            yield curves.overview(analyses, point.point)


def _previews(
    manifest: Manifest, analysis: Analysis, images: Images | None
) -> Iterator[style.Picture]:
    """One for each kind of client, which K and n do not change."""
    kinds: dict[str, tuple[PointResult, Facts]] = {}
    for point, entry in zip(analysis.points, manifest.points, strict=True):
        population = entry.study["population"] | {"clients": 0, "samples": 0}
        kinds.setdefault(repr((entry.facts.data_hash, population)), (point, entry.facts))
    for point, facts in list(kinds.values())[:MOST_PREVIEWS]:
        yield from portraits.label_mix(point, facts, images)


def _save(picture: style.Picture, folder: Path) -> dict[str, Any]:
    png = io.BytesIO()
    picture.figure.savefig(png, format="png")
    (folder / f"{picture.name}.png").write_bytes(png.getvalue())
    picture.figure.set_layout_engine(None)  # laid out once is enough, and it is half the time
    picture.figure.savefig(folder / f"{picture.name}.pdf", metadata={"CreationDate": None})
    return {
        "caption": picture.caption,
        "width": round(picture.figure.get_figwidth() * 96),
        "png": base64.b64encode(png.getvalue()).decode(),
    }
