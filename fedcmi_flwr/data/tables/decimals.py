"""Decimal commas and thousands separators, which pandas would misread or leave as text."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from fedcmi_flwr.data.names import MISSING
from fedcmi_flwr.data.questions import Question, setting
from fedcmi_flwr.data.tables.cells import any_matches, as_text, holds_numbers, matches
from fedcmi_flwr.data.tables.table import Table
from fedcmi_flwr.errors import InputError

OTHER_MARK = {".": ",", ",": "."}
SPACERS = "'\u2019 \xa0\u202f"  # these part thousands whatever the decimal mark is
NUMBER_WITH = {
    mark: rf"[-+−]?(([1-9]\d{{0,2}}([{other}{SPACERS}]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)"
    r"([eE][+-]?\d+)?"
    for mark, other in OTHER_MARK.items()
}
EITHER_WAY = r"[-+−]?[1-9]\d{{0,2}}[{}]\d{{3}}"  # 8,192 or 2.587
HUNDREDS = r"[-+−]?[1-9]\d{0,2}"


def with_decimal_points(
    table: Table, names: Sequence[str], declared: str | None, *, are_quantities: bool = False
) -> Table:
    """Rewrite the numbers in these columns in the form -1234.5, and ask if they read two ways.

    Args:
        declared: The decimal mark, if a key gives it.
        are_quantities: The columns are known to hold numbers, and not texts such as "1,3".
    """
    texts = {n: as_text(table.frame[n]) for n in names if not holds_numbers(table.frame[n])}
    # Where a point parts thousands, a comma marks decimals, and so does not part the cells.
    may_use_commas = table.separator not in (None, ",")
    unusual = rf"[\d.,+-]*[,−{SPACERS}][\d.,{SPACERS}eE+-]+"
    if may_use_commas:
        unusual += "|" + EITHER_WAY.format(".") + r"(\.\d{3})*"
    if declared != "," and not any_matches(texts.values(), unusual):
        return table
    texts = {name: text for name, text in texts.items() if _is_mostly_numbers(text)}
    shown = {name: _marks_shown(text) for name, text in texts.items()}
    in_table = set().union(*shown.values())
    mark = declared or ("," if in_table == {","} else ".")
    questions = []
    for name, text in ({} if declared else texts).items():
        has_hundreds = matches(text, HUNDREDS).any()
        if mark == "," and not (may_use_commas or are_quantities):
            pattern = r"[-+−]?[\d.]*,\d+"  # it may list answers, as "1,3" does
        elif shown[name]:
            continue
        elif has_hundreds and may_use_commas and "." not in in_table:
            pattern = EITHER_WAY.format(".,")
        else:
            pattern = EITHER_WAY.format(OTHER_MARK[mark])
        doubtful = text[matches(text, pattern)]
        if len(doubtful):
            doubt = (
                f"{table.name}, row {doubtful.index[0]}: column {name!r} has {doubtful.iloc[0]!r}. "
                "Which mark starts decimals? The other then parts thousands."
            )
            answers = setting("decimal", mark), setting("decimal", OTHER_MARK[mark])
            questions.append(Question(doubt, answers))
    frame = table.frame.copy(deep=False)
    for name, text in texts.items():
        frame[name] = _rewritten(text, mark, table.name)
    return replace(table, frame=frame, questions=(*table.questions, *questions))


def _is_mostly_numbers(text: pd.Series) -> bool:
    distinct = text.drop_duplicates()
    numbers = matches(distinct, "|".join(NUMBER_WITH.values())).sum()
    return bool(2 * numbers >= (~distinct.str.lower().isin(MISSING)).sum())


def _marks_shown(text: pd.Series) -> set[str]:
    """Return the decimal marks without which some of a column's numbers cannot be read."""
    point, comma = matches(text, NUMBER_WITH["."]), matches(text, NUMBER_WITH[","])
    return {mark for mark, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()}


def _rewritten(text: pd.Series, mark: str, file: str) -> pd.Series:
    is_number = matches(text, NUMBER_WITH[mark])
    if mark == "," and "." in _marks_shown(text):
        stray = text[~is_number & matches(text, NUMBER_WITH["."])]
        raise InputError(
            f"{file}, row {stray.index[0]}: column {text.name!r} has {stray.iloc[0]!r}, with a "
            'decimal point, but data.decimal is ",".'
        )
    plain = text.str.replace(f"[{OTHER_MARK[mark]}{SPACERS}]", "", regex=True)
    return text.mask(is_number, plain.str.replace(",", ".").str.replace("−", "-"))
