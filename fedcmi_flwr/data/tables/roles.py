"""Which of a table's columns is the label, the client, the text or a feature."""

from dataclasses import dataclass

from fedcmi_flwr.data.names import MISSING
from fedcmi_flwr.data.questions import Question, setting
from fedcmi_flwr.data.tables.table import Table, folded
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.data_keys import DataKeys, Marks


@dataclass(frozen=True)
class Roles:
    """What the keys say of each column, under the name that the table gives it."""

    labels: list[str]  # several for multi-label, and none for a task without labels
    client: str | None
    text: str | None
    features: list[str]  # none beside a text
    categories: dict[str, list[str] | list[int]]  # declared, the label's classes too
    quantities: set[str]
    declared_marks: dict[str, Marks]
    groups: list[str]  # which need not be features

    @property
    def used(self) -> list[str]:
        return list(dict.fromkeys([*self.inputs_and_outputs, *self.groups]))

    @property
    def inputs_and_outputs(self) -> list[str]:
        return [name for name in (*self.labels, self.client, self.text, *self.features) if name]

    def role(self, name: str) -> str:
        if name in self.labels:
            return "label"
        return {self.client: "client", self.text: "text"}.get(name, "feature")

    def marks(self, name: str, keys: DataKeys) -> Marks:
        """Return what stands for a missing value in a column."""
        declared = self.declared_marks.get(name, [])
        if name == self.text and keys.task == "next-token":
            return declared
        if name in (self.client, self.text):  # in a name or a text, NA may be a word like any other
            return ["", *declared]
        values = {str(value).casefold() for value in self.categories.get(name, ())}
        everywhere = keys.missing_values if isinstance(keys.missing_values, list) else []
        return [*(mark for mark in MISSING if mark not in values), *everywhere, *declared]


def roles_in(table: Table, keys: DataKeys) -> Roles:
    """Find the columns that the keys name, and give the others their default roles."""
    text = table.find(keys.text, "data.text") if keys.text else None
    labels = [] if text and not keys.has_labels else _labels(table, keys)
    client = table.find(keys.client, "data.client") if keys.client else table.spelling.get("client")
    if client in labels:
        raise InputError(f"data.label and data.client are both the column {client!r}.")
    if text is not None and text in (*labels, client):
        raise InputError(f"data.text is the column {text!r}, as is data.label or data.client.")
    features = []
    if text is None:
        excluded = {*labels, client, *(table.find(name, "data.ignore") for name in keys.ignore)}
        wanted = table.frame.columns if keys.features is None else keys.features
        chosen = dict.fromkeys(table.find(name, "data.features") for name in wanted)
        features = [name for name in chosen if name not in excluded]
    categories = {table.find(n, "data.categories"): v for n, v in keys.categories.items()}
    for name in labels:
        if name in categories:
            raise InputError(f"{name!r} is the label: use data.classes, not data.categories.")
        if keys.classes:
            categories[name] = keys.classes
    marks = keys.missing_values if isinstance(keys.missing_values, dict) else {}
    return Roles(
        labels if keys.has_labels else [],
        client,
        text,
        features,
        categories,
        quantities={table.find(name, "data.quantities") for name in keys.quantities},
        declared_marks={table.find(n, "data.missing_values"): v for n, v in marks.items()},
        groups=[table.find(name, "data.groups") for name in keys.groups],
    )


def unused_label_questions(table: Table, keys: DataKeys) -> list[Question]:
    """Ask whether a column called `y` or `label` is an input, in a task without labels."""
    if keys.task != "unlabelled" or keys.label or keys.text or keys.features is not None:
        return []
    ignored = set(map(folded, keys.ignore))
    others = [name for name in table.frame.columns if folded(name) not in ignored]
    return [
        Question(
            f"Is column {name!r} a label to leave out, or an input?",
            (setting("ignore", [name]), setting("features", others)),
        )
        for name in _labels(table, keys)
        if name in others
    ]


def _labels(table: Table, keys: DataKeys) -> list[str]:
    """Return the label's columns. Even a task without labels keeps them out of the features."""
    if keys.label:
        names = [keys.label] if isinstance(keys.label, str) else keys.label
        return list(dict.fromkeys(table.find(name, "data.label") for name in names))
    labels = [table.spelling[name] for name in ("y", "label") if name in table.spelling]
    if not keys.has_labels:
        return labels if keys.features is None else []
    if not labels:
        task = "next-token" if keys.text else "unlabelled"
        raise InputError(
            f"{table.name} has no column 'y' or 'label': name the label with data.label, or set "
            f'data.task = "{task}". {table.list_columns()}'
        )
    if len(labels) > 1:
        raise InputError(f"{table.name} has columns 'y' and 'label': choose one with data.label.")
    return labels
