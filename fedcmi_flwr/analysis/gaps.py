"""The three risks, and the gaps between them."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import Estimate, mean_replicates, satterthwaite

RISKS = ("train", "val", "unseen")
GAP_SIGNS = {"participation": (0, -1, 1), "out_of_sample": (-1, 1, 0), "total": (-1, 0, 1)}
GAPS = tuple(GAP_SIGNS)
# Now and then the unseen clients hold what no participant has, such as a class, and a few draws
# may lack that case. This much skew is allowed for on the worse side. Chosen by simulation.
HIDDEN_SKEW = 1.0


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


def contrast(risks: Floats, signs: ArrayLike) -> Floats:
    """A signed sum of each row of risks [row, 3]. One that it does not use may be NaN."""
    terms = _signed(risks, signs)
    found = terms.sum(axis=1)
    # Rounding alone can give a gap of 1e-17 with no spread, which would be told from zero.
    found[np.abs(found) <= 1e-12 * np.abs(terms).sum(axis=1)] = 0
    return found


def _signed(risks: Floats, signs: ArrayLike) -> Floats:
    return np.where(signs, risks * np.asarray(signs), 0)


@dataclass(frozen=True)
class Risks:
    """The three risks with their jackknife, from which each risk and gap gets its interval.

    >>> Risks.of_runs(np.array([[0.0, 0.25, 0.75]]), draw=[0]).gap["participation"]
    Estimate(value=0.5, se=None, low=None, high=None)
    """

    replicates: Floats  # [1 + draw, 3]: from all the draws, then without each. No row, no run
    freedom: Floats | None = None  # [3]: each risk's degrees of freedom, if not the draws' own
    sign: int = 1  # -1 where higher is better, so that a positive gap is always worse
    centred: Floats | None = None  # steadier replicates, which then give the gaps
    is_difference: bool = False  # then the rare, bad draw may lie on either side

    @classmethod
    def of_runs(cls, by_run: Floats, draw: ArrayLike) -> Self:
        """From every run's three risks [R, 3]."""
        return cls(mean_replicates(by_run, draw))

    def __sub__(self, other: Self) -> Self:
        """The paired difference from other risks of the same runs."""
        replicates, centred = self.replicates - other.replicates, self._steady - other._steady
        return replace(self, replicates=replicates, centred=centred, is_difference=True)

    @property
    def _steady(self) -> Floats:
        return self.replicates if self.centred is None else self.centred

    @property
    def risk(self) -> dict[str, Estimate]:
        rows = zip(RISKS, np.eye(3), strict=True)
        return {name: self._contrast(self.replicates, signs) for name, signs in rows}

    @property
    def gap(self) -> dict[str, Estimate]:
        return {
            name: self._contrast(self._steady, self.sign * np.array(own))
            for name, own in GAP_SIGNS.items()
        }

    @property
    def gap_difference(self) -> Estimate:
        """The participation gap less the out-of-sample gap."""
        return self._contrast(self._steady, self.sign * np.array([1, -2, 1]))

    def _contrast(self, replicates: Floats, signs: ArrayLike) -> Estimate:
        terms, freedom = _signed(replicates, signs), np.inf
        if self.freedom is not None and len(terms) > 1 and (spread := terms[1:].var(axis=0)).any():
            freedom = satterthwaite(spread, self.freedom)
        worse = self.sign * np.asarray(signs)[2]  # the way that harder unseen clients move it
        sides = np.full(2, abs(worse) / 2) if self.is_difference else [worse < 0, worse > 0]
        hidden = tuple(HIDDEN_SKEW * float(side) for side in sides)
        return Estimate.from_replicates(contrast(replicates, signs), freedom=freedom, hidden=hidden)
