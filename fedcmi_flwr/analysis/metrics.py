"""Metrics from a model's scores and the labels.

`scores` is [record, output]: logits, or the predictions of a regression. Probabilities would not
do, since in float32 they all round to 1 above a logit of 17. `labels` is [record] class positions,
or [record, output] for several labels or a regression.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, log_expit, log_softmax, softmax

from fedcmi_flwr.analysis import calibration
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import ratio
from fedcmi_flwr.analysis.random_effects import Scale

Array = NDArray[Any]
Task = Literal["two classes", "classes", "multi-label", "regression"]


@dataclass(frozen=True)
class Tally:
    """A metric of some records is the mean, over the strata, of their terms' weighted mean.

    A loss has one stratum. Every array is [record, term], or broadcasts to that.
    """

    value: Array
    weight: Array | float = 1.0
    stratum: Array | int = 0
    strata: int = 1
    order: int = 1  # how many records each comparison takes

    @property
    def is_count(self) -> bool:
        """Whether the metric counts errors or pairs, and is no continuous loss."""
        return self.order > 1 or is_zero_one(self.value)

    def sums(self, group: Array, groups: int) -> tuple[Array, Array]:
        """Return the weighted total and the weight, each [group, stratum]."""
        key = (group[:, None] * self.strata + self.stratum).ravel()
        total, weight = (
            np.bincount(key, np.broadcast_to(terms, self.value.shape).ravel(), groups * self.strata)
            for terms in (self.value * np.asarray(self.weight), self.weight)
        )
        return total.reshape(groups, -1), weight.reshape(groups, -1)


def is_zero_one(losses: Array) -> bool:
    return bool(((losses == 0) | (losses == 1)).all())


def of_sums(total: Floats, weight: Floats) -> Floats:
    """Return the metric from sums whose last axis is the strata. Empty strata are left out."""
    means = ratio(total, weight)
    if means.shape[-1] == 1:
        return means[..., 0]
    return ratio(np.nansum(means, axis=-1), (weight > 0).sum(axis=-1))


def auc(scores: Array, labels: Array, group: Array) -> Tally:
    """The area under the ROC curve of each class against the rest, from pairs within a group.

    >>> scores, group = np.array([[0.1], [0.4], [0.35], [0.8]]), np.zeros(4, int)
    >>> of_sums(*auc(scores, np.array([[0], [0], [1], [1]]), group).sums(group, 1)).tolist()
    [0.75]
    """
    odds = _log_odds(scores) if labels.ndim == 1 else scores
    scores, positive = _against_the_rest(odds, labels)
    columns = [_wins(*pair, group) for pair in zip(scores.T, positive.T, strict=True)]
    wins, pairs = np.transpose(columns, (1, 2, 0))
    stratum = 2 * np.arange(scores.shape[1]) + positive
    return Tally(wins / pairs.clip(1), pairs, stratum, 2 * scores.shape[1], order=2)


def _log_odds(logits: Array) -> Floats:
    """Return each class's log-odds against the rest, which rank as its probabilities do."""
    logits = logits.astype(float)
    padded = np.pad(logits, ((0, 0), (1, 1)), constant_values=-np.inf)
    before = np.logaddexp.accumulate(padded, axis=1)[:, :-2]
    after = np.logaddexp.accumulate(padded[:, ::-1], axis=1)[:, ::-1][:, 2:]
    odds: Floats = logits - np.logaddexp(before, after)
    return odds


def _wins(score: Array, positive: Array, group: Array) -> tuple[Floats, Floats]:
    """How many of each record's pairs are in the right order, a tie as a half, and its pairs."""
    order = np.lexsort((score, group))
    starts = np.diff(group[order], prepend=-1) != 0
    ordered = score[order]
    tie, member = np.empty((2, len(order)), np.int64)
    tie[order] = np.cumsum(starts | (ordered != np.roll(ordered, 1))) - 1
    member[order] = np.cumsum(starts) - 1

    def below_and_all(counted: Array) -> tuple[Array, Array]:
        tied, every = np.bincount(tie, counted), np.bincount(member, counted)
        return (tied.cumsum() - tied / 2)[tie] - (every.cumsum() - every)[member], every[member]

    (beaten, negatives), (lost, positives) = below_and_all(~positive), below_and_all(positive)
    return np.where(positive, beaten, positives - lost), np.where(positive, negatives, positives)


def balanced_error(scores: Array, labels: Array, group: Array) -> Tally:
    """The mean of the error rates of the classes that a group has."""
    if labels.ndim == 1:
        return Tally(error(scores, labels)[:, None], 1.0, labels[:, None], scores.shape[1])
    stratum = 2 * np.arange(labels.shape[1]) + (labels > 0)
    return Tally((scores > 0) != (labels > 0), 1.0, stratum, 2 * labels.shape[1])


def error(scores: Array, labels: Array) -> Array:
    if labels.ndim == 1:
        return scores.argmax(axis=1) != labels
    return ((scores > 0) != (labels > 0)).mean(axis=1)


