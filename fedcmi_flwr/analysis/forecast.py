"""More clients, or more data? An experimental forecast of the error on unseen clients.

The error is fitted as a + b K^-p + c (Kn)^-p with a, b, c >= 0. The form is empirical. So an
estimate's `low` and `high` are no 95% interval: they are a noise range, which shows how far the
pilot's draws move the fit and leaves out the form's own error.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.optimize import nnls

from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import CONFIDENCE, Estimate
from fedcmi_flwr.errors import InputError

Size = tuple[int, int]  # (K, n)
Verdict = Literal["more clients", "more data", "cannot tell"]

REACH = 4  # how many times the pilot's largest K or n a forecast may go
MIN_DRAWS = 4
_MIN_VALUES, _MIN_POINTS = 3, 5
_POWERS = np.linspace(0.1, 1.5, 15)
_RESAMPLES = 400
_GROWTH = ((2, 1), (1, 2), (2, 2), (4, 1), (1, 4))


@dataclass(frozen=True)
class Prediction:
    clients: int
    samples: int
    unseen: Estimate


@dataclass(frozen=True)
class Forecast:
    base: Prediction  # the fit at the pilot's largest point, where the doubling starts
    predictions: tuple[Prediction, ...]
    advantage: Estimate  # the error after doubling n, less the error after doubling K
    verdict: Verdict
    power: float  # the fitted p
    # The error measured at the largest point, less what the other points predict for it.
    backtest: Estimate = field(default_factory=Estimate, kw_only=True)

    def to_frame(self) -> pd.DataFrame:
        """The error on unseen clients at the base, and then at each predicted size."""
        return pd.DataFrame(
            {"clients": row.clients, "samples": row.samples, **vars(row.unseen)}
            for row in (self.base, *self.predictions)
        )


def forecast(
    pilot: Iterable[tuple[int, int, ArrayLike]],
    *,
    sizes: Sequence[Size] | None = None,
    seed: int = 0,
) -> Forecast:
    """Predict from a pilot's points, each (K, n, the unseen error of each of its draws).

    `sizes` lists the (K, n) to predict: by default, two and four times the pilot's largest point.

    >>> sizes = [(K, n) for K in (5, 10, 20) for n in (10, 20, 40)]
    >>> found = forecast([(K, n, [0.1 + 1 / K] * 4) for K, n in sizes], sizes=[(80, 40)])
    >>> round(found.predictions[0].unseen.value, 4), found.verdict
    (0.1125, 'more clients')
    """
    points = [(K, n, np.asarray(errors, dtype=float)) for K, n, errors in pilot]
    _check_pilot(points)
    measured = [(K, n) for K, n, _ in points]
    K, n = max(measured, key=lambda size: (size[0] * size[1], size))
    targets = [(K, n), *([(K * a, n * b) for a, b in _GROWTH] if sizes is None else sizes)]
    _check_reach(targets, measured)

    rng = np.random.default_rng(seed)
    means = np.column_stack([_mean_and_resamples(errors, rng) for _, _, errors in points])
    # The unseen error of a point is an average over K clients in each of its draws.
    weights = np.sqrt([clients * len(errors) for clients, _, errors in points])
    fitted, power = _extrapolate(_curve, measured, means, weights, targets)
    doubled, _ = _extrapolate(_even_curve, measured, means, weights, [(K, 2 * n), (2 * K, n)])

    base, *predictions = (
        Prediction(*size, _estimate(values)) for size, values in zip(targets, fitted.T, strict=True)
    )
    differences = _rounded(doubled[:, 0] - doubled[:, 1], means[0].max())
    advantage = _estimate(differences)
    verdict: Verdict = "cannot tell"
    if advantage.excludes_zero:
        verdict = "more clients" if np.median(differences) > 0 else "more data"
    backtest = _backtest(measured, means, weights, measured.index((K, n)))
    return Forecast(base, tuple(predictions), advantage, verdict, power, backtest=backtest)


def _backtest(measured: Sequence[Size], means: Floats, weights: Floats, at: int) -> Estimate:
    """How far the other points miss one, if they are enough for a pilot."""
    if len(measured) <= _MIN_POINTS:
        return Estimate()
    others = [*measured[:at], *measured[at + 1 :]]
    rest = np.delete(means, at, axis=1), np.delete(weights, at)
    predicted, _ = _extrapolate(_curve, others, *rest, [measured[at]])
    return _estimate(_rounded(means[:, at] - predicted[:, 0], means[0].max()))


def _rounded(differences: Floats, scale: float) -> Floats:
    """Keeps an exact tie, as under a pure power of Kn, from reading as a difference."""
    return np.round(differences / (scale or 1), 9) * scale


def _curve(sizes: Sequence[Size], power: float) -> Floats:
    K, n = np.transpose(sizes).astype(float)
    return np.column_stack([np.ones_like(K), K**-power, (K * n) ** -power])


def _even_curve(sizes: Sequence[Size], power: float) -> Floats:
    """`_curve` with a term in n alone, without which more data could never win the verdict."""
    return np.column_stack([_curve(sizes, power), np.transpose(sizes)[1] ** -power])


def _extrapolate(
    curve: Callable[[Sequence[Size], float], Floats],
    measured: Sequence[Size],
    means: Floats,
    weights: Floats,
    targets: Sequence[Size],
) -> tuple[Floats, float]:
    """Fit each row of `means`, and return its values at `targets` and the first row's power."""
    designs = [curve(measured, power) * weights[:, None] for power in _POWERS]
    values, powers = [], []
    for row in means:
        fits = [nnls(design, row * weights, maxiter=100) for design in designs]
        best = int(np.argmin([residual for _, residual in fits]))
        values.append(curve(targets, _POWERS[best]) @ fits[best][0])
        powers.append(_POWERS[best])
    return np.array(values), round(float(powers[0]), 2)


