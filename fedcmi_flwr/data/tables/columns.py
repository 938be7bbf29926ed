"""One column of a table as numbers or as text, by the same rules for every file format."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedcmi_flwr.data.labels import FLOAT32_MAX, name_of
from fedcmi_flwr.errors import InputError

MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
NUMBER = r"^[+-]?(\d+{mark}?\d*|{mark}\d+)([eE][+-]?\d+)?$"
# A quantity as a spreadsheet displays it: 1,5  1'234.5  12%  $3  (4.20)  −1.
DISPLAYED_NUMBER = r"^[-+−('\p{Sc}\p{Z}]*[.,]?\d[\d.,'\p{Z}]*([eE][+-]?\d+)?[-%)\p{Sc}]?$"


@dataclass(frozen=True, eq=False)
class Text:
    names: list[str]  # the distinct values, sorted
    codes: NDArray[np.int64]  # each record's position in `names`


@dataclass(frozen=True, eq=False)
class Column:
    where: str  # the column in messages
    values: pa.ChunkedArray
    rows: NDArray[np.int64]
    decimal: str
    remedy: str  # how else to get past a missing value

    def numbers(self, if_text: str) -> NDArray[np.float64] | None:
        """The values if most are numbers, which then all must be. None for a column of text."""
        if pa.types.is_integer(self.values.type) or pa.types.is_float64(self.values.type):
            numbers = self.values.to_numpy().astype(np.float64)
        else:
            # Narrower floats come this way too, so that 0.1 is the same number as in a CSV.
            distinct, codes = self._distinct
            valid = self._is_number(distinct)[codes]
            if not valid.all():
                self._refuse_strays(valid, if_text)
                return None
            numbers = _parse(distinct)[codes]
        self._refuse(np.isnan(numbers), "is missing")
        self._refuse(np.abs(numbers) > FLOAT32_MAX, "is infinite, or too large for float32")
        return numbers + 0.0  # -0.0 would hash unlike 0.0

    def text(self, declared: Sequence[int | str] | None = None) -> Text:
        """The values as categories. NA and the like are missing values unless declared."""
        distinct, codes = self._distinct
        # An accent can be a character of its own, as macOS often writes it.
        names = [unicodedata.normalize("NFC", name) for name in distinct.to_pylist()]
        allowed = {str(value).casefold() for value in declared or ()}
        missing = [name.casefold() in MISSING and name.casefold() not in allowed for name in names]
        self._refuse(np.array(missing)[codes], "is missing")
        if all(name.lower() in ("true", "false") for name in names):
            names = [name.lower() for name in names]
        elif declared and isinstance(declared[0], int) and self._is_number(distinct).all():
            names = [name_of(number) for number in _parse(distinct).tolist()]
        return _sorted(names, codes)

    def identifiers(self) -> Text:
        """The values exactly as spelled, so that 007 and 7 differ."""
        distinct, codes = self._distinct
        names = distinct.to_pylist()
        self._refuse(np.array([not name for name in names])[codes], "is missing")
        return _sorted(names, codes)

    def prose(self, *, allow_empty: bool) -> Text:
        """The values as free text, in which NA is a word like any other."""
        distinct, codes = self._distinct
        names = [text.replace("\r\n", "\n") for text in distinct.to_pylist()]
        if not allow_empty:
            self._refuse(np.array([not name for name in names])[codes], "is missing")
        return _sorted(names, codes)

    @cached_property
    def _distinct(self) -> tuple[pa.Array, NDArray[Any]]:
        """The distinct values as text, with "" for null, and each record's place among them."""
        try:
            encoded = self.values.dictionary_encode().combine_chunks()
            distinct = pc.utf8_trim_whitespace(encoded.dictionary.cast(pa.string())).fill_null("")
        except pa.ArrowException as error:
            raise InputError(
                f"{self.where} holds {self.values.type}, but a column needs one number or one "
                f"text a row. Convert it, or {self.remedy}."
            ) from error
        # Stored dictionaries may list values that no record has.
        used, codes = np.unique(encoded.indices.cast(pa.int64()).fill_null(-1), return_inverse=True)
        return distinct.take(pa.array(used, mask=used < 0)).fill_null(""), codes

    def _is_number(self, distinct: pa.Array) -> NDArray[np.bool_]:
        stored_as_number = pa.types.is_floating(self.values.type)
        mark = "." if stored_as_number else self.decimal
        return _matches(distinct, NUMBER.format(mark=f"[{mark}]"))

    def _refuse_strays(self, valid: NDArray[np.bool_], if_text: str) -> None:
        """Stop at a column of numbers with some spelled otherwise: it must not become one-hot."""
        distinct, codes = self._distinct
        missing = _matches(pc.utf8_lower(distinct), f"^({'|'.join(MISSING)})$")[codes]
        displayed = _matches(distinct, DISPLAYED_NUMBER)[codes]
        if 2 * (valid | displayed).sum() < (~missing).sum() or missing.all():
            return
        self._refuse(missing, "is missing")
        first = int(valid.argmin())
        value = distinct[int(codes[first])].as_py()
        other = "." if self.decimal == "," else ","
        advice = "Correct it"
        if displayed[first] and other in value and self.decimal not in value:
            mark = "comma" if other == "," else "point"
            advice = (
                f'If that is a decimal {mark}, set data.decimal = "{other}". Otherwise write it '
                "without thousands separators"
            )
        elif displayed[first]:
            advice = "Write it like -1234.5, without units or thousands separators"
        raise InputError(
            f"{self.where}, row {self.rows[first]}: {value[:40]!r} is not a plain finite number, "
            f"in a column of numbers. {advice}, or {if_text} if the values are names."
        )

    def _refuse(self, bad: NDArray[np.bool_], problem: str) -> None:
        if bad.any():
            raise InputError(
                f"{self.where}, row {self.rows[bad.argmax()]}: the value {problem} "
                f"({bad.sum():,} in this column). Fill in or remove those rows, or {self.remedy}."
            )


def _matches(text: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return pc.match_substring_regex(text, pattern).to_numpy(zero_copy_only=False)


def _parse(text: pa.Array) -> NDArray[np.float64]:
    return pc.replace_substring(text, ",", ".").cast(pa.float64()).to_numpy()


def _sorted(names: list[str], codes: NDArray[Any]) -> Text:
    """Sort the names, and merge those that have become equal."""
    positions = {name: position for position, name in enumerate(sorted(set(names)))}
    return Text(list(positions), np.array([positions[name] for name in names])[codes])
