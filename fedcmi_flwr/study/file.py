"""From a study file and `--set` options to the study's points."""

import copy
import difflib
import itertools
import math
import tomllib
from collections.abc import Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError
from pydantic_core import ErrorDetails

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.limits import usable_path
from fedcmi_flwr.helpers.nesting import dig, flatten
from fedcmi_flwr.study import limits
from fedcmi_flwr.study.keys import KEYS, Panel, Point, Study
from fedcmi_flwr.study.names import check_names, take_names
from fedcmi_flwr.study.traits import Key, Section

Keys = dict[str, Any]


class StudyFile(Section):
    name: str
    points: list[Point]
    panels: list[Panel]
    scopes: list[Panel]  # the keys that each sweep gives, and those given to all points
    about: str = ""  # a ready study's opening comment
    names: dict[str, str] = Field(default_factory=dict)  # for reports, and not in the identity

    @property
    def given(self) -> set[str]:
        return {key for scope in self.scopes for key in scope.keys}


def ready_studies() -> dict[str, Path]:
    folder = Path(str(resources.files("fedcmi_flwr.experiments")))
    return {file.stem: file for file in sorted(folder.glob("*.toml"))}


def opening_comment(file: Path) -> str:
    lines = file.read_text(encoding="utf-8").splitlines()
    return "\n".join(
        line[1:].strip() for line in itertools.takewhile(lambda s: s[:1] == "#", lines)
    )


def read_study(study: str | Path | Mapping[str, Any], overrides: Mapping[str, Any]) -> StudyFile:
    """Expand a study file, a ready study's name or a mapping, with dotted keys overridden."""
    if isinstance(study, Mapping):
        limits.check_values(study)
        name, keys, folder = "study", copy.deepcopy(dict(study)), Path.cwd()
        about = ""
    else:
        file = _find(study)
        name = file.stem.encode(errors="replace").decode()  # a file's name need not be UTF-8
        keys, folder = _read(file), file.parent
        about = opening_comment(file) if file in ready_studies().values() else ""
    overrides = dict(overrides)
    limits.check_values(overrides)
    names = take_names(keys, overrides)
    sweeps = overrides.pop("sweep", keys.pop("sweep", []))
    if not isinstance(sweeps, list) or not all(isinstance(table, dict) for table in sweeps):
        raise InputError("sweep: write each sweep as a [[sweep]] table")
    typed = {key: str(v) if isinstance(v, Path) else v for key, v in overrides.items()}
    # A path typed on the command line is relative to the shell, and one in a file to that file.
    overrides = {key: _anchored(key, value, Path.cwd()) for key, value in typed.items()}

    labels: list[Keys] = []
    studies: list[Study] = []
    places: dict[str, int] = {}
    panels, scopes = [], []
    for swept, axes in _grids(sweeps or [{}], typed):
        members, given = [], set[str]()
        for setting in _combinations(swept, axes):
            # A table that `--set` replaces still takes the swept keys that it does not name.
            inside = {k: v for k, v in setting.items() if any(k.startswith(f"{t}.") for t in typed)}
            own = _with(_anchored("", _with(keys, setting), folder), overrides)
            point = _validate(_with(own, {k: _anchored(k, v, folder) for k, v in inside.items()}))
            # A point that two sweeps share trains once.
            members.append(places.setdefault(point.model_dump_json(), len(studies)))
            if members[-1] == len(studies):
                studies.append(point)
                labels.append({})
            trained = _with(_with(_with(keys, setting), typed), inside)
            labels[members[-1]] |= {key: dig(trained, key) for key in setting}
            given |= _given(_with({}, setting))
        members = list(dict.fromkeys(members))
        scopes.append(Panel(keys=sorted(given), points=members))
        if axes:
            panels.append(Panel(keys=list(axes), points=members))
    limits.check_sizes(studies)
    everywhere = _given(_with(keys, overrides))
    scopes.append(Panel(keys=sorted(everywhere), points=list(range(len(studies)))))

    varied = dict.fromkeys(key for label in labels for key in label)
    points = [
        Point(settings={key: own.get(key, point.value(key)) for key in varied}, study=point)
        for own, point in zip(labels, _same_eligibility(studies), strict=True)
    ]
    check_names(names, [point.settings for point in points])
    return StudyFile(
        name=name, points=points, panels=panels, scopes=scopes, about=about, names=names
    )