def _mean_and_resamples(errors: Floats, rng: np.random.Generator) -> Floats:
    # Resampling one draw fewer than there are gives the mean an unbiased variance.
    resamples = rng.choice(errors, size=(_RESAMPLES, len(errors) - 1))
    return np.concatenate([[errors.mean()], resamples.mean(axis=1)])


def _estimate(values: Floats) -> Estimate:
    low, high = np.quantile(values[1:], [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Estimate(float(values[0]), float(values[1:].std()), float(low), float(high))


def _check_pilot(points: Sequence[tuple[int, int, Floats]]) -> None:
    sizes = sorted({(K, n) for K, n, _ in points})
    clients, samples = sorted({K for K, _ in sizes}), sorted({n for _, n in sizes})
    if min(len(clients), len(samples)) < _MIN_VALUES or len(sizes) < _MIN_POINTS:
        raise InputError(
            f"a forecast needs at least {_MIN_POINTS} points, with {_MIN_VALUES} values each of "
            f"population.clients and population.samples. This pilot has {len(sizes)}, with clients "
            f"{clients} and samples {samples}."
        )
    if min(clients[0], samples[0]) < 1:
        raise InputError("a pilot's clients and samples must be at least 1")
    if len(sizes) < len(points):
        raise InputError("a forecast needs one point for each size: sweep only clients and samples")
    if np.linalg.matrix_rank(np.log(sizes) - np.log(sizes[0]), tol=1e-9) < 2:
        raise InputError(
            "this pilot changes clients and samples in step, so it cannot tell them apart. Sweep "
            "one while the other stays fixed."
        )
    for K, n, errors in points:
        if errors.ndim != 1 or len(errors) < MIN_DRAWS:
            raise InputError(
                f"a forecast needs {MIN_DRAWS} draws at each point, and K = {K}, n = {n} has "
                f"{errors.size}. Raise design.runs, or design.draws for design `paper`."
            )
        if not (np.isfinite(errors) & (errors >= 0)).all():
            raise InputError(f"the errors at K = {K}, n = {n} must be finite and at least 0")


def _check_reach(targets: Sequence[Size], measured: Sequence[Size]) -> None:
    most_clients, most_samples = REACH * np.max(measured, axis=0)
    for K, n in targets:
        if not (1 <= K <= most_clients and 1 <= n <= most_samples):
            raise InputError(
                f"K = {K}, n = {n} is out of reach: a forecast goes to {REACH} times the pilot's "
                f"sizes, here K = {most_clients} and n = {most_samples}"
            )
