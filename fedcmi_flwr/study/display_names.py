"""What a study's swept keys, their values and its points are called wherever people read them.

A study's `[names]` table maps what would be printed to what is printed instead. It is no part of
the study's identity. A "setting" here is one point's swept keys with their values.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, Self

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.nesting import flatten

Settings = Mapping[str, Any]
SHORT_NAMES = {"population.clients": "K", "population.samples": "n"}
LONGEST = 60
_DATA_FILE = re.compile(r"\.(csv|tsv|txt|npz|npy|jsonl|xlsx|parquet|gz)$")
# A function of such a name says less than its file's name does.
_GENERIC = re.compile(
    r"((make|build|get|create)_?)?(main|train|fit|adapt|losses|model|net|strategy|optimizer|)"
)


def format_value(value: Any) -> str:
    """Format a key's value, much as the study file has it.

    >>> format_value({"name": "FedProx", "options": {"proximal_mu": 0.5}})
    'FedProx (proximal_mu = 0.5)'
    """
    if not isinstance(value, dict):
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    options = ", ".join(
        f"{key.removeprefix('options.')} = {format_value(item)}"
        for key, item in flatten(value)
        if key != "name" and item is not None
    )
    if name := value.get("name"):
        return f"{name} ({options})" if options else name
    return f"({options or 'the defaults'})"


@dataclass(frozen=True)
class Names:
    """The names of one study.

    >>> points = [{"strategy.name": name, "train.lr": 1} for name in ("fedavg", "my.py:FedPer")]
    >>> names = Names.of({"fedavg": "FedAvg", "train.lr": "rate"}, points)
    >>> [names.describe(point) for point in points]
    ['FedAvg, rate = 1', 'strategy.name = FedPer, rate = 1']
    """

    given: Mapping[str, str] = field(default_factory=dict)  # the `[names]` table
    short: Mapping[tuple[str, str], str] = field(default_factory=dict)  # by key and long value

    @classmethod
    def of(cls, given: Mapping[str, str], points: Sequence[Settings]) -> Self:
        """Return the names that a `[names]` table gives to these points."""
        short = {}
        for key in {key for point in points for key in point}:
            values = {_name_of(point.get(key)) for point in points} - {""}
            forms = {value: _short_forms(key, value) for value in values}
            uses = Counter(form for options in forms.values() for form in set(options))
            for value, options in forms.items():
                short[key, value] = next((form for form in options if uses[form] == 1), value)
        return cls(given, short)

    def key(self, key: str, default: str | None = None) -> str:
        """Return what a swept key is called."""
        return self.given.get(key) or default or SHORT_NAMES.get(key, key)

    def value(self, key: str, value: Any) -> str:
        """Return what one of a swept key's values is called."""
        return self._given_name(key, value) or format_value(self._shorten(key, value))

    def is_given(self, key: str, value: Any) -> bool:
        """Return whether the `[names]` table names this value."""
        return bool(self._given_name(key, value))

    def describe(self, settings: Settings) -> str:
        """Put settings in a phrase. A value that was given a name needs no key."""
        parts = []
        for key, value in settings.items():
            if name := self._given_name(key, value):
                parts.append(name)
            elif value is not None:
                parts.append(f"{self.key(key)} = {self.value(key, value)}")
        return ", ".join(dict.fromkeys(parts)) or "the study's own settings"

    def of_points(self, points: Sequence[Settings], panels: Sequence[Settings]) -> list[str]:
        """Name each point by the keys that its own sweeps vary.

        The name is empty if the table names none of those values, or if another point shares it.
        """
        varied: list[dict[str, Any]] = [{} for _ in points]
        for panel in panels:
            for index in panel["points"]:
                varied[index] |= {key: points[index][key] for key in panel["keys"]}
        names = []
        for some, every in zip(varied, points, strict=True):
            settings = some or every  # a sweep of one point varies nothing, and is in no panel
            is_named = any(self.is_given(key, value) for key, value in settings.items())
            names.append(self.describe(settings) if is_named else "")
        uses = Counter(names)
        return [name if uses[name] == 1 else "" for name in names]

    def unused(self, points: Sequence[Settings]) -> list[str]:
        """Return the table's entries that name nothing in these points."""
        used = set()
        for point in points:
            for key, value in point.items():
                used |= {key, *self._entries(key, value), *self._entries(key, _name_of(value))}
        return [entry for entry in self.given if entry not in used]

    def check_distinct(self, points: Sequence[Settings]) -> None:
        """Refuse names that would make two keys, or two values of one key, look alike."""
        meanings: dict[tuple[str, str], str] = {}
        for key, value in (pair for point in points for pair in point.items()):
            shown = {("", self.key(key)): key, (key, self.value(key, value)): format_value(value)}
            for (scope, name), meaning in shown.items():
                if (other := meanings.setdefault((scope, name), meaning)) != meaning:
                    raise InputError(f"names: {other} and {meaning} would both be called {name!r}")

    def _given_name(self, key: str, value: Any) -> str:
        """Return the table's name for a value, or for a table's `name` followed by its options."""
        if entry := next(self._entries(key, value), None):
            return self.given[entry]
        if isinstance(value, dict) and (name := self._given_name(key, _name_of(value))):
            return format_value(value | {"name": name})
        return ""

    def _entries(self, key: str, value: Any) -> Iterator[str]:
        """Yield the table's entries for a value, the most exact first."""
        prefixes = [f"{key}=", f"{SHORT_NAMES.get(key, key)}="]
        if isinstance(value, str | dict):  # a bare `true` or `5` could be any key's
            prefixes.append("")
        entries = {_bare(entry): entry for entry in self.given}
        for prefix in prefixes if entries else ():
            for form in value, self._shorten(key, value):
                if entry := entries.get(_bare(prefix + format_value(form))):
                    yield entry

    def _shorten(self, key: str, value: Any) -> Any:
        if not (name := self.short.get((key, _name_of(value)))):
            return value
        return value | {"name": name} if isinstance(value, dict) else name


