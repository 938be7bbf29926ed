"""A study's draws and bits, for those who train with their own code."""

import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedcmi_flwr.analysis.layout import checked
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.limits import Limit
from fedcmi_flwr.ledger.outputs import write_arrays
from fedcmi_flwr.sampling.designs import Fresh, Integers, design_of
from fedcmi_flwr.sampling.partitions import rows_by_client
from fedcmi_flwr.sampling.populations import what_fits
from fedcmi_flwr.study.file import read_study

PLACES = Limit(10**8, "losses in all runs", "Lower clients, samples or runs.")
Losses = Sequence[Mapping[Any, ArrayLike]]


@dataclass(frozen=True)
class DrawnRun:
    """One training. Both mappings go from a client's id to the numbers of some of its records."""

    draw: int  # runs that share it should start from the same weights
    train: dict[Any, Integers] = field(repr=False)  # K clients, with n records each
    score: dict[Any, Integers] = field(repr=False)  # 2K clients, with 2n records each


@dataclass(frozen=True, eq=False, repr=False)
class Draws:
    """The runs to train, in order. `save` takes their losses."""

    V: NDArray[np.int8]  # [R, K]
    U: NDArray[np.int8]  # [R, K, 2, n]
    pool: list[Any]  # the ids of the clients that can be drawn
    left_out: list[Any]  # and of those with too few records
    _client: Integers  # [R, K, 2], as positions in the pool
    _runs: list[DrawnRun]

    def __iter__(self) -> Iterator[DrawnRun]:
        return iter(self._runs)

    def __len__(self) -> int:
        return len(self._runs)

    def __getitem__(self, run: int) -> DrawnRun:
        return self._runs[run]

    def arrays(self, losses: Losses) -> dict[str, NDArray[Any]]:
        """What `analyze` takes. `losses[run][id]` has the losses of that run's `score[id]`."""
        if len(losses) != len(self):
            raise InputError(f"losses: there are {len(self)} runs, and {len(losses)} were given")
        rows = [_in_order(own, self[at], f"losses[{at}]") for at, own in enumerate(losses)]
        found = {
            "loss": np.reshape(rows, (*self.U.shape, 2)),
            "V": self.V,
            "U": self.U,
            "draw": np.array([run.draw for run in self]),
            "client": self._client,
            "pool": np.array(list(map(str, self.pool)), str),
            "left_out": np.array(list(map(str, self.left_out)), str),
        }
        checked(found, "losses")
        return found

    def save(self, file: str | os.PathLike[str], losses: Losses) -> Path:
        """Write `arrays(losses)` to an .npz file, for `fedcmi report`."""
        write_arrays(Path(file), self.arrays(losses), "a file of losses")
        return Path(file)


def draws(
    ids: ArrayLike | Mapping[Any, int],
    *,
    clients: int = 20,
    samples: int = 20,
    runs: int = 16,
    design: Literal["mirror", "fresh"] = "mirror",
    seed: int = 0,
) -> Draws:
    """Who takes part in each run, and with which records, as in a study with these keys.

    `ids` has each record's client, and then records are numbered by their rows. Or it maps each
    client to its count of records, which are then numbered from 0 within the client. A run trains
    `clients` (K) of them on `samples` (n) records each, and scores twice as many of both.

    >>> run = draws({"a": 9, "b": 4, "c": 7}, clients=1, samples=2)[0]
    >>> [[len(rows) for rows in own.values()] for own in (run.train, run.score)]
    [[2], [4, 4]]
    """
    if design not in ("mirror", "fresh"):
        raise InputError(f'design is "mirror" or "fresh", not {design!r}')
    K, n, runs, seed = (
        own.item() if isinstance(own, np.integer) else own for own in (clients, samples, runs, seed)
    )
    keys = {
        "seed": seed,
        "population": {"partition": "natural", "clients": K, "samples": n},
        "design": {"kind": design, "runs": runs},
    }
    chooser = design_of(read_study(keys, {}).points[0].study)
    assert isinstance(chooser, Fresh)
    owned = _owned(ids)
    pool = [name for name, rows in owned.items() if len(rows) >= 2 * n]
    if len(pool) < 2 * K:
        sizes = np.array([len(rows) for rows in owned.values()])
        advice = what_fits(K, n, lambda K, n: (sizes >= 2 * n).sum() >= 2 * K)
        raise InputError(
            f"too little data: clients and samples need {2 * K} clients with {2 * n} records "
            f"each, and {len(pool)} of {len(owned)} have that many. {advice}"
        )
    PLACES.check(4 * K * n * runs, "draws")

    V, U = np.empty((runs, K), np.int8), np.empty((runs, K, 2, n), np.int8)
    seated, found = np.empty((runs, 2 * K), np.int64), []
    for at in range(runs):
        run = DrawnRun(chooser.draw(at), {}, {})
        V[at], seated[at] = chooser.v(at), chooser.clients(len(pool), run.draw)
        for seat, name in enumerate(pool[client] for client in seated[at]):
            rows, (pair, side) = owned[name], divmod(seat, 2)
            run.score[name] = np.array(
                [rows[i] for i in chooser.records(len(rows), run.draw, seat)]
            )
            chosen = chooser.split(chooser.study.seed, at, seat, 2 * n)
            U[at, pair, side] = chosen[1::2]
            if V[at, pair] == side:
                run.train[name] = run.score[name][chosen]
        found.append(run)
    left_out = [name for name, rows in owned.items() if len(rows) < 2 * n]
    return Draws(V, U, pool, left_out, seated.reshape(runs, K, 2), found)


def _owned(ids: ArrayLike | Mapping[Any, int]) -> Mapping[Hashable, Integers | range]:
    """Each client's records, in the order of the ids."""
    try:
        if isinstance(ids, Mapping):
            if all(0 <= size < 2**62 for size in ids.values()):
                return {name: range(ids[name]) for name in sorted(ids)}
        elif (owner := np.asarray(ids)).ndim == 1 and len(owner) and (owner == owner).all():
            return rows_by_client(owner)
    except (TypeError, ValueError):  # ids that cannot be sorted, or counts that are not whole
        pass
    raise InputError(
        "ids: give each record's client in one row, or a dict from each client to its count of "
        "records. The ids must be all numbers or all text, and none may be missing."
    )


def _in_order(losses: Mapping[Any, ArrayLike], run: DrawnRun, origin: str) -> list[NDArray[Any]]:
    if not isinstance(losses, Mapping) or set(losses) != set(run.score):
        raise InputError(
            f"{origin} must be a dict with the {len(run.score)} clients of that run's `score`, "
            "those that took no part included. Are the runs in order?"
        )
    found = [np.asarray(losses[name]) for name in run.score]
    for own, (name, rows) in zip(found, run.score.items(), strict=True):
        if own.shape != rows.shape:
            raise InputError(
                f"{origin}[{name!r}] has shape {own.shape}, and must have one loss for each of "
                f"the {len(rows)} records in that run's `score`"
            )
    return found
