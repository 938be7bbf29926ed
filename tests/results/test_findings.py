"""The findings say what was planted, and no more than the runs support."""

from dataclasses import replace

import numpy as np
import pytest
from ledgers import (
    diverged,
    informed,
    point,
    pool_point,
    scored_point,
    steady,
    with_facts,
    with_keys,
    with_losses,
    with_twins,
    write,
)
from scipy import stats

from fedcmi_flwr import analyze
from fedcmi_flwr.analysis.gaps import Risks
from fedcmi_flwr.results.comparisons import Difference

TRIVIAL = {"trivial": {"error": 0.9}}


def findings(path, *points, **options):
    return analyze(write(path, *points), **options).findings


def test_one_point(tmp_path):
    analysis = analyze(write(tmp_path, steady(rates=(0.05, 0.15, 0.4))))
    headline = analysis.to_dict()["findings"]["headline"]
    reported = headline["reported"]
    assert [risk["value"] for risk in reported["risk"].values()] == pytest.approx([0.05, 0.15, 0.4])
    assert (reported["scope"], headline["role"]) == ("new_clients", "unseen")
    assert headline["verdicts"] == {"participation": 1, "out_of_sample": 1}
    assert (headline["larger_gap"], headline["runs_to_show"]) == ("participation", {})
    assert (headline["trivial"], headline["beats_trivial"]) == (0.9, True)


def test_an_unclear_gap_gets_the_runs_that_would_show_it(tmp_path):
    analysis = analyze(write(tmp_path, point(rates=(0.0, 0.3, 0.32), **TRIVIAL)))
    headline, gap = analysis.findings.headline, analysis.points[0].gap["participation"]
    assert (headline.verdicts["participation"], headline.larger_gap) == (0, "out_of_sample")
    needed = 8 * (stats.norm.ppf([0.975, 0.8]).sum() * gap.se / gap.value) ** 2
    assert headline.runs_to_show == {"participation": pytest.approx(needed, rel=0.15)}


@pytest.mark.parametrize("runs", [1, 2, 7])
def test_few_draws_give_no_verdict_and_no_rate_above_1(tmp_path, runs):
    headline = findings(tmp_path, point(rates=(0.0, 0.9, 0.9), runs=runs)).headline
    assert (set(headline.verdicts.values()), headline.larger_gap) == ({None}, None)
    assert all((risk.high or 0) <= 1 for risk in headline.reported.risk.values())


def test_a_model_that_serves_only_its_participants_does_not_beat_the_trivial_one(tmp_path):
    assert findings(tmp_path / "a", steady(trivial={"error": 0.35})).headline.beats_trivial is False
    assert findings(tmp_path / "b", steady(trivial={"error": 0.45})).headline.beats_trivial is True


def test_clients_differ_only_beyond_sampling_noise(tmp_path):
    planted = pool_point([20, 40] * 6, lambda rng, client, role: client / 20 + role / 100)
    headline = findings(tmp_path / "pool", planted).headline
    assert (headline.reported.scope, headline.clients_differ) == ("pool", True)
    assert findings(tmp_path / "alike", point()).headline.clients_differ is False


@pytest.mark.parametrize("sites", [4, 10])
def test_sites_are_reported_as_themselves_by_their_records(tmp_path, sites):
    analysis = analyze(write(tmp_path, scored_point([60] * sites, informed(2, 1, 1))))
    result = analysis.to_dict()
    reported = result["findings"]["headline"]["reported"]
    assert reported["scope"] == "these_sites"
    assert reported["risk"] == result["points"][0]["these_sites"]["risk"]
    assert reported["risk"]["unseen"]["low"] is not None


def test_training_alone_is_ranked_on_held_out_records(tmp_path):
    planted = with_twins([30] * 10, informed(2, 1, 1), informed(2, 0.3, 0))[1]
    assert findings(tmp_path, planted).headline.role == "val"


def test_auc_runs_the_other_way(tmp_path):
    points = [scored_point([40] * 10, informed(s, s, s), {"train.lr": s}) for s in (0.2, 1)]
    result = findings(tmp_path, *points, loss="auc")
    assert (result.headline.points, result.trends[0].changes["unseen"].verdict) == ([1], 1)


