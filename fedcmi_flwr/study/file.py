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

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.nesting import flatten
from fedcmi_flwr.study.data_keys import BUILT_IN_SOURCES
from fedcmi_flwr.study.keys import Panel, Point, Study, is_embedding_file
from fedcmi_flwr.study.traits import Section

MAX_POINTS = 1000
Keys = dict[str, Any]


class StudyFile(Section):
    name: str
    points: list[Point]
    panels: list[Panel]


def ready_studies() -> dict[str, Path]:
    folder = Path(str(resources.files("fedcmi_flwr.experiments")))
    return {file.stem: file for file in sorted(folder.glob("*.toml"))}


def read_study(study: str | Path | Mapping[str, Any], overrides: Mapping[str, Any]) -> StudyFile:
    """Expand a study file, a ready study's name or a mapping, with dotted keys overridden."""
    if isinstance(study, Mapping):
        name, keys, folder = "study", copy.deepcopy(dict(study)), Path.cwd()
    else:
        file = _find(study)
        name, keys, folder = file.stem, _read(file), file.parent
    overrides = dict(overrides)
    sweeps = overrides.pop("sweep", keys.pop("sweep", []))
    if not isinstance(sweeps, list) or not all(isinstance(table, dict) for table in sweeps):
        raise InputError("sweep: write each sweep as a [[sweep]] table")
    # A path typed on the command line is relative to the shell, and one in a file to that file.
    overrides = {key: _anchored(key, value, Path.cwd()) for key, value in overrides.items()}

    settings: list[Keys] = []
    studies: list[Study] = []
    places: dict[str, int] = {}
    panels = []
    for table in sweeps or [{}]:
        swept = {key: value for key, value in flatten(table) if key not in overrides}
        axes = {key: value for key, value in swept.items() if isinstance(value, list)}
        members = []
        for setting in _combinations(swept, axes):
            point = _validate(_with(_anchored("", _with(keys, setting), folder), overrides))
            # A point that two sweeps share trains once.
            members.append(places.setdefault(point.model_dump_json(), len(studies)))
            if members[-1] == len(studies):
                studies.append(point)
                settings.append({})
            settings[members[-1]] |= setting
        if axes:
            panels.append(Panel(keys=list(axes), points=list(dict.fromkeys(members))))

    varied = dict.fromkeys(key for setting in settings for key in setting)
    points = [
        Point(settings={key: own.get(key, _value(point, key)) for key in varied}, study=point)
        for own, point in zip(settings, _same_eligibility(studies), strict=True)
    ]
    return StudyFile(name=name, points=points, panels=panels)


def parse_override(text: str) -> tuple[str, Any]:
    """Split `KEY=VALUE`. The value is TOML, except that text needs no quotes."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise InputError(f"--set {text}: expected KEY=VALUE, such as train.lr=0.1")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value


def _find(study: str | Path) -> Path:
    file, ready = Path(study).expanduser(), ready_studies()
    if file.is_file():
        return file.absolute()
    if str(study) in ready:
        return ready[str(study)]
    raise InputError(f"{study} is neither a file nor a ready study ({', '.join(ready)})")


def _read(file: Path) -> Keys:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, OSError) as error:
        raise InputError(f"{file} cannot be read as TOML in UTF-8: {error}") from None


def _combinations(swept: Keys, axes: dict[str, list[Any]]) -> Iterator[Keys]:
    for key, values in axes.items():
        if not values:
            raise InputError(f"sweep: {key} has no values")
        if key in ("design.runs", "design.draws"):
            raise InputError(f"sweep: {key} only says how long to go on, so it cannot be swept")
    if math.prod(map(len, axes.values())) > MAX_POINTS:
        raise InputError(f"sweep: a table has at most {MAX_POINTS:,} points")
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


def _value(study: Study, key: str) -> Any:
    value: Any = study.model_dump()
    for part in key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value


def _anchored(key: str, value: Any, folder: Path) -> Any:
    """`value`, with every path in it made absolute."""
    if isinstance(value, dict):
        return {k: _anchored(f"{key}.{k}".lstrip("."), v, folder) for k, v in value.items()}
    if not isinstance(value, str | Path):
        return value
    text = str(value)
    is_path = {
        "data.source": text not in BUILT_IN_SOURCES,
        "data.root": True,
        "population.embedding": is_embedding_file(text),
        "model.name": ".py:" in text,
        "strategy.name": ".py:" in text,
    }.get(key, False)
    return str(folder / Path(text).expanduser()) if is_path else text


def _same_eligibility(studies: list[Study]) -> list[Study]:
    """Fix who is big enough across a sweep, or a larger n would also change who the clients are."""
    floor = max(2 * study.population.samples for study in studies)

    def with_floor(study: Study) -> Study:
        population = study.population
        if not population.is_pool or population.min_records is not None:
            return study
        least = 2 if study.design.kind == "split" else floor
        return study.model_copy(
            update={"population": population.model_copy(update={"min_records": least})}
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
        known = dict(_known_keys())
        siblings = [name for name in known if name.split(".")[:-1] == path[:-1]]
        elsewhere = [name for name, leaf in known.items() if leaf == path[-1].lower()]
        close = elsewhere or difflib.get_close_matches(key.lower(), siblings, cutoff=0.8)
        hint = f"Did you mean {close[0]}?" if close else f"Known keys: {', '.join(siblings)}"
        return f"{key}: ", f"unknown key. {hint}"
    if detail["type"] == "model_type":
        return f"{key}: ", f"should be a table, written [{key}]"
    problem = detail["msg"].removeprefix("Input ")
    return f"{key} = {detail['input']!r}: ", problem


def _known_keys() -> Iterator[tuple[str, str]]:
    yield "sweep", "sweep"
    for name, field in Study.model_fields.items():
        yield name, name
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from ((f"{name}.{leaf}", leaf) for leaf in field.annotation.model_fields)
