"""How a study ends for whoever watches it: the table, the report, and an error if it diverged."""

from pathlib import Path

from rich.console import Console

from fedcmi_flwr.errors import RunError
from fedcmi_flwr.report.files import write_report
from fedcmi_flwr.report.terminal import show
from fedcmi_flwr.results.verbs import analyze, divergence


def close(ledger: Path, console: Console) -> None:
    analysis = analyze(ledger)
    show(analysis, console)
    print(f"Report: {write_report(analysis)}", file=console.file)
    if problem := divergence(analysis):
        raise RunError(problem)
