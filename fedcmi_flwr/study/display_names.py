"""What a study's swept keys, their values and its points are called wherever people read them.

A study's `[names]` table maps what would be printed to what is printed instead. It is no part of
the study's identity.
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
# A function of such a name says less than its file's name does.
_GENERIC = re.compile(
    r"((make|build|get|create)_?)?(main|train|fit|adapt|losses|model|net|strategy|optimizer|)"
)


def spell(value: Any) -> str:
    """A setting's value, much as the study file has it.

    >>> spell({"name": "FedProx", "options": {"proximal_mu": 0.5}})
    'FedProx (proximal_mu = 0.5)'
    """
    if isinstance(value, dict):
        pairs = (pair for pair in flatten(value) if pair[0] != "name" and pair[1] is not None)
        rest = ", ".join(f"{key.removeprefix('options.')} = {spell(own)}" for key, own in pairs)
        name = value.get("name")
        return f"{name} ({rest})" if name and rest else name or f"({rest or 'the defaults'})"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Names:
    """The names of one study.

    >>> points = [{"strategy.name": name, "train.lr": 1} for name in ("fedavg", "my.py:FedPer")]
    >>> names = Names.of({"fedavg": "FedAvg", "train.lr": "rate"}, points)
    >>> [names.describe(own) for own in points]
    ['FedAvg, rate = 1', 'strategy.name = FedPer, rate = 1']
    """

    given: Mapping[str, str] = field(default_factory=dict)  # by `_bare` entry
    short: Mapping[tuple[str, str], str] = field(default_factory=dict)  # (key, reference)

    @classmethod
    def of(cls, given: Mapping[str, str], points: Sequence[Settings]) -> Self:
        short: dict[tuple[str, str], str] = {}
        for key in dict.fromkeys(key for point in points for key in point):
            heads = {head for point in points if (head := _head(point.get(key)))}
            short |= {(key, head): name for head, name in _shortened(key, heads).items()}
        return cls({_bare(entry): name for entry, name in given.items()}, short)

    def key(self, key: str, default: str | None = None) -> str:
        return self.given.get(key) or default or SHORT_NAMES.get(key, key)

    def value(self, key: str, value: Any) -> str:
        return self._given(key, value) or spell(self._short(key, value))

    def is_given(self, key: str, value: Any) -> bool:
        return bool(self._given(key, value))

    def describe(self, settings: Settings) -> str:
        """Some settings in a phrase. A value that was given a name needs no key."""
        parts = (
            self._given(key, value) or f"{self.key(key)} = {self.value(key, value)}"
            for key, value in settings.items()
            if value is not None or self._given(key, value)
        )
        return ", ".join(dict.fromkeys(parts)) or "the study's own settings"

    def of_points(self, points: Sequence[Settings], panels: Sequence[Settings]) -> list[str]:
        """Each point's name, or nothing if none of its values was given one.

        It tells of the keys that the point's own sweeps vary, where that sets it apart.
        """
        swept: list[dict[str, Any]] = [{} for _ in points]
        for panel in panels:
            for at in panel["points"]:
                swept[at] |= {key: points[at][key] for key in panel["keys"]}
        # A sweep of one point varies nothing, and is in no panel.
        own = [some or every for some, every in zip(swept, points, strict=True)]
        names = [self.describe(s) * any(self._given(*pair) for pair in s.items()) for s in own]
        taken = Counter(names)
        return [name * (taken[name] == 1) for name in names]

    def unused(self, points: Sequence[Settings]) -> list[str]:
        """Return the entries that name nothing in these points."""
        known = {key for point in points for key in point}
        for key, value in (pair for point in points for pair in point.items()):
            known |= {entry for entry, _ in self._entries(key, value)}
        return [entry for entry in self.given if entry not in known]

    def _given(self, key: str, value: Any) -> str:
        for entry, is_whole in self._entries(key, value) if self.given else ():
            if name := self.given.get(entry):
                return name if is_whole else spell(value | {"name": name})
        return ""

    def _entries(self, key: str, value: Any) -> Iterator[tuple[str, bool]]:
        """What may name a value, the most exact first, and whether it covers the options too."""
        forms = [(value, True)]
        if isinstance(value, dict) and _head(value):
            forms.append((value["name"], False))
        for form, is_whole in forms:
            texts = spell(form), spell(self._short(key, form))
            for prefix in (f"{key}=", f"{SHORT_NAMES.get(key, key)}="):
                yield from ((_bare(prefix + text), is_whole) for text in texts)
            if isinstance(form, str | dict):  # a bare `true` or `5` could be any key's
                yield from ((_bare(text), is_whole) for text in texts)

    def _short(self, key: str, value: Any) -> Any:
        if not (name := self.short.get((key, _head(value)))):
            return value
        return value | {"name": name} if isinstance(value, dict) else name


def take_names(keys: dict[str, Any], overrides: dict[str, Any]) -> dict[str, str]:
    """Remove the `[names]` table from a study's keys and overrides, and return it checked."""
    tables = [keys.pop("names", {}), overrides.pop("names", {})]
    for key in [key for key in overrides if key.startswith("names.")]:
        tables.append({key.removeprefix("names.").strip('"'): overrides.pop(key)})
    if not all(isinstance(table, dict) for table in tables):
        raise InputError('names: should be a table, with lines such as "my.py:Net" = "Ours"')
    names = {str(entry): name for table in tables for entry, name in flatten(table)}
    for entry, name in names.items():
        if not (isinstance(name, str) and 0 < len(name.strip()) <= LONGEST and name.isprintable()):
            raise InputError(
                f"names: {entry!r} should be given one line of text, of 1 to {LONGEST} characters"
            )
    return names


