"""From a study file and `--set` options to the study's points.

A point's keys are those of the file, replaced by one setting of a sweep, and then by `--set`.
"""

import itertools
import math
import os
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.disk import usable_path
from fedcmi_flwr.helpers.machine import check_memory
from fedcmi_flwr.helpers.nesting import combinations, dig, flatten, with_changes
from fedcmi_flwr.study.data_keys import ON_NODES, TABLE_SUFFIXES, format_of
from fedcmi_flwr.study.defaults import BASELINE, LBFGS
from fedcmi_flwr.study.display_names import Names, take_names
from fedcmi_flwr.study.grids import TUNED, Grid, check_grids, take_grid
from fedcmi_flwr.study.keys import KEYS, Panel, Point, Study
from fedcmi_flwr.study.traits import Key, Section
from fedcmi_flwr.study.validation import MOST_LEVELS, check_storable, given_keys, validate

Keys = dict[str, Any]
_CHOICES_OF_TRAINING = {"strategy.name", "train.alone", "train.centralized"}
MOST_POINTS, MOST_TOTAL_RUNS = 10_000, 10**7
# tomllib's time and memory grow with the square of a dotted key's parts.
_ENDLESS_KEY = re.compile(rf"(?m)^[\[ \t]*+(?:[\w\"' \t-]++\.){{{MOST_LEVELS + 1}}}")


class StudyFile(Section):
    """A study with its sweeps expanded."""

    name: str = "study"
    points: list[Point]
    panels: list[Panel]
    # The keys that each sweep gives, and last those given to all points.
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
            if not any(
                KEYS[name].applies(study)
                for point in scope.points
                for study in self.points[point].studies
            )
        )
        return list(dict.fromkeys(idle))

    def idle_names(self) -> list[str]:
        """Return the entries of `[names]` that name nothing."""
        settings = [point.settings for point in self.points]
        tuned = {key for point in self.points for key in point.grid}
        unused = Names.of(self.names, settings).unused(settings) if self.names else []
        return [entry for entry in unused if entry not in tuned]


def ready_studies() -> dict[str, Path]:
    """Return the studies that come with fedcmi, by name."""
    folder = Path(str(resources.files("fedcmi_flwr.experiments")))
    return {file.stem: file for file in sorted(folder.glob("*.toml"))}


def opening_comment(file: Path) -> str:
    """Return the comment that a file starts with."""
    lines = file.read_text(encoding="utf-8").splitlines()
    comments = itertools.takewhile(lambda line: line.startswith("#"), lines)
    return "\n".join(line[1:].strip() for line in comments)


