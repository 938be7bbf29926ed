"""A quick version of `make calibrate`. Its trials are seeded, and held to the same rule."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from ledgers import write

from benchmarks import calibrate, populations
from benchmarks.calibrate import EVERYWHERE, gaps, resample, resampled
from fedcmi_flwr.analysis.gaps import losses_by_role
from fedcmi_flwr.analysis.intervals import Estimate
from fedcmi_flwr.analysis.paper import paper
from fedcmi_flwr.ledger import PointEntry
from fedcmi_flwr.results import analyze
from fedcmi_flwr.results.risks import risks_of

SIMULATED = populations.simulated()


def holds(table):
    return len(table) > 0 and table.coverage.min() >= EVERYWHERE


@pytest.mark.parametrize(
    ("name", "design"),
    [
        ("stable", "fresh"),
        ("memoriser", "fresh"),
        ("zero gap", "mirror"),
        ("rare clients", "fresh"),
        ("lognormal", "mirror"),
        ("digit shards", "mirror"),
        ("stable", "split"),
        ("pool of 10", "split"),
    ],
)
def test_the_intervals_of_risks_and_gaps_cover(name, design):
    assert holds(resampled(gaps, SIMULATED[name].runs(design, 300), trials=200))


def test_gaps_are_unbiased_where_the_truth_is_known():
    for name, truth in (("zero gap", 0), ("rare clients", 0.02 * 0.9)):
        gap = gaps(SIMULATED[name].runs("mirror", 400))["participation"]
        assert gap.low < truth < gap.high < truth + 0.01


def test_nearly_equal_models_are_covered():
    new, old = (populations.digit_shards(penalty).runs("mirror", 200) for penalty in (1.002, 1))
    assert holds(resampled(calibrate.paired, new, old, trials=100))


def test_the_best_of_a_sweep_and_a_stopped_study_are_covered():
    every = SIMULATED["memoriser"].runs("fresh", 300)
    assert holds(calibrate.best_coverage(every, trials=100))
    assert holds(calibrate.stopping_coverage(every, trials=100))


@pytest.mark.parametrize("name", ["memoriser", "zero gap", "zero gap, continuous"])
def test_bounds_and_information_are_covered(name):
    population = SIMULATED[name]
    every = population.runs("fresh", 400)
    assert holds(calibrate.bound_coverage(every, has_no_gap=population.has_no_gap, trials=100))


def test_intervals_beyond_a_pool_for_its_sites_and_for_the_attack_cover():
    sites = populations.SITES["Pareto drift"]
    cases = [
        *calibrate.beyond_pools(sites, "crossval", calibrate.UNEVEN_SITES, trials=100),
        *calibrate.of_attack(shift=1, runs=32, trials=100),
    ]
    assert all(holds(table) for _, table in cases)
    # Of so many quantities in so few trials, one may fall short by chance.
    for _, table in calibrate.these_sites(sites, calibrate.FOUR_SITES, "loss", trials=60):
        assert table.coverage.mean() >= calibrate.MOSTLY


def test_centring_cuts_the_variance_of_a_split():
    every = SIMULATED["pool of 100"].runs("split", 100)
    trials = [risks_of(resample(every, 16, seed)) for seed in range(50)]
    centred = [risks.gap["out_of_sample"].value for risks in trials]
    plain = [replace(risks, for_gaps=None).gap["out_of_sample"].value for risks in trials]
    assert np.var(plain) > 2 * np.var(centred)


def test_the_papers_estimator_finds_large_bounds_where_there_is_no_gap():
    study = SIMULATED["zero gap"].runs("paper", 45)
    sample = study.supersample()
    selected = losses_by_role(sample.loss, sample.V, sample.U)
    biased = paper(selected, sample.V, sample.U, sample.draw, (0, 1)).gap_bound
    assert biased["sqrt"].value > 0.3
    assert calibrate.bounds(study)["sqrt"].value < 0.1


@pytest.mark.parametrize("design", ["mirror", "split"])
def test_a_trial_gets_what_analyze_gives(tmp_path, design):
    study = resample(SIMULATED["pool of 10"].runs(design, 20), 16, seed=0)
    keys = study.study | {"train": study.study["train"] | {"rounds": 1}}
    write(tmp_path, (PointEntry({}, keys, {}, 16, study.facts), study.runs))
    (result,) = analyze(tmp_path).points
    assert result.gap["total"].se > 0
    assert gaps(study) == result.risk | result.gap


def test_only_intervals_that_are_shown_count():
    trials = [Estimate(0, 1, -1, 1), Estimate(3, 1, 2, 4), Estimate(9, 1)]
    table = calibrate.coverage([{"gap": trial} for trial in trials], {"gap": Estimate(0)})
    assert table.loc["gap"].tolist() == [2, 0.5]


@pytest.mark.parametrize(
    ("coverages", "status"), [([0.9, 0.95, 0.95], 0), ([0.89, 1, 1], 1), ([0.92, 0.92, 1], 1)]
)
def test_the_exit_status_says_whether_the_rule_is_met(monkeypatch, coverages, status):
    cases = [("fresh", pd.DataFrame({"coverage": coverages}))]
    monkeypatch.setattr(calibrate, "experiments", lambda data: [("planted", cases)])
    monkeypatch.setattr("sys.argv", ["calibrate"])
    assert calibrate.main() == status
