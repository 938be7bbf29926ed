"""What a private study guarantees, composed over all its rounds."""

import functools
import importlib.util
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.keys import Study

# With less noise or a larger mu there is no guarantee to speak of, and composing takes gigabytes.
LEAST_NOISE, LARGEST_MU = 0.3, 1000


class Steps(NamedTuple):
    """Gaussian mechanisms, each on a Poisson sample."""

    noise: float
    probability: float
    number: int


def account(study: Study) -> dict[str, Any] | None:
    """Return the ledger's privacy facts for one training, as `theory.privacy.limits` takes them."""
    if study.privacy.level == "none":
        return None
    return {"level": study.privacy.level} | _compose((_steps(study, 1),), study.privacy.delta)


def account_all(studies: Sequence[Study], runs: Sequence[int]) -> dict[str, Any] | None:
    """Return the same over all the runs of all points, if each of them has record-level privacy."""
    if any(study.privacy.level != "record" for study in studies):
        return None
    delta = min(study.privacy.delta for study in studies)
    return {"level": "record", "runs": sum(runs)} | _compose(
        tuple(map(_steps, studies, runs)), delta
    )


def _steps(study: Study, runs: int) -> Steps:
    """Count the rounds that a client sits out too, to be safe."""
    probability, steps = 1.0, 1
    if study.privacy.level == "record":
        probability, steps = study.train.poisson_batches(study.population.samples)
    return Steps(study.privacy.noise, probability, steps * study.train.rounds * runs)


@functools.cache
def _compose(every: tuple[Steps, ...], delta: float) -> dict[str, float]:
    """Return the guarantees for replacing one contribution."""
    # That moves a clipped sum by at most twice the clipping norm, and Gaussian mechanisms compose
    # exactly (Dong, Roth and Su 2022). Sampling can only help.
    mu = 2 * math.hypot(*(math.sqrt(steps.number) / steps.noise for steps in every))
    is_sampled = any(steps.probability < 1 for steps in every)
    if not is_sampled or mu > LARGEST_MU or min(steps.noise for steps in every) < LEAST_NOISE:
        return {"delta": delta, "mu": mu}
    if importlib.util.find_spec("dp_accounting") is None:
        raise InputError(
            'privacy.level: accounting for batches needs pip install "fedcmi-flwr[privacy]"'
        )
    import dp_accounting as dp

    accountant = dp.pld.PLDAccountant(dp.NeighboringRelation.REPLACE_ONE, 1e-3)
    for noise, probability, count in every:
        accountant.compose(dp.PoissonSampledDpEvent(probability, dp.GaussianDpEvent(noise)), count)
    guarantees = {"delta": delta, "mu": mu, "total_variation": float(accountant.get_delta(0))}
    if math.isfinite(epsilon := accountant.get_epsilon(delta)):
        guarantees["replace_epsilon"] = float(epsilon)
    return guarantees
