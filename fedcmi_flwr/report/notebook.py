"""A result as a notebook shows it: the answer and the tables, with no figure to wait for."""

from dataclasses import replace

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.report import sites, tables, words
from fedcmi_flwr.report.answer import answer
from fedcmi_flwr.report.markup import fill
from fedcmi_flwr.results import Analysis

MOST_SITES = 10


def to_html(analysis: Analysis) -> str:
    try:
        leading = sites.leading(analysis)
    except InputError:  # sites are read from the ledger, which a result may outlive
        analysis, leading = replace(analysis, ledger=None), None
    rows, notes = tables.Tables(analysis, tables.ROOM_ON_A_PAGE), words.notes(analysis)
    audits = [point.audit for point in analysis.points if point.audit]
    first = [*sites.tables(leading, rows.digits, most=MOST_SITES)] if leading else []
    if len(analysis.points) == 1 and audits:
        first += tables.audit(audits[0], top=5)
    return fill(
        "notebook",
        subject=tables.subject(analysis),
        answer=answer(analysis, leading),
        warnings=[note.text for note in notes if note.warning],
        notes=[note.text for note in notes if not note.warning],
        tables=[*first, *rows.gaps()],
        open_tables=1 if first else rows.first_count,
        comparisons=list(words.comparisons(words.beyond_blocks(analysis))),
        bound_tables=[*rows.bounds(every=True), *rows.guarantees()],
    )
