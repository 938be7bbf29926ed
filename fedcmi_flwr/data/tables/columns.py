"""Whether a column holds numbers or categories, and what has to be asked about it."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from fedcmi_flwr.data.labels import FLOAT32_MAX
from fedcmi_flwr.data.names import seem_missing
from fedcmi_flwr.data.questions import Answer, Question, setting
from fedcmi_flwr.data.tables import doubts
from fedcmi_flwr.data.tables.cells import (
    Flags,
    Numbers,
    Values,
    as_categories,
    as_numbers,
    as_prose,
    as_text,
    matches,
)
from fedcmi_flwr.data.tables.roles import Roles
from fedcmi_flwr.data.tables.table import UNNAMED, listed
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.study.data_keys import DataKeys, Marks

# A quantity as a spreadsheet displays it: 12%  $3  (4.20)  <5.
DISPLAYED_NUMBER = r"[-+−(<>'$€£¥ ]*[.,]?\d[\d.,' ]*([eE][+-]?\d+)?[-%)$€£¥]?"
MOST_OFFERED = 30  # values that an answer lists
LONGEST_CLIENT = 200  # numpy gives every record's client the room of the longest name


@dataclass
class ColumnReader:
    """Reads columns that are indexed by file and row, and collects what there is to say of them.

    After a question it goes on as the first answer says, so that all doubts are found at once.
    """

    roles: Roles
    keys: DataKeys
    questions: list[Question]
    remarks: list[Remark] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # each with the reason
    missing: dict[str, int] = field(default_factory=dict)  # each column's count
    first_missing: dict[str, str] = field(default_factory=dict)  # its file and row
    categorical: set[str] = field(default_factory=set)  # the columns stored as categories

    def ask(self, doubt: str, *answers: Answer) -> None:
        self.questions.append(Question(doubt, tuple(filter(None, answers))))

    def read(self, column: pd.Series) -> Values | None:
        """Return a column's values, or None if it is left out."""
        name = str(column.name)
        numbers, missing = as_numbers(column, self.roles.marks(name, self.keys))
        self.missing[name] = int(missing.sum())
        self.first_missing[name] = "{}, row {}".format(*column.index[missing.argmax()])
        if isinstance(column.dtype, pd.CategoricalDtype):
            self.categorical.add(name)
        if name in self.roles.labels:
            return self._label(name, column, numbers, missing)
        if name == self.roles.text:
            return pd.Categorical(as_prose(column).mask(missing))
        if name == self.roles.client:
            return self._client(name, as_text(column), missing)
        return self._feature(name, column, numbers, missing)

    def _client(self, name: str, text: pd.Series, missing: Flags) -> pd.Categorical:
        if text.str.len().max() > LONGEST_CLIENT:
            raise InputError(
                f"column {name!r} has a client's name of more than {LONGEST_CLIENT} characters. "
                "Shorten it, or choose another column with data.client."
            )
        odd = seem_missing(text[~missing].unique().tolist())
        if odd and name not in self.roles.declared_marks:
            doubt = f"Column {name!r} has the client {odd[0]!r}, which may mark a missing name."
            self.ask(doubt, self._marking(name, [*odd]), self._marking(name, []))
        return pd.Categorical(text.mask(missing))

    def _label(self, name: str, column: pd.Series, numbers: Numbers, missing: Flags) -> Values:
        if self.keys.classes:
            return as_categories(column, missing, self.keys.classes, "data.classes")
        if _is_text(column, numbers, missing):
            return self._categories(column, missing)
        numbers = self._without_strays(column, numbers, missing)
        is_settled = self.keys.task == "classes" or name in self.categorical
        return numbers if is_settled else self._without_codes(name, numbers)

    def _feature(
        self, name: str, column: pd.Series, numbers: Numbers, missing: Flags
    ) -> Values | None:
        if name in self.roles.categories:
            return as_categories(column, missing, self.roles.categories[name])
        is_quantity = name in self.roles.quantities
        is_wanted = is_quantity or self.keys.features is not None
        ignore, keep = setting("ignore", [name]), setting("quantities", [name])
        if not is_wanted and (_is_index(column, numbers) or doubts.counts_rows(numbers)):
            self.left_out[name] = "it only counts or names the rows"
            return None
        if missing.all() and not (is_wanted or self.keys.scaling or self.keys.is_on_nodes):
            self.ask(f"Column {name!r} has no values.", ignore, keep)
            return None
        if not is_quantity and (name in self.categorical or _is_text(column, numbers, missing)):
            values = self._categories(column, missing)
            names = values.categories.tolist()
            if not (why := doubts.why_no_categories(names, len(values))):
                return values
            self.ask(f"Column {name!r} {why}.", ignore, self._listing(column, missing))
            return None
        numbers = self._without_strays(column, numbers, missing)
        why = None if is_quantity else doubts.why_a_code(column, numbers)
        if name.startswith(UNNAMED.format("")) and not is_wanted:
            why = "has no name"
        if why:
            self.ask(f"Column {name!r} {why}.", ignore, self._listing(column, missing), keep)
            return None
        return self._without_codes(name, numbers)

    def _categories(self, column: pd.Series, missing: Flags) -> pd.Categorical:
        values = as_categories(column, missing)
        spellings = pd.Series(values).groupby(as_text(column).array).first().dropna()
        twins = spellings[spellings.duplicated(keep=False)]
        if merged := [f"{text!r} as {usual!r}" for text, usual in twins.items() if text != usual]:
            key = "data.classes" if column.name in self.roles.labels else "data.categories"
            text = f"Column {column.name!r} reads {listed(merged)}. {key} can list them apart."
            self.remarks.append(Remark("merged-spellings", text))
        return values

    def _without_strays(self, column: pd.Series, numbers: Numbers, missing: Flags) -> Numbers:
        """Ask about the cells in a column of numbers that are no finite number."""
        is_stray = ~(np.abs(numbers) <= FLOAT32_MAX) & ~missing
        if not is_stray.any():
            return numbers
        name, strays = str(column.name), as_text(column[is_stray])
        (file, row), words = strays.index[0], strays.unique().tolist()
        doubt = (
            f"{file}, row {row}: column {name!r} has {strays.iloc[0][:40]!r} among numbers "
            f"({len(strays):,} in all). Write it like -1234.5, without units, or say what it is."
        )
        are_marks = len(words) <= doubts.MOST_CODES and matches(strays, r"\D*|#.*").all()
        self.ask(
            doubt,
            self._marking(name, words) if are_marks else {},
            {} if name in self.roles.labels else setting("ignore", [name]),
            self._listing(column, missing),
        )
        return np.where(is_stray, np.nan, numbers)

    def _without_codes(self, name: str, numbers: Numbers) -> Numbers:
        """Ask about values such as -999."""
        if name in self.roles.quantities or not (codes := doubts.missing_codes(numbers)):
            return numbers
        is_code = np.isin(numbers, codes)
        doubt = (
            f"Column {name!r} has {listed(map(str, codes))} in {is_code.sum():,} rows, apart from "
            "its other values. Does that mark a missing value, or is it a measurement?"
        )
        self.ask(doubt, self._marking(name, [*codes]), setting("quantities", [name]))
        return np.where(is_code, np.nan, numbers)

    def _marking(self, name: str, marks: Marks) -> Answer:
        """Return the answer that adds marks of a missing value to one column, and to no other."""
        everywhere = self.keys.missing_values if isinstance(self.keys.missing_values, list) else []
        columns = (*self.roles.labels, *self.roles.features) if everywhere else ()
        by_column = dict.fromkeys(columns, everywhere)
        answer = setting("missing_values", by_column | {name: by_column.get(name, []) + marks})
        if marks and self.keys.missing == "refuse":
            return answer | setting("missing", "mean")
        return answer

    def _listing(self, column: pd.Series, missing: Flags) -> Answer:
        """Return the answer that makes a column's values categories, if they are few."""
        if column[~missing].nunique() > MOST_OFFERED:
            return {}
        names = as_categories(column, missing).categories.tolist()
        if column.name in self.roles.labels:
            return setting("classes", names)
        return setting("categories", {column.name: names})


def _is_text(column: pd.Series, numbers: Numbers, missing: Flags) -> bool:
    """Tell whether most of a column's distinct values are words."""
    is_other = np.isnan(numbers) & ~missing
    if not is_other.any():
        return False
    others = as_text(column[is_other]).drop_duplicates()
    words = (~matches(others, DISPLAYED_NUMBER)).sum()
    return bool(2 * words > len(others) + len(pd.unique(numbers[~np.isnan(numbers)])))


def _is_index(column: pd.Series, numbers: Numbers) -> bool:
    """Tell whether it is the index that pandas saves, or R's row names."""
    if column.name != UNNAMED.format(0) or (np.nan_to_num(numbers, posinf=0, neginf=0) % 1).any():
        return False
    return bool(np.isfinite(numbers).all() or column.is_unique)
