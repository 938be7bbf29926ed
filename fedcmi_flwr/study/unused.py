"""Warnings for the keys that a study gives and does not use."""

from collections.abc import Sequence

from fedcmi_flwr.study.file import StudyFile
from fedcmi_flwr.study.keys import KEYS, Study

EMPTY = "The study is empty, so this measures the built-in digits, with every key at its default."


def unused(file: StudyFile, studies: Sequence[Study]) -> list[list[str]]:
    """Each point's warnings. A key is used if any point that it was given to uses it."""
    warnings: list[list[str]] = [
        [] if any(s.keys for s in file.scopes) else [EMPTY] for _ in studies
    ]
    for scope in file.scopes:
        for name in scope.keys:
            if not any(KEYS[name].applies(studies[point]) for point in scope.points):
                for point in scope.points:
                    warnings[point].append(f"{name} is ignored: it needs {KEYS[name].needs}.")
    return [list(dict.fromkeys(own)) for own in warnings]
