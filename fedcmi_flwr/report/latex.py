"""The main tables as LaTeX, for `\\input` in a paper."""

import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence

from fedcmi_flwr.errors import printable
from fedcmi_flwr.report.formatting import notes_of
from fedcmi_flwr.report.tables import Tables, TextTable, audit_tables, subject
from fedcmi_flwr.report.validation import validation_tables
from fedcmi_flwr.results.objects import Analysis, Sites

MOST_ROWS = 36  # that a page holds
MOST_CHARACTERS = 90  # that a line holds
OPENING = r"""% Needs \usepackage{booktabs,graphicx}.
% Names in other scripts than Latin need XeLaTeX or LuaLaTeX, and a font that has them."""
ESCAPES = {letter: "\\" + letter for letter in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    # In TeX's first font encoding, these four are other signs.
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    # At the start of a row, these two would belong to the rule or line break before it.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "−": "$-$",
    "µ": r"$\mu$",
    "≤": r"$\le$",
    "≥": r"$\ge$",
}
# pdfLaTeX has Greek letters only in formulae, and only those that look unlike Latin ones.
for _letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ":
    _name = unicodedata.name(_letter).split()[-1].replace("LAMDA", "LAMBDA")
    ESCAPES[_letter] = f"$\\{_name.lower() if _letter.islower() else _name.capitalize()}$"


def escape(text: str) -> str:
    r"""Return LaTeX that prints the text as it is.

    >>> print(escape(r"50% of a_b -- $\x"))
    50\% of a\_b -{}- \$\textbackslash{}x
    """
    letters = unicodedata.normalize("NFC", printable(text, lines=False))
    escaped = "".join(ESCAPES.get(letter, letter) for letter in letters)
    return re.sub(r"([-,'])(?=\1)", r"\1{}", escaped)  # doubled, they would join into one sign


def render(analyses: Sequence[Analysis], pools: Sequence[Sites]) -> str:
    """Return every table, after the analysis's warnings as comments."""
    comments = [OPENING]
    for note in notes_of(*analyses, warnings=True):
        lines = textwrap.wrap(printable(f"Warning: {note.text}", lines=False), 96)
        comments += [f"% {line}" for line in lines]
    tables, parts = Tables(analyses[0], for_paper=True), ["\n".join(comments)]
    bounds = [
        table
        for analysis in analyses
        for table in Tables(analysis, for_paper=True).bounds(every=False)
    ]
    gaps = [*tables.main(), *tables.comparisons(), *tables.other_gaps()]
    for table in (*gaps, *bounds, *tables.guarantees()):
        parts += _floats(table, subject(analyses[0]))
    for point in analyses[0].points:
        for table in audit_tables(point.audit, top=0) if point.audit else ():
            parts += _floats(table, point.label)
    if validation := analyses[0].validation:
        for table in validation_tables(validation, validation.sites):
            parts += _floats(table, validation.outcome)
    for sites in pools:
        for table in tables.sites(sites):
            parts += _floats(table, sites.point.label)
    return "\n\n".join(parts) + "\n"


def _number(cell: str, *, is_stacked: bool) -> str:
    """Return a cell with minus signs, and if it `is_stacked` with its interval under its value."""
    text = re.sub(r"(?<!\w)-(?=\d)", "$-$", escape(cell))
    if is_stacked and (parts := re.fullmatch(r"(\S+) (\(\S+ to \S+\))", text)):
        lines = rf"{parts[1]}\\[-2pt]\scriptsize{parts[2]}"
        return rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{lines}\end{{tabular}}"
    return text


def _floats(table: TextTable, about: str) -> Iterator[str]:
    """Yield a table in as many floats as its rows need, each shrunk to the line if it is wider."""

    def line(cells: Sequence[str], labels: int) -> str:
        numbers = (_number(cell, is_stacked=is_wide) for cell in cells[labels:])
        return "    " + " & ".join([*map(escape, cells[:labels]), *numbers]) + r" \\"

    width, rows = len(table.columns), table.rows
    is_wide = sum(max(map(len, cells)) + 2 for cells in table.columns.values()) > MOST_CHARACTERS
    rest = table.caption[:1].upper() + table.caption[1:]
    caption = f"{table.title} ({about}). {rest}".rstrip(". ") + "."
    if any("±" in cell for row in rows for cell in row[table.labels :]):
        caption += " ± is the longer side of the 95% intervals."
    most = MOST_ROWS * 2 // 3 if is_wide else MOST_ROWS
    for start in range(0, len(rows), most):
        yield "\n".join(
            [
                r"\begin{table*}[htbp]",
                r"  \centering\small",
                rf"  \caption{{{escape('Continued. ' + caption if start else caption)}}}",
                r"  \smallskip",
                r"  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
                rf"  \begin{{tabular}}{{{'l' * table.labels}{'r' * (width - table.labels)}}}",
                r"    \toprule",
                line(list(table.columns), width),
                r"    \midrule",
                *(line(row, table.labels) for row in rows[start : start + most]),
                r"    \bottomrule",
                r"  \end{tabular}}",
                r"\end{table*}",
            ]
        )
