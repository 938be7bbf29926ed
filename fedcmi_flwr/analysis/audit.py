"""Who leaks: what each record's and each client's loss says about its bit, on one fixed draw.

A record is compared between the runs that trained on it and those that held it out, in both of
which its client took part. A client is compared, by its mean loss over all its records, between the
runs in which it took part and the rest. Little leakage through the loss does not prove privacy.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy.stats import false_discovery_control, rankdata

from fedcmi_flwr.analysis.attack import Attack, Mask, attack
from fedcmi_flwr.analysis.epsilon import lower_epsilon
from fedcmi_flwr.analysis.information import Floats, mutual_information
from fedcmi_flwr.analysis.layout import checked
from fedcmi_flwr.analysis.likelihood_ratio import Roc, confidence, likelihood_ratio
from fedcmi_flwr.errors import InputError

MIN_RUNS = 8
_SHUFFLES = 200
_SHUFFLES_FOR_INFORMATION = 20  # a mean needs fewer than a tail does
_COLUMNS = ("information", "chance", "auc", "shift", "q_value", "flagged")


@dataclass(frozen=True)
class Leakage:
    """The audit of records, as arrays [K, 2, n, 2], or of clients, as arrays [K, 2]."""

    information: Floats  # I(binned loss; bit) in nats, less `chance`, and at least 0
    chance: Floats  # what the same estimator finds once the bits are shuffled
    auc: Floats  # P(loss inside < loss outside), or NaN if the bit never changed
    shift: Floats  # the mean loss outside less the mean loss inside, or NaN likewise
    q_value: Floats  # the least false-discovery rate at which the rank test flags it
    flagged: Mask
    attack: Attack
    likelihood_ratio: Roc
    within: list[Roc]  # the same attack within each subset that was asked for
    epsilon: float  # a 95% lower limit, for replacing one of them

    def to_frame(self) -> pd.DataFrame:
        """One row for each, the most exposed first, indexed by flat place in the arrays."""
        shape = self.auc.shape
        position = np.indices(shape).reshape(len(shape), -1)
        columns = dict(zip(("row", "side", "pair", "slot"), position, strict=False))
        columns |= {name: getattr(self, name).ravel() for name in _COLUMNS}
        frame = pd.DataFrame(columns).rename_axis("place")
        # Ranks saturate at an AUC of 1, where the size of the shift still tells cells apart.
        return frame.sort_values(["flagged", "auc", "shift"], ascending=False)


@dataclass(frozen=True)
class Audit:
    runs: int
    false_discovery: float
    records: Leakage
    clients: Leakage

    def to_frame(self) -> pd.DataFrame:
        """The attack's figures at both levels. `records` and `clients` have frames of their own."""
        levels = {"records": self.records, "clients": self.clients}
        frames = {name: level.attack.to_frame() for name, level in levels.items()}
        return pd.concat(frames, names=["level"])


