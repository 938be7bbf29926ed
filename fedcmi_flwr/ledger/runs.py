"""A finished run, at one of three levels of detail.

- Sums: each client's total and weight in each role give the risks, gaps and curves.
- Tables: counts of pairs of losses add the information terms and the bounds.
- Records: every record's loss adds the audit, centring and intervals over records.

A run stores either records, from which the rest follows, or `Scores` with or without tables.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedcmi_flwr.helpers.nesting import prefixed, under
from fedcmi_flwr.ledger.manifest import FORMAT
from fedcmi_flwr.ledger.migration import upgrade_run
from fedcmi_flwr.remarks import Remark

Array = NDArray[Any]
_PLAIN_FIELDS = "index", "draw", "diverged", "untrained", "digest", "rounds", "scores", "labels"


class Role(IntEnum):
    TRAIN = 0  # trained on
    VAL = 1  # held out by a client that took part
    UNSEEN = 2  # held out by a client that did not
    SPARE = 3  # would have been trained on, had its client taken part

    @classmethod
    def of(cls, takes_part: NDArray[np.bool_], chosen: NDArray[np.bool_]) -> NDArray[np.int8]:
        """Return the roles of records, from whether V selects their client and U selects them."""
        roles = np.array([[cls.UNSEEN, cls.SPARE], [cls.VAL, cls.TRAIN]], np.int8)
        return roles[takes_part.view(np.int8), chosen.view(np.int8)]


@dataclass(frozen=True)
class Clients:
    """One row for each client of a run. Every run of a point has as many."""

    id: Array  # its position in the pool or, without a pool, its seat
    size: Array  # its weight among the clients: its records, the same in every run
    # [client, role]: how many records it scored as train, val and unseen. A role that it did not
    # have is 0, as are all three for a participant that was never sampled.
    records: Array


@dataclass(frozen=True)
class Scores:
    """One metric of one run, as sums. A client's value in a role is its total over its weight.

    Both are [round, client, role], for train, val and unseen. The weight counts records or, for
    AUC, pairs, and is 0 where a value is missing or withheld. A mean over classes has a further
    axis for them. `extra` holds more arrays, by names without a dot, with NaN where withheld:

    - "fourth" [round, client, role]: the sum of the losses' fourth powers. It limits the largest.
    - "table" [round, client, G, G] and "grid" [G]: how many of a client's pairs of records have
      (the selected one's loss, the held-out one's) at each two points of the grid.
    """

    total: Array
    weight: Array
    extra: dict[str, Array] = field(default_factory=dict)

    @classmethod
    def of_means(cls, means: ArrayLike, counts: ArrayLike) -> Self:
        """Return the sums of means [round, client, role], which are NaN where there is none.

        >>> Scores.of_means([[[np.nan, 0.5, np.nan]]], counts=10).total.tolist()
        [[[0.0, 5.0, 0.0]]]
        """
        weight = np.where(np.isnan(means), 0.0, counts)
        return cls(np.where(weight > 0, means, 0) * weight, weight)


@dataclass(frozen=True)
class Table:
    """One row for each record of a run."""

    record: NDArray[np.int64]  # its row in the data; on real nodes, in its client's own file
    client: NDArray[np.int32]
    role: NDArray[np.int8]
    weight: NDArray[np.float32]  # its client's size, shared among that client's rows in this role
    place: NDArray[np.int32]  # its flat position in the supersample [K, 2, n, 2], or -1

    @classmethod
    def empty(cls) -> Self:
        """Return the table of a run that has no records: it diverged, or it has only sums."""
        nothing: Array = np.empty(0, np.int32)
        return cls(nothing, nothing, nothing, nothing, nothing)

    @cached_property
    def cell(self) -> NDArray[np.int32]:
        """Each record's flat position in [client, role], with the clients in order of their ids."""
        _, seat = np.unique(self.client, return_inverse=True)
        return (seat * len(Role) + self.role).astype(np.int32)

    @cached_property
    def clients(self) -> Clients:
        """Its clients, with their records in all four roles."""
        ids = np.unique(self.client)
        records, sizes = (
            np.bincount(self.cell, weights, len(ids) * len(Role)).reshape(-1, len(Role))
            for weights in (None, self.weight)
        )
        return Clients(ids, sizes.max(axis=1).round(), records)

    @property
    def names(self) -> NDArray[np.int64]:
        """A number for each record, whose upper 32 bits are its client."""
        return self.client.astype(np.int64) << 32 | self.record


