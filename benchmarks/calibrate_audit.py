"""The audit's cases for `calibrate.py`: the likelihood-ratio attack, and the limit on epsilon."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.random import Generator, default_rng
from scipy.special import expit

from fedcmi_flwr.analysis.attack import Mask
from fedcmi_flwr.analysis.epsilon import lower_epsilon
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import Estimate
from fedcmi_flwr.analysis.likelihood_ratio import RATES, Shadows, likelihood_ratio
from fedcmi_flwr.theory.privacy import GaussianDP

TRIALS, EPSILON_TRIALS, DELTA = 200, 300, 1e-5
EPSILON = "lower limit on epsilon"  # a guarantee, so it must hold in 95% on every mechanism
Coverage = Callable[..., pd.DataFrame]
Cases = Iterator[tuple[str, pd.DataFrame]]


def coins(rng: Generator, runs: int, pairs: int, present: float) -> tuple[Mask, Mask]:
    """Return `inside` and `outside`. Records are present in half of the runs, clients in all."""
    chosen = (rng.integers(2, size=(runs, pairs, 1)) == np.arange(2)).reshape(runs, -1)
    took_part = (rng.random((runs, pairs // 10)) < present).repeat(20, axis=1)
    return chosen & took_part, ~chosen & took_part


@dataclass(frozen=True)
class Draw:
    """Cells that differ in level, spread and shift, with heavy tails and a run's own noise."""

    runs: int
    pairs: int
    present: float
    shift: float

    def sample(self, rng: Generator) -> tuple[Floats, Mask, Mask]:
        level, spread, exposure = default_rng(0).normal(size=(3, 2 * self.pairs))
        inside, outside = coins(rng, self.runs, self.pairs, self.present)
        noise = rng.standard_t(6, inside.shape) + 0.4 * rng.normal(size=(self.runs, 1))
        score = np.exp(spread / 3) * (noise + self.shift * np.exp(exposure) * inside)
        return 3 * level + score, inside, outside

    def true_rates(self) -> dict[str, Estimate]:
        """Return the attack's ROC on some 400,000 non-members, from audits that are not judged."""
        members, others = [], []
        for seed in range(round(4e5 / (self.runs * self.pairs * self.present))):
            score, inside, outside = self.sample(default_rng([1, seed]))
            ratios = Shadows.of(score, inside, outside, leave_out=True).log_ratio(score)
            members.append(ratios[inside])
            others.append(ratios[outside])
        thresholds = np.quantile(np.concatenate(others), 1 - np.array(RATES))
        caught = (np.concatenate(members)[:, None] > thresholds).mean(axis=0)
        return {str(rate): Estimate(value) for rate, value in zip(RATES, caught, strict=True)}


def of_rates(draw: Draw, coverage: Coverage) -> Cases:
    everyone = [np.ones(2 * draw.pairs, bool)]
    audits = (draw.sample(default_rng([2, seed])) for seed in range(TRIALS))
    trials = [likelihood_ratio(*audit, everyone)[0].rates for audit in audits]
    yield "likelihood ratio", coverage(trials, draw.true_rates())


def randomized_response(rng: Generator, inside: Mask, epsilon: float, delta: float = 0) -> Floats:
    """Release each coin with exactly this privacy, which no mechanism makes easier to guess."""
    first = inside[:, ::2]
    is_revealed = rng.random(first.shape) < delta
    is_true = is_revealed | (rng.random(first.shape) < expit(epsilon))
    answer = np.where(first == is_true, 1.0, -1.0) * (1 + is_revealed)
    return np.stack([answer, -answer], axis=-1).reshape(inside.shape)


def of_epsilon(runs: int, pairs: int, present: float, coverage: Coverage) -> Cases:
    """Yield how often the limit stays at or below a true claim."""

    def trial(rng: Generator) -> dict[str, tuple[float, float]]:
        inside, outside = coins(rng, runs, pairs, present)
        noise = rng.normal(size=inside.shape)
        mechanisms = {
            "no leak": (noise, 0, 0),
            "response at 1": (randomized_response(rng, inside, 1), 1, 0),
            "response at 3": (randomized_response(rng, inside, 3), 3, 0),
            "response with delta": (randomized_response(rng, inside, 1, 1e-3), 1, 1e-3),
            "Gaussian": (noise + inside / 2**0.5, GaussianDP(1).epsilon(DELTA), DELTA),
        }
        return {
            name: (claim, lower_epsilon(score, inside, outside, delta))
            for name, (score, claim, delta) in mechanisms.items()
        }

    trials = [trial(default_rng([3, seed])) for seed in range(EPSILON_TRIALS)]
    claims = {name: Estimate(claim) for name, (claim, _) in trials[0].items()}
    limits = [
        {name: Estimate(limit, None, limit, np.inf) for name, (_, limit) in each.items()}
        for each in trials
    ]
    yield EPSILON, coverage(limits, claims)


def experiments(coverage: Coverage) -> Iterator[tuple[str, Cases]]:
    """Yield each experiment's name with its cases, which run when they are asked for."""
    for name, pairs, present in ("records", 200, 0.5), ("clients", 20, 1):
        for runs, shift in (8, 0.5), (32, 0), (32, 0.5), (32, 2):
            draw = Draw(runs, pairs, present, shift)
            yield f"audit: {name}, {runs} runs, shift {shift}", of_rates(draw, coverage)
        yield f"audit: epsilon of {name}", of_epsilon(32, pairs, present, coverage)
