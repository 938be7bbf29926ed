"""From a study file and `--set` options to the study's points."""

import copy
import difflib
import itertools
import math
import os
import tomllib
from collections.abc import Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError
from pydantic_core import ErrorDetails

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.disk import usable_path
from fedcmi_flwr.helpers.nesting import dig, flatten
from fedcmi_flwr.study import limits
from fedcmi_flwr.study.display_names import check_names, take_names, unused_names
from fedcmi_flwr.study.keys import KEYS, Panel, Point, Study, is_reference
from fedcmi_flwr.study.traits import Key, Section

Keys = dict[str, Any]


class StudyFile(Section):
    name: str
    points: list[Point]
    panels: list[Panel]
    # The keys that each sweep gives, and those given to all points. One of them must use each.
    scopes: list[Panel]
    about: str = ""  # a ready study's opening comment
    names: dict[str, str] = Field(default_factory=dict)  # for reports, and not in the identity

    @property
    def given(self) -> set[str]:
        return {key for scope in self.scopes for key in scope.keys}

    def idle_keys(self) -> list[str]:
        """Return the keys that have no effect at any point that they were given to."""
        idle = (
            name
            for scope in self.scopes
            for name in scope.keys
            if not any(KEYS[name].applies(self.points[point].study) for point in scope.points)
        )
        return list(dict.fromkeys(idle))


def ready_studies() -> dict[str, Path]:
    folder = Path(str(resources.files("fedcmi_flwr.experiments")))
    return {file.stem: file for file in sorted(folder.glob("*.toml"))}


def opening_comment(file: Path) -> str:
    lines = file.read_text(encoding="utf-8").splitlines()
    return "\n".join(
        line[1:].strip() for line in itertools.takewhile(lambda s: s[:1] == "#", lines)
    )


def read_study(study: str | Path | Mapping[str, Any], overrides: Mapping[str, Any]) -> StudyFile:
    """Expand a study into its points.

    Args:
        study: A TOML file, a ready study's name, or the same keys as nested dictionaries.
        overrides: Dotted keys that replace the study's, as `--set` gives them.
    """
    limits.check_values(overrides)
    if isinstance(study, Mapping):
        limits.check_values(study)
        name, keys, folder, about = "study", dict(study), Path.cwd(), ""
    else:
        file = _find(study)
        name = file.stem.encode(errors="replace").decode()  # a file's name need not be UTF-8
        keys, folder = _read(file), file.parent
        about = opening_comment(file) if file in ready_studies().values() else ""
    expanded = _expand(keys, dict(overrides), folder)
    if overrides:
        expanded = _without_superseded(expanded, keys, overrides, folder)
    if about:
        expanded = ready_keys_as_defaults(expanded, overrides)
    if unused := unused_names(expanded.names, [point.settings for point in expanded.points]):
        raise InputError(
            f"names: {unused[0]!r} has no effect. Each line starts with a swept key or value."
        )
    return expanded.model_copy(update={"name": name, "about": about})


def _expand(keys: Keys, overrides: Keys, folder: Path) -> StudyFile:
    keys = copy.deepcopy(keys)
    names = take_names(keys, overrides)
    sweeps = overrides.pop("sweep", keys.pop("sweep", []))
    if not isinstance(sweeps, list) or not all(isinstance(table, dict) for table in sweeps):
        raise InputError("sweep: write each sweep as a [[sweep]] table")
    typed = {key: str(v) if isinstance(v, Path) else v for key, v in overrides.items()}
    # A path typed on the command line is relative to the shell, and one in a file to that file.
    overrides = {key: _resolved(key, value, Path.cwd()) for key, value in typed.items()}

    labels: list[Keys] = []
    studies: list[Study] = []
    positions: dict[str, int] = {}  # by a point's keys, so that one in two sweeps trains once
    panels, scopes = [], []
    for swept, axes in _grids(sweeps or [{}], typed):
        members, given = [], set[str]()
        for setting in _combinations(swept, axes):
            # A table that `--set` replaces still takes the swept keys that it does not name.
            inside = {k: v for k, v in setting.items() if any(k.startswith(f"{t}.") for t in typed)}
            point_keys = _with(_resolved("", _with(keys, setting), folder), overrides)
            point_keys = _with(point_keys, {k: _resolved(k, v, folder) for k, v in inside.items()})
            point = _validate(point_keys)
            members.append(positions.setdefault(point.model_dump_json(), len(studies)))
            if members[-1] == len(studies):
                studies.append(point)
                labels.append({})
            as_typed = _with(_with(_with(keys, setting), typed), inside)
            labels[members[-1]] |= {key: dig(as_typed, key) for key in setting}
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
        Point(settings={key: label.get(key, point.value(key)) for key in varied}, study=point)
        for label, point in zip(labels, _same_eligibility(studies), strict=True)
    ]
    check_names(names, [point.settings for point in points])
    return StudyFile(name="", points=points, panels=panels, scopes=scopes, names=names)


