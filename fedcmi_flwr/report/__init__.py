"""Results for people: `terminal` prints them, and `write` makes the page, tables and figures."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from fedcmi_flwr.ledger import Ledger

# (point, record ids) -> those records as [m, channels, height, width], uint8 or float
Images = Callable[[int, Sequence[int]], NDArray[Any]]


def write(
    ledger: str | os.PathLike[str], *, images: Images | None = None, loss: str | None = None
) -> Path:
    """Write report.html, the CSV tables and figures/ inside a ledger, and return the page's path.

    With `images` the report also shows raw records, which a ledger otherwise never holds. `loss`
    chooses among the stored losses.
    """
    from fedcmi_flwr.report.files import write_report  # matplotlib is slow to import
    from fedcmi_flwr.results import analyze

    return write_report(analyze(Ledger(ledger).path, loss=loss), images)
