"""Many tasks' batches, laid side by side: the same batches that each would have alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.clients.methods.local import cuts, is_full_batch
from fedcmi_flwr.sampling.partitions import Rows
from fedcmi_flwr.study.keys import TrainKeys


@dataclass(frozen=True)
class Step:
    """For the first tasks, which are those with steps left if the largest come first."""

    rows: Rows  # [task, width]. Padding repeats a record of the task's own
    shares: NDArray[np.float32]  # [task, width]: of the task's mean loss, so 0 for padding


def padded_width(train: TrainKeys, size: int) -> int:
    """Return the next of 8, 16, 32, 64, 96, 128, 192 and so on, up to the largest batch.

    It depends on the task alone, so that its group has no say in the positions of its dropout.
    """
    power = max(8, 1 << (size - 1).bit_length())
    width = 3 * power // 4 if power > 64 and 4 * size <= 3 * power else power
    return width if train.batch_size == "full" else min(width, train.batch_size + 1)


def steps(
    train: TrainKeys,
    tasks: Sequence[Rows],
    rngs: Sequence[np.random.Generator],
    width: int | None,
) -> Iterator[Step]:
    """Yield the steps of all epochs, for tasks with the largest first.

    Args:
        rngs: May be empty if every task has full batches.
        width: To pad each batch to. Without it, the tasks must be equally large.
    """
    sizes = np.array([len(rows) for rows in tasks])
    if is_full_batch(train, sizes[0]):
        yield from [
            _step(np.concatenate(tasks), sizes.cumsum() - sizes, sizes, width)
        ] * train.epochs
        return
    visits = np.concatenate(
        [
            rows if is_full_batch(train, len(rows)) else rows[rng.permutation(len(rows))]
            for rows, rng in zip(tasks, rngs, strict=True)
            for _ in range(train.epochs)
        ]
    )
    firsts = train.epochs * (sizes.cumsum() - sizes)
    counts = np.array([len(cuts(train, size)) + 1 for size in sizes.tolist()])
    for number in range(train.epochs * counts[0]):
        live = np.count_nonzero(number < train.epochs * counts)
        epoch, batch = np.divmod(number, counts[:live])
        size, before = sizes[:live], batch * int(train.batch_size)
        lengths = np.where(batch + 1 < counts[:live], train.batch_size, size - before)
        yield _step(visits, firsts[:live] + epoch * size + before, lengths, width)


def _step(visits: Rows, starts: Rows, lengths: Rows, width: int | None) -> Step:
    places, lengths = np.arange(width or lengths[0]), lengths[:, None]
    is_real = places < lengths
    return Step(visits[starts[:, None] + places * is_real], (is_real / lengths).astype(np.float32))
