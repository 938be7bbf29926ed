"""A quick version of `make calibrate`. With 500 trials, a coverage is known to about 0.02."""

import numpy as np
import pytest
from ledgers import write
from scipy import stats

from benchmarks import populations, real_populations
from benchmarks.calibrate import DEFAULT_RUNS, estimates, resample, score, trial_results, truth
from benchmarks.calibrate_attack import score_attack
from benchmarks.calibrate_beyond import MEASURED, score_beyond, score_sites, sizes_of
from benchmarks.calibrate_centring import score_centring
from benchmarks.populations import SIMULATED
from fedcmi_flwr.analysis.gaps import GAPS
from fedcmi_flwr.analysis.intervals import mean
from fedcmi_flwr.ledger import PointEntry
from fedcmi_flwr.results import analyze


def measure(name, design, what, *, pool, trials):
    population = SIMULATED[name]
    every = population.runs(design, pool)
    true = truth(every, what) | population.known
    found = score(every, what, true, runs=DEFAULT_RUNS[design], trials=trials)
    assert len(found) >= 2
    return found


@pytest.mark.parametrize(
    ("name", "design"),
    [
        *((name, "fresh") for name, population in SIMULATED.items() if not population.sizes),
        *((name, design) for name in ("stable", "rare clients") for design in ("mirror", "split")),
        *((name, "mirror") for name in ("memoriser", "zero gap")),
    ],
)
def test_intervals_for_the_gaps_cover_the_truth(name, design):
    found = measure(name, design, "gaps", pool=1000 if SIMULATED[name].known else 200, trials=500)
    assert found.coverage[[*GAPS]].between(0.93 - 0.02, 0.97 + 0.02).all()
    assert (found.bias.abs() < 0.4 * found.rmse).all()


@pytest.mark.parametrize("what", ["gaps", "unweighted"])
@pytest.mark.parametrize(
    "name", ["constant, 4 clients", "constant, 100 clients", "stable, 100 clients"]
)
def test_a_split_of_an_uneven_pool_is_unbiased_and_covered(name, what):
    found = measure(name, "split", what, pool=400, trials=300)
    assert (found.coverage >= 0.93 - 0.02).all()
    exact = found.rmse == 0  # as centring makes a constant model's gaps
    assert (exact | (found.bias.abs() < 0.4 * found.rmse)).all()


@pytest.mark.parametrize("design", ["mirror", "split"])
def test_a_trial_gets_what_analyze_gives(tmp_path, design):
    study = resample(SIMULATED["stable, 10 clients"].runs(design, 20), 16, np.random.default_rng(0))
    keys = study.study | {"train": study.study["train"] | {"rounds": 1}}
    write(tmp_path, (PointEntry({}, keys, {}, 16, study.facts), study.runs))
    (result,) = analyze(tmp_path).points
    assert result.gap["total"].se > 0
    assert estimates(study, "gaps") == result.gap | {"unseen": result.risk["unseen"]}
    again = resample(study, 16, np.random.default_rng(1))
    assert next(trial_results(study, "gaps", 16, np.random.default_rng(1))) == estimates(
        again, "gaps"
    )


def test_centring_cuts_the_variance_of_a_split_and_still_covers():
    found = score_centring(SIMULATED["stable, 10 clients"].runs("split", 300), {}, trials=200)
    assert found["variance cut"]["out_of_sample"] > 2
    assert (found.coverage >= 0.93 - 0.03).all()


def test_intervals_beyond_a_pool_cover_and_beat_students_on_skewed_clients():
    found = score_beyond(MEASURED["gamma noise"], "crossval", sizes_of(10, even=False), 200)
    covered = [found[name] for name in ("unseen", "participation", "out_of_sample", "new client")]
    assert min(covered) >= 0.93 - 0.03
    assert found["unseen"] > found["unseen, t"]


@pytest.mark.parametrize("loss", ["loss", "auc"])
def test_a_sites_own_intervals_cover(loss):
    found = score_sites(loss, 100)[["left out", "federated", "difference"]]
    assert (found >= 0.93 - 0.07).all(axis=None)  # 100 trials know a coverage to about 0.05


@pytest.mark.parametrize("name", ["shards", "stocks"])
def test_mirrored_pairs_cover_on_real_records(name):
    shards = real_populations.dealt_digits("shards", 20, 10)
    every = (shards if name == "shards" else real_populations.stocks()).runs("mirror", 300)
    found = score(every, "gaps", truth(every, "gaps"), runs=16, trials=500)
    assert (found.coverage >= 0.93).all()


def test_a_heavy_tail_seldom_gets_an_interval_that_misses_its_bound():
    every = populations.LOGNORMAL.runs("mirror", 400)
    found = score(every, "pooled", truth(every, "pooled"), runs=16, trials=50)
    assert (found.given < 0.2).all()
    assert (found.missed <= 0.05).all()


def test_pooled_bounds_are_nearly_unbiased_and_covered():
    found = measure("memoriser", "fresh", "pooled", pool=200, trials=100)
    assert (found.bias.abs() < 0.01).all()
    assert (found.coverage >= 0.9).all()


def test_bounds_on_a_graded_loss_do_not_exclude_a_true_zero():
    found = measure("zero gap, graded", "fresh", "pooled", pool=400, trials=50)
    assert (found.bias > 0.01).all()
    assert (found.coverage >= 0.85).all()


def test_the_attack_is_just_short_of_the_best_threshold():
    found = score_attack(shift=1, trials=10)
    assert (found.best - found["mean"]).between(-0.003, 0.03).all()
    assert (found.own >= 0.8).all()


def test_the_papers_estimator_finds_large_bounds_where_there_is_no_gap():
    pooled, paper = (
        measure("zero gap", "paper", estimator, pool=300, trials=5)
        for estimator in ("pooled", "paper")
    )
    assert (pooled.bias[paper.index] < 0.08).all()
    assert (paper.bias > 0.3).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_an_interval_is_students_lengthened_towards_the_longer_tail(sign):
    sample = sign * np.random.default_rng(0).exponential(size=16)
    found, student = mean(sample), stats.ttest_1samp(sample, 0).confidence_interval()
    extra = stats.sem(sample) * stats.skew(sample, bias=False) * (2 * 2.13145**2 + 1) / 24
    assert found.se == pytest.approx(stats.sem(sample))
    assert sign * extra > 0
    expected = student.low + min(extra, 0), student.high + max(extra, 0)
    assert (found.low, found.high) == pytest.approx(expected, abs=1e-5)


def test_allowing_for_skew_covers_a_skewed_mean_more_often():
    samples = np.random.default_rng(0).exponential(size=(2000, 16))
    student = stats.ttest_1samp(samples, 1, axis=1).pvalue > 0.05
    ours = [found.low < 1 < found.high for found in map(mean, samples)]
    assert student.mean() < 0.92
    assert np.mean(ours) > student.mean() + 0.015
