"""How large a study may be. A key that is only ever compared, as a batch's size is, needs no limit.

These are no part of the keys' types, so that a stored study is never held to them.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.limits import Limit
from fedcmi_flwr.helpers.nesting import dig
from fedcmi_flwr.study.keys import KEYS, Study

FILE = Limit(16 * 2**20, "bytes", "Is it a study's TOML file?")
DEPTH = Limit(100, "levels of tables and lists")
DIGITS = Limit(100, "digits")
TABLE_POINTS = Limit(1000, "points in a table")
POINTS = Limit(100_000, "points in all tables")
RUNS = Limit(100_000, "runs at a point")
ALL_RUNS = Limit(10**7, "runs at all points", "Divide the sweeps among several studies.")
LAYERS = Limit(10_000, "layers")
EVALUATED = Limit(10**6, "evaluated rounds")
EPOCHS = Limit(10**10, "epochs in a run")
ROUND = Limit(10**10, "records for a client to visit in a round")
VISITS = Limit(10**16, "records to visit at a point")
LOSSES = Limit(10**12, "losses to store at a point")
LEAST_NOISE = 1e-140  # below it, epsilon overflows

_FLOAT32 = Limit(3.4e38, "", "Training is in float32.")
BY_KEY = {
    "population.clients": Limit(10**9, "clients"),
    "population.samples": Limit(10**9, "records"),
    "population.alpha": Limit(1e300, "", 'For clients that are all alike, the partition is "iid".'),
    "model.hidden": Limit(10**8, "units in a layer"),
    "train.rounds": Limit(10**8, "rounds"),
    "train.epochs": Limit(10**7, "epochs"),
    "train.lr": _FLOAT32,
    "privacy.noise": _FLOAT32,
    "privacy.clip": _FLOAT32,
    "evaluate.adapt": Limit(10**7, "epochs"),
}
_LONG_KEY = re.compile(rf"(?m)^[\[ \t]*+(?:[\w\"' \t-]++\.){{{DEPTH.most + 1}}}")


def check_toml(text: str, subject: str) -> None:
    """Before parsing, whose time and memory grow with the square of a dotted key's parts."""
    if _LONG_KEY.search(text):
        raise InputError(f"{subject}: at most {DEPTH}")


def check_values(value: Any, path: tuple[str, ...] = (), depth: int = 0) -> None:
    """Before anything copies or prints a study's keys: their depth, numbers and text."""
    if isinstance(value, int | str):
        _check_scalar(value, ".".join(path))
    elif depth > DEPTH.most:
        raise InputError(f"{'.'.join(path[:2])}: at most {DEPTH}")
    elif isinstance(value, Mapping):
        for key, own in value.items():
            if not isinstance(key, str):
                raise InputError(f"{'.'.join(path) or 'study'}: a key must be text, not {key!r}")
            _check_scalar(key, ".".join(path) or "study")
            check_values(own, (*path, *key.split(".")), depth + 1 + key.count("."))
    elif isinstance(value, list | tuple):
        for own in value:
            check_values(own, path, depth + 1)


def _check_scalar(value: int | str, key: str) -> None:
    if key.count(".") > DEPTH.most:
        raise InputError(f"{key[:40]}: at most {DEPTH}")
    if isinstance(value, int) and abs(value) >= 10 ** int(DIGITS.most):
        raise InputError(f"{key}: a whole number has at most {DIGITS}")
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise InputError(f"{key}: {value!r:.80} is not text in UTF-8")


def check_sizes(studies: Sequence[Study]) -> None:
    """All that shows without the data. Where a pool decides a size, this takes its least."""
    total = 0
    for study in studies:
        _check_keys(study)
        design, population = study.design, study.population
        by_kind = {"paper": design.draws * design.repeats, "crossval": 10 * design.blocks}
        runs, is_drawn = by_kind.get(design.kind, design.most_runs), _applies(study, "samples")
        seats = [2 * population.samples, 2 * population.clients] if is_drawn else [2, 2]
        check_point(study, runs, seats[0] * seats[1], seats[0])
        total += runs
    ALL_RUNS.check(total, "sweep")


def check_point(study: Study, runs: int, records: int, largest: int) -> None:
    """Given its runs, a run's records, and those of its largest client. Half count as trained."""
    design, train = study.design, study.train
    keys = {"paper": "design.draws x design.repeats", "crossval": "design.blocks"}
    RUNS.check(runs, keys.get(design.kind, "design.max_runs" if design.margin else "design.runs"))
    evaluated, epochs = min(study.evaluate.count, train.rounds), train.rounds * train.epochs
    EVALUATED.check(evaluated, "evaluate.count")
    EPOCHS.check(epochs, "train.rounds x train.epochs")
    LOSSES.check(runs * records * evaluated, "runs x a run's records x evaluate.count")
    adapts = study.adapt if isinstance(study.adapt, int) else 0
    for key, own in {"train.epochs": train.epochs, "evaluate.adapt": adapts}.items():
        ROUND.check(own * largest // 2, f"{key} x a client's records")
    visits = runs * (epochs + 2 * adapts * evaluated) * records // 4
    VISITS.check(visits, "runs x a run's records x train.rounds x train.epochs")


def _applies(study: Study, name: str) -> bool:
    return KEYS[f"population.{name}"].applies(study)


def _check_keys(study: Study) -> None:
    keys = study.model_dump(include={name.partition(".")[0] for name in BY_KEY})
    for name, limit in BY_KEY.items():
        value = dig(keys, name) if KEYS[name].applies(study) else None
        if isinstance(value, list):
            LAYERS.check(len(value), name)
            value = max(value, default=0)
        if isinstance(value, int | float):
            limit.check(value, name)
    if study.privacy.level != "none" and study.privacy.noise < LEAST_NOISE:
        raise InputError(f"privacy.noise: at least {LEAST_NOISE}, not {study.privacy.noise}")
