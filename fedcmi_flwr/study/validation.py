"""From a user's keys to a `Study`, or to an error that names the key at fault."""

import difflib
import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.nesting import dig
from fedcmi_flwr.study.defaults import LBFGS, with_defaults
from fedcmi_flwr.study.keys import FOR_APPS, KEYS, MOST_RUNS, NO_KEYS, Study, is_reference

MOST_LEVELS = 100  # of tables and lists


def check_storable(value: Any, key: str = "", level: int = 0) -> None:
    """Refuse what could not be copied, printed or stored as JSON, before anything tries to."""
    subject = key[:80] or "study"
    if level > MOST_LEVELS:
        raise InputError(f"{subject}: at most {MOST_LEVELS} levels of tables and lists")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise InputError(f"{subject}: this number is too large")
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise InputError(f"{subject}: {value!r:.80} is not text in UTF-8")
    if isinstance(value, Mapping):
        for name, item in value.items():
            if not isinstance(name, str):
                raise InputError(f"{subject}: a key must be text, not {name!r}")
            check_storable(name, key)
            check_storable(item, f"{key}.{name}".lstrip("."), level + 1 + name.count("."))
    elif isinstance(value, list | tuple):
        for item in value:
            check_storable(item, key, level + 1)


def given_keys(keys: Mapping[str, Any]) -> set[str]:
    """Return the dotted names of the keys that these nested tables give."""
    return {name for name in KEYS if dig(keys, name) not in (None, [], {})}


def validate(keys: dict[str, Any]) -> Study:
    """Return the study of one point's keys, or raise InputError."""
    if internal := {name for name in NO_KEYS if dig(keys, name) is not None}:
        raise InputError(f"{min(internal)}: unknown key")
    given = sorted(given_keys(keys))
    try:
        study = Study.model_validate(with_defaults(keys, given))
    except ValidationError as error:
        # A key that takes several types fails once for each.
        problems = defaultdict(list)
        for subject, problem in map(_explain, error.errors()):
            problems[subject].append(problem)
        lines = (subject + ", or ".join(texts) for subject, texts in problems.items())
        raise InputError("\n".join(lines)) from None
    is_open = study.strategy.name != LBFGS and study.privacy.level == "none" and not study.app
    study = study.model_copy(update={"finds_rate": is_open and "train.lr" not in given})
    for name in given:
        _check_size(name, dig(keys, name))
    if study.design.kind == "paper" and study.design.draws * study.design.repeats > MOST_RUNS:
        raise InputError(f"design.draws x design.repeats: at most {MOST_RUNS:,} runs")
    if study.app:
        if idle := [name for name in given if not name.startswith(FOR_APPS)]:
            raise InputError(
                f"{idle[0]} has no effect: an app brings its own data, model and training. "
                "Change its run config with app.config."
            )
        noted = ("population.clients", "population.samples")
    elif any(map(is_reference, (study.method.name, study.optimizer.name, study.adapt))):
        noted = ("train.", "optimizer.")
    else:
        return study
    given = [name for name in given if name.startswith(noted) and KEYS[name].identity]
    return study.model_copy(update={"given": given})


def _check_size(name: str, value: Any) -> None:
    for number in value if isinstance(value, list) else [value]:
        if isinstance(number, int | float) and number > KEYS[name].most:
            raise InputError(f"{name}: at most {KEYS[name].most:,}, not {number}")


def _explain(detail: ErrorDetails) -> tuple[str, str]:
    """Return the start of a line about one of pydantic's errors, and what is wrong."""
    key = ".".join(map(str, detail["loc"][:2]))
    match detail["type"]:
        case "value_error":
            return "", str(detail["ctx"]["error"])
        case "extra_forbidden":
            return f"{key}: ", f"unknown key. {_suggest(key)}"
        case "model_type":
            return f"{key}: ", f"should be a table, written [{key}]"
    return f"{key} = {detail['input']!r:.200}: ", detail["msg"].removeprefix("Input ")


def _suggest(unknown: str) -> str:
    """Name the same key in another table, or a similar one, or else all those in its table."""
    table, _, leaf = unknown.rpartition(".")
    known = dict.fromkeys(
        ["sweep", "tune", "names", *(key.partition(".")[0] for key in KEYS), *KEYS]
    )
    siblings = [key for key in known if key.rpartition(".")[0] == table]
    elsewhere = [key for key in known if key.rpartition(".")[2] == leaf.lower()]
    if close := elsewhere or difflib.get_close_matches(unknown.lower(), siblings, cutoff=0.8):
        return f"Did you mean {close[0]}?"
    return f"Known keys: {', '.join(siblings)}"
