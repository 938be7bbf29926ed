"""Cutting a client's records into batches. Every trainer draws the same ones from a generator."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.sampling.partitions import Rows
from fedcmi_flwr.study.keys import TrainKeys


class Step(NamedTuple):
    """One batch for each task that has steps left."""

    rows: Rows  # [task, width]. Padding repeats a record of the same task
    shares: NDArray[np.float32]  # [task, width]: of the task's mean loss, so 0 for padding


def batch_size(train: TrainKeys, size: int) -> int:
    """Return the records in a usual batch of a client that has `size`."""
    return size if train.batch_size == "full" else min(size, train.batch_size)


def batch_count(train: TrainKeys, size: int) -> int:
    """Count an epoch's batches. A last one of one record, which BatchNorm rejects, is joined."""
    full, rest = divmod(size, batch_size(train, size))
    return full + (rest > 1)


def epoch(train: TrainKeys, size: int, rng: np.random.Generator) -> list[Rows]:
    """Draw one epoch's batches, as positions among a client's records."""
    if (count := batch_count(train, size)) == 1:
        return [np.arange(size)]
    return np.split(rng.permutation(size), batch_size(train, size) * np.arange(1, count))


def poisson_batches(train: TrainKeys, size: int, rng: np.random.Generator) -> list[Rows]:
    """Draw a round's batches for DP-SGD, which each record enters independently."""
    probability, count = train.poisson_batches(size)
    return [np.flatnonzero(rng.random(size) < probability) for _ in range(count)]


def side_by_side(
    train: TrainKeys,
    tasks: Sequence[Rows],
    rngs: Sequence[np.random.Generator],
    width: int | None = None,
) -> Iterator[Step]:
    """Yield the steps of all epochs, with the batches that `epoch` would give each task.

    Args:
        tasks: Each task's records, the largest first. So those with steps left are the first.
        rngs: May be empty if every task has one batch.
        width: To pad each batch to. Without it, the tasks must be equally large.
    """
    sizes = np.array([len(rows) for rows in tasks])
    firsts = sizes.cumsum() - sizes
    if batch_count(train, sizes[0]) == 1:
        yield from [_step(np.concatenate(tasks), firsts, sizes, width)] * train.epochs
        return
    counts = np.array([batch_count(train, size) for size in sizes.tolist()])
    visits = np.concatenate(
        [
            rows if count == 1 else rng.permutation(rows)
            for rows, count, rng in zip(tasks, counts.tolist(), rngs, strict=True)
            for _ in range(train.epochs)
        ]
    )
    for number in range(train.epochs * counts[0]):
        live = np.count_nonzero(number < train.epochs * counts)
        epochs, batch = np.divmod(number, counts[:live])
        size, before = sizes[:live], batch * int(train.batch_size)
        lengths = np.where(batch + 1 < counts[:live], train.batch_size, size - before)
        yield _step(visits, train.epochs * firsts[:live] + epochs * size + before, lengths, width)


def _step(visits: Rows, starts: Rows, lengths: Rows, width: int | None) -> Step:
    places, lengths = np.arange(width or lengths[0]), lengths[:, None]
    is_real = places < lengths
    return Step(visits[starts[:, None] + places * is_real], (is_real / lengths).astype(np.float32))
