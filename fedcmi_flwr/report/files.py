"""The report's files: the page, its figures, and the tables."""

import base64
import io
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, BinaryIO

from fedcmi_flwr.ledger import Ledger
from fedcmi_flwr.ledger.outputs import ReportFolder
from fedcmi_flwr.report import Images, latex, style
from fedcmi_flwr.report.frames import frames, write_csv
from fedcmi_flwr.report.page import render
from fedcmi_flwr.report.pictures import MOST_POOLS, SECTIONS, pictures, with_estimators
from fedcmi_flwr.results import Analysis
from fedcmi_flwr.results.sites import Sites, named_sites, sites

PIXELS = 130  # to an inch, on the page
UNDATED: dict[str, Any] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
Create = Callable[[str], AbstractContextManager[BinaryIO]]


def write_report(
    analysis: Analysis, images: Images | None = None, *, ledger: Ledger | None = None
) -> Path:
    """Write the report of a ledger's pooled analysis into that ledger: all of it, or nothing."""
    if ledger is None:  # arrays have a stand-in
        assert analysis.ledger
        ledger = Ledger(analysis.ledger)
    analyses = with_estimators(analysis, ledger)
    with ReportFolder.open(ledger.path) as folder:
        create = folder.create
        for name, parts in frames(analyses):
            with create(name) as stream:
                write_csv(parts, stream)
        pools = _write_sites(analysis, create)
        figures: dict[str, list[dict[str, Any]]] = {
            section: [] for section in (*SECTIONS, *(f"sites-{own.point.point}" for own in pools))
        }
        with style.paper():
            for section, picture in pictures(ledger, analyses, pools, images):
                figures[section].append(_save(picture, create))
        texts = {
            "tables.tex": latex.render(analyses, pools),
            "report.html": render(ledger.manifest, analyses, pools, figures),
        }
        for name, text in texts.items():
            with create(name) as stream:
                stream.write(text.encode())
    return ledger.path / "report.html"


def _write_sites(analysis: Analysis, create: Create) -> list[Sites]:
    """Write every point's sites, and return those that the page has room for."""
    every = sites(analysis)
    if shown := list(itertools.islice(every, MOST_POOLS)):
        with create("sites.csv") as stream:
            write_csv(map(named_sites, itertools.chain(shown, every)), stream)
    return shown


def _save(picture: style.Picture, create: Create) -> dict[str, Any]:
    """Save a figure in every format, and return what the page shows of it."""
    saved = {}
    for kind in ("png", "pdf", "svg"):
        # In memory first, since matplotlib's writers bury a full disk under errors of their own.
        picture.figure.savefig(drawn := io.BytesIO(), format=kind, metadata=UNDATED.get(kind))
        picture.figure.set_layout_engine(None)  # laid out once is enough, and it is half the time
        saved[kind] = drawn.getvalue()
        with create(f"figures/{picture.name}.{kind}") as stream:
            stream.write(saved[kind])
    return {
        "caption": picture.caption,
        "width": round(picture.figure.get_figwidth() * PIXELS),
        "png": base64.b64encode(saved["png"]).decode(),
    }