def test_a_trend_with_a_turn(tmp_path):
    rates = {1: 0.5, 0.01: 0.3, 0.1: 0.2}
    points = [steady({"train.lr": lr}, (0, 0.1, risk)) for lr, risk in rates.items()]
    analysis = analyze(write(tmp_path, *points))
    headline, (trend,) = analysis.findings.headline, analysis.findings.trends
    assert (headline.points, headline.picked_from) == ([2], 3)
    assert (trend.key, trend.first, trend.last) == ("train.lr", 0.01, 1)
    assert vars(trend.changes["unseen"]) == pytest.approx({"first": 0.3, "last": 0.5, "verdict": 1})
    assert trend.changes["out_of_sample"].verdict == 0
    assert trend.turns == [{"kind": "better", "value": 0.1, "risk": pytest.approx(0.2)}]

    picked, plain = headline.reported["unseen"], analysis.points[2].risk["unseen"]
    factor = stats.t.ppf(1 - 0.025 / 3, 3.5) / stats.t.ppf(0.975, 3.5)
    assert picked.low == pytest.approx(plain.low)
    assert picked.high - picked.value == pytest.approx(factor * (plain.high - plain.value))


def test_two_keys_give_a_ranking_and_a_trend(tmp_path):
    rates = {3: {"a": 0.5, "b": 0.6, "c": 0.7}, 6: {"a": 0.4, "b": 0.2, "c": 0.2}}
    points = [
        steady({"train.epochs": epochs, "model.name": name}, (0, 0.1, risk))
        for epochs, risks in rates.items()
        for name, risk in risks.items()
    ]
    result = findings(tmp_path, *points)
    assert result.ranked_at == {"train.epochs": 6}
    assert [(r.points, r.is_beaten) for r in result.ranking] == [([4], 0), ([5], 0), ([3], 1)]
    (trend,) = result.trends
    assert (trend.where, trend.changes["unseen"].verdict) == ({"model.name": "b"}, -1)
    assert trend.elsewhere == {"falls": 2, "rises": 0, "unclear": 0}


def seeded(seed, settings, risk):
    entry, runs = steady(settings, (0, 0.1, risk))
    swept = entry.settings | {"seed": seed}
    return replace(entry, study=entry.study | {"seed": seed}, settings=swept), runs


def test_seeds_are_averaged_and_never_ranked(tmp_path):
    points = [seeded(seed, {}, risk) for seed, risk in enumerate([0.4, 0.3, 0.5, 0.6])]
    analysis = analyze(write(tmp_path, *points))
    result, one = analysis.findings, analysis.points[0].risk["unseen"]
    assert (result.headline.points, result.headline.picked_from) == ([0, 1, 2, 3], 1)
    assert result.ranking == result.trends == []
    risk = result.headline.reported["unseen"]
    assert (risk.value, risk.se) == pytest.approx((0.45, one.se / 2))


def test_the_leakiest_seed_is_not_picked(tmp_path):
    rates = (0.3, 0.3, 0.3), (0.0, 0.9, 0.9)
    points = [point(kind="audit", runs=16, rates=rate) for rate in rates]
    points = [
        (replace(entry, settings={"seed": s}), runs) for s, (entry, runs) in enumerate(points)
    ]
    assert findings(tmp_path, *points).most_exposed == 0


def test_a_method_is_ranked_by_all_its_seeds_and_is_out_if_one_diverged(tmp_path):
    risks = {"lucky": (0.2, 0.8), "sound": (0.3, 0.4), "wild": (0.15, 0.15)}
    points = [
        seeded(seed, {"model.name": name}, risk)
        for name, by_seed in risks.items()
        for seed, risk in enumerate(by_seed)
    ]
    points[5][1][0] = diverged(points[5][1][0])
    ranking = findings(tmp_path, *points).ranking
    assert [rival.points for rival in ranking] == [[2, 3], [0, 1]]
    assert [rival.risk for rival in ranking] == pytest.approx([0.35, 0.5])


def test_points_of_unequal_runs_on_other_data_still_compare(tmp_path):
    other = with_facts(steady({"data.source": "b"}, (0, 0.1, 0.3), runs=12), data_hash="other")
    ranking = findings(tmp_path, steady({"data.source": "a"}), other).ranking
    assert [(rival.points, rival.is_beaten) for rival in ranking] == [([1], False), ([0], True)]


