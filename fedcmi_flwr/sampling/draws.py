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
from fedcmi_flwr.ledger.outputs import write_arrays
from fedcmi_flwr.sampling.designs import Fresh, Integers, design_of
from fedcmi_flwr.sampling.partitions import rows_by_client
from fedcmi_flwr.sampling.populations import check_pool
from fedcmi_flwr.study.file import read_study

MOST_LOSSES = 10**8  # in all runs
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
        """Return what `analyze` takes. `losses[run][id]` are those of that run's `score[id]`."""
        if len(losses) != len(self):
            raise InputError(f"losses: there are {len(self)} runs, and {len(losses)} were given")
        rows = [_in_order(losses[run], self[run], f"losses[{run}]") for run in range(len(self))]
        arrays = {
            "loss": np.reshape(rows, (*self.U.shape, 2)),
            "V": self.V,
            "U": self.U,
            "draw": np.array([run.draw for run in self]),
            "client": self._client,
            "pool": np.array(list(map(str, self.pool)), str),
            "left_out": np.array(list(map(str, self.left_out)), str),
        }
        checked(arrays, "losses")
        return arrays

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
    """Choose who takes part in each run, and with which records, as a study with these keys does.

    Args:
        ids: Each record's client; records are then numbered by their rows. Or a mapping from each
            client to its count of records, which are then numbered from 0 within the client.
        clients: K. A run trains this many clients, and scores twice as many.
        samples: n. A client trains on this many records, and is scored on twice as many.
        runs: The number of trainings.
        design: Whether each draw is also trained with the other half of its clients.
        seed: Decides every choice.

    >>> run = draws({"a": 9, "b": 4, "c": 7}, clients=1, samples=2)[0]
    >>> [[len(rows) for rows in part.values()] for part in (run.train, run.score)]
    [[2], [4, 4]]
    """
    if design not in ("mirror", "fresh"):
        raise InputError(f'design is "mirror" or "fresh", not {design!r}')
    numbers = clients, samples, runs, seed
    K, n, runs, seed = (int(x) if isinstance(x, np.integer) else x for x in numbers)
    keys = {
        "seed": seed,
        "population": {"partition": "natural", "clients": K, "samples": n},
        "design": {"kind": design, "runs": runs},
    }
    chooser = design_of(read_study(keys, {}).points[0].study)
    assert isinstance(chooser, Fresh)
    records = _records_by_client(ids)
    check_pool(chooser.study, [len(rows) for rows in records.values()])
    if 4 * K * n * runs > MOST_LOSSES:
        raise InputError(f"4 x clients x samples x runs is at most {MOST_LOSSES:,}")
    pool = [name for name, rows in records.items() if len(rows) >= 2 * n]
    left_out = [name for name, rows in records.items() if len(rows) < 2 * n]

    V, U = np.empty((runs, K), np.int8), np.empty((runs, K, 2, n), np.int8)
    seated, drawn = np.empty((runs, 2 * K), np.int64), []
    for index in range(runs):
        run = DrawnRun(chooser.draw(index), {}, {})
        V[index], seated[index] = chooser.v(index), chooser.clients(len(pool), run.draw)
        for seat, name in enumerate(pool[client] for client in seated[index]):
            rows, (pair, side) = records[name], divmod(seat, 2)
            positions = chooser.records(len(rows), run.draw, seat)
            run.score[name] = np.array([rows[position] for position in positions])
            selected = chooser.split(seed, index, seat, 2 * n)
            U[index, pair, side] = selected[1::2]
            if V[index, pair] == side:
                run.train[name] = run.score[name][selected]
        drawn.append(run)
    return Draws(V, U, pool, left_out, seated.reshape(runs, K, 2), drawn)


def _records_by_client(ids: ArrayLike | Mapping[Any, int]) -> Mapping[Hashable, Integers | range]:
    """Return each client's records, in the order of the ids."""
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
    for name, rows in run.score.items():
        if np.shape(losses[name]) != rows.shape:
            raise InputError(
                f"{origin}[{name!r}] has shape {np.shape(losses[name])}, and must have one loss "
                f"for each of the {len(rows)} records in that run's `score`"
            )
    return [np.asarray(losses[name]) for name in run.score]
