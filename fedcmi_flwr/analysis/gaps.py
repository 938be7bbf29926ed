"""The three risks, and the gaps between them."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import Estimate, mean

RISKS = ("train", "val", "unseen")
GAPS = ("participation", "out_of_sample", "total")


def select(loss: NDArray[Any], V: NDArray[Any], U: NDArray[Any]) -> Floats:
    """The losses [3, R, K, n] that the bits choose for each of `RISKS` from loss[R, K, 2, n, 2].

    `train` and `val` are the two columns of the client that V selects. `unseen` is the held-out
    column of the other client.

    >>> loss = np.arange(4).reshape(1, 1, 2, 1, 2)
    >>> select(loss, V=np.array([[1]]), U=np.zeros((1, 1, 2, 1))).ravel().tolist()
    [2.0, 3.0, 1.0]
    """
    trained = np.where(U, loss[..., 1], loss[..., 0])
    held_out = np.where(U, loss[..., 0], loss[..., 1])
    second = V[:, :, None]
    return np.array(
        [
            np.where(second, trained[:, :, 1], trained[:, :, 0]),
            np.where(second, held_out[:, :, 1], held_out[:, :, 0]),
            np.where(second, held_out[:, :, 0], held_out[:, :, 1]),
        ],
        dtype=float,
    )


def risks(by_run: Floats, draw: ArrayLike) -> dict[str, Estimate]:
    """Each of `RISKS`, from every run's three risks [R, 3]."""
    return {name: mean(column, draw) for name, column in zip(RISKS, by_run.T, strict=True)}


def gaps(by_run: Floats, draw: ArrayLike) -> dict[str, Estimate]:
    """Each of `GAPS`, from every run's three risks [R, 3].

    >>> gaps(np.array([[0.0, 0.25, 0.75]]), draw=[0])["participation"]
    Estimate(value=0.5, se=None, low=None, high=None)
    """
    train, val, unseen = by_run.T
    columns = unseen - val, val - train, unseen - train
    return {name: mean(column, draw) for name, column in zip(GAPS, columns, strict=True)}


def gap_difference(by_run: Floats, draw: ArrayLike) -> Estimate:
    """The participation gap less the out-of-sample gap, paired within runs."""
    train, val, unseen = by_run.T
    return mean((unseen - val) - (val - train), draw)
