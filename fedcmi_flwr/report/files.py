"""The report's files: the page, its figures, and the tables."""

import base64
import io
import itertools
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.ledger.outputs import ReportFolder
from fedcmi_flwr.report import latex, page
from fedcmi_flwr.report.csv_files import frames, write_csv
from fedcmi_flwr.report.plots import style
from fedcmi_flwr.report.plots.choice import plots
from fedcmi_flwr.report.plots.clients import Images
from fedcmi_flwr.results import Analysis
from fedcmi_flwr.results.sites import named_sites, sites
from fedcmi_flwr.results.verbs import with_paper_estimator

MOST_POOLS = 6  # points whose sites are shown
PIXELS = 130  # to an inch, on the page
WIDTHS = 2.5, 20  # inches
UNDATED: dict[str, Any] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


def write_report(analysis: Analysis, path: Path, images: Images | None = None) -> Path:
    """Write a pooled analysis's report into a folder, all of it or nothing. Return the page."""
    analyses, every_pool = with_paper_estimator(analysis), sites(analysis)
    pools = list(itertools.islice(every_pool, MOST_POOLS))
    tables = dict(frames(analyses))
    if pools:
        every_pool = itertools.chain(pools, every_pool)
        tables["sites.csv"] = (named_sites(pool, analysis.validation) for pool in every_pool)
    with ReportFolder.open(path) as folder:
        for name, parts in tables.items():
            with folder.create(name) as stream:
                write_csv(parts, stream)
        figures: dict[str, list[dict[str, Any]]] = {}
        with style.paper():
            for section, plot in plots(analyses, pools, images):
                figures.setdefault(section, []).append(_save(plot, folder))
        texts = {
            "tables.tex": latex.render(analyses, pools),
            "report.html": page.render(path.name, analyses, pools, figures),
        }
        for name, text in texts.items():
            with folder.create(name) as stream:
                stream.write(text.encode())
    return path / "report.html"


def make_figures(analysis: Analysis, width: float | None) -> dict[str, Figure]:
    """Return the report's figures by name, and write nothing."""
    width = style.WIDTH if width is None else width
    if not WIDTHS[0] <= width <= WIDTHS[1]:
        raise InputError(f"width is in inches, from {WIDTHS[0]} to {WIDTHS[1]}, not {width}")
    pools = list(itertools.islice(sites(analysis), MOST_POOLS))
    with style.paper(width):
        return {plot.name: plot.figure for _, plot in plots(with_paper_estimator(analysis), pools)}


def _save(plot: style.Plot, folder: ReportFolder) -> dict[str, Any]:
    """Save a figure in every format, and return what the page shows of it."""
    saved = {}
    for kind in ("png", "pdf", "svg"):
        # In memory first, since matplotlib's writers bury a full disk under errors of their own.
        plot.figure.savefig(drawn := io.BytesIO(), format=kind, metadata=UNDATED.get(kind))
        plot.figure.set_layout_engine(None)  # laid out once is enough, and it is half the time
        saved[kind] = drawn.getvalue()
        with folder.create(f"figures/{plot.name}.{kind}") as stream:
            stream.write(saved[kind])
    return {
        "caption": plot.caption,
        "width": round(plot.figure.get_figwidth() * PIXELS),
        "png": base64.b64encode(saved["png"]).decode(),
    }