def test_a_baseline_does_not_compete(tmp_path):
    pooled = steady({"train.centralized": True}, (0, 0.1, 0.2))
    result = findings(tmp_path, steady({"train.centralized": False}), pooled)
    assert (result.headline.points, result.headline.picked_from) == ([0], 1)
    (baseline,) = result.baselines
    assert baseline.training == "pooled"
    assert vars(baseline.change) == pytest.approx({"first": 0.2, "last": 0.4, "verdict": 1})


def test_among_equal_methods_the_luckiest_is_seldom_called_better():
    rng, trials, methods, draws = np.random.default_rng(0), 400, 6, 16
    claims = np.zeros(2)
    for risks in rng.normal(size=(trials, methods, draws)):
        best, worst = risks[risks.mean(axis=1).argsort()[[0, -1]]]
        change = Risks.of_runs(np.stack([worst - best] * 3, axis=1), range(draws))
        claims += [Difference(change.risk, draws - 1).interval("val", m).low > 0 for m in (1, 15)]
    assert claims[0] / trials > 0.2
    assert claims[1] / trials < 0.05


def test_the_best_settings_certificate_allows_for_its_pick(tmp_path):
    keys = [{"population.clients": 30, "train.lr": lr} for lr in (0.1, 0.2, 0.3)]
    write(tmp_path, *(point(settings, sampling="independent", runs=2) for settings in keys))
    assert analyze(tmp_path).findings.headline.certificate_confidence == pytest.approx(0.85)
    assert analyze(tmp_path, failure=0.2).findings.headline.certificate_confidence is None


def test_one_epsilon_is_given_its_weakest_promise(tmp_path):
    privacy = {"level": "record", "delta": 1e-5, "mu": 0.05}
    points = [point({"population.samples": n}, privacy=privacy) for n in (20, 2)]
    (promise,) = findings(tmp_path, *points).privacy
    assert promise["participation"] == pytest.approx(2 * stats.norm.cdf(20 * 0.05 / 2) - 1)


@pytest.mark.parametrize("options", [{"kind": "audit", "runs": 16}, {"runs": 4}])
def test_one_draw_or_few_give_a_sweep_no_verdict(tmp_path, options):
    rates = {4: (0, 0.1, 0.8), 8: (0, 0.1, 0.2)}
    points = [point({"population.clients": K}, rates=r, **options) for K, r in rates.items()]
    assert findings(tmp_path / "trend", *points).trends[0].changes["unseen"].verdict is None
    rivals = [point({"model.name": f"m{K}"}, rates=r, **options) for K, r in rates.items()]
    assert not any(rival.is_beaten for rival in findings(tmp_path / "ranking", *rivals).ranking)


def test_a_declared_score_is_best_at_its_highest(tmp_path):
    def scored(lr, error):
        def make(run):
            return {"right": 1.0 - run.losses["error"]}

        planted = with_losses(
            point({"train.lr": lr}, rates=(0, 0.1, error)), {"right": [0, 1]}, make
        )
        return with_keys(
            planted, {"model.losses": "a.py:f", "evaluate.higher_is_better": ["right"]}
        )

    headline = findings(tmp_path, scored(1, 0.8), scored(2, 0.3)).headline
    assert (headline.points, headline.verdicts["participation"]) == ([1], 1)


@pytest.mark.parametrize(("loss", "worse"), [("error", 1), ("auc", -1), ("brier", 1)])
def test_the_verdict_on_federating_follows_the_metrics_direction(tmp_path, loss, worse):
    twins = with_twins([200] * 6, informed(2, 0.2, 0), informed(2, 2, 0))
    sites = findings(tmp_path, *twins, loss=loss).sites
    assert (sites.verdicts, sites.helped) == ({"alone": worse}, [])
    assert len(sites.harmed) >= 5


def test_a_signed_metric_gets_no_verdict_on_federating(tmp_path):
    twins = with_twins([50] * 3, informed(2, 1, 0), informed(2, 2, 0))
    sites = findings(tmp_path, *twins, loss="observed_less_predicted").sites
    assert (sites.verdicts, sites.helped, sites.harmed) == ({"alone": None}, [], [])
