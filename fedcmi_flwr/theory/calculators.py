"""The paper's results that no loss tensor gives, as formulas on constants that the caller declares.

Nothing here is measured, and nothing checks that a theorem's assumptions hold. Information is in
nats. Losses lie in [0, 1] unless a function takes `sigma`, a sub-Gaussian scale. A term that varies
over clients, samples or supersamples may be an array of equally likely values, where its type is
`ArrayLike`. `clients` is K, `samples` is n, and `failure` is the probability that a bound fails.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fedcmi_flwr.analysis.bounds import fast
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.errors import InputError

DECLARED = "formula on declared constants"
LARGEST = 1e100  # of a count or a finite term, so that no product of them overflows


@dataclass(frozen=True)
class Bound:
    """A theorem's value on declared constants."""

    value: float
    quantity: str  # what it bounds
    source: str
    label: str = DECLARED

    def __post_init__(self) -> None:
        if math.isnan(self.value):
            raise InputError(f"{self.source} has no value where one term is infinite and another 0")


@dataclass(frozen=True)
class GaussianAveraging:
    train: float
    val: float
    unseen: float
    out_of_sample: float
    participation: float
    label: str = DECLARED


def thm_4_1(*, client_info: ArrayLike, sample_info: ArrayLike) -> Bound:
    """Bound the total gap by I(W; V_i) and I(W; U_j), each at a fixed row of the supersample.

    >>> thm_4_1(client_info=0.02, sample_info=[0.0, 0.08]).value
    0.4
    """
    _terms(client_info=client_info, sample_info=sample_info)
    return Bound(_mean_root(client_info) + _mean_root(sample_info), "total gap", "Theorem 4.1")


def cor_4_1(*, info_v: ArrayLike, info_u: ArrayLike, clients: int, samples: int) -> Bound:
    """Bound the total gap, and exact ERM's excess risk, by I(W; V | Z, U) and I(W; U | Z, V).

    >>> round(cor_4_1(info_v=0.2, info_u=1, clients=10, samples=20).value, 6)
    0.3
    """
    _terms(info_v=info_v, info_u=info_u)
    _counts(clients=clients, samples=samples)
    value = _mean_root(info_v, clients) + _mean_root(info_u, clients * samples)
    return Bound(value, "total gap", "Corollary 4.1")


def cor_5_1(*, train: float, info_v: float, info_u: float, clients: int, samples: int) -> Bound:
    """Return the fast-rate form of `cor_4_1` with its best constants, given the training risk.

    >>> round(cor_5_1(train=0.1, info_v=0, info_u=2, clients=10, samples=20).value, 6)
    0.110172
    """
    _numbers(train=train, info_v=info_v, info_u=info_u)
    _counts(clients=clients, samples=samples)
    if train > 1:
        raise InputError(f"train is a risk in [0, 1], not {train}")
    risk = fast(fast(train, info_u / (clients * samples)), info_v / clients)
    return Bound(float(risk) - train, "total gap", "Corollary 5.1")


def thm_4_2(
    *, kl_v: float, kl_u: float, clients: int, samples: int, failure: float = 0.05
) -> Bound:
    """Bound one training's gap by the KL of its model's distribution to its mean over V, and U.

    Three events share `failure`: one for each level, and Hoeffding's inequality from the K unseen
    clients to the population. The printed theorem omits the split and the last term.

    >>> round(thm_4_2(kl_v=0, kl_u=0, clients=50, samples=100).value, 2)
    0.77
    """
    value = _three_events(kl_v, kl_u, clients, samples, failure, events=3)
    return Bound(value, f"total gap, with probability {1 - failure:g}", "Theorem 4.2, repaired")


def thm_4_3(
    *, kl_v: float, kl_u: float, clients: int, samples: int, failure: float = 0.05
) -> Bound:
    """Bound one exact ERM's excess risk: `thm_4_2`, with a fourth event for the best model.

    That event has K independent terms, not the Kn of the printed theorem.

    >>> round(thm_4_3(kl_v=0, kl_u=0, clients=50, samples=100).value, 2)
    1.0
    """
    value = _three_events(kl_v, kl_u, clients, samples, failure, events=4)
    value += hoeffding(clients, failure / 4)
    return Bound(value, f"excess risk, with probability {1 - failure:g}", "Theorem 4.3, repaired")


def thm_c_1(*, info: ArrayLike, clients: int, samples: int, sigma: float = 0.5) -> Bound:
    """Bound the out-of-sample gap by I(W; S), the information about all the training records.

    >>> round(thm_c_1(info=2, clients=5, samples=20).value, 6)
    0.1
    """
    _terms(info=info)
    _numbers(sigma=sigma)
    _counts(clients=clients, samples=samples)
    return Bound(sigma * _mean_root(info, clients * samples), "out-of-sample gap", "Theorem C.1")


def thm_c_2(*, client_kl: ArrayLike, record_info: ArrayLike, sigma: float = 0.5) -> Bound:
    """Bound the total gap by KL(population || client) and I(W; Z_ij).

    It is infinite if a client lacks a label.

    >>> round(thm_c_2(client_kl=[0, 0.08], record_info=0.02).value, 6)
    0.2
    >>> thm_c_2(client_kl=[0, math.inf], record_info=0).value
    inf
    """
    _terms(client_kl=client_kl, record_info=record_info)
    _numbers(sigma=sigma)
    value = sigma * (_mean_root(client_kl) + _mean_root(record_info))
    return Bound(value, "total gap", "Theorem C.2")