def parse_override(text: str) -> tuple[str, Any]:
    """Split `KEY=VALUE`. The value is TOML, except that text needs no quotes."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise InputError(f"--set {text}: expected KEY=VALUE, such as train.lr=0.1")
    try:
        return key, _parse(f"value = {value}", f"--set {key}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value


def _find(study: str | Path) -> Path:
    file, ready = usable_path(study, "the study"), ready_studies()
    if file.is_file():
        return file.absolute()
    if str(study) in ready:
        return ready[str(study)]
    raise InputError(f"{study} is neither a file nor a ready study ({', '.join(ready)})")


def _read(file: Path) -> Keys:
    try:
        limits.FILE.check(file.stat().st_size, str(file))
        keys = _parse(file.read_text(encoding="utf-8-sig"), str(file))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, OSError) as error:
        raise InputError(f"{file} cannot be read as TOML in UTF-8: {error}") from None
    limits.check_values(keys)
    return keys


def _parse(text: str, subject: str) -> Keys:
    limits.check_toml(text, subject)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        raise
    except RecursionError:
        raise InputError(f"{subject}: at most {limits.DEPTH}") from None
    except ValueError:  # from Python's own limit, which is higher
        raise InputError(f"{subject}: a whole number has at most {limits.DIGITS}") from None


def _grids(sweeps: list[Keys], typed: Keys) -> list[tuple[Keys, dict[str, list[Any]]]]:
    """Each table's keys that `--set` does not fix, and those of them that it varies."""
    grids, points = [], 0
    for table in sweeps:
        swept = {k: v for k, v in flatten(table) if k not in typed and not _fixes(typed, k)}
        axes = {key: value for key, value in swept.items() if isinstance(value, list)}
        limits.TABLE_POINTS.check(size := math.prod(map(len, axes.values())), "sweep")
        grids.append((swept, axes))
        points += size
    limits.POINTS.check(points, "sweep")
    return grids


def _combinations(swept: Keys, axes: dict[str, list[Any]]) -> Iterator[Keys]:
    for key, values in axes.items():
        if not values:
            raise InputError(f"sweep: {key} has no values")
        if key in (f"design.{own}" for own in ("runs", "draws", "blocks", "margin", "max_runs")):
            raise InputError(f"sweep: {key} only says how long to go on, so it cannot be swept")
    for choice in itertools.product(*axes.values()):
        yield swept | dict(zip(axes, choice, strict=True))


def _with(keys: Keys, dotted: Keys) -> Keys:
    keys = copy.deepcopy(keys)
    for key, value in dotted.items():
        *parents, leaf = key.split(".")
        table = keys
        for parent in parents:
            table = table.setdefault(parent, {})
            if not isinstance(table, dict):
                raise InputError(f"{key}: {parent} is not a table")
        table[leaf] = copy.deepcopy(value)
    return keys


def _fixes(overrides: Keys, key: str) -> bool:
    """Whether an overriding table holds the key."""
    inside = ((key.removeprefix(f"{name}."), table) for name, table in overrides.items())
    return any(rest != key and dig(table, rest) is not None for rest, table in inside)


def _given(keys: Keys) -> set[str]:
    return {name for name in KEYS if dig(keys, name) not in (None, [], {})}


def _anchored(key: str, value: Any, folder: Path) -> Any:
    """`value`, with every path in it made absolute."""
    if isinstance(value, dict):
        return {k: _anchored(f"{key}.{k}".lstrip("."), v, folder) for k, v in value.items()}
    if not isinstance(value, str | Path):
        return value
    text, traits = str(value), KEYS.get(key, Key())
    if traits.kind == "value" or (traits.kind == "code" and ".py:" not in text):
        return text
    path = usable_path(text, key)
    return text if traits.is_name(text) else str(folder / path)


def _same_eligibility(studies: list[Study]) -> list[Study]:
    """Fix who is big enough across a sweep, or a larger n would also change who the clients are."""
    floor = max(2 * study.population.samples for study in studies)

    def with_floor(study: Study) -> Study:
        if not study.population.is_pool or study.population.min_records is not None:
            return study
        return study.changed(
            population={"min_records": floor if study.design.is_supersample else 2}
        )

    return [with_floor(study) for study in studies]


def _validate(keys: Keys) -> Study:
    try:
        return Study.model_validate(keys)
    except ValidationError as error:
        # A key that takes several types fails once for each, under a longer location.
        problems: dict[str, list[str]] = {}
        for detail in error.errors():
            key, problem = _explain(detail)
            problems.setdefault(key, []).append(problem)
        lines = (key + ", or ".join(found) for key, found in problems.items())
        raise InputError("\n".join(lines)) from None


def _explain(detail: ErrorDetails) -> tuple[str, str]:
    path = [str(part) for part in detail["loc"][:2]]
    key = ".".join(path)
    if detail["type"] == "value_error":
        return "", str(detail["ctx"]["error"])
    if detail["type"] == "extra_forbidden":
        names = dict.fromkeys(["sweep", "names", *Study.model_fields, *KEYS])
        known = {name: name.rpartition(".")[2] for name in names}
        siblings = [name for name in known if name.split(".")[:-1] == path[:-1]]
        elsewhere = [name for name, leaf in known.items() if leaf == path[-1].lower()]
        close = elsewhere or difflib.get_close_matches(key.lower(), siblings, cutoff=0.8)
        hint = f"Did you mean {close[0]}?" if close else f"Known keys: {', '.join(siblings)}"
        return f"{key}: ", f"unknown key. {hint}"
    if detail["type"] == "model_type":
        return f"{key}: ", f"should be a table, written [{key}]"
    problem = detail["msg"].removeprefix("Input ")
    return f"{key} = {detail['input']!r:.200}: ", problem
