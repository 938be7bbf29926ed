"""New rows of a table as a trained model's inputs, prepared as its training records were."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.data.labels import name_of
from fedcmi_flwr.errors import InputError


def table_inputs(frame: Any, description: Mapping[str, Any]) -> NDArray[np.float32]:
    import pandas as pd

    from fedcmi_flwr.data.tables.columns import MISSING

    if not isinstance(frame, pd.DataFrame):
        raise InputError("the model was trained on a table, so pass a DataFrame with its columns")
    columns = {str(name).strip().casefold(): frame[name] for name in frame}
    marks, inputs = description["missing_values"], []

    def cells(name: str) -> tuple[Any, Any]:
        """A column's values as text, and which are missing."""
        if name.casefold() not in columns:
            raise InputError(f"the DataFrame has no column {name!r}")
        column = columns[name.casefold()]
        own = (
            marks
            if isinstance(marks, list)
            else {k.casefold(): v for k, v in marks.items()}.get(name.casefold(), [])
        )
        text = column.astype(object).map(name_of).str.strip()
        numbers = pd.to_numeric(text, errors="coerce")
        is_marked = text.str.casefold().isin([*MISSING, "?", *(name_of(m).casefold() for m in own)])
        return text, column.isna() | is_marked | numbers.isin(
            [m for m in own if not isinstance(m, str)]
        )

    categories: dict[str, list[str]] = {}
    for feature in description["features"]:
        if feature.casefold() not in columns and "=" in feature:
            name, _, value = feature.partition("=")
            text, _ = cells(name)
            categories.setdefault(name, []).append(value)
            inputs.append(text == value)
            continue
        text, missing = cells(feature)
        mean, sd, *filled = description["scaling"].get(feature, (0.0, 1.0))
        numbers = pd.to_numeric(text.mask(missing), errors="coerce")
        can_fill = description["missing"] == "mean" and feature in description["scaling"]
        if (bad := numbers.isna() & ~(missing & can_fill)).any():
            raise InputError(
                f"the column {feature!r} has {text[bad].iloc[0]!r} in place of a number"
            )
        inputs.append((numbers.fillna(filled[0] if filled else mean) - mean) / sd)
    for name, values in categories.items():
        text, _ = cells(name)
        if (unknown := ~text.isin(values)).any():
            raise InputError(
                f"the column {name!r} has {text[unknown].iloc[0]!r}, "
                f"and the model knows {', '.join(values)}"
            )
    return np.column_stack(inputs).astype(np.float32)
