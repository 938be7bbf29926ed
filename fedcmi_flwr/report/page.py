"""The report's files: one self-contained page, its figures, and the tables as CSV."""

import base64
import csv
import io
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.style
import pandas as pd
from markupsafe import Markup, escape

from fedcmi_flwr.analyzer import Analysis, PointResult, analyze
from fedcmi_flwr.analyzer.results import describe
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.ledger import Facts, Ledger, Manifest
from fedcmi_flwr.report import Images, curves, portraits, style, tables, words
from fedcmi_flwr.study import Train

MOST_PREVIEWS = 5


def write_report(analysis: Analysis, images: Images | None = None) -> Path:
    """Write the report of a ledger's pooled analysis into that ledger."""
    assert analysis.ledger
    path, analyses = analysis.ledger, [analysis]
    manifest = Ledger(path).manifest
    if any(point.design == "paper" for point in analysis.points):
        # Points that sweep the data may differ in their default loss, and then none was chosen.
        one_loss = all(point.loss == analysis.loss for point in analysis.points)
        analyses.append(analyze(path, estimator="paper", loss=analysis.loss if one_loss else None))
    try:
        _write_tables(path, analyses)
        figures = _write_figures(path / "figures", manifest, analyses, images)
        (path / "report.html").write_text(_page(manifest, analyses, figures), encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write the report in {path}: {error.strerror or error}") from None
    return path / "report.html"


def _write_tables(path: Path, analyses: Sequence[Analysis]) -> None:
    first, *others = (analysis.to_frame() for analysis in analyses)
    # Only these differ between estimators, and a tidy table has each estimate once.
    own = ["information", "gap_bound", "sqrt_bias", "fast_bias"]
    _write_csv(pd.concat([first, *(f[f.quantity.isin(own)] for f in others)]), path / "results.csv")
    _write_csv(analyses[0].clients(), path / "clients.csv")
    if audits := {point.point: point.audit for point in analyses[0].points if point.audit}:
        for level in ("clients", "records"):
            frames = {at: getattr(audit, level) for at, audit in audits.items()}
            _write_csv(
                pd.concat(frames, names=["point"]).reset_index(0), path / f"audit-{level}.csv"
            )


def _write_csv(frame: pd.DataFrame, file: Path) -> None:
    def inert(cell: Any) -> Any:
        """An apostrophe keeps a spreadsheet from running a name as a formula."""
        risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if risky else cell

    text = frame.select_dtypes(exclude=["number", "bool"])
    frame = frame.assign(**{str(name): text[name].map(inert) for name in text})
    frame.to_csv(file, index=False, quoting=csv.QUOTE_NONNUMERIC)


def _write_figures(
    folder: Path, manifest: Manifest, analyses: Sequence[Analysis], images: Images | None
) -> dict[str, list[dict[str, Any]]]:
    """Save every figure, and return what each section of the page shows."""
    folder.mkdir(exist_ok=True)
    for stale in folder.glob(f"{portraits.RAW}-*"):  # raw records stay only while asked for
        stale.unlink()
    analysis = analyses[0]

    def save(pictures: Iterable[style.Picture]) -> list[dict[str, Any]]:
        return [_save(picture, folder) for picture in pictures]

    with matplotlib.style.context(["default", style.RC]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # in a client's name
        return {
            "gaps": save(_gap_pictures(manifest, analyses)),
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


def _setup(manifest: Manifest) -> dict[str, list[str]]:
    """What was measured, as the distinct values that each fact has among the points."""
    found: dict[str, dict[str, None]] = {}
    for entry in manifest.points:
        study, facts = entry.study, entry.facts
        left_out = facts.left_out and f"{len(facts.left_out)}: {', '.join(facts.left_out)}"
        rows = {
            "Data": Path(study["data"]["source"]).name,
            "Partition": study["population"]["partition"],
            "Clients": f"a pool of {len(facts.pool)}" if facts.pool else "made anew for each draw",
            "Clients left out": left_out,
            "Embedding": facts.embedding and Path(facts.embedding).name,
            "Features": ", ".join(facts.features),
            "Scaling": facts.scaling != "none" and facts.scaling,
            "Design": study["design"]["kind"],
            "Model": Path(study["model"]["name"]).name,
            "Strategy": Path(study["strategy"]["name"]).name,
            "Training": _training(study["train"]),
            "Privacy": study["privacy"]["level"] != "none" and describe(study["privacy"]),
            "Seed": str(study["seed"]),
        }
        for name, value in rows.items():
            if value:
                found.setdefault(name, {})[value] = None
    versions = ", ".join(f"{name} {version}" for name, version in manifest.versions.items())
    return {name: list(values) for name, values in found.items()} | {"Versions": [versions]}


def _training(train: dict[str, Any]) -> str:
    usual, always = Train().model_dump(), ("rounds", "epochs", "batch_size", "lr")
    return describe({k: v for k, v in train.items() if k in always or v != usual.get(k)})


def _code(text: str) -> Markup:
    """Escaped text, with what stands between backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _page(
    manifest: Manifest, analyses: Sequence[Analysis], figures: dict[str, list[dict[str, Any]]]
) -> str:
    analysis = analyses[0]
    rows = tables.Tables(analysis)
    notes = list(dict.fromkeys(note for each in analyses for note in words.notes(each)))
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["code"] = _code
    # The template is HTML. It ends in .md because Flower bundles only a few kinds of file.
    template = resources.files(__package__).joinpath("page.jinja.md").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        name=manifest.name,
        subject=tables.subject(analysis),
        headline=words.headline(analysis),
        answers=[
            (
                p.label,
                words.verdict(p),
                words.protection(p, rows.digits) + words.answer(p, rows.digits),
            )
            for p in analysis.points
        ],
        comparisons=list(words.comparisons(analysis)),
        warnings=[note.text for note in notes if note.warning],
        notes=[note.text for note in notes if not note.warning],
        figures=figures,
        gap_tables=[*rows.gaps(), *rows.guarantees()],
        bound_tables=[t for each in analyses for t in tables.Tables(each).bounds(every=True)],
        client_tables=list(rows.percentiles()),
        audits=[
            (p.label, words.leaks(p.audit), list(tables.audit(p.audit, top=10)))
            for p in analysis.points
            if p.audit
        ],
        setup=_setup(manifest),
    )
