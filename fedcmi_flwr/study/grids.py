"""The `[tune]` tables of a study file: the values to try for each key."""

from collections.abc import Sequence
from typing import Any

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.nesting import dig, flatten

Grid = dict[str, list[Any]]
TUNED = "tuned"  # a point's setting of a key that it tunes
# These say how to train. The others say what is measured, and on whom.
_TUNABLE = (
    *("model.", "optimizer.", "method.", "strategy.", "train.", "app.config."),
    *("privacy.clip", "evaluate.adapt"),
)
_NOT_TUNABLE = ("model.losses", "train.alone", "train.centralized", "train.diverged_above")


def take_grid(keys: dict[str, Any], overrides: dict[str, Any]) -> Grid:
    """Remove the `tune` table from some keys and their overrides, and return it checked."""
    table = overrides.pop("tune", keys.pop("tune", {}))
    if not isinstance(table, dict):
        raise InputError('tune: should be a table, with lines such as "train.lr" = [0.1, 0.3]')
    grid = dict(flatten(table))
    for source in keys, overrides:
        for key in [key for key in source if key.startswith("tune.")]:
            grid[key.removeprefix("tune.").strip('"')] = source.pop(key)
    for key, values in grid.items():
        if not key.startswith(_TUNABLE) or key in _NOT_TUNABLE:
            raise InputError(
                f"tune: {key} cannot be tuned, since it is no key of how a model trains, such as "
                "train.lr, strategy.options.eta or app.config.lr"
            )
        if not isinstance(values, list) or len(set(map(repr, values))) < max(len(values), 2):
            raise InputError(f"tune: {key} needs a list of at least two values, each given once")
    return grid


def check_grids(grids: Sequence[Grid], tune: Grid, keys: dict[str, Any]) -> None:
    """Refuse a line of `[tune]` that no sweep uses, and a key that tuning always replaces."""
    for key, values in tune.items():
        if not any(grid.get(key) == values for grid in grids):
            raise InputError(f"tune: {key} has no effect, since every sweep has its own")
    for key in grids[0]:
        if dig(keys, key) is not None and all(key in grid for grid in grids):
            raise InputError(f"{key} has no effect, since every point tunes it. Remove one.")
