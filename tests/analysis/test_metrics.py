"""Metrics against scikit-learn's, and intervals against worked cases."""

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics as theirs

from fedcmi_flwr.analysis import beyond, metrics
from fedcmi_flwr.analysis.metrics import Tally, of_sums
from fedcmi_flwr.analysis.records import ByClient

GROUP = np.arange(600) % 3


def predictions(task):
    """Scores with many ties, and labels that they foretell in part."""
    rng = np.random.default_rng(0)
    if task == "multi-label":
        scores = rng.integers(1, 10, (600, 3)) / 10
        return scores, (rng.random(scores.shape) < scores) * 1.0
    scores = rng.dirichlet([4] * task, 20)[rng.integers(20, size=600)]
    return scores, (rng.random((600, 1)) > scores.cumsum(axis=1)).sum(axis=1)


def logits(probabilities, labels):
    return np.log(probabilities) if labels.ndim == 1 else special.logit(probabilities)


def by_group(metric, scores, labels):
    return of_sums(*metric(logits(scores, labels), labels, GROUP).sums(GROUP, 3))


@pytest.mark.parametrize("task", [2, 4, "multi-label"])
def test_auc_is_scikit_learns_within_each_group(task):
    scores, labels = predictions(task)
    given = scores[:, 1] if task == 2 else scores
    expected = [
        theirs.roc_auc_score(labels[at == GROUP], given[at == GROUP], multi_class="ovr")
        for at in range(3)
    ]
    assert by_group(metrics.auc, scores, labels) == pytest.approx(expected)


@pytest.mark.parametrize("task", ["classes", "multi-label"])
def test_auc_ranks_logits_whose_probabilities_round_to_one(task):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=600)
    logit = (1000 + labels + rng.normal(size=600)).astype(np.float32)
    given = (logit[:, None], labels[:, None])
    if task == "classes":
        given = np.column_stack([0 * logit, logit]), labels
    group = np.zeros(600, int)
    (auc,) = of_sums(*metrics.auc(*given, group).sums(group, 1))
    assert auc == pytest.approx(theirs.roc_auc_score(labels, logit))


def test_a_group_of_one_class_has_no_auc():
    scores, labels = predictions(2)
    found = by_group(metrics.auc, scores, np.where(GROUP == 1, 1, labels))
    assert np.isnan(found).tolist() == [False, True, False]


@pytest.mark.parametrize("classes", [2, 4])
def test_the_other_metrics_of_classes_are_scikit_learns(classes):
    pytest.importorskip("sklearn", "1.7")  # for its Brier score of several classes
    scores, labels = predictions(classes)
    balanced = theirs.balanced_accuracy_score(labels[::3], scores[::3].argmax(axis=1))
    assert by_group(metrics.balanced_error, scores, labels)[0] == pytest.approx(1 - balanced)
    assert metrics.brier(logits(scores, labels), labels).mean() == pytest.approx(
        theirs.brier_score_loss(labels, scores)
    )
    assert metrics.cross_entropy(logits(scores, labels), labels).mean() == pytest.approx(
        theirs.log_loss(labels, scores)
    )


def test_several_labels_are_averaged():
    scores, labels = predictions("multi-label")
    pairs = list(zip(labels[::3].T, scores[::3].T, strict=True))
    balanced = np.mean([theirs.balanced_accuracy_score(y, p > 0.5) for y, p in pairs])
    assert by_group(metrics.balanced_error, scores, labels)[0] == pytest.approx(1 - balanced)
    brier = np.mean([theirs.brier_score_loss(y, p) for y, p in pairs])
    assert metrics.brier(logits(scores, labels), labels)[::3].mean() == pytest.approx(brier)


def one_client(*runs):
    rows = np.arange(len(runs[0].value))
    return ByClient.of(lambda: [(rows, terms) for terms in runs], np.zeros_like(rows), 1)


def test_a_clients_interval_is_students_on_its_records_mean_losses_and_pairs_by_record():
    first, second, other = np.random.default_rng(0).integers(2, size=(3, 200, 1))
    found, means = one_client(Tally(first), Tally(second)), (first + second)[:, 0] / 2
    assert np.ravel(found.interval((0, 1))) == pytest.approx(
        stats.ttest_1samp(means, 0).confidence_interval()
    )
    paired = stats.ttest_rel(means, other[:, 0]).confidence_interval()
    assert np.ravel((found - one_client(Tally(other))).interval((-1, 1))) == pytest.approx(paired)


def test_records_without_an_error_get_clopper_and_pearsons_interval():
    low, high = one_client(Tally(np.zeros((20, 1)))).interval((0, 1))
    assert (*low, *high) == pytest.approx(stats.binomtest(0, 20).proportion_ci())


def test_the_interval_of_an_auc_is_as_wide_as_a_bootstraps():
    scores, labels = (array[:200] for array in predictions(2))
    low, high = one_client(metrics.auc(scores, labels, np.zeros(200, int))).interval((0, 1))
    samples = np.random.default_rng(0).integers(200, size=(1000, 200))
    ranks, positive = stats.rankdata(scores[samples, 1], axis=1), labels[samples]
    count = positive.sum(axis=1)
    resampled = ((ranks * positive).sum(axis=1) / count - (count + 1) / 2) / (200 - count)
    assert (high - low)[0] == pytest.approx(2 * 1.96 * resampled.std(), rel=0.08)


def test_a_continuous_loss_leaves_room_for_two_more_of_its_most_extreme_records():
    losses = np.random.default_rng(0).lognormal(size=200)
    _, high = one_client(Tally(losses[:, None])).interval((0, np.inf))
    student = stats.ttest_1samp(losses, 0).confidence_interval()
    assert high == pytest.approx([student.high + 2 * (losses.max() - losses.mean()) / 200])


@pytest.mark.parametrize("worse", [1, -1])
def test_beyond_a_pool_the_worse_side_is_the_longer(worse):
    values = np.append(np.linspace(0.4, 0.6, 10), np.nan)
    t, se = stats.t.ppf(0.975, 9), stats.sem(values[:10])
    side = se * (t + 0.5 * (2 * t**2 + 1) / (6 * 10**0.5))
    mean = beyond.mean(values, worse=worse)
    assert (0.5 - mean.low, mean.high - 0.5)[::worse] == pytest.approx((1.4 * side, 2.6 * side))
    assert beyond.mean(values, noise=0.1).se == pytest.approx(np.hypot(se, 0.1))
    assert beyond.mean(values, (0, 1), noise=1).high == 1
    assert beyond.mean(values[1:]).low is None


@pytest.mark.parametrize("clients", [39, 100])
def test_a_new_client_is_within_the_order_statistics_whatever_the_distribution(clients):
    pools = np.random.default_rng(0).pareto(1, (4000, clients + 1))
    ranges = [beyond.new_client(pool[1:]) for pool in pools]
    held = [ends.low <= new <= ends.high for ends, new in zip(ranges, pools[:, 0], strict=True)]
    assert 0.94 < np.mean(held) < 0.97
    assert beyond.new_client(pools[0, :38]).low is None
