"""Which records of a table are kept despite missing values, and what is said of the rest."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedcmi_flwr.data.dataset import MissingCounts
from fedcmi_flwr.data.questions import setting
from fedcmi_flwr.data.tables.cells import Flags, Values
from fedcmi_flwr.data.tables.columns import ColumnReader
from fedcmi_flwr.data.tables.table import listed
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.remarks import Remark


def kept_records(
    values: Mapping[str, Values], client: NDArray[np.str_] | None, reader: ColumnReader
) -> tuple[Flags, MissingCounts]:
    """Apply data.missing. Return the records that stay, and the counts of what is missing."""
    records = len(next(iter(values.values())))
    masks = {name: mask for name, cells in values.items() if (mask := pd.isna(cells)).any()}
    if reader.roles.client and client is not None and (client != "").all():
        masks.pop(reader.roles.client, None)  # the files name the clients
    if reader.keys.missing == "refuse":
        _ask(masks, reader)
    sites = pd.Categorical(np.full(records, "") if client is None else client)
    fillable = () if reader.keys.missing == "drop" else reader.roles.features
    fatal = {name: mask for name, mask in masks.items() if name not in fillable}
    kept = ~np.any([np.zeros(records, bool), *fatal.values()], axis=0)
    causes = listed(f"{name!r} ({mask.sum():,})" for name, mask in fatal.items())
    if not kept.any():
        raise InputError(
            f"no record is left, since values are missing in {causes}. Leave such features out "
            'with data.ignore, or set data.missing = "mean".'
        )
    if fatal:
        text = f"{(~kept).sum():,} of {records:,} records are left out, for lack of {causes}."
        if client is not None and (thinned := _mostly(sites, ~kept)):
            text += f" That is most or all of the records of {listed(map(repr, thinned))}."
        reader.remarks.append(Remark("records-dropped", text))
    lacking = [
        repr(name) if client is None else f"{name!r} at {listed(map(repr, where))}"
        for name, mask in masks.items()
        if name not in fatal and (where := _mostly(sites[kept], mask[kept]))
    ]
    if lacking:
        text = (
            f"Most values are missing, and filled in alike, for {'; '.join(lacking)}. That can "
            "widen the participation gap. data.ignore leaves a column out."
        )
        reader.remarks.append(Remark("mostly-filled-in", text))
    counts = tuple(
        (name, site, count)
        for name, mask in masks.items()
        for site, count in zip(sites.categories, _by_site(sites, mask).tolist(), strict=True)
        if count
    )
    return kept, counts


def _ask(masks: Mapping[str, Flags], reader: ColumnReader) -> None:
    names = [name for name in masks if reader.missing[name]]
    if names:
        counts = listed(f"{name!r} ({reader.missing[name]:,})" for name in names)
        reader.ask(
            f"Values are missing in {counts}, for one in {reader.first_missing[names[0]]}. Fill in "
            "features with their mean, or drop those records? One without its label or client is "
            "dropped either way. data.missing_values names further marks, such as -999.",
            setting("missing", "mean"),
            setting("missing", "drop"),
        )


def _by_site(sites: pd.Categorical, mask: Flags) -> NDArray[np.int64]:
    return np.bincount(sites.codes[mask], minlength=len(sites.categories))


def _mostly(sites: pd.Categorical, mask: Flags) -> list[str]:
    """Return the clients for over half of whose records the mask holds."""
    return sites.categories[_by_site(sites, mask) > _by_site(sites, ~mask)].tolist()