def parse_override(text: str) -> tuple[str, Any]:
    """Split `KEY=VALUE`. The value is TOML, except that text needs no quotes."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise InputError(f"--set {text}: expected KEY=VALUE, such as train.lr=0.1")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value
    except (RecursionError, ValueError):
        raise InputError(f"--set {key}: the value is too large or nested too deeply") from None


def read_study(
    study: str | Path | Mapping[str, Any], overrides: Mapping[str, Any], *, on_nodes: bool = False
) -> StudyFile:
    """Expand a study into its points.

    Args:
        study: A TOML file, its keys as nested dictionaries, a ready study's name, a file or
            folder of data, or the folder of a Flower app.
        overrides: Dotted keys that replace the study's, as `--set` gives them.
        on_nodes: Whether real nodes hold the data, so that it needs no source.
    """

    def read(keys: Keys, folder: Path) -> StudyFile:
        check_storable([keys, overrides])
        if on_nodes and "app" in keys:
            raise InputError("--superlink has no effect on a Flower app, which is only simulated")
        if on_nodes and dig(keys, "data.source") is None:
            keys = with_changes(keys, {"data.source": ON_NODES})
        return _read_keys(keys, overrides, folder)

    if isinstance(study, Mapping):
        return read(dict(study), Path.cwd())
    file, ready = usable_path(study, "the study").absolute(), ready_studies()
    if (file / "pyproject.toml").is_file():
        expanded = read({"app": {"path": "."}}, file)
        return expanded.model_copy(update={"name": _text_of(file.resolve().name)})
    if format_of(file) in (".npz", *TABLE_SUFFIXES) or (file.is_dir() and str(study) not in ready):
        expanded = read({"data": {"source": str(file)}}, Path.cwd())
        return expanded.model_copy(update={"name": _text_of(file.resolve().name.partition(".")[0])})
    if not file.is_file():
        if str(study) not in ready:
            raise InputError(f"{study} is neither a file nor a ready study ({', '.join(ready)})")
        file = ready[str(study)]
    expanded = read(_read_toml(file), file.parent)
    description = {"name": _text_of(file.stem)}
    if file in ready.values():
        expanded = ready_keys_as_defaults(expanded, overrides)
        description["about"] = opening_comment(file)
    return expanded.model_copy(update=description)


def ready_keys_as_defaults(ready: StudyFile, overrides: Mapping[str, Any]) -> StudyFile:
    """Count a ready study's fixed keys as defaults, so that a user's function keeps its own."""
    chosen = given_keys(with_changes({}, overrides)).union(
        *(scope.keys for scope in ready.scopes[:-1])
    )

    def with_chosen(study: Study) -> Study:
        return study.model_copy(update={"given": [key for key in study.given if key in chosen]})

    return ready.model_copy(update={"points": [p.mapped(with_chosen) for p in ready.points]})


def _text_of(name: str) -> str:
    """Return a file's name as text that can be stored, since it need not be UTF-8."""
    return name.encode(errors="replace").decode()


def _read_toml(file: Path) -> Keys:
    check_memory(file.stat().st_size, str(file), "Is it a study's TOML file?")
    try:
        text = file.read_text(encoding="utf-8-sig")
        if _ENDLESS_KEY.search(text):
            raise ValueError(f"a key has at most {MOST_LEVELS} parts")
        return tomllib.loads(text)
    except (OSError, RecursionError, ValueError) as error:
        raise InputError(f"{file} cannot be read as TOML in UTF-8: {error}") from None


def _read_keys(keys: Keys, overrides: Mapping[str, Any], folder: Path) -> StudyFile:
    expanded = _expand(keys, overrides, folder)
    (study, *_), named = (point.study for point in expanded.points), {*keys, *overrides}
    is_by_default = study.strategy.name == LBFGS and not expanded.given & _CHOICES_OF_TRAINING
    if is_by_default and study.design.kind == "crossval" and not named & {"sweep", "names"}:
        keys = keys | BASELINE
        expanded = _expand(keys, overrides, folder)
    if overrides and (expanded.idle_keys() or expanded.idle_names()):
        with suppress(InputError):  # the file may be valid only with its overrides
            expanded = _excuse_superseded(expanded, _expand(keys, {}, folder), overrides)
    if idle := expanded.idle_names():
        raise InputError(
            f"names: {idle[0]!r} has no effect. Each line starts with a swept key or value."
        )
    return expanded


def _excuse_superseded(
    expanded: StudyFile, as_written: StudyFile, overrides: Mapping[str, Any]
) -> StudyFile:
    """Forget the file's keys and names that only the overrides have left without effect.

    So `--set model.name=linear` works on a file that gives `model.hidden`. A swept key is not
    excused, since its points would all be alike.
    """
    used_keys = (
        as_written.given - set(as_written.idle_keys()) - given_keys(with_changes({}, overrides))
    )
    used_names = as_written.names.keys() - as_written.idle_names()
    superseded = used_keys & set(expanded.idle_keys()) | used_names & set(expanded.idle_names())
    *sweeps, everywhere = expanded.scopes
    everywhere = Panel(keys=sorted(set(everywhere.keys) - superseded), points=everywhere.points)
    names = {entry: name for entry, name in expanded.names.items() if entry not in superseded}
    return expanded.model_copy(update={"scopes": [*sweeps, everywhere], "names": names})