def ready_keys_as_defaults(ready: StudyFile, overrides: Mapping[str, Any]) -> StudyFile:
    """Count a ready study's fixed keys as defaults, so that a user's function keeps its own."""
    swept = {key for scope in ready.scopes[:-1] for key in scope.keys}
    chosen = swept | _given(_with({}, dict(overrides)))
    points = []
    for point in ready.points:
        given = [key for key in point.study.given if key in chosen]
        study = point.study.model_copy(update={"given": given})
        points.append(point.model_copy(update={"study": study}))
    return ready.model_copy(update={"points": points})


def _without_superseded(
    expanded: StudyFile, keys: Keys, overrides: Mapping[str, Any], folder: Path
) -> StudyFile:
    """Excuse the file's keys and names that only the overrides have left without effect.

    So `--set model.name=linear` works on a file that gives `model.hidden`. A swept key is not
    excused, since its points would all be alike.
    """
    unused = unused_names(expanded.names, [point.settings for point in expanded.points])
    if not (expanded.idle_keys() or unused):
        return expanded
    try:
        as_written = _expand(keys, {}, folder)
    except InputError:
        return expanded
    *sweeps, everywhere = expanded.scopes
    overridden = _given(_with({}, dict(overrides)))
    superseded = set(expanded.idle_keys()) & as_written.given - set(as_written.idle_keys())
    kept = [key for key in everywhere.keys if key in overridden or key not in superseded]
    never_used = unused_names(as_written.names, [point.settings for point in as_written.points])
    names = {
        entry: name
        for entry, name in expanded.names.items()
        if entry not in unused or entry in never_used or entry not in as_written.names
    }
    scopes = [*sweeps, Panel(keys=kept, points=everywhere.points)]
    return expanded.model_copy(update={"scopes": scopes, "names": names})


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


def _resolved(key: str, value: Any, folder: Path) -> Any:
    """Return `value` with its names in their usual letter case, and its paths made absolute."""
    if isinstance(value, dict):
        return {k: _resolved(f"{key}.{k}".lstrip("."), v, folder) for k, v in value.items()}
    if not isinstance(value, str | Path):
        return value
    text, traits = str(value), KEYS.get(key, Key())
    name = {choice.lower(): choice for choice in traits.choices}.get(text.lower(), text)
    if traits.kind == "value" or (traits.kind == "code" and ".py:" not in text):
        return name
    path = folder / usable_path(text, key)
    if traits.is_name(text):
        return name
    is_name_in_another_case = traits.is_name(text.lower()) and not os.path.lexists(path)
    return text.lower() if is_name_in_another_case else str(path)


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
    if "given" in keys:
        raise InputError("given: unknown key")
    try:
        study = Study.model_validate(keys)
    except ValidationError as error:
        # A key that takes several types fails once for each, under a longer location.
        problems: dict[str, list[str]] = {}
        for detail in error.errors():
            key, problem = _explain(detail)
            problems.setdefault(key, []).append(problem)
        lines = (key + ", or ".join(found) for key, found in problems.items())
        raise InputError("\n".join(lines)) from None
    if not any(map(is_reference, (study.method.name, study.optimizer.name, study.adapt))):
        return study
    training = (key for key in _given(keys) if key.startswith(("train.", "optimizer.")))
    return study.model_copy(update={"given": sorted(key for key in training if KEYS[key].identity)})


def _explain(detail: ErrorDetails) -> tuple[str, str]:
    path = [str(part) for part in detail["loc"][:2]]
    key = ".".join(path)
    if detail["type"] == "value_error":
        return "", str(detail["ctx"]["error"])
    if detail["type"] == "extra_forbidden":
        names = dict.fromkeys(["sweep", "names", *(key.partition(".")[0] for key in KEYS), *KEYS])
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
