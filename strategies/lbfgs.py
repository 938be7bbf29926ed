"""A penalized linear model, trained to convergence by L-BFGS on the clients' summed gradients."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.strategies.fedavg import FedAvg
from fedcmi_flwr.strategies.interface import State, Task, Update
from fedcmi_flwr.study.keys import Study

Array = NDArray[Any]

MEMORY = 20  # the latest steps, from which the curvature is estimated
TOLERANCE = 1e-4  # of the gradient, as in scikit-learn
SHORTEST_STEP = 1e-3
# Past this many the penalty grows in proportion, so that together they are trusted no further.
FEW_INPUTS = 30
ON_BIAS = 0.01  # of the penalty, so that a client with one class has a finite answer
UNCONVERGED = Remark(
    "not-converged", "Some fits had not converged by the last round. Raise train.rounds."
)


@dataclass
class Lbfgs(FedAvg):
    """Minimize the summed loss plus a penalty, as scikit-learn's LogisticRegression and Ridge do.

    Each round asks for the loss and the gradient at one trial point, which is kept if it is better
    and otherwise tried again nearer. Under `train.alone` each participant has a fit of its own.
    The state's arrays have a row for each fit.
    """

    study: Study
    shapes: Mapping[str, tuple[int, ...]]

    def __post_init__(self) -> None:
        participants = np.flatnonzero(self.assignment.takes_part).tolist()
        self._fits = [[seat] for seat in participants] if self.study.train.alone else [participants]
        self._row = {seat: row for row, seats in enumerate(self._fits) for seat in seats}
        (outputs, inputs), _ = self.shapes.values()
        penalty: Any = self.study.strategy.options.get("penalty", max(1, inputs / FEW_INPUTS))
        # Two logits each hold half of a logistic regression's weights, and ridge's has no half.
        strength = 2 * penalty if outputs <= 2 else penalty
        self._penalty = strength * np.repeat([1, ON_BIAS], [outputs * inputs, outputs])

    def configure(self, state: State, clients: list[int]) -> Sequence[Task]:
        fits = state.server or self._start()
        rows = np.flatnonzero(~fits["is_done"])
        return [Task(self._fits[row], fits["trial"][row].astype(np.float32)) for row in rows]

    def aggregate(self, state: State, updates: Sequence[Update]) -> State:
        fits = dict(state.server or self._start())
        if updates:
            fits = _advance(fits, *self._objective(fits["trial"], updates))
        warnings = state.warnings
        if (
            state.round == self.study.train.rounds
            and np.abs(fits["gradient"]).max() > 10 * TOLERANCE
        ):
            warnings = (*warnings, UNCONVERGED)
        weights = fits["best"][0].astype(np.float32)
        return replace(state, weights=weights, server=fits, warnings=warnings)

    def configure_evaluate(self, state: State) -> Sequence[Task]:
        if not self.study.train.alone:
            return super().configure_evaluate(state)
        best = (state.server or self._start())["best"].astype(np.float32)
        return list(map(Task, self._fits, best))

    def _start(self) -> dict[str, Array]:
        fits, size = len(self._fits), sum(map(math.prod, self.shapes.values()))
        arrays: dict[str, Array] = dict.fromkeys(
            ("best", "trial", "gradient"), np.zeros((fits, size))
        )
        arrays |= dict.fromkeys(("moves", "changes"), np.zeros((0, fits, size)))
        return arrays | {
            "loss": np.full(fits, np.inf),
            "step": np.ones(fits),
            "is_done": np.zeros(fits, bool),
        }

    def _objective(self, trial: Array, updates: Sequence[Update]) -> tuple[Array, Array]:
        """Return each fit's penalized loss and its gradient, divided by its number of records."""
        loss, gradient = (self._penalty * trial**2).sum(axis=1) / 2, self._penalty * trial
        records = np.zeros(len(trial))
        for update in updates:
            row = self._row[update.clients[0]]
            loss[row] += update.num_examples * update.loss
            gradient[row] -= update.num_examples * update.delta.astype(np.float64)
            records[row] += update.num_examples
        return loss / records.clip(1), gradient / records.clip(1)[:, None]


def _advance(fits: dict[str, Array], loss: Array, gradient: Array) -> dict[str, Array]:
    """Take in the objective at the trial points, and choose the next."""
    move, change = fits["trial"] - fits["best"], gradient - fits["gradient"]
    is_better = (loss <= fits["loss"] * (1 + 1e-6)) & ~fits["is_done"]  # but for rounding
    best = np.where(is_better[:, None], fits["trial"], fits["best"])
    gradient = np.where(is_better[:, None], gradient, fits["gradient"])
    step = np.where(is_better, 1, fits["step"] / 2)
    moves = np.concatenate([fits["moves"][1 - MEMORY :], move[None]])
    changes = np.concatenate([fits["changes"][1 - MEMORY :], change[None]])
    trial = best - step[:, None] * _divide_by_curvature(gradient, moves, changes)
    is_done = (np.abs(gradient).max(axis=1) < TOLERANCE) | (step < SHORTEST_STEP)
    return {
        "best": best,
        "trial": trial.astype(np.float32).astype(np.float64),  # as the clients will get it
        "loss": np.where(is_better, loss, fits["loss"]),
        "gradient": gradient,
        "moves": moves,
        "changes": changes,
        "step": step,
        "is_done": fits["is_done"] | is_done,
    }


def _divide_by_curvature(gradient: Array, moves: Array, changes: Array) -> Array:
    """Return L-BFGS's inverse Hessian times each gradient (Nocedal and Wright, Algorithm 7.4)."""

    def dot(left: Array, right: Array) -> Array:
        return (left * right).sum(axis=-1, keepdims=True)

    curvatures = dot(moves, changes)
    inverses = 1 / np.where(curvatures > 0, curvatures, np.inf)  # any other pair is passed over
    scale = 1 / np.maximum(np.sqrt(dot(gradient, gradient)), 1)
    for inverse, change in zip(inverses, changes, strict=True):
        np.divide(1, inverse * dot(change, change), out=scale, where=inverse > 0)
    direction, shares = gradient.copy(), []
    for move, change, inverse in zip(moves[::-1], changes[::-1], inverses[::-1], strict=True):
        shares.append(inverse * dot(move, direction))
        direction -= shares[-1] * change
    direction *= scale
    for move, change, inverse, share in zip(moves, changes, inverses, shares[::-1], strict=True):
        direction += (share - inverse * dot(change, direction)) * move
    return direction