def _expand(keys: Keys, overrides: Mapping[str, Any], folder: Path) -> StudyFile:
    """Make a point of each setting of each sweep. One that two sweeps share trains once."""
    keys = dict(keys)
    overrides = {key: str(v) if isinstance(v, Path) else v for key, v in overrides.items()}
    is_retuned = any(key.partition(".")[0] in ("tune", "sweep") for key in overrides)
    names, tune = take_names(keys, overrides), take_grid(keys, overrides)
    sweeps = _sweeps(overrides.pop("sweep", keys.pop("sweep", [])), tune, overrides)
    check_grids(
        [sweep.grid for sweep in sweeps], _unfixed(tune, overrides), {} if is_retuned else keys
    )

    points: list[Point] = []  # with their own sweeps' values, as those were typed
    untuned: list[Study] = []
    positions: dict[str, int] = {}  # by a study's JSON and its grid
    panels, scopes = [], []
    for sweep in sweeps:
        members, given = [], set[str]()
        for setting in sweep.settings:
            study, label = _point(keys, setting, overrides, folder)
            position = positions.setdefault(study.model_dump_json() + repr(sweep.grid), len(points))
            trials = [setting | values for values in combinations(sweep.grid)]
            if position == len(points):
                candidates = [_point(keys, t, overrides, folder)[0] for t in trials if sweep.grid]
                first = candidates[0] if candidates else study
                points.append(
                    Point(settings={}, study=first, grid=sweep.grid, candidates=candidates)
                )
                untuned.append(study)
            points[position].settings.update(label | dict.fromkeys(sweep.tunes, TUNED))
            members.append(position)
            given |= given_keys(with_changes({}, trials[0]))
        members = list(dict.fromkeys(members))
        scopes.append(Panel(keys=sorted(given), points=members))
        if sweep.axes:
            panels.append(Panel(keys=sweep.axes, points=members))
    if sum(map(_most_runs, points)) > MOST_TOTAL_RUNS:
        raise InputError(f"sweep: a study has at most {MOST_TOTAL_RUNS:,} runs at all its points")
    everywhere = given_keys(with_changes(keys, overrides))
    scopes.append(Panel(keys=sorted(everywhere), points=list(range(len(points)))))

    swept = dict.fromkeys(key for point in points for key in point.settings)
    for index, (point, study) in enumerate(zip(points, untuned, strict=True)):
        others = {key: TUNED if key in point.grid else study.value(key) for key in swept}
        points[index] = point.model_copy(update={"settings": others | point.settings})
    _check_points(points, names)
    return StudyFile(points=_on_one_population(points), panels=panels, scopes=scopes, names=names)


def _most_runs(point: Point) -> int:
    design = point.study.design
    return design.most_runs + len(point.candidates) * design.pilot_runs


def _check_points(points: list[Point], given_names: dict[str, str]) -> None:
    """Refuse points that could not be told apart, and a baseline that is none of them."""
    settings = [point.settings for point in points]
    names = Names.of(given_names, settings) if given_names else Names()
    if given_names:
        names.check_distinct(settings)
    if any(point.grid for point in points) and len(set(map(repr, settings))) < len(points):
        raise InputError("tune: two sweeps give one point different values to try. Join them.")
    baseline, *others = {point.study.compare.baseline for point in points}
    if others:
        raise InputError("compare.baseline is for the whole study, so give it outside the sweeps")
    if baseline is not None and len(points) == 1:
        raise InputError("compare.baseline has no effect: the study has only one point")
    if baseline is not None and baseline >= len(points):
        lines = (f"\n  {index}: {names.describe(each)}" for index, each in enumerate(settings))
        raise InputError(f"compare.baseline = {baseline} is none of the points:{''.join(lines)}")


class _Sweep(NamedTuple):
    """A `[[sweep]]` table, without what `--set` fixes."""

    axes: list[str]  # the keys that it varies
    settings: list[Keys]
    grid: Grid  # its own `tune` table, over what it leaves open of the study's
    tunes: list[str]  # the keys of its own


