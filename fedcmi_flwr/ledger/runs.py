"""A finished run: a flat table of records and their losses, and the supersample view of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from enum import IntEnum
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.ledger.manifest import FORMAT
from fedcmi_flwr.ledger.migration import upgrade_run
from fedcmi_flwr.remarks import Remark


class Role(IntEnum):
    TRAIN = 0  # trained on
    VAL = 1  # held out by a client that took part
    UNSEEN = 2  # held out by a client that did not
    SPARE = 3  # would have been trained on, had its client taken part

    @classmethod
    def of(cls, takes_part: NDArray[np.bool_], chosen: NDArray[np.bool_]) -> NDArray[np.int8]:
        """The roles of records, from whether V selects their client and U selects them."""
        roles = np.array([[cls.UNSEEN, cls.SPARE], [cls.VAL, cls.TRAIN]], np.int8)
        return roles[takes_part.view(np.int8), chosen.view(np.int8)]


@dataclass(frozen=True)
class Table:
    """One row for each record of a run."""

    record: NDArray[np.int64]  # its row in the data; on real nodes, in its client's own file
    client: NDArray[np.int32]
    role: NDArray[np.int8]
    weight: NDArray[np.float32]  # its client's size, shared among that client's rows in this role
    place: NDArray[np.int32]  # its flat position in the supersample [K, 2, n, 2], or -1


@dataclass(frozen=True)
class Run:
    index: int
    draw: int
    table: Table
    rounds: NDArray[np.int64]
    losses: dict[str, NDArray[Any]]  # each [evaluated round, record]
    diverged: str = ""  # why it has no rounds and no losses, as after an overflow
    # The training loss of the untrained model, or of guessing if that is more. Analysis judges
    # divergence by it. It is 0 where it is unknown.
    untrained: float = 0.0
    warnings: tuple[Remark, ...] = ()  # of what showed only in training
    digest: str = ""  # of its point's identity
    # Only where the study asks for them.
    scores: NDArray[Any] | None = None  # [evaluated round, record, output]: chances or predictions
    labels: NDArray[Any] | None = None  # [record] classes, or [record, output]

    def at(self, loss: str, round_: int) -> NDArray[Any]:
        """Each record's loss at an evaluated round."""
        return self.losses[loss][self.rounds.tolist().index(round_)]

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        kept = {"scores": self.scores, "labels": self.labels}
        return {
            **{name: values for name, values in kept.items() if values is not None},
            "format": np.array(FORMAT),
            "index": np.array(self.index),
            "draw": np.array(self.draw),
            "diverged": np.array(self.diverged),
            "untrained": np.array(self.untrained),
            "warnings": np.array(self.warnings, str),
            "digest": np.array(self.digest),
            "rounds": self.rounds,
            **vars(self.table),
            **{f"loss.{name}": values for name, values in self.losses.items()},
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]], loss: str | None = None) -> Self:
        """Read a run of any format, with all its losses or only the one named."""
        if arrays.get("format") != FORMAT:
            arrays = upgrade_run(arrays)
        names = [key.removeprefix("loss.") for key in arrays if key.startswith("loss.")]
        return cls(
            index=int(arrays["index"]),
            draw=int(arrays["draw"]),
            table=Table(**{column.name: arrays[column.name] for column in fields(Table)}),
            rounds=arrays["rounds"],
            losses={name: arrays[f"loss.{name}"] for name in names if loss in (None, name)},
            diverged=str(arrays["diverged"]),
            untrained=float(arrays["untrained"]),
            warnings=tuple(Remark(*pair) for pair in arrays["warnings"].tolist()),
            digest=str(arrays["digest"]),
            scores=None if loss else arrays.get("scores"),
            labels=None if loss else arrays.get("labels"),
        )


@dataclass(frozen=True)
class Supersample:
    loss: NDArray[Any]  # [R, K, 2, n, 2]
    V: NDArray[np.int8]  # [R, K]
    U: NDArray[np.int8]  # [R, K, 2, n]
    draw: NDArray[np.int64]  # [R]


def supersample(runs: Sequence[Run], clients: int, loss: str, round_: int) -> Supersample:
    """The runs' losses at one evaluated round, laid out as in the paper."""

    def arrange(columns: list[NDArray[Any]]) -> NDArray[Any]:
        placed = np.empty((len(runs), len(columns[0])), columns[0].dtype)
        for row, run, column in zip(placed, runs, columns, strict=True):
            row[run.table.place] = column
        return placed.reshape(len(runs), clients, 2, -1, 2)

    role = arrange([run.table.role for run in runs])
    return Supersample(
        loss=arrange([run.at(loss, round_) for run in runs]),
        V=np.isin(role[:, :, 1, 0, 0], (Role.TRAIN, Role.VAL)).astype(np.int8),
        U=np.isin(role[..., 1], (Role.TRAIN, Role.SPARE)).astype(np.int8),
        draw=np.array([run.draw for run in runs]),
    )
