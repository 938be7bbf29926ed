"""Metrics against scikit-learn's, and intervals against worked cases."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as theirs

from fedcmi_flwr.analysis import beyond, metrics
from fedcmi_flwr.analysis.metrics import Terms, of_tally
from fedcmi_flwr.analysis.records import ByClient

GROUP = np.arange(600) % 3


def predictions(task):
    """Scores with many ties, and labels that they foretell in part."""
    rng = np.random.default_rng(0)
    if task == "multi-label":
        scores = rng.integers(1, 10, (600, 3)) / 10
        return scores, (rng.random(scores.shape) < scores) * 1.0
    scores = rng.multinomial(8, [1 / task] * task, 600) / 8
    return scores, (rng.random((600, 1)) > scores.cumsum(axis=1)).sum(axis=1)


def by_group(metric, scores, labels):
    return of_tally(*metric(scores, labels, GROUP).tally(GROUP, 3))


@pytest.mark.parametrize("task", [2, 4, "multi-label"])
def test_auc_is_scikit_learns_within_each_group(task):
    scores, labels = predictions(task)
    given = scores[:, 1] if task == 2 else scores
    expected = [
        theirs.roc_auc_score(labels[at == GROUP], given[at == GROUP], multi_class="ovr")
        for at in range(3)
    ]
    assert by_group(metrics.auc, scores, labels) == pytest.approx(expected)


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
    assert metrics.brier(scores, labels).mean() == pytest.approx(
        theirs.brier_score_loss(labels, scores)
    )
    assert metrics.cross_entropy(scores, labels).mean() == pytest.approx(
        theirs.log_loss(labels, scores)
    )


def test_several_labels_are_averaged():
    scores, labels = predictions("multi-label")
    pairs = list(zip(labels[::3].T, scores[::3].T, strict=True))
    balanced = np.mean([theirs.balanced_accuracy_score(y, p > 0.5) for y, p in pairs])
    assert by_group(metrics.balanced_error, scores, labels)[0] == pytest.approx(1 - balanced)
    brier = np.mean([theirs.brier_score_loss(y, p) for y, p in pairs])
    assert metrics.brier(scores, labels)[::3].mean() == pytest.approx(brier)


def one_client(*runs):
    rows = np.arange(len(runs[0].value))
    return ByClient.of(lambda: [(rows, terms) for terms in runs], np.zeros_like(rows), 1)


def test_a_clients_interval_is_students_on_its_records_mean_losses_and_pairs_by_record():
    first, second, other = np.random.default_rng(0).random((3, 200, 1))
    found, means = one_client(Terms(first), Terms(second)), (first + second)[:, 0] / 2
    assert np.ravel(found.interval((0, 1))) == pytest.approx(
        stats.ttest_1samp(means, 0).confidence_interval()
    )
    paired = stats.ttest_rel(means, other[:, 0]).confidence_interval()
    assert np.ravel((found - one_client(Terms(other))).interval((0, 1))) == pytest.approx(paired)


def test_records_without_an_error_get_clopper_and_pearsons_interval():
    low, high = one_client(Terms(np.zeros((20, 1)))).interval((0, 1))
    assert (*low, *high) == pytest.approx(stats.binomtest(0, 20).proportion_ci())


def test_the_interval_of_an_auc_is_as_wide_as_a_bootstraps():
    scores, labels = (own[:200] for own in predictions(2))
    low, high = one_client(metrics.auc(scores, labels, np.zeros(200, int))).interval((0, 1))
    samples = np.random.default_rng(0).integers(200, size=(1000, 200))
    ranks, positive = stats.rankdata(scores[samples, 1], axis=1), labels[samples]
    count = positive.sum(axis=1)
    resampled = ((ranks * positive).sum(axis=1) / count - (count + 1) / 2) / (200 - count)
    assert (high - low)[0] == pytest.approx(2 * 1.96 * resampled.std(), rel=0.08)


def test_beyond_a_pool_the_interval_holds_students_and_the_range_is_cut():
    values = np.array([0.1, 0.2, 0.3, 0.4, np.nan])
    student = stats.ttest_1samp(values[:4], 0).confidence_interval()
    plain, found = beyond.mean(values, hidden_skew=0), beyond.mean(values)
    assert (plain.low, plain.high) == pytest.approx(student)
    assert found.high - student.high == pytest.approx(plain.se * (2 * 3.18245**2 + 1) / 24, 1e-4)
    assert beyond.mean(values, noise=0.1).se == pytest.approx(np.hypot(plain.se, 0.1))
    new = beyond.new_client(values, (0, 1))
    assert (new.low, new.high) == pytest.approx((0, 0.25 + 3.18245 * 0.129099 * 1.25**0.5), 1e-4)
    assert beyond.mean(values[3:]).low is beyond.new_client(values[3:]).low is None
