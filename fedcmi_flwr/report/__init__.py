"""Results for people: `terminal` prints them, and `write` makes the page, tables and figures.

Imports are inside the functions, since pandas and matplotlib are slow to load.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.ledger import Ledger

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from fedcmi_flwr.report.plots.clients import Images
    from fedcmi_flwr.results import Analysis


def write(
    ledger: str | os.PathLike[str], *, images: "Images | None" = None, loss: str | None = None
) -> Path:
    """Write report.html, the tables and figures/ inside a ledger, and return the page's path.

    Args:
        ledger: A ledger, or a file of losses FILE.npz, whose report goes in FILE-report/.
        images: Fetches raw records to show, which a ledger otherwise never holds.
        loss: One of the ledger's losses or metrics. The default is its first loss.
    """
    from fedcmi_flwr.report.files import write_report
    from fedcmi_flwr.results import analyze

    source, analysis = Path(ledger), analyze(ledger, loss=loss)
    if analysis.ledger:
        return write_report(analysis, analysis.ledger, images)
    folder = source.with_name(f"{source.stem}-report")
    if Ledger.find(folder):
        raise InputError(f"the report goes in {folder}, which is a ledger. Rename {source}.")
    return write_report(analysis, folder)


def figures(
    source: "str | os.PathLike[str] | Analysis", *, width: float | None = None
) -> "dict[str, Figure]":
    """Return the report's figures as matplotlib objects, by the names of their files.

    Args:
        source: A ledger, or an analysis of one, which chooses the loss and the round.
        width: In inches, 6.75 by default. At a column's width, such as 3.25, panels are stacked.
    """
    from fedcmi_flwr.report.files import make_figures
    from fedcmi_flwr.results import Analysis, analyze

    return make_figures(source if isinstance(source, Analysis) else analyze(source), width)
