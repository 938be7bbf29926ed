"""Print `docs/reference.md` from the command's parser, the study keys and the ready studies.

`make reference` writes the page, and a test checks that it is current.
"""

import argparse
import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby

from fedcmi_flwr.cli import _parser
from fedcmi_flwr.study.file import opening_comment, ready_studies
from fedcmi_flwr.study.keys import KEYS
from fedcmi_flwr.study.traits import Key

INTRODUCTION = """\
<!-- Generated from the code by `make reference`. -->
# Commands and keys

A command exits with 0 when done, 2 for bad input, 1 when training failed or diverged, and 130 after
Ctrl-C. A flag's default is in brackets."""


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    """Return a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    escaped = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in escaped)


def describe_flag(action: argparse.Action) -> list[str]:
    """Return a flag's row: how it is typed, and its help."""
    value = "|".join(action.choices) if action.choices else action.metavar
    usage = f"{action.option_strings[0]} {value}" if value else action.option_strings[0]
    return [f"`{usage}`", action.help or f"({action.default})"]


def commands() -> Iterator[str]:
    """Yield a section for each command."""
    (group,) = [a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction)]
    for name, command in group.choices.items():
        actions = [action for action in command._actions if action.dest != "help"]
        arguments = [a.metavar or a.dest.upper() for a in actions if not a.option_strings]
        yield f"### {name}"
        yield f"`{' '.join(['fedcmi', name, *arguments])}`: {command.description}."
        if flags := [describe_flag(action) for action in actions if action.option_strings]:
            yield table(["Flag", "Meaning"], flags)


def describe_key(name: str, key: Key) -> list[str]:
    """Return a key's row: its name, its default, and what it means."""
    default = "" if key.default in (None, [], {}) else f"`{json.dumps(key.default)}`"
    meaning = key.description
    if len(key.choices) > 1 and not all(f'"{choice}"' in meaning for choice in key.choices):
        meaning += " Names: " + ", ".join(f"`{choice}`" for choice in key.choices) + "."
    if re.match(r"\w+\.\w+ = ", key.needs):
        meaning += f" Only with {key.needs}."
    if key.most <= 10**6:  # the larger limits only guard against overflow
        meaning += f" At most {key.most:,}."
    return [f"`{name}`", default, meaning]


def study_keys() -> Iterator[str]:
    """Yield a section for each table of a study file."""
    for section, names in groupby(KEYS, key=lambda name: name.partition(".")[0]):
        yield f"### {section}"
        yield table(["Key", "Default", "Meaning"], (describe_key(n, KEYS[n]) for n in names))


def reference() -> str:
    """Return the whole page."""
    studies = (
        [f"`{name}`", opening_comment(file).splitlines()[0]]
        for name, file in sorted(ready_studies().items())
    )
    parts = [INTRODUCTION, "## Commands", *commands(), "## Study keys", *study_keys()]
    return "\n\n".join([*parts, "## Ready studies", table(["Name", "Shows"], studies)])


if __name__ == "__main__":
    print(reference())
