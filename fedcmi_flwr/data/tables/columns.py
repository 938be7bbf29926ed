"""One column of a table as numbers or as text, by the same rules for every file format."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedcmi_flwr.data.labels import FLOAT32_MAX, name_of
from fedcmi_flwr.data.names import MISSING as MISSING
from fedcmi_flwr.errors import InputError

NUMBER = r"^[+-]?(\d+{mark}?\d*|{mark}\d+)([eE][+-]?\d+)?$"
# A quantity as a spreadsheet displays it: 1,5  1'234.5  12%  $3  (4.20)  −1.
DISPLAYED_NUMBER = r"^[-+−('\p{Sc}\p{Z}]*[.,]?\d[\d.,'\p{Z}]*([eE][+-]?\d+)?[-%)\p{Sc}]?$"

# What a column's numbers alone do not show.
Form = Literal["leading zeros", "categorical", "thousands", "hundreds", "ungrouped"]


@dataclass(frozen=True, eq=False)
class Text:
    names: list[str]  # the distinct values, sorted
    codes: NDArray[np.int64]  # each record's position in `names`, or -1 if it has none


@dataclass(frozen=True, eq=False)
class Column:
    where: str  # the column in messages
    values: pa.ChunkedArray
    rows: NDArray[np.int64]
    decimal: str
    remedy: str  # how else to get past a missing value
    marks: Sequence[int | float | str] = MISSING  # what stands for a missing value
    fillable: bool = False  # whether a missing value is let through, as NaN or as the code -1

    def take(self, kept: NDArray[np.bool_]) -> Self:
        return replace(self, values=self.values.filter(kept), rows=self.rows[kept])

    @cached_property
    def absent(self) -> NDArray[np.bool_]:
        """Which records have one of the marks: a number in any spelling, a text in any case."""
        texts = [mark.strip().lower() for mark in self.marks if isinstance(mark, str)]
        numbers = [float(mark) for mark in self.marks if not isinstance(mark, str)]
        numbers += [float(text) for text in texts if re.match(NUMBER.format(mark="[.]"), text)]
        if self._is_stored_exactly:
            return np.isnan(self.parsed) | np.isin(self.parsed, numbers)
        distinct, codes = self._distinct
        marked = pc.is_in(pc.utf8_lower(distinct), pa.array(texts, pa.string()))
        found = marked.to_numpy(zero_copy_only=False)
        if numbers:
            found = found | np.isin(self._parsed, numbers)
        return found[codes]

    @property
    def parsed(self) -> NDArray[np.float64]:
        """Each record's number, or NaN for anything else."""
        if self._is_stored_exactly:
            return self.values.to_numpy().astype(np.float64)
        # Narrower floats come this way too, so that 0.1 is the same number as in a CSV.
        return self._parsed[self._distinct[1]]

    def numbers(self, if_text: str) -> NDArray[np.float64] | None:
        """The values if most are numbers, which then all must be. None for a column of text."""
        numbers = self.parsed
        if (strays := np.isnan(numbers) & ~self.absent).any():
            self._refuse_strays(strays, if_text)
            return None
        self._refuse_missing(self.absent)
        numbers[self.absent] = np.nan
        if (huge := np.abs(numbers) > FLOAT32_MAX).any():
            raise InputError(
                f"{self.where}, row {self.rows[huge.argmax()]}: the value is infinite, or too "
                f"large for float32 ({huge.sum():,} in this column). Correct those rows, or "
                f"{self.remedy}."
            )
        return numbers + 0.0  # -0.0 would hash unlike 0.0

    def text(self, declared: Sequence[int | str] | None = None) -> Text:
        """The values as categories."""
        self._refuse_missing(self.absent)
        if self.absent.any():
            codes = np.full(len(self.rows), -1)
            if self.absent.all():
                return Text([], codes)
            known = self.take(~self.absent).text(declared)
            codes[~self.absent] = known.codes
            return Text(known.names, codes)
        distinct, codes = self._distinct
        # An accent can be a character of its own, as macOS often writes it.
        names = [unicodedata.normalize("NFC", name) for name in distinct.to_pylist()]
        if all(name.lower() in ("true", "false") for name in names):
            names = [name.lower() for name in names]
        elif declared and isinstance(declared[0], int) and not np.isnan(self._parsed).any():
            names = [name_of(number) for number in self._parsed.tolist()]
        return _sorted(names, codes)

    def spelled(self) -> Text:
        """The values exactly as spelled, so that 007 and 7 differ, missing or not."""
        distinct, codes = self._distinct
        return _sorted(distinct.to_pylist(), codes)

    def identifiers(self) -> Text:
        self._refuse_missing(self.absent)
        return self.spelled()

    def prose(self) -> Text:
        """The values as free text."""
        self._refuse_missing(self.absent)
        distinct, codes = self._distinct
        return _sorted([text.replace("\r\n", "\n") for text in distinct.to_pylist()], codes)

    @property
    def has_leading_zeros(self) -> bool:
        return not self._is_stored_exactly and bool(
            _matches(self._distinct[0], r"^0+[1-9]\d*$").any()
        )

    @property
    def groupings(self) -> set[Form]:
        """How its numbers would read if a point parted thousands: 2.587, 413, or not at all."""
        distinct, codes = self._distinct
        known = codes[~self.absent]
        for sample in (known[:100], known):  # most columns are settled by their first values
            numbers = distinct.take(np.unique(sample))
            thousands = _matches(numbers, r"^[+-]?[1-9]\d{0,2}\.\d{3}$")
            hundreds = _matches(numbers, r"^[+-]?[1-9]\d{0,2}$")
            if not (thousands | hundreds | _matches(numbers, "^0$")).all():
                return {"ungrouped"}
        found: dict[Form, bool] = {
            "thousands": thousands.any().item(),
            "hundreds": hundreds.any().item(),
        }
        return {form for form, present in found.items() if present}

    @property
    def _is_stored_exactly(self) -> bool:
        return pa.types.is_integer(self.values.type) or pa.types.is_float64(self.values.type)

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

    @cached_property
    def _parsed(self) -> NDArray[np.float64]:
        """Each distinct value as a number, or NaN."""
        distinct = self._distinct[0]
        mark = "." if pa.types.is_floating(self.values.type) else self.decimal
        valid = pc.match_substring_regex(distinct, NUMBER.format(mark=f"[{mark}]"))
        numbers = pc.if_else(valid, pc.replace_substring(distinct, ",", "."), "nan")
        return numbers.cast(pa.float64()).to_numpy()

    def _refuse_strays(self, strays: NDArray[np.bool_], if_text: str) -> None:
        """Stop at a column of numbers with some spelled otherwise: it must not become one-hot."""
        distinct, codes = self._distinct
        displayed = _matches(distinct, DISPLAYED_NUMBER)[codes]
        if 2 * (strays & ~displayed).sum() > (~self.absent).sum():
            return
        first = int(strays.argmax())
        value = distinct[int(codes[first])].as_py()
        other = "." if self.decimal == "," else ","
        advice = "Correct it, list it in data.missing_values if it marks a missing value"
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

    def _refuse_missing(self, absent: NDArray[np.bool_]) -> None:
        if absent.any() and not self.fillable:
            raise InputError(
                f"{self.where}, row {self.rows[absent.argmax()]}: the value is missing "
                f'({absent.sum():,} in this column). Set data.missing = "drop" to leave such '
                'records out, or "mean" to fill in their features (data.missing_values names '
                f"further marks, such as -999), or {self.remedy}."
            )


def decimal_mark(columns: Sequence[pa.ChunkedArray]) -> str:
    """A comma if no number has a point, and some comma cannot be a thousands separator."""

    def count(pattern: str) -> int:
        found = (pc.sum(pc.match_substring_regex(column, pattern)).as_py() for column in columns)
        return sum(filter(None, found))

    commas = count(r"^[+-]?\d*,\d+([eE][+-]?\d+)?$")
    if (
        commas
        and commas > count(r"^[+-]?[1-9]\d{0,2},\d{3}$")
        and not count(r"^[+-]?(\d+\.\d*|\.\d+)([eE][+-]?\d+)?$")
    ):
        return ","
    return "."


def _matches(text: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return pc.match_substring_regex(text, pattern).to_numpy(zero_copy_only=False)


def _sorted(names: list[str], codes: NDArray[Any]) -> Text:
    """Sort the names, and merge those that have become equal."""
    positions = {name: position for position, name in enumerate(sorted(set(names)))}
    return Text(list(positions), np.array([positions[name] for name in names])[codes])
