"""Taking out the noise of which records a run held out, where every run has the same records."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.metrics import ratio

ROLES = 4


def sampling_noise(
    losses: Sequence[NDArray[Any]], roles: Callable[[int], NDArray[Any]], client: NDArray[Any]
) -> Floats:
    """What to subtract from each total loss [run, client, role], given each run's losses.

    A record's hardness is its loss less its client's mean, averaged over the other runs. Those know
    nothing of this run's roles, so the hardness in a role sums to zero on average. It is a control
    variate: its coefficient is 1 for a model that never changes, and 0 where hardness foretells
    nothing, as for the training loss of one that memorises.

    >>> losses, roles = [np.array([0.0, 1.0])] * 2, np.array([[0, 1], [1, 1]])
    >>> sampling_noise(losses, roles.__getitem__, np.zeros(2, int))[0, 0, :2].tolist()
    [-0.0, 0.5]
    """
    sizes = np.bincount(client)

    def within(loss: NDArray[Any]) -> Floats:
        return loss - ratio(np.bincount(client, loss), sizes)[client]

    total, noise = sum(map(within, losses)), np.empty((len(losses), len(sizes), ROLES))
    covariance, variance = np.zeros((2, ROLES))
    for run, loss in enumerate(losses):
        hardness, role = (total - within(loss)) / (len(losses) - 1), roles(run)
        cell = client.astype(np.int64) * ROLES + role
        sums, counts = (np.bincount(cell, terms, noise[run].size) for terms in (hardness, None))
        noise[run], centred = sums.reshape(-1, ROLES), hardness - ratio(sums, counts)[cell]
        covariance += np.bincount(role, centred * loss, ROLES)
        variance += np.bincount(role, centred**2, ROLES)
    return noise * np.nan_to_num(ratio(covariance, variance)).clip(0, 1)
