"""The worst tenth of the clients, and the certificate for the other nine."""

import numpy as np
import pytest
from ledgers import diverged, informed, only, point, pool_point, scored_point, with_losses
from scipy import stats

from fedcmi_flwr.analysis.tail import clients_needed, tail_limit
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.ledger import Role

TRIALS = 4000


@pytest.mark.parametrize(("clients", "failure"), [(29, 0.05), (100, 0.05), (60, 0.2)])
@pytest.mark.parametrize(
    "law", [stats.lognorm(2), stats.betabinom(20, 1, 6)], ids=["endless", "with ties"]
)
def test_the_limit_covers_nine_clients_in_ten_as_often_as_it_says(law, clients, failure):
    losses = law.rvs((TRIALS, clients), random_state=0)
    limits = np.array([tail_limit(own, 0.9, failure) for own in losses])
    noise = 3 * (failure * (1 - failure) / TRIALS) ** 0.5
    assert (limits < law.ppf(0.9)).mean() <= failure + noise
    if law.dist.name == "lognorm":  # without ties, the next smaller loss would not do
        below = np.where(losses < limits[:, None], losses, 0).max(axis=1)
        assert (below < law.ppf(0.9)).mean() > failure


@pytest.mark.parametrize(("share", "failure"), [(0.9, 0.05), (0.9, 0.01), (0.5, 0.125)])
def test_the_fewest_clients_give_their_worst(share, failure):
    needed = clients_needed(share, failure)
    assert share**needed <= failure < share ** (needed - 1)
    assert tail_limit(range(needed), share, failure) == needed - 1
    assert tail_limit(range(needed - 1), share, failure) is None


def test_bad_input_is_refused():
    with pytest.raises(InputError, match="NaN"):
        tail_limit([*range(40), np.nan])
    with pytest.raises(InputError, match="between 0 and 1"):
        tail_limit(range(40), share=90)


def test_the_certificate_is_of_run_0s_last_model_and_needs_no_range(tmp_path):
    planted = point({"population.clients": 29}, sampling="independent", runs=2)
    result = only(tmp_path, planted, loss="cross_entropy", round=5)
    table, losses = planted[1][0].table, planted[1][0].losses["cross_entropy"][-1]
    unseen = table.role == Role.UNSEEN
    worst = max(losses[unseen & (table.client == own)].mean() for own in set(table.client[unseen]))
    assert result.to_dict()["tail_certificate"] == pytest.approx(
        {"limit": worst, "share": 0.9, "confidence": 0.95, "clients": 29, "round": 10}
    )
    assert result.certificate is None
    assert "no-mean-certificate" in result.codes
    surer = only(tmp_path / "surer", planted, failure=0.01)
    assert surer.tail_certificate is None
    assert "no-tail-certificate" in surer.codes


@pytest.mark.parametrize(
    "facts", [{"sampling": "dependent"}, {"scaling": "whole-file"}, {"embedding": "PCA"}, {}]
)
def test_it_is_withheld_with_the_certificate_of_the_mean(tmp_path, facts):
    keys = {"population.clients": 29}
    entry, runs = point(keys, runs=2, **{"sampling": "independent"} | facts)
    result = only(tmp_path, (entry, runs if facts else [diverged(runs[0]), runs[1]]))
    assert result.tail_certificate is result.certificate is None
    assert ("no-certificate" if facts else "diverged") in result.codes


def test_the_worst_tenth_of_few_clients_a_run_is_that_of_their_law(tmp_path):
    def make(run):
        return {"x": np.random.default_rng(run.index).random(6)[[run.table.client] * 2]}

    planted = point({"population.clients": 3}, runs=100)
    worst = only(tmp_path, with_losses(planted, {"x": [0, 1]}, make)).worst_tenth
    assert worst.clients == 300
    assert 0.8 < worst.loss.low < 0.9 < worst.loss.high  # within a run it would average 0.7
    assert worst.by_chance < 0.8
    few = only(tmp_path / "few", point({"population.clients": 2})).worst_tenth
    assert (few.clients, few.loss.low) == (16, None)


def test_clients_that_do_not_differ_spread_by_chance_alone(tmp_path):
    worst = only(tmp_path, point({"population.clients": 20})).worst_tenth
    assert worst.loss.value == worst.by_chance == pytest.approx(stats.binom(10, 0.4).ppf(0.9) / 10)


def test_a_pools_records_keep_their_luck_however_many_runs_score_them(tmp_path):
    hard = np.random.default_rng(0).random(200 * 10) < 0.4
    worst = only(tmp_path, pool_point([10] * 200, lambda *_: hard * 1.0)).worst_tenth
    assert (worst.loss.value, worst.by_chance) == pytest.approx((0.6, 0.6))
    assert only(tmp_path / "few", pool_point([10] * 9, lambda *_: hard[:90])).worst_tenth is None


def test_the_worst_auc_is_the_lowest(tmp_path):
    result = only(tmp_path, scored_point([40] * 12, informed(1, 1, 0.5)), loss="auc")
    assert result.worst_tenth.loss.value < result.percentiles["unseen"]["25"].value
    assert result.worst_tenth.by_chance is result.tail_certificate is None
