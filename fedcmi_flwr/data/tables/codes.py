"""Warnings about values that are codes, but are read as quantities or as categories."""

import re

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.data.labels import FEW_CLASSES, name_of
from fedcmi_flwr.data.tables.columns import NUMBER, Form, Text

FEWEST_RECORDS = 20
NINES = [float("9" * digits + end) for digits in range(1, 10) for end in ("", ".9", ".99")]
CODE_NAME = r"(.*[\W_])?(id|ID|Id|(?i:zip|zip.?code|post(al)?.?code|plz|mrn))|.*[a-z](Id|ID)"
DATE = r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|[A-Za-z]{3})[-/. ]\d{2,4})([ T].*)?"
PLACEHOLDER = r"(?i)[-–—._*/ ]+|unknown|missing|n\.a\.?|n\.?d\.?|#[a-z/0]+[!?]"


def missing_code(name: str, values: NDArray[np.float64]) -> str | None:
    """A warning if the lowest or highest value is one such as -999, and stands apart."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    nines = np.isin(np.abs(distinct), NINES)
    for end in (0, -1) if len(distinct) > 2 else ():
        code, count = distinct[end], counts[end]
        # One code must not hide another, as 999 would -999.
        rest = distinct[(distinct != code) & ~(nines & (np.abs(distinct) >= 99))]
        if len(rest) < 2:
            continue
        gap, spread = np.abs(rest - code).min(), np.ptp(rest)
        if code == -1:
            apart = count > 2 and rest[0] >= 1
        else:
            # A single digit, or a value seen once, is more easily a measurement.
            often, long = count > 2, abs(code) >= 99
            far = gap > spread / 4 if often and long else gap >= spread and (often or long)
            wrong_sign = code < 0 and ((rest >= 0) | (rest == -1)).all()
            apart = nines[end] and (far or (wrong_sign and (often or long)))
        if apart:
            spelled = name_of(float(code))
            return (
                f"Column {name!r} has {spelled} in {count:,} rows, apart from its other values. If "
                "that marks a missing value, set data.missing, and data.missing_values = "
                f'{{ "{name}" = [{spelled}] }}. If not, add "{name}" to data.quantities.'
            )
    return None


def code_as_quantity(name: str, values: NDArray[np.float64], forms: frozenset[Form]) -> str | None:
    known = values[~np.isnan(values)]
    if "categorical" in forms and len(np.unique(known)) > 2:
        return (
            f"Column {name!r} is stored as categories, but they are numbers, so it is used as a "
            "quantity. List its values in data.categories, or add it to data.quantities."
        )
    if len(known) < FEWEST_RECORDS or (known % 1).any() or known.min() < 0:
        return None
    distinct = np.unique(known)
    low, high = int(distinct[0]), int(distinct[-1])
    shortest = 10.0 ** (len(str(high)) - 1)  # with as many digits as the highest
    month, day = distinct // 100 % 100, distinct % 100
    if len(distinct) < 3:  # two values are an indicator, whatever they stand for
        return None
    if "leading zeros" in forms:
        sign = "has leading zeros, as a postcode, an id or a date has"
    elif (
        low > 1900_00_00
        and high < 2100_00_00
        and month.max() <= 12
        and day.max() <= 31
        and (month * day).all()
    ):
        sign = "looks like dates written as year, month and day"
    elif len(distinct) == len(known) and high >= 10**5 and (distinct >= shortest).mean() > 0.8:
        sign = "has a different long number in every row, as an id has"
    elif re.fullmatch(CODE_NAME, name):
        sign = "is named like an id or a postcode"
    else:
        return None
    return (
        f'Column {name!r} is used as a quantity, but {sign}. Add "{name}" to data.ignore, or list '
        "its values in data.categories. If it is a quantity, add it to data.quantities."
    )


def thousands_as_decimals(name: str, forms: frozenset[Form]) -> str | None:
    if not {"thousands", "hundreds"} <= forms or "ungrouped" in forms:
        return None
    return (
        f"Column {name!r} has whole numbers under 1000, and others like 2.587, which are read as "
        "decimals. If that point parts thousands, write them without it. If not, set "
        'data.decimal = ".".'
    )


def code_as_categories(name: str, text: Text) -> str | None:
    names = text.names
    words = [own for own in names if not re.match(NUMBER.format(mark="[.,]"), own)]
    if len(words) == 1 < len(names) - 1 and re.fullmatch(PLACEHOLDER, words[0]):
        return (
            f"Column {name!r} holds numbers and {words[0]!r}, and each is a category. If that "
            "marks a missing value, list it in data.missing_values. If not, list all the values "
            "in data.categories."
        )
    if len(names) > 2 and all(re.fullmatch(DATE, own) for own in names):
        likeness, instead = "dates", "turn it into a number of days"
    elif len(names) > FEW_CLASSES and all(re.search(r"\d", own) for own in names):
        likeness, instead = "ids or postcodes", "group its values"
    else:
        return None
    return (
        f"Column {name!r} looks like {likeness}, and becomes {len(names)} unrelated categories. "
        f'Add "{name}" to data.ignore, or {instead}. To keep them, list them in data.categories.'
    )
