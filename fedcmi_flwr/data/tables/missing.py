"""Which records of a table are kept despite missing values, and what is said of the rest."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.data.dataset import MissingCounts
from fedcmi_flwr.data.tables.columns import Column, Text
from fedcmi_flwr.errors import InputError

MOST_NAMED = 5


@dataclass(frozen=True, eq=False)
class Kept:
    rows: NDArray[np.bool_]
    counts: MissingCounts
    warnings: tuple[str, ...]


def kept_records(
    columns: Mapping[str, Column], fillable: list[str], client: str | None, file: str
) -> Kept:
    """The records that lack no value, except in the `fillable` columns."""
    absent = {name: column.absent for name, column in columns.items() if column.absent.any()}
    records = len(next(iter(columns.values())).rows)
    sites = columns[client].spelled() if client else Text([""], np.zeros(records, np.int64))
    counts = tuple(
        (name, site, count)
        for name, mask in absent.items()
        for site, count in zip(sites.names, _by_site(sites, mask).tolist(), strict=True)
        if count
    )
    fatal = {name: mask for name, mask in absent.items() if name not in fillable}
    kept = np.ones(records, bool)
    for mask in fatal.values():
        kept &= ~mask
    causes = _some([f"{name!r} ({mask.sum():,})" for name, mask in _worst_first(fatal)])
    if not kept.any():
        raise InputError(
            f"{file} has no record left: values are missing in {causes}. Leave such features out "
            'with data.ignore, or set data.missing = "mean".'
        )
    warnings = []
    if fatal:
        warning = (
            f"{(~kept).sum():,} of {records:,} records of {file} are left out for missing values "
            f"in {causes}."
        )
        if client and (thinned := _mostly(sites, ~kept)):
            warning += f" That is most or all of the records of {thinned}."
        warnings.append(warning)
    left = Text(sites.names, sites.codes[kept])
    lacking = {name: _mostly(left, absent[name][kept]) for name in absent if name in fillable}
    if any(lacking.values()):
        places = [f"{n!r} at {own}" if client else repr(n) for n, own in lacking.items() if own]
        warnings.append(
            f"In {file}, most values are missing, and filled in alike, for {_some(places, '; ')}. "
            "That can widen the participation gap. data.ignore leaves a column out."
        )
    return Kept(kept, counts, tuple(warnings))


def _by_site(sites: Text, mask: NDArray[np.bool_]) -> NDArray[np.int64]:
    return np.bincount(sites.codes[mask], minlength=len(sites.names))


def _mostly(sites: Text, mask: NDArray[np.bool_]) -> str:
    """The sites where it holds for over half of the records."""
    most = _by_site(sites, mask) > _by_site(sites, ~mask)
    return _some([repr(sites.names[site]) for site in np.flatnonzero(most)])


def _worst_first(masks: Mapping[str, NDArray[np.bool_]]) -> list[tuple[str, NDArray[np.bool_]]]:
    return sorted(masks.items(), key=lambda item: -item[1].sum())


def _some(items: list[str], between: str = ", ") -> str:
    rest = len(items) - MOST_NAMED
    return between.join(items[:MOST_NAMED]) + (f" and {rest:,} more" if rest > 0 else "")
