"""Results in the terminal. Everything is printed as `Text`, so no user's name is read as markup."""

import shlex
from collections.abc import Iterable
from dataclasses import replace

from rich import box
from rich import table as layout
from rich.console import Console
from rich.text import Text

from fedcmi_flwr.errors import printable
from fedcmi_flwr.report.answer import Answer
from fedcmi_flwr.report.formatting import notes_of
from fedcmi_flwr.report.tables import (
    MOST_SITES,
    ROOM_IN_A_TERMINAL,
    Tables,
    TextTable,
    audit_tables,
    subject,
)
from fedcmi_flwr.report.validation import opening, validation_tables, warnings_of
from fedcmi_flwr.results.notes import Note
from fedcmi_flwr.results.objects import Analysis

PROSE_WIDTH = 100


def show(analysis: Analysis, console: Console, *, all_bounds: bool = False) -> None:
    """Print the answer with its warnings, and then the tables and the other notes."""
    tables = Tables(analysis, ROOM_IN_A_TERMINAL)
    if not analysis.validation:
        console.print(_text(f"Results for {subject(analysis)}", "dim"))
    _show_answer(opening(analysis), console)
    _show_notes(warnings_of(analysis), console)
    if not any(point.runs for point in analysis.points):
        return
    if analysis.validation:
        for table in validation_tables(analysis.validation, MOST_SITES):
            _show_table(table, console)
        measure = next(iter(analysis.validation.measures))
        command = shlex.join(["fedcmi", "analyze", str(analysis.ledger), "--loss", measure])
        console.print(_text(f"For the gaps: {command}", "dim"), soft_wrap=True)
        return
    shown: list[TextTable] = []
    if analysis.leading_sites:
        shown += tables.sites(analysis.leading_sites, most=10, brief=True)
    for point in analysis.points:
        where = f", at {point.label}" if len(analysis.points) > 1 else ""
        for table in audit_tables(point.audit, top=5) if point.audit else ():
            shown.append(replace(table, title=table.title + where))
    shown += [*tables.main(), *tables.other_gaps(), *tables.comparisons(brief=True)]
    shown += [*tables.bounds(every=all_bounds), *tables.guarantees()]
    for table in shown:
        _show_table(table, console)
    _show_notes(notes_of(analysis, warnings=False), console)


def _show_answer(answer: Answer, console: Console) -> None:
    paragraphs = [
        _text(answer.headline, "bold"),
        *(Text.assemble(_text(ask, "bold"), " ", _text(reply)) for ask, reply in answer.parts),
        _text(answer.legend, "dim"),
    ]
    for paragraph in filter(None, paragraphs):
        console.print()
        console.print(paragraph, width=min(console.width, PROSE_WIDTH))


def _show_table(table: TextTable, console: Console) -> None:
    grid = layout.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for position, header in enumerate(table.columns):
        # Folding never hides a digit, as an ellipsis would in a narrow terminal.
        label = position < table.labels
        grid.add_column(_text(header), justify="left" if label else "right", overflow="fold")
    for row in table.rows:
        grid.add_row(*map(_text, row))
    console.print()
    console.print(_text(table.title, "bold"))
    console.print(grid)
    if table.caption:
        console.print(_text(table.caption, "dim"))


def _show_notes(notes: Iterable[Note], console: Console) -> None:
    grid = layout.Table.grid(padding=(0, 1))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for note in notes:
        label, style = ("Warning:", "bold yellow") if note.warning else ("Note:", "dim")
        grid.add_row(_text(label, style), _text(note.text, "" if note.warning else "dim"))
    if grid.row_count:
        console.print()
        console.print(grid)


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text, lines=False), style)
