"""Which array stands behind each key of a user's dict batch."""

from collections.abc import Iterable, Mapping

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.data_keys import DataKeys


def batch_of(
    data: DataKeys, aliases: Mapping[str, str], more: Iterable[str] = ()
) -> tuple[tuple[str, str], ...]:
    """A `Dataset`'s `batch`. `aliases` are the source's own names for "x" and "y"."""
    known = {"x": "x", "y": "y", **aliases, **{name: name for name in more}}
    for key, name in data.batch.items():
        if name not in known:
            listed = ", ".join(map(repr, known))
            raise InputError(f"data.batch.{key} is {name!r}, but the data has only {listed}.")
        if known[name] == "y" and data.task == "unlabelled":
            raise InputError(
                f'data.batch.{key} is the label, which data.task = "unlabelled" leaves out. '
                "Remove one of the two."
            )
    return tuple((key, known[name]) for key, name in data.batch.items())
