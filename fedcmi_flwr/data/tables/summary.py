"""What was read, as lines to print. They quote values, so they never leave a real node."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedcmi_flwr.data.tables.cells import Values
from fedcmi_flwr.data.tables.columns import ColumnReader

MOST_COLUMNS = 200
MOST_VALUES = 4


def summarize(
    values: Mapping[str, Values],
    client: NDArray[np.str_] | None,
    classes: Sequence[str] | None,
    reader: ColumnReader,
) -> tuple[str, ...]:
    """Return a line for each column, with its role, type, missing count and range."""
    roles = reader.roles
    rows = [("column", "role", "type", "missing", "values")]
    for name, cells in list(values.items())[:MOST_COLUMNS]:
        if name == roles.text:
            kind, span = "text", f"up to {max(map(len, pd.unique(cells))):,} characters"
        elif name in roles.labels and classes:
            kind, span = "classes", _some(classes)
        elif isinstance(cells, pd.Categorical):
            kind = "names" if name == roles.client else "categories"
            span = _some(cells.categories.tolist())
        elif np.isnan(cells).all():
            kind, span = "number", "none"
        else:
            kind, span = "number", f"{_short(np.nanmin(cells))} to {_short(np.nanmax(cells))}"
        rows.append((name, roles.role(name), kind, f"{reader.missing[name]:,}", span))
    rows += [(name, "left out", "", "", reason) for name, reason in reader.left_out.items()]
    widths = [max(len(row[place]) for row in rows) for place in range(len(rows[0]))]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if len(values) > MOST_COLUMNS:
        lines.append(f"  and {len(values) - MOST_COLUMNS:,} more columns")
    lacking = [name for name in roles.features if name in values and reader.missing[name]]
    if reader.keys.fills and any(isinstance(values[name], np.ndarray) for name in lacking):
        marked = ", and marked by an indicator" if reader.keys.missing == "indicator" else ""
        lines.append(f"  A missing number is filled in with its column's mean{marked}.")
    if reader.keys.fills and any(isinstance(values[name], pd.Categorical) for name in lacking):
        lines.append("  A missing category is a category of its own.")
    if unlabelled := max((reader.missing[name] for name in roles.labels), default=0):
        lines.append(f"  {unlabelled:,} more records have no label, and are left out.")
    title = f"Read {len(next(iter(values.values()))):,} records"
    if client is not None:
        title += f" of {len(pd.unique(client)):,} clients"
    return (f"{title}:", *lines)


def _short(number: float) -> str:
    return f"{number:.0f}" if 1e5 <= abs(number) < 1e15 else f"{number:g}"


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(name[:20] for name in names[:MOST_VALUES])
    return f"{shown}, ... ({len(names):,})" if len(names) > MOST_VALUES else shown
