"""What a private study guarantees, composed over all its rounds."""

import importlib.util
import math
import warnings
from typing import Any

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.keys import PrivacyKeys, Study

LARGEST_EPSILON = 300  # beyond it there is no guarantee to speak of, and delta would underflow


def account(study: Study) -> dict[str, Any] | None:
    """Return the ledger's privacy facts. Rounds that a client sits out count too, to be safe."""
    privacy, train = study.privacy, study.train
    if privacy.level == "none":
        return None
    probability, steps = 1.0, 1
    if privacy.level == "record":
        probability, steps = train.poisson_batches(study.population.samples)
    # Replacing one contribution moves a clipped sum by at most twice the clipping norm, and
    # Gaussian mechanisms compose exactly (Dong, Roth and Su 2022). Sampling can only help.
    mu = 2 * math.sqrt(steps * train.rounds) / privacy.noise
    facts = {"level": privacy.level, "delta": privacy.delta, "mu": mu}
    if (
        probability < 1
        and (epsilon := _sampled(privacy, probability, steps * train.rounds)) is not None
    ):
        return {**facts, "replace_epsilon": epsilon}
    return facts


def _sampled(privacy: PrivacyKeys, probability: float, steps: int) -> float | None:
    """Return the epsilon for replacing a record under Poisson batches, at the study's delta.

    Opacus accounts for adding or removing one. Two such changes at (e, d) make a replacement at
    (2e, d (1 + exp e)), so this finds the e at which that second term is the delta asked for.
    """
    if importlib.util.find_spec("opacus") is None:
        raise InputError(
            'privacy.level: accounting for batches needs Opacus: pip install ".[privacy]"'
        )
    from opacus.accountants import RDPAccountant
    from opacus.accountants.analysis.rdp import compute_rdp, get_privacy_spent
    from scipy.optimize import brentq

    orders = [*RDPAccountant.DEFAULT_ALPHAS, 128, 256, 512]
    rdp = compute_rdp(q=probability, noise_multiplier=privacy.noise, steps=steps, orders=orders)

    def excess(epsilon: float) -> float:
        delta = privacy.delta / (1 + math.exp(epsilon))
        return get_privacy_spent(orders=orders, rdp=rdp, delta=delta)[0] - epsilon

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimal order")  # the bound is then looser, not wrong
        if excess(LARGEST_EPSILON) > 0:
            return None
        return 2 * brentq(excess, 0, LARGEST_EPSILON) if excess(0) > 0 else 0.0
