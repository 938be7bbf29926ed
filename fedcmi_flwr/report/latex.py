"""The main tables as LaTeX, for `\\input` in a paper."""

import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence

from fedcmi_flwr.analysis.pooled import LEVELS
from fedcmi_flwr.helpers.text import printable
from fedcmi_flwr.report import sites, tables, words
from fedcmi_flwr.report.forest import MOST_SITES
from fedcmi_flwr.report.tables import TextTable
from fedcmi_flwr.results import Analysis
from fedcmi_flwr.results.objects import Comparison
from fedcmi_flwr.results.sites import Sites

ROOM, MOST_ROWS = 48, 36  # characters for a row's settings, and the rows that a page holds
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
    r"""LaTeX that prints the text as it is.

    >>> print(escape(r"50% of a_b -- $\x"))
    50\% of a\_b -{}- \$\textbackslash{}x
    """
    letters = unicodedata.normalize("NFC", printable(text, lines=False))
    escaped = "".join(ESCAPES.get(letter, letter) for letter in letters)
    return re.sub(r"([-,'])(?=\1)", r"\1{}", escaped)  # doubled, they would join into one sign


def render(analyses: Sequence[Analysis], pools: Sequence[Sites]) -> str:
    """Every table, after the analysis's warnings as comments."""
    analysis = analyses[0]
    rows = tables.Tables(analysis, ROOM)
    found = [
        *rows.gaps(),
        *_comparisons(words.beyond_blocks(analysis), rows),
        *(own for each in analyses for own in tables.Tables(each, ROOM).bounds(every=False)),
        *rows.guarantees(),
    ]
    subjects = [tables.subject(analysis)] * len(found)
    for pool in pools:
        own = list(sites.tables(pool, rows.digits, most=MOST_SITES))
        found, subjects = found + own, subjects + [pool.point.label] * len(own)
    notes = dict.fromkeys(note for each in analyses for note in words.notes(each) if note.warning)
    warnings = [
        f"% {line}"
        for note in notes
        for line in textwrap.wrap(printable(f"Warning: {note.text}", lines=False), 96)
    ]
    kind, pairs = "95% intervals", zip(found, subjects, strict=True)
    floats = (part for pair in pairs for part in _floats(*pair, kind))
    return "\n\n".join(["\n".join([OPENING, *warnings]), *floats]) + "\n"


def _comparisons(analysis: Analysis, rows: tables.Tables) -> Iterator[TextTable]:
    if not (found := analysis.comparisons):
        return
    points, span = analysis.points, rows.digits.span

    def baseline(own: Comparison) -> str:
        point = points[own.baseline]
        values = (point._names.value(key, old) for key, (old, _) in own.changes.items())
        return (
            f"point {own.baseline}"
            if "point" in rows.labels
            else (point._name if "name" in rows.labels else ", ".join(values))
        )

    roles = ["val"] * any(point._way == "alone" for point in points) + ["unseen"]
    columns = {
        **{name: [cells[own.point] for own in found] for name, cells in rows.labels.items()},
        "against": list(map(baseline, found)),
        **{role: [span(own.risk[role]) for own in found] for role in roles},
        **{name.replace("_", "-"): [span(own.gap[name]) for own in found] for name in LEVELS},
    }
    caption = "Changes in the risks and gaps, paired on the same draws, with "
    caption += "95% intervals"
    if any(point._in_blocks for point in points):
        caption += ". For a design of blocks they are beyond the pool, paired by client"
    yield TextTable("Paired comparisons", columns, len(rows.labels) + 1, caption)


def _floats(table: TextTable, subject: str, intervals: str) -> Iterator[str]:
    """A table in as many floats as its rows need, each shrunk to the line if it is wider."""

    def line(cells: Sequence[str], labels: int) -> str:
        numbers = (re.sub(r"(?<!\w)-(?=\d)", "$-$", escape(cell)) for cell in cells[labels:])
        return "    " + " & ".join([*map(escape, cells[:labels]), *numbers]) + r" \\"

    width, rows = len(table.columns), table.rows
    rest = table.caption[:1].upper() + table.caption[1:]
    caption = f"{table.title} ({subject}). {rest}".rstrip(". ") + "."
    if any("±" in cell for row in rows for cell in row[table.labels :]):
        caption += f" ± is the longer side of the {intervals}."
    for start in range(0, len(rows), MOST_ROWS):
        yield "\n".join(
            [
                r"\begin{table*}[htbp]",
                r"  \centering\small",
                rf"  \caption{{{escape('Continued. ' * bool(start) + caption)}}}",
                r"  \smallskip",
                r"  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
                rf"  \begin{{tabular}}{{{'l' * table.labels}{'r' * (width - table.labels)}}}",
                r"    \toprule",
                line(list(table.columns), width),
                r"    \midrule",
                *(line(row, table.labels) for row in rows[start : start + MOST_ROWS]),
                r"    \bottomrule",
                r"  \end{tabular}}",
                r"\end{table*}",
            ]
        )