def unused_names(given: Mapping[str, str], points: Sequence[Settings]) -> list[str]:
    """Return the entries of a `[names]` table that name nothing in these points."""
    unused = Names.of(given, points).unused(points) if given else []
    return [entry for entry in given if _bare(entry) in unused]


def check_names(given: Mapping[str, str], points: Sequence[Settings]) -> None:
    """Refuse names that would make two keys, or two values of one key, look alike."""
    names = Names.of(given, points)
    seen: dict[tuple[str, str], str] = {}
    for key, value in (pair for point in points if given for pair in point.items()):
        shown = {("", names.key(key)): key, (key, names.value(key, value)): spell(value)}
        for (scope, name), text in shown.items():
            if (other := seen.setdefault((scope, name), text)) != text:
                raise InputError(
                    f"names: {other} and {text} would both be called {name!r}. Give each its own."
                )


def _bare(entry: str) -> str:
    return re.sub(r'[\s"]', "", entry)


def _head(value: Any) -> str:
    head = value.get("name") if isinstance(value, dict) else value
    return head if isinstance(head, str) else ""


def _shortened(key: str, heads: set[str]) -> dict[str, str]:
    """For each of a key's values, its shortest form that no other value of that key has.

    >>> sorted(_shortened("method", {"a/ditto.py:train", "m.py:Sam", "n.py:Sam", "sgd"}).values())
    ['ditto', 'm.py:Sam', 'n.py:Sam', 'sgd']
    """

    def forms(head: str) -> list[str]:
        if key.startswith(("data", "population")):
            is_file = re.search(r"\.(csv|tsv|txt|npz|npy|jsonl|xlsx|parquet|gz)$", head)
            return [PurePath(head).name, head] if is_file else [head]
        if not (found := re.fullmatch(r"(.+):(\w+)", head)):
            return [head]
        file, name = PurePath(found[1]).name, found[2]
        stem = file.removesuffix(".py").rpartition(".")[2]
        return [stem if _GENERIC.fullmatch(name.lower()) else name, f"{file}:{name}", head]

    taken = Counter(form for head in heads for form in set(forms(head)))
    return {head: next((own for own in forms(head) if taken[own] == 1), head) for head in heads}