def audit(
    loss: ArrayLike,
    V: ArrayLike,
    U: ArrayLike,
    *,
    false_discovery: float = 0.05,
    seed: int = 0,
    delta: float = 1e-5,
    subsets: Sequence[Mask] = (),
) -> Audit:
    """Audit loss[R, K, 2, n, 2] of runs on one draw, with their bits V[R, K] and U[R, K, 2, n].

    A continuous loss, such as cross-entropy, shows much more than 0-1 loss. The expected share of
    false flags is held to `false_discovery` among the flagged records, and again among the clients.
    The limits on epsilon are at `delta`. Each of `subsets` marks some records, as [K, 2, n, 2].
    """
    losses, V, U, _ = checked({"loss": loss, "V": V, "U": U}, "an audit")
    if len(losses) < MIN_RUNS:
        raise InputError(f"an audit needs at least {MIN_RUNS} runs, and there are {len(losses)}")
    if not 0 < false_discovery < 1:
        raise InputError(f"false_discovery must lie between 0 and 1, not {false_discovery}")
    if not 0 <= delta < 1:
        raise InputError(f"delta must be at least 0 and below 1, not {delta}")
    losses = losses.astype(float)
    rng = np.random.default_rng(seed)
    took_part = V[..., None] == np.arange(2)
    chosen = U[..., None] == np.arange(2)
    present = np.broadcast_to(took_part[..., None, None], losses.shape)

    def by_client(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
        """Each client's [run, record] table, over the runs in which it took part."""
        for row, side in np.ndindex(took_part.shape[1:]):
            yield array[took_part[:, row, side], row, side].reshape(-1, 2 * losses.shape[3])

    pairs, scores = zip(by_client(losses), by_client(chosen), strict=True), confidence(losses)
    roles = _flat(present & chosen), _flat(present & ~chosen)
    tests = [_compare(table, trained, rng) for table, trained in pairs]
    records = Leakage(
        **_findings(tests, losses.shape[1:], false_discovery),
        **_ratio_attack(_flat(scores), *roles, subsets, delta),
        attack=attack(_flat(losses), *roles, outside_share=1 / 4),
    )
    means, inside = _flat(losses.mean(axis=(3, 4))), _flat(took_part)
    clients = Leakage(
        **_findings([_compare(means, inside, rng)], took_part.shape[1:], false_discovery),
        **_ratio_attack(_flat(scores.mean(axis=(3, 4))), inside, ~inside, (), delta),
        attack=attack(means, inside, ~inside, outside_share=1 / 2),
    )
    return Audit(len(losses), false_discovery, records, clients)


def _compare(loss: Floats, inside: Mask, rng: np.random.Generator) -> dict[str, Floats]:
    """Each column's statistics of loss[run, cell], and its rank statistic under shuffled bits."""
    runs = len(loss)
    ins, outs = inside.sum(axis=0), (~inside).sum(axis=0)
    # Whole runs are shuffled, which keeps the dependence between a run's cells.
    shuffles = [rng.permutation(runs) for _ in range(_SHUFFLES)]
    ranks = rankdata(loss, axis=0) - (runs + 1) / 2
    spread = np.sqrt(ins * outs * (ranks**2).sum(axis=0) / max(runs * (runs - 1), 1))
    orders = [np.arange(runs), *shuffles]
    rank_sums = np.array([-(ranks * inside[order]).sum(axis=0) for order in orders])
    z = rank_sums / np.where(spread > 0, spread, 1)

    # Equal-count bins. Tied losses share a rank, so 0-1 loss keeps its two symbols.
    bins = min(max(math.isqrt(runs), 2), 8)
    member = np.floor((ranks / max(runs, 1) + 0.5) * bins) == np.arange(bins)[:, None, None]
    some = shuffles[:_SHUFFLES_FOR_INFORMATION]
    chance = np.mean([_information(member, inside[order]) for order in some], axis=0)
    with np.errstate(invalid="ignore"):
        return {
            "information": np.maximum(_information(member, inside) - chance, 0),
            "chance": chance,
            "auc": 0.5 + rank_sums[0] / (ins * outs),
            "shift": (loss * ~inside).sum(axis=0) / outs - (loss * inside).sum(axis=0) / ins,
            "z": z[0],
            "null": z[1:].ravel(),
        }


def _information(member: Mask, inside: Mask) -> Floats:
    """Each cell's plug-in I(bin; bit), from member[bin, run, cell] and inside[run, cell]."""
    counts = np.stack([(member & inside).sum(axis=1), (member & ~inside).sum(axis=1)])
    return mutual_information(counts.T)


def _ratio_attack(
    score: Floats, inside: Mask, outside: Mask, subsets: Sequence[Mask], delta: float
) -> dict[str, Any]:
    """Return the fields of `Leakage` that the likelihood ratio gives."""
    masks = [np.ones(score.shape[1], bool), *map(np.ravel, subsets)]
    overall, *within = likelihood_ratio(score, inside, outside, masks)
    epsilon = lower_epsilon(score, inside, outside, delta)
    return {"likelihood_ratio": overall, "within": within, "epsilon": epsilon}


def _findings(
    blocks: list[dict[str, Floats]], shape: tuple[int, ...], false_discovery: float
) -> dict[str, Any]:
    """Return the fields of `Leakage` that have a value for each cell."""
    columns = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
    # One null for all cells resolves the p-values near 1 / cells that Benjamini-Hochberg needs. It
    # gives the expected count of false flags at any threshold, which is all that the method uses.
    null, z = np.sort(columns.pop("null")), columns.pop("z")
    as_large = len(null) - np.searchsorted(null, z - 1e-9)
    q_value = false_discovery_control((1 + as_large) / (1 + len(null))).reshape(shape)
    arrays = {name: values.reshape(shape) for name, values in columns.items()}
    return arrays | {"q_value": q_value, "flagged": q_value <= false_discovery}


def _flat(array: NDArray[Any]) -> NDArray[Any]:
    return array.reshape(len(array), -1)