def thm_6_1(
    *, client_info: ArrayLike, sample_info: ArrayLike, clients: int, sigma: float = 1.0
) -> Bound:
    """Bound one-shot averaging under a Bregman loss: `thm_4_1` of the local models, over K.

    `sigma` is the scale of a difference of two losses, which is 1 for losses in [0, 1].

    >>> thm_6_1(client_info=0.5, sample_info=0.5, clients=10).value
    0.2
    """
    _numbers(sigma=sigma)
    _counts(clients=clients)
    local = thm_4_1(client_info=client_info, sample_info=sample_info)
    return Bound(sigma * local.value / clients, "total gap", "Theorem 6.1")


def gaussian_averaging(
    *, clients: int, samples: int, dimensions: int, between: float, within: float
) -> GaussianAveraging:
    """Return the exact risks of Theorem 6.1's setting: the model is the mean of clients' means.

    Client means are N(0, between^2 I), records are N(mean, within^2 I), and the loss is |w - z|^2.

    >>> result = gaussian_averaging(clients=10, samples=5, dimensions=2, between=1, within=1)
    >>> result.participation, result.out_of_sample
    (0.4, 0.08)
    """
    _numbers(between=between, within=within)
    if math.inf in (between, within):
        raise InputError("between and within must be finite")
    _counts(clients=clients, samples=samples, dimensions=dimensions)
    participation = 2 * dimensions * between**2 / clients
    out_of_sample = 2 * dimensions * within**2 / (clients * samples)
    train = dimensions * (between**2 + within**2) - (participation + out_of_sample) / 2
    val = train + out_of_sample
    return GaussianAveraging(train, val, val + participation, out_of_sample, participation)


def thm_6_2(
    *, sample_info: float, train: float, smoothness: float, convexity: float, clients: int
) -> Bound:
    """Bound an average of interpolating local models by their I(W_i; U_j) and its `train`.

    It is unverified: for n >= 2 its assumptions leave only problems in which both sides are 0.

    >>> result = thm_6_2(sample_info=math.log(2), train=0.25, smoothness=2, convexity=1, clients=4)
    >>> round(result.value, 6), result.label
    (0.75, 'unverified formula on declared constants')
    """
    _numbers(sample_info=sample_info, train=train)
    _counts(clients=clients)
    if not 0 < convexity <= smoothness < math.inf:
        raise InputError(f"need 0 < convexity <= smoothness, not {convexity} and {smoothness}")
    _numbers(smoothness=smoothness)
    scaled = 2 * smoothness / (convexity * math.log(2)) * sample_info
    value = scaled / clients**2 + 2 / clients * math.sqrt(train * scaled)
    return Bound(value, "out-of-sample gap", "Theorem 6.2", f"unverified {DECLARED}")


def communication_limit(*, bits: ArrayLike, samples: int) -> Bound:
    """Bound the out-of-sample gap if a client uploads only `bits` in the whole training.

    >>> round(communication_limit(bits=8, samples=1000).value, 3)
    0.105
    """
    _terms(bits=bits)
    _counts(samples=samples)
    value = _mean_root(np.minimum(np.asarray(bits, float) / samples, 1) * math.log(2))
    return Bound(value, "out-of-sample gap", "Theorem 4.1, with limited communication")


def level_deviation(kl: ArrayLike, bits: int, failure: float) -> Floats:
    """Return one level's term of Theorem 4.2, over that many fair bits. One bounds nothing."""
    with np.errstate(divide="ignore"):
        return np.sqrt(
            2 * np.add(np.asarray(kl, float), math.log(math.sqrt(bits) / failure)) / (bits - 1)
        )


def hoeffding(count: int, failure: float) -> float:
    """Return Hoeffding's one-sided deviation for a mean of independent values in [0, 1]."""
    return math.sqrt(math.log(1 / failure) / (2 * count))


def _three_events(
    kl_v: float, kl_u: float, clients: int, samples: int, failure: float, events: int
) -> float:
    _numbers(kl_v=kl_v, kl_u=kl_u)
    _counts(clients=clients, samples=samples)
    if not 1 / LARGEST <= failure < 1:
        raise InputError(f"failure must lie between {1 / LARGEST:g} and 1, not {failure}")
    each = failure / events
    levels = level_deviation(kl_v, clients, each) + level_deviation(kl_u, clients * samples, each)
    return float(levels) + hoeffding(clients, each / 2)


def _mean_root(info: ArrayLike, count: int = 1) -> float:
    return float(np.sqrt(2 * (np.asarray(info, float) / count)).mean())


def _numbers(**terms: float) -> None:
    for name, value in terms.items():
        if isinstance(value, list | tuple) or np.size(value) > 1:
            raise InputError(f"{name} must be one number, not {value!r}")
    _terms(**terms)


def _terms(**terms: ArrayLike) -> None:
    for name, values in terms.items():
        if not np.size(values) or not np.greater_equal(values, 0).all():
            raise InputError(f"{name} must be at least 0, not {values!r}")
        if any(LARGEST < value < math.inf for value in np.ravel(values).tolist()):
            raise InputError(f"{name} must be at most {LARGEST:g}, or infinite")


def _counts(**counts: int) -> None:
    for name, count in counts.items():
        if not 1 <= count <= LARGEST:
            raise InputError(f"{name} must lie between 1 and {LARGEST:g}")
