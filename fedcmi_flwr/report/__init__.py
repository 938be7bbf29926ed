"""Results for people: `terminal` prints them, and `write` makes the page, tables and figures."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from fedcmi_flwr.ledger import Ledger

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from fedcmi_flwr.results import Analysis

# (point, record ids) -> those records as [m, channels, height, width], uint8 or float
Images = Callable[[int, Sequence[int]], NDArray[Any]]


def write(
    ledger: str | os.PathLike[str], *, images: Images | None = None, loss: str | None = None
) -> Path:
    """Write report.html, the tables and figures/ inside a ledger, and return the page's path.

    With `images` the report also shows raw records, which a ledger otherwise never holds. `loss`
    chooses among the stored losses. For an .npz of losses, FILE.npz, it all goes in FILE-report/.
    """
    from fedcmi_flwr.report.arrays import ArraysFolder
    from fedcmi_flwr.report.files import write_report  # matplotlib is slow to import
    from fedcmi_flwr.results import analyze

    if Path(ledger).is_file():
        analysis = analyze(ledger, loss=loss)
        return write_report(analysis, ledger=ArraysFolder(Path(ledger), analysis))
    return write_report(analyze(Ledger(ledger).path, loss=loss), images)


def figures(
    source: "str | os.PathLike[str] | Analysis", *, width: float | None = None
) -> "dict[str, Figure]":
    """The report's figures as matplotlib objects, by the names of their files. It writes nothing.

    `source` is a ledger, or an analysis of one, which chooses the loss and the round. `width` is in
    inches, 6.75 by default. At a column's width, such as 3.25, panels are stacked.
    """
    from fedcmi_flwr.report.pictures import figures_of
    from fedcmi_flwr.results import Analysis, analyze

    return figures_of(source if isinstance(source, Analysis) else analyze(source), width)
