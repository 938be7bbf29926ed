"""How every study ends: the table, the report, and an error if it diverged."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from fedcmi_flwr.errors import RunError, printable

if TYPE_CHECKING:
    from fedcmi_flwr.results import Analysis


@dataclass(frozen=True)
class FarLedger:
    """What a ServerApp says of a finished ledger whose files the launcher may not see."""

    path: str
    host: str
    digest: str  # of its manifest
    table: str
    divergence: str

    def __str__(self) -> str:
        remote, name = shlex.quote(f"{self.host}:{self.path}"), shlex.quote(Path(self.path).name)
        return (
            f"{self.table}\nThe ledger is {self.path} on the ServerApp's host, {self.host}. "
            f"For the report:\n  scp -r {remote} . && fedcmi report {name}"
        )


def finish(
    ledger: Path, console: Console, *, table: bool = True, report: bool = True
) -> "Analysis":
    """Analyze a ledger, print its `table` or else its warnings, and write its `report`."""
    # pandas, scipy and matplotlib are slow to import.
    from fedcmi_flwr.report.formatting import notes_of
    from fedcmi_flwr.report.notebook import analyze
    from fedcmi_flwr.report.terminal import show
    from fedcmi_flwr.results.verbs import divergence

    analysis = analyze(ledger)
    if table:
        show(analysis, console)
    else:
        for note in notes_of(analysis, warnings=True):
            console.out(printable(f"Warning: {note.text}"), highlight=False)
    if report:
        from fedcmi_flwr.report.files import write_report

        console.out(printable(f"Report: {write_report(analysis, ledger)}"), highlight=False)
    if problem := divergence(analysis):
        raise RunError(problem)
    return analysis