def _sweeps(tables: Any, tune: Grid, overrides: Keys) -> list[_Sweep]:
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InputError("sweep: write each sweep as a [[sweep]] table")
    sweeps, count = [], 0
    for table in map(dict, tables or [{}]):
        own = _unfixed(take_grid(table, {}), overrides)
        swept = _unfixed(dict(flatten(table)), overrides)
        axes = {key: values for key, values in swept.items() if isinstance(values, list)}
        for key, values in axes.items():
            if not values:
                raise InputError(f"sweep: {key} has no values")
            if not KEYS.get(key, Key()).sweepable:
                raise InputError(f"sweep: {key} changes no run's losses, so it cannot be swept")
        shared = _unfixed(tune, overrides)
        count += math.prod(map(len, [*axes.values(), *(shared | own).values()]))
        if count > MOST_POINTS:
            raise InputError(
                f"sweep: a study has at most {MOST_POINTS:,} points, or combinations to tune"
            )
        settings = [swept | values for values in combinations(axes)]
        fixed = {key for key in shared | own if any(_fixes(each, key) for each in settings)}
        if both := fixed & own.keys():
            raise InputError(f"sweep: {min(both)} is both given and tuned. Remove one.")
        grid = {key: values for key, values in (shared | own).items() if key not in fixed}
        sweeps.append(_Sweep(list(axes), settings, grid, list(own)))
    return sweeps


def _unfixed(keys: Keys, overrides: Keys) -> Keys:
    return {key: value for key, value in keys.items() if not _fixes(overrides, key)}


def _fixes(overrides: Keys, key: str) -> bool:
    """Return whether an override is for this key, or is a table that holds it."""
    return key in overrides or any(
        key.startswith(f"{name}.") and dig(table, key.removeprefix(f"{name}.")) is not None
        for name, table in overrides.items()
    )


def _point(keys: Keys, setting: Keys, overrides: Keys, folder: Path) -> tuple[Study, Keys]:
    """Return the study at one setting of a sweep, and the setting's values as they were typed."""
    # A table that `--set` replaces still takes the swept keys that it does not name.
    replaced = tuple(f"{key}." for key in overrides)
    inside = {key: value for key, value in setting.items() if key.startswith(replaced)}
    # A path in a file is relative to that file, and one on the command line to the shell.
    typed, resolved = keys, _resolve(keys, "", folder)
    for changes, origin in (setting, folder), (overrides, Path.cwd()), (inside, folder):
        typed = with_changes(typed, changes)
        resolved = with_changes(resolved, _resolve(changes, "", origin))
    return validate(resolved), {key: dig(typed, key) for key in setting}


def _resolve(value: Any, key: str, folder: Path) -> Any:
    """Return a key's value with names in their usual letter case, and paths made absolute."""
    if isinstance(value, dict):
        return {k: _resolve(v, f"{key}.{k}".lstrip("."), folder) for k, v in value.items()}
    if not isinstance(value, str | Path):
        return value
    text, traits = str(value), KEYS.get(key, Key())
    if traits.kind == "path" or (traits.kind == "code" and ".py:" in text):
        path = folder / usable_path(text, key)
        if not traits.is_name(text):
            is_name_in_another_case = traits.is_name(text.lower()) and not os.path.lexists(path)
            return text.lower() if is_name_in_another_case else str(path)
    return {choice.lower(): choice for choice in traits.choices}.get(text.lower(), text)


def _on_one_population(points: list[Point]) -> list[Point]:
    """Give all points the same clients, whatever their n, and whether or not they are tuned."""
    floor = max(2 * point.study.population.samples for point in points)
    part = "measured" if any(point.grid for point in points) else "all"

    def filled(study: Study) -> Study:
        keys: Keys = {"part": part}
        if study.population.is_pool and study.population.min_records is None:
            keys["min_records"] = floor if study.design.is_supersample else 2
        return study.changed(population=keys)

    return [point.mapped(filled) for point in points]
