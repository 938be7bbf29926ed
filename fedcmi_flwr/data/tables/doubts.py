"""Signs that a row is no record, or that a column is not the measurement that it seems."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedcmi_flwr.data.labels import FEW_CLASSES, is_zero_or_one, name_of
from fedcmi_flwr.data.tables.cells import Flags, Numbers, as_text, holds_numbers, matches

FEWEST_RECORDS = 20  # in fewer, any column can look like anything
FEWEST_TERMS = 10  # of a sum that is no coincidence, in a row that nothing else marks
MOST_CATEGORIES = 100
MOST_CODES = 3  # for missing values, at one end of a column
COPY_CORRELATION = 0.9999
RECORDS_A_VALUE = 10  # with fewer, repeated records alone would tie values to labels
MOST_CHANGES = 0.05  # of the label changes that a feature without any information would leave
FEWEST_CHANGES = 14  # to expect so many and see none has a probability of about one in a million
SAMPLE = 200_000

TOTAL = r"((grand|sub) ?)?(totals?|sums?|summe|gesamt|mean|average):?"
NINES = r"-?(9+[78]?|888+|777+)(\.9+)?"
ID_NAME = r"(.*[\W_])?(id|ID|Id|(?i:zip|zip.?code|post(al)?.?code|plz|mrn))|.*[a-z](Id|ID)"
DATE = r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|[A-Za-z]{3})[-/. ]\d{2,4})([ T].*)?"
TIME = r"(-?\d+ days? \+?)?\d\d?:\d\d(:[\d.]+)?"
DATE_AS_NUMBER = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"


def starts_with_units(numbers: Numbers, missing: Flags) -> bool:
    """Tell whether the first row has words, and no number, above the columns of numbers.

    Args:
        numbers: Some rows of the table, from the first on.
    """
    is_numeric = np.isfinite(numbers[1:]).sum(axis=0) > max(1, len(numbers) // 2)
    has_words = not missing[0, is_numeric].all()
    return bool(is_numeric.sum() > 1 and has_words and np.isnan(numbers[0, is_numeric]).all())


def ends_with_totals(frame: pd.DataFrame, columns: Sequence[Numbers]) -> bool:
    """Tell whether the last row alone says "total", or holds the sum of a column."""
    is_marked = any(
        isinstance(cell, str)
        and re.fullmatch(TOTAL, cell.strip(), re.IGNORECASE)
        and (frame[name] == cell).sum() == 1
        for name, cell in frame.iloc[-1].items()
    )
    for numbers in columns:
        terms = numbers[:-1][np.isfinite(numbers[:-1]) & (numbers[:-1] != 0)]
        is_long = len(terms) >= FEWEST_TERMS and terms.min() > 0
        if is_long and np.isclose(numbers[-1], terms.sum(), rtol=1e-9, atol=0):
            return True
    return is_marked


def missing_codes(numbers: Numbers) -> list[float]:
    """Return the values at a column's ends that stand apart as -999 or 99 would."""
    distinct, counts = np.unique(numbers[np.isfinite(numbers)], return_counts=True)
    is_ordinary = np.ones(len(distinct), bool)  # one code must not hide another, as 999 would -999
    for index in np.r_[:MOST_CODES, -MOST_CODES:0] if len(distinct) > MOST_CODES else ():
        is_ordinary[index] = not (abs(distinct[index]) >= 97 and _is_nines(distinct[index]))
    codes = []
    for order in (np.arange(len(distinct)), np.arange(len(distinct))[::-1]):
        for size in range(min(MOST_CODES, len(distinct) - 2), 0, -1):
            end, rest = order[:size], np.sort(order[size:][is_ordinary[order[size:]]])
            if len(rest) > 1 and all(
                _stands_apart(distinct[i], counts[i], distinct[rest], counts[rest]) for i in end
            ):
                codes += distinct[end].tolist()
                break
    return [int(code) if code.is_integer() else code for code in codes]


def _is_nines(value: float) -> bool:
    return bool(re.fullmatch(NINES, name_of(float(value))))


def _stands_apart(code: float, count: int, rest: Numbers, counts: NDArray[np.int64]) -> bool:
    is_nines, is_repeated, is_long = _is_nines(code), count > 2, abs(code) >= 97
    is_low = code <= 0 and code < rest[0] and code % 1 == 0
    if not (is_nines or is_low) or not (is_repeated or is_long):
        return False
    gap, spread = max(rest[0] - code, code - rest[-1]), rest[-1] - rest[0]
    if code < 0 <= rest[0] and gap > 1:  # the only values of the wrong sign
        return bool(is_nines or gap >= 2 * np.median(np.diff(rest)))
    if is_nines:
        return bool(gap > spread / 4 if is_repeated and is_long else gap >= spread)
    if len(rest) < FEWEST_TERMS or (code == 0 and count < 0.02 * counts.sum()):
        return False
    lower, upper = rest[np.searchsorted(counts.cumsum(), np.array([0.25, 0.75]) * counts.sum())]
    beyond_fence = code < lower - 3 * (upper - lower)  # Tukey's "far out"
    return bool(is_repeated and beyond_fence and gap > upper - lower > 0)


