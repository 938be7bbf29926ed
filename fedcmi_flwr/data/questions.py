"""Doubts about how to read the data, which are all asked at once, before training."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.data_keys import DataKeys

Answer = dict[str, Any]  # keys of [data], with their values
MOST_SHOWN = 30
# An answer adds to these keys, and replaces any other.
CUMULATIVE = ("ignore", "quantities", "categories", "missing_values", "skip_rows", "skip_files")


class Question(NamedTuple):
    """A doubt, and the answers that would settle it, with the likeliest first."""

    doubt: str
    answers: tuple[Answer, ...] = ()


class AmbiguousDataError(InputError):
    """The data can be read in several ways. `suggestion` holds the first answer to each doubt."""

    questions: Sequence[Question]
    suggestion: Answer


def setting(key: str, value: Any) -> Answer:
    """Return the answer that sets one key of [data]."""
    return {key: value}


def ask(questions: Sequence[Question], keys: DataKeys) -> None:
    """Raise one error with every doubt and the TOML that settles it, if there is any doubt."""
    if not questions:
        return
    lines = ["the data leaves some doubt about how to read it."]
    for number, question in enumerate(questions[:MOST_SHOWN], start=1):
        lines.append(f"{number}. {question.doubt}")
        for position, answer in enumerate(question.answers):
            lines.append(f"   {'or' if position else '  '} {' with '.join(_toml_lines(answer))}")
    if len(questions) > MOST_SHOWN:
        lines.append(f"There are {len(questions) - MOST_SHOWN:,} more.")
    suggestion = _combine((q.answers[0] for q in questions if q.answers), keys)
    if suggestion:
        lines += ["To take the first answer to each, set:", *_toml_lines(suggestion)]
    error = AmbiguousDataError("\n".join(lines))
    error.questions, error.suggestion = questions, suggestion
    raise error


def _combine(answers: Iterable[Answer], keys: DataKeys) -> Answer:
    combined: Answer = {}
    for answer in answers:
        for key, value in answer.items():
            earlier = combined.get(key, getattr(keys, key))
            combined[key] = _merge(earlier, value) if key in CUMULATIVE else value
    return combined


def _merge(earlier: Any, later: Any) -> Any:
    if isinstance(earlier, list) and isinstance(later, list):
        return list(dict.fromkeys([*earlier, *later]))
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {name: _merge(earlier.get(name), value) for name, value in later.items()}
    return later


def _toml_lines(answer: Answer) -> list[str]:
    return [f"data.{key} = {_toml(value)}" for key, value in answer.items()]


def _toml(value: Any) -> str:
    """Format a value on one line, which tomli-w does not do for tables and long lists."""
    if not isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    pairs = (
        f"{name if re.fullmatch(r'[A-Za-z0-9_-]+', name) else _toml(name)} = {_toml(item)}"
        for name, item in value.items()
    )
    return f"{{ {', '.join(pairs)} }}"
