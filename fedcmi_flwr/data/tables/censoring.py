"""Tables of survival, in which a time comes with a flag for whether the event was seen."""

import re

import numpy as np

from fedcmi_flwr.data.questions import Question, setting
from fedcmi_flwr.data.tables.cells import as_numbers
from fedcmi_flwr.data.tables.roles import Roles
from fedcmi_flwr.data.tables.table import Table
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.data_keys import DataKeys

UNIT = "days?|weeks?|months?|years?|yrs?"
SPAN = rf"\w?\w?time|duration|surv\w*|follow ?up|fu|tte|os|pfs|dfs|rfs|({UNIT}) to"
TIME = rf"{UNIT}|t|.*\b({SPAN})\b.*"
FLAG = r"(.*\b)?(\w?\w?stat(us)?|events?|cens\w*|dea(d|th)|died|delta|observed|relapse|arrest|e)"


def censoring_questions(table: Table, roles: Roles, keys: DataKeys) -> list[Question]:
    """Refuse a label that is a censored time, and ask about a feature that is its flag's time."""
    if len(roles.labels) != 1 or (label := roles.labels[0]) not in table.frame:
        return []
    flags = [name for name in table.frame if _is_called(FLAG, name) and _is_flag(table, name)]
    times = [name for name in table.frame if _is_called(TIME, name) and _is_time(table, name)]
    if flags and label in times and label not in roles.quantities:
        raise InputError(
            f"The label {label!r} looks like a time to an event, and {flags[0]!r} like its "
            "censoring flag. fedcmi has no measure for censored times, and any model of them as "
            "plain numbers is biased. Make a label of whether the event came by a fixed time. If "
            "no time is cut short, list the label in data.quantities."
        )
    return [
        Question(
            f"Is column {name!r} the time of follow-up for the label {label!r}? That is known only "
            "with the outcome, and would flatter the model.",
            (setting("ignore", [name]), setting("quantities", [name])),
        )
        for name in times
        if label in flags and name in roles.features and keys.features is None
        if name not in roles.quantities
    ]


def _is_called(pattern: str, name: str) -> bool:
    return bool(re.fullmatch(pattern, re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def _is_flag(table: Table, name: str) -> bool:
    return table.frame[name].nunique() in (2, 3)


def _is_time(table: Table, name: str) -> bool:
    numbers, _ = as_numbers(table.frame[name], [])
    known = numbers[np.isfinite(numbers)]
    return len(np.unique(known)) > 3 and known.min() >= 0
