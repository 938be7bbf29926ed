"""What a table gets where its study names no model, or does not say how to train."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.nesting import dig, with_changes
from fedcmi_flwr.study.data_keys import FROM_PYTHON_TABLE, ON_NODES, TABLE_SUFFIXES, format_of

Keys = dict[str, Any]

LBFGS = "lbfgs"
# Under it, a client takes one step of rate 1 on all its records, which is minus its gradient.
FOR_LBFGS = {"model.name": "linear", "train.epochs": 1, "train.lr": 1.0, "train.rounds": 200}
_TRAINING = (
    *("model.", "train.", "optimizer.", "method.", "privacy."),
    *("evaluate.adapt", "data.transform"),
)
_SUIT_LBFGS = (
    "model.name",
    "train.rounds",
    "train.alone",
    "train.centralized",
    "train.diverged_above",
)
# For a study with no model: the same training with each site alone.
BASELINE = {
    "sweep": [{"train.alone": [False, True]}],
    "names": {"train.alone = false": "federated", "train.alone = true": "alone"},
}


def with_defaults(keys: Keys, given: Collection[str]) -> Keys:
    """Fill in one point's keys. A table with no model gets a linear one, and scores.

    Unless the study says how to train, that model is penalized and trained to convergence.
    """
    defaults: Keys = {}
    steps = [name for name in given if name.startswith(_TRAINING) and name not in _SUIT_LBFGS]
    if is_table(keys) and not any(name.startswith("model.") for name in given):
        defaults = {"model.name": "linear", "evaluate.scores": True}
        if not steps and "strategy.name" not in given:
            defaults |= {"strategy.name": LBFGS, "evaluate.count": 1}
    if LBFGS in (dig(keys, "strategy.name"), defaults.get("strategy.name")):
        if steps or dig(keys, "model.name") not in (None, "linear"):
            raise InputError(
                f'{min(steps, default="model.name")} has no effect: strategy.name = "{LBFGS}" '
                "trains a linear model on all the records at once, and finds its own steps."
            )
        defaults |= FOR_LBFGS
    return with_changes(keys, {name: defaults[name] for name in defaults.keys() - given})


def is_table(keys: Keys) -> bool:
    """Tell whether the records are rows of features with a label. Real nodes show it by a label."""
    source, label = dig(keys, "data.source"), dig(keys, "data.label")
    has_no_label = dig(keys, "data.task") in ("unlabelled", "next-token")
    if not isinstance(source, str) or dig(keys, "data.text") or has_no_label:
        return False
    if source == ON_NODES:
        return label is not None
    files = Path(source).rglob("*") if Path(source).is_absolute() else ()
    formats = {format_of(file) for file in (Path(source), *files)}
    has_others = not formats.isdisjoint((".npz", ".png", ".jpg", ".jpeg"))
    return source == FROM_PYTHON_TABLE or not (has_others or formats.isdisjoint(TABLE_SUFFIXES))