def counts_rows(numbers: Numbers) -> bool:
    """Tell whether the numbers are consecutive and whole, in any order."""
    if len(numbers) < FEWEST_RECORDS or np.ptp(numbers) != len(numbers) - 1:
        return False
    return not (numbers % 1).any() and len(np.unique(numbers)) == len(numbers)


def why_a_code(column: pd.Series, numbers: Numbers) -> str | None:
    """Return why whole numbers seem to be ids, postcodes or dates, or None.

    Args:
        column: The cells as they are spelled, indexed by file and row.
    """
    is_known = ~np.isnan(numbers)
    known = numbers[is_known]
    if len(known) < FEWEST_RECORDS or (known % 1).any() or known.min() < 0:
        return None
    distinct = np.unique(known)
    if len(distinct) < 3:  # two values are an indicator, whatever they stand for
        return None
    if re.fullmatch(ID_NAME, str(column.name)):
        return "is named like an id or a postcode"
    if not holds_numbers(column) and matches(as_text(column), r"0+[1-9]\d*").any():
        return "has leading zeros, as an id or a postcode has"
    if all(re.fullmatch(DATE_AS_NUMBER, name_of(value)) for value in distinct.tolist()):
        return "looks like dates written as year, month and day"
    digits = np.floor(np.log10(distinct[-1]))
    if len(distinct) == len(known) and digits >= 5 and (distinct >= 10**digits).mean() > 0.8:
        return "has a different long number in every row, as an id has"
    steps = np.diff(known)[np.diff(column.index.codes[0][is_known]) == 0]  # within each file
    if len(steps) >= FEWEST_RECORDS - 1 and ((steps > 0).all() or (steps < 0).all()):
        return "only ever rises or falls, as a row number does"
    return None


def why_no_categories(names: Sequence[str], records: int) -> str | None:
    """Return why texts seem to be ids, dates or prose, or None."""
    if len(names) > 2 and all(re.fullmatch(f"{DATE}|{TIME}", name) for name in names):
        return "holds dates or times, which as categories would have no order"
    if len(names) > min(MOST_CATEGORIES, max(FEW_CLASSES, records // 2)):
        return f"has {len(names):,} distinct texts. If they are to be learnt from, set data.text"
    return None


def names_clients(values: NDArray[Any], clients: NDArray[np.int64]) -> bool:
    """Tell whether each client has one whole number, which no other client has."""
    if len(values) < FEWEST_RECORDS or np.ptp(values) == 0 or (values % 1).any():
        return False
    value_of = np.zeros(clients.max() + 1, values.dtype)
    value_of[clients] = values
    is_constant = bool((value_of[clients] == values).all())
    return is_constant and len(np.unique(values)) == len(np.unique(clients))


def gives_label(values: NDArray[Any], y: NDArray[Any], *, ordered: bool) -> bool:
    """Tell whether a feature alone determines the label, but for a few records at most.

    Sorted by such a feature, neighbours have the same label, or the labels are in order too.

    Args:
        ordered: Whether the values are quantities, and not the positions of categories.
    """
    if len(values) < FEWEST_RECORDS or np.ptp(values) == 0:
        return False
    # Shuffled first, or ties would keep the order of a file that is sorted by its label.
    rows = np.random.default_rng(0).permutation(len(values))[:SAMPLE]
    rows = rows[np.argsort(values[rows], kind="stable")]
    values, y = values[rows], y[rows]
    if y.ndim == 1:
        return _seldom_changes(values, y, by_thresholds=ordered)
    return any(
        _seldom_changes(values, target, by_thresholds=ordered and is_zero_or_one(target))
        or abs(np.corrcoef(values, target)[0, 1]) > COPY_CORRELATION
        or (ordered and _is_monotone(target))
        for target in y.T
        if np.ptp(target)
    )


def _seldom_changes(values: NDArray[Any], y: NDArray[Any], *, by_thresholds: bool) -> bool:
    shares = np.unique(y, return_counts=True)[1] / len(y)
    rate = 1 - (shares**2).sum()  # at which unrelated neighbours differ
    changes, ties = np.diff(y) != 0, np.diff(values) == 0
    if RECORDS_A_VALUE * (1 + (~ties).sum()) <= len(y):
        seen, expected = changes[ties].sum(), rate * ties.sum()
    elif by_thresholds and RECORDS_A_VALUE * len(shares) <= len(y):
        seen, expected = changes.sum() - (len(shares) - 1), rate * len(changes)
    else:
        return False
    return bool(expected >= FEWEST_CHANGES and seen <= MOST_CHANGES * expected)


def _is_monotone(target: NDArray[Any]) -> bool:
    steps = np.diff(target)
    steps = steps[steps != 0]
    return len(steps) >= FEWEST_RECORDS and bool((steps > 0).all() or (steps < 0).all())
