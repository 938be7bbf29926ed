"""Results in the terminal. Everything is printed as `Text`, so no user's name is read as markup."""

from collections.abc import Iterable

from rich import box
from rich import table as layout
from rich.console import Console
from rich.text import Text

from fedcmi_flwr.helpers.text import printable
from fedcmi_flwr.report import sites, tables, words
from fedcmi_flwr.report.answer import Answer, answer
from fedcmi_flwr.results import Analysis
from fedcmi_flwr.results.objects import Note

PROSE_WIDTH = 100


def show(analysis: Analysis, console: Console, *, all_bounds: bool = False) -> None:
    """Print the answer with its warnings, and then the tables and the other notes."""
    rows, notes = tables.Tables(analysis), words.notes(analysis)
    leading = sites.leading(analysis)
    console.print(_text(f"Results for {tables.subject(analysis)}", "dim"))
    _show_answer(answer(analysis, leading), console)
    _show_notes([note for note in notes if note.warning], console)
    for table in sites.tables(leading, rows.digits, most=10, brief=True) if leading else ():
        _show_table(table, console)
    for point in analysis.points:
        if point.audit:
            if len(analysis.points) > 1:
                console.print(_text(""), _text(point.label, "bold underline"), sep="\n")
            for table in tables.audit(point.audit, top=5):
                _show_table(table, console)
    for table in rows.gaps():
        _show_table(table, console)
    if not leading and (lines := list(words.comparisons(words.beyond_blocks(analysis)))):
        console.print(_text(""), _text("Paired comparisons", "bold"), *map(_text, lines), sep="\n")
    for table in (*rows.bounds(every=all_bounds), *rows.guarantees()):
        _show_table(table, console)
    _show_notes([note for note in notes if not note.warning], console)


def _show_answer(found: Answer, console: Console) -> None:
    paragraphs = [
        _text(found.headline, "bold"),
        *(Text.assemble(_text(ask, "bold"), " ", _text(reply)) for ask, reply in found.parts),
        _text(found.legend, "dim"),
    ]
    for paragraph in filter(None, paragraphs):
        console.print()
        console.print(paragraph, width=min(console.width, PROSE_WIDTH))


def _show_table(table: tables.TextTable, console: Console) -> None:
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