@dataclass(frozen=True)
class Run:
    """One training, scored at some rounds. Every run of a point has the same rounds."""

    index: int
    draw: int
    table: Table
    rounds: NDArray[np.int64]
    losses: dict[str, Array]  # each [evaluated round, record]
    diverged: str = ""  # why it has no rounds and no losses, as after an overflow
    # The training loss of the untrained model, or of guessing if that is more. Analysis judges
    # divergence by it. It is 0 where it is unknown.
    untrained: float = 0.0
    warnings: tuple[Remark, ...] = ()  # of what showed only in training
    digest: str = ""  # of its point's identity
    # Only where the study asks for them.
    scores: Array | None = None  # [evaluated round, record, output]: logits or predictions
    labels: Array | None = None  # [record] classes, or [record, output]
    groups: dict[str, Array] = field(default_factory=dict)  # [record]: see `Facts.groups`; or -1
    # In place of the records.
    clients: Clients | None = None
    sums: dict[str, Scores] = field(default_factory=dict)

    @classmethod
    def of_sums(
        cls, index: int, draw: int, rounds: ArrayLike, clients: Clients, sums: dict[str, Scores]
    ) -> Self:
        """Return a run that holds no value of a single record.

        Args:
            index: The run's number in its point.
            draw: The draw or block that it belongs to.
            rounds: The evaluated rounds. The last is the final model's.
            clients: Those that took part, and those that were unseen.
            sums: The `Scores` of each of `Facts.losses`.
        """
        return cls(index, draw, Table.empty(), np.asarray(rounds), {}, clients=clients, sums=sums)

    def at(self, loss: str, round_: int) -> Array:
        """Return each record's loss at an evaluated round."""
        return self.losses[loss][self.rounds.tolist().index(round_)]

    def of_records(self, rows: NDArray[np.bool_]) -> Self:
        """Return the run as if its clients had only these records."""
        table = Table(*(getattr(self.table, column.name)[rows] for column in fields(Table)))
        in_role, of_client = (
            np.bincount(key)[key] for key in (table.cell, table.cell // len(Role))
        )
        return replace(
            self,
            table=replace(table, weight=(of_client / in_role).astype(np.float32)),
            losses={name: values[:, rows] for name, values in self.losses.items()},
            scores=None if self.scores is None else self.scores[:, rows],
            labels=None if self.labels is None else self.labels[rows],
            groups={},
        )

    def to_arrays(self) -> dict[str, Array]:
        """Return the arrays of its file."""
        arrays: dict[str, Any] = {"format": FORMAT, "warnings": np.array(self.warnings, str)}
        arrays |= {name: getattr(self, name) for name in _PLAIN_FIELDS}
        arrays |= {column.name: getattr(self.table, column.name) for column in fields(Table)}
        arrays |= prefixed("loss.", self.losses) | prefixed("group.", self.groups)
        if self.clients:
            arrays |= prefixed("clients.", vars(self.clients))
        for loss, sums in self.sums.items():
            parts = {"total": sums.total, "weight": sums.weight, **sums.extra}
            arrays |= {f"sums.{name}.{loss}": values for name, values in parts.items()}
        return {name: np.asarray(values) for name, values in arrays.items() if values is not None}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        """Read a run of any format."""
        if arrays.get("format") != FORMAT:
            arrays = upgrade_run(arrays)

        sums: dict[str, dict[str, Array]] = defaultdict(dict)
        for key, values in under("sums.", arrays).items():
            name, _, loss = key.partition(".")
            sums[loss][name] = values
        return cls(
            index=int(arrays["index"]),
            draw=int(arrays["draw"]),
            table=Table(**{column.name: arrays[column.name] for column in fields(Table)}),
            rounds=arrays["rounds"],
            losses=under("loss.", arrays),
            diverged=str(arrays["diverged"]),
            untrained=float(arrays["untrained"]),
            warnings=tuple(Remark(*pair) for pair in arrays["warnings"].tolist()),
            digest=str(arrays["digest"]),
            scores=arrays.get("scores"),
            labels=arrays.get("labels"),
            groups=under("group.", arrays),
            clients=Clients(**under("clients.", arrays)) if "clients.id" in arrays else None,
            sums={
                loss: Scores(parts.pop("total"), parts.pop("weight"), parts)
                for loss, parts in sums.items()
            },
        )


@dataclass(frozen=True)
class Supersample:
    loss: Array  # [R, K, 2, n, 2]
    V: NDArray[np.int8]  # [R, K]
    U: NDArray[np.int8]  # [R, K, 2, n]
    draw: NDArray[np.int64]  # [R]


def supersample(runs: list[Run], clients: int, loss: str, round_: int) -> Supersample:
    """Return the runs' losses at one evaluated round, laid out as in the paper."""

    def arrange(columns: list[Array]) -> Array:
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