def probabilities(scores: Array, labels: Array) -> Floats:
    """Return the probability of each class, or of each of several labels."""
    logits = scores.astype(float)
    result: Floats = softmax(logits, axis=1) if labels.ndim == 1 else expit(logits)
    return result


def trivial_scores(labels: Array, task: Task, classes: int) -> Array:
    """Return the scores of a predictor that ignores its input: the labels' shares or mean."""
    if task == "regression":
        return labels.mean(axis=0, dtype=float)
    shares = labels.mean(axis=0, dtype=float)
    if labels.ndim == 1:
        shares = np.bincount(labels, minlength=classes) / len(labels)
    shares = shares.clip(1e-12, 1 - 1e-12)  # a class that no record has gets a tiny probability
    return np.log(shares) - (0 if labels.ndim == 1 else np.log1p(-shares))


def cross_entropy(scores: Array, labels: Array) -> Array:
    if labels.ndim == 1:
        logs = np.take_along_axis(log_softmax(scores, axis=1), labels[:, None], axis=1)
    else:
        logs = log_expit(np.where(labels > 0, scores, -scores))
    return -logs.mean(axis=1)


def brier(scores: Array, labels: Array) -> Array:
    """As scikit-learn has it: of the second class if there are two, else summed over classes."""
    predicted, positive = _against_the_rest(probabilities(scores, labels), labels)
    return squared(predicted, positive) / (1 if labels.ndim == 1 else labels.shape[1])


def observed_less_predicted(scores: Array, labels: Array) -> Array:
    return (labels == 1) - probabilities(scores, labels)[:, 1]


def squared(scores: Array, labels: Array) -> Array:
    return ((scores - labels) ** 2).sum(axis=1)


def absolute(scores: Array, labels: Array) -> Array:
    return np.abs(scores - labels).sum(axis=1)


def _against_the_rest(scores: Array, labels: Array) -> tuple[Array, NDArray[np.bool_]]:
    """A column for each yes-or-no question: its scores, and its true answers."""
    if labels.ndim > 1:
        return scores, labels > 0
    first = int(scores.shape[1] == 2)
    return scores[:, first:], labels[:, None] == np.arange(first, scores.shape[1])


Ranges = dict[Task, tuple[float | None, float | None]]


@dataclass(frozen=True)
class Metric:
    """A loss or score, which is computed in one of four ways.

    Args:
        of_records: Gives each record's value, from scores and labels.
        tally: Gives its `Tally`, from scores, labels and each record's group.
        of_groups: Gives pseudo-values as in `calibration`, for all a site's records in a role.
        of_squared: Gives it from the mean squared error, and the label's variance.
    """

    name: str  # in words
    ranges: Ranges = field(default_factory=dict)  # for each task whose stored scores give it
    of_records: Callable[[Array, Array], Array] | None = None
    tally: Callable[[Array, Array, Array], Tally] | None = None
    of_groups: Callable[[Floats, Array, Array], Floats] | None = None
    of_squared: Callable[[Floats, float], Floats] | None = None
    best: Literal["lowest", "highest", "zero", "one"] = "lowest"
    scale: Scale | None = None  # on which sites' values are pooled, if they are
    by_class: bool = False  # a mean over classes, of which a client's few records may lack one
    trivial: float | None = None  # its value for any predictor that ignores its input

    @property
    def sets_classes_apart(self) -> bool:
        """Whether it rests on the records of each class, and so on those of the rarest."""
        return bool(self.tally or self.of_groups)


TARGETS = {"zero": 0, "one": 1}  # of the metrics that may err in either direction
_SHARE: Ranges = {"two classes": (0, 1), "classes": (0, 1), "multi-label": (0, 1)}
# A new metric needs only a line here. Training stores the first three itself.
METRICS = {
    "error": Metric("0-1 error", of_records=error),
    "cross_entropy": Metric("cross-entropy", of_records=cross_entropy),
    "squared": Metric("squared error", of_records=squared),
    "auc": Metric("AUC", _SHARE, tally=auc, best="highest", scale="logit", trivial=0.5),
    "brier": Metric("Brier score", _SHARE | {"classes": (0, 2)}, brier),
    "balanced_error": Metric("balanced error", _SHARE, tally=balanced_error, by_class=True),
    "observed_less_predicted": Metric(
        "observed less predicted rate",
        {"two classes": (-1, 1)},
        observed_less_predicted,
        best="zero",
    ),
    "absolute": Metric("absolute error", {"regression": (0, None)}, absolute),
    "observed_over_expected": Metric(
        "O:E ratio",
        {"two classes": (0, None)},
        of_groups=calibration.observed_over_expected,
        best="one",
        scale="log",
    ),
    "calibration_slope": Metric(
        "calibration slope",
        {"two classes": (None, None)},
        of_groups=calibration.calibration_slope,
        best="one",
        scale="plain",
    ),
    "rmse": Metric(
        "RMSE", {"regression": (0, None)}, of_squared=lambda mse, _: np.sqrt(mse), scale="log"
    ),
    "r2": Metric(
        "R²",
        {"regression": (None, 1)},
        of_squared=lambda mse, variance: 1 - mse / variance,
        best="highest",
    ),
}