def take_names(keys: dict[str, Any], overrides: dict[str, Any]) -> dict[str, str]:
    """Remove the `[names]` table from a study's keys and overrides, and return it checked."""
    tables = [keys.pop("names", {}), overrides.pop("names", {})]
    for key in [key for key in overrides if key.startswith("names.")]:
        tables.append({key.removeprefix("names.").strip('"'): overrides.pop(key)})
    if not all(isinstance(table, dict) for table in tables):
        raise InputError('names: should be a table, with lines such as "my.py:Net" = "Ours"')
    # Of two entries that differ only in spaces and quotes, the later one holds.
    names = dict({_bare(pair[0]): pair for table in tables for pair in flatten(table)}.values())
    for entry, name in names.items():
        if not (isinstance(name, str) and 0 < len(name.strip()) <= LONGEST and name.isprintable()):
            raise InputError(
                f"names: {entry!r} should be given one line of text, of 1 to {LONGEST} characters"
            )
    return names


def _bare(entry: str) -> str:
    return re.sub(r'[\s"]', "", entry)


def _name_of(value: Any) -> str:
    """Return a value that is text, or the `name` of one that is a table, or else ""."""
    name = value.get("name") if isinstance(value, dict) else value
    return name if isinstance(name, str) else ""


def _short_forms(key: str, value: str) -> list[str]:
    """List shorter ways to write a path or a reference to code, the shortest first.

    >>> _short_forms("method.name", "a/ditto.py:train")
    ['ditto', 'ditto.py:train', 'a/ditto.py:train']
    """
    if key.startswith(("data", "population")):
        return [PurePath(value).name, value] if _DATA_FILE.search(value) else [value]
    if not (reference := re.fullmatch(r"(.+):(\w+)", value)):
        return [value]
    file, function = PurePath(reference[1]).name, reference[2]
    module = file.removesuffix(".py").rpartition(".")[2]
    shortest = module if _GENERIC.fullmatch(function.lower()) else function
    return [shortest, f"{file}:{function}", value]
