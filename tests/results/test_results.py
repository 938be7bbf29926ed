import json

import numpy as np
import pytest
from ledgers import diverged, only, point, split_run, with_losses, write
from scipy import stats

from fedcmi_flwr.analysis.bounds import holdout
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.results import analyze, export

POOL = [f"school {number}" for number in range(14)]
PRIVATE = {"level": "record", "delta": 1e-5, "mu": 0.2}


def rescaled(planted, low, high, declared):
    def make(run):
        return {"squared": low + (high - low) * run.losses["error"]}

    return with_losses(planted, {"squared": declared}, make)


def test_planted_gaps_come_back_as_strict_json(tmp_path):
    analysis = analyze(write(tmp_path, point(runs=40)))
    found = json.loads(json.dumps(analysis.to_dict(), allow_nan=False))
    assert found == analysis.to_dict()
    assert (found["estimator"], found["loss"], analysis.ledger) == ("pooled", "error", tmp_path)
    (result,) = found["points"]
    assert [result[key] for key in ("clients", "samples", "runs", "round")] == [6, 10, 40, 10]
    for name, truth in {"participation": 0.25, "out_of_sample": 0.1, "total": 0.35}.items():
        assert result["gap"][name]["low"] < truth < result["gap"][name]["high"]
    assert result["by_round"]["10"] == result["gap"]
    assert result["gap_bound"]["js"]["value"] == pytest.approx(result["gap"]["total"]["value"])
    rows = analysis.to_frame().set_index(["quantity", "name"])
    assert rows.se["gap", "total"] == result["gap"]["total"]["se"]


def test_choosing_the_loss_and_round(tmp_path):
    early = only(tmp_path, point(), round=5)
    assert early.risk["train"].value == pytest.approx(0.5, abs=0.05)
    entropy = analyze(tmp_path, loss="cross_entropy").points[0]
    assert entropy.gap_bound["fast"].value is None
    assert entropy.gap_bound["chi2"].value >= entropy.gap["total"].value > 0.8
    assert "unbounded-loss" in entropy.codes
    for options, message in [
        ({"round": 7}, "5, 10"),
        ({"loss": "hinge"}, "stores error, cross_entropy"),
        ({"estimator": "best"}, "pooled"),
        ({"failure": 1}, "between 0 and 1"),
    ]:
        with pytest.raises(InputError, match=message):
            analyze(tmp_path, **options)


@pytest.mark.parametrize(("estimator", "count"), [("pooled", 6), ("paper", 2)])
def test_bounds_are_in_the_units_of_the_loss(tmp_path, estimator, count):
    planted = point(kind="paper", sampling="independent", privacy=PRIVATE)
    unit = only(tmp_path / "unit", planted, estimator=estimator)
    wide = only(tmp_path / "wide", rescaled(planted, 2.0, 7.0, [2, 7]), estimator=estimator)
    ours, theirs = (
        {name: bound.value for name, bound in result.gap_bound.items() if bound.value is not None}
        for result in (unit, wide)
    )
    assert len(ours) == count
    assert min(ours.values()) > 0.1
    assert theirs == pytest.approx({name: 5 * value for name, value in ours.items()})
    assert wide.certificate.limit == pytest.approx(2 + 5 * unit.certificate.limit)
    assert unit.privacy.total > 0
    assert wide.privacy.total == pytest.approx(5 * unit.privacy.total)


def test_a_loss_beyond_its_range_is_not_clipped(tmp_path):
    planted = point(sampling="independent", privacy=PRIVATE)
    result = only(tmp_path, rescaled(planted, 0.0, 3.0, [0, 2]))
    assert result.gap_bound["sqrt"].value is result.certificate is result.privacy is None
    assert result.gap["total"].value > 0
    assert result.gap_bound["chi2"].value == pytest.approx(result.gap["total"].value)
    assert "unbounded-loss" in result.codes


def test_export_and_analyze_agree(tmp_path):
    ledger = write(tmp_path / "ledger", *(point({"train.lr": lr}, kind="mirror") for lr in (1, 2)))
    with pytest.raises(InputError, match=r"--point:\n  0: train.lr = 1\n  1: train.lr = 2"):
        export(ledger, tmp_path / "x.npz")
    file = export(ledger, tmp_path / "x.npz", point=1)
    with np.load(file) as arrays:
        assert arrays["loss"].shape == (8, 6, 2, 10, 2)
        assert (arrays["V"][0] != arrays["V"][1]).all()
    stored, exported = analyze(ledger).points[1], analyze(file).points[0]
    assert all(bound.high > 0 for bound in stored.gap_bound.values())
    assert stored.gap["total"].se > 0
    assert exported.gap_bound == stored.gap_bound
    assert exported.gap["total"].se == pytest.approx(stored.gap["total"].se)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss": np.zeros((2, 3, 2, 4))}, "`loss` has shape"),
        ({"loss": np.zeros((0, 3, 2, 4, 2))}, "`loss` has shape"),
        ({"loss": np.full((2, 3, 2, 4, 2), np.nan)}, "`loss` holds NaN"),
        ({"loss": np.full((2, 3, 2, 4, 2), 1e200)}, "`loss` goes beyond"),
        ({"loss": np.array([{}])}, "`loss` is damaged or holds pickled"),
        ({"V": np.zeros((3, 2))}, r"`V` has shape \(3, 2\).*\(2, 3\)"),
        ({"V": np.full((2, 3), "1")}, "`V` must hold real numbers"),
        ({"U": np.full((2, 3, 2, 4), -1)}, "`U` must hold only 0 and 1, not -1"),
        ({"U": None}, "`U` is missing"),
        ({"draw": np.array([0, 0.5])}, "`draw` must hold whole"),
    ],
)
def test_bad_arrays_are_named(tmp_path, change, message):
    good = {"loss": np.zeros((2, 3, 2, 4, 2)), "V": np.zeros((2, 3)), "U": np.ones((2, 3, 2, 4))}
    np.savez(tmp_path / "bad.npz", **{k: v for k, v in (good | change).items() if v is not None})
    with pytest.raises(InputError, match=f"bad.npz: {message}"):
        analyze(tmp_path / "bad.npz")


def test_bits_that_are_plainly_not_fair_give_no_bounds():
    rng = np.random.default_rng(0)
    arrays = {"loss": np.zeros((16, 4, 2, 5, 2)), "U": rng.integers(2, size=(16, 4, 2, 5))}
    fair, fixed = (
        analyze({**arrays, "V": V}).points[0]
        for V in (rng.integers(2, size=(16, 4)), np.zeros((16, 4)))
    )
    assert fair.gap_bound["fast"].value == 0
    assert fixed.gap_bound["fast"].value is fixed.information["participation"].value is None
    assert "unfair-bits" not in fair.codes
    assert "unfair-bits" in fixed.codes


def test_files_that_are_not_losses(tmp_path):
    (tmp_path / "text.npz").write_text("hello")
    for name, message in [
        ("text.npz", "intact .npz"),
        ("absent", "not exist"),
        ("", "not a ledger"),
    ]:
        with pytest.raises(InputError, match=message):
            analyze(tmp_path / name)


def test_one_draw_has_no_intervals(tmp_path):
    result = only(tmp_path, point(runs=1))
    assert result.gap["total"].se is result.gap_bound["fast"].high is None
    assert "no-intervals" in result.codes


def test_a_mirror_pair_counts_only_whole(tmp_path):
    entry, runs = point(kind="mirror", runs=10, sampling="independent")
    result = only(tmp_path, (entry, [runs[0], *runs[2:7]]))
    assert (result.runs, result.draws, result.diverged, result.certificate) == (4, 2, 0, None)
    assert "unfinished" in result.codes
    assert "no-certificate" in result.codes


@pytest.mark.parametrize("kind", ["fresh", "split", "audit"])
def test_a_point_may_have_no_run_left(tmp_path, kind):
    entry, runs = point(kind=kind, runs=2)
    analysis = analyze(write(tmp_path, (entry, [diverged(run) for run in runs])))
    assert analysis.to_dict()["points"][0]["gap"]["total"]["value"] is None
    assert "diverged" in analysis.points[0].codes
    assert analysis.clients().empty
    with pytest.raises(InputError, match="to export"):
        export(tmp_path, tmp_path / "x.npz")


def test_split_gives_weighted_and_unweighted_gaps(tmp_path):
    entry, _ = point(kind="split", runs=2, sampling="independent")
    result = only(tmp_path, (entry, [split_run(0), split_run(1, unseen=(0.5, 0.5))]))
    assert [risk.value for risk in result.risk.values()] == [0.1875, 0.3125, 0.6875]
    assert [risk.value for risk in result.unweighted["risk"].values()] == [0.125, 0.375, 0.625]
    assert result.gap["participation"].se == pytest.approx(0.1875)
    assert result.percentiles["val"]["50"].value == 0.375
    assert (result.clients, result.samples, result.gap_bound["chi2"].value) == (2, None, None)
    assert (result.certificate.unseen, result.certificate.clients) == (0.75, 2)
    assert "no-supersample" in result.codes


def test_a_pools_clients_are_followed_across_runs(tmp_path):
    analysis = analyze(write(tmp_path, point(kind="mirror", sampling="pool", pool=POOL)))
    table = analysis.clients()
    assert set(table.client) == set(POOL)
    unseen = table[table.role == "unseen"]
    assert unseen.runs.sum() == 8 * 6
    risk = np.average(unseen.mean_loss, weights=unseen.runs)
    assert risk == pytest.approx(analysis.points[0].risk["unseen"].value)
    assert "small-pool" in analysis.points[0].codes


def test_points_that_share_draws_are_compared_in_pairs(tmp_path):
    points = [
        point({"population.clients": clients, "strategy.name": name}, rates=(0.05, 0.15, unseen))
        for clients in (6, 7)
        for name, unseen in (("fedavg", 0.4), ("FedProx", 0.35))
    ]
    points[3][1].pop()
    analysis = analyze(write(tmp_path, *points))
    assert [(c.point, c.baseline, c.runs) for c in analysis.comparisons] == [(1, 0, 8), (3, 2, 7)]
    comparison = analysis.comparisons[0]
    assert comparison.changes == {"strategy.name": ["fedavg", "FedProx"]}
    old, new = ([r.losses["error"][-1, r.table.role == 2].mean() for r in p[1]] for p in points[:2])
    change = comparison.gap["participation"]
    assert change.value / change.se == pytest.approx(stats.ttest_rel(new, old).statistic)


def test_the_certificate_is_for_run_0_at_the_last_round(tmp_path):
    planted = point(sampling="independent")
    first = planted[1][0]
    unseen = first.losses["error"][-1, first.table.role == 2].mean()
    certificate = only(tmp_path, planted, round=5).certificate
    assert (certificate.round, certificate.limit) == (10, pytest.approx(holdout(unseen, 6, 0.05)))
    surer = analyze(tmp_path, failure=0.01).points[0].certificate
    assert (surer.confidence, surer.limit) == (0.99, pytest.approx(holdout(unseen, 6, 0.01)))


def test_a_certificate_names_what_it_rests_on(tmp_path):
    planted = point(sampling="independent", pool=POOL, left_out=["tiny"])
    result = only(tmp_path, rescaled(planted, 0.0, 2.0, [0, 2]))
    assert "certificate-assumptions" in result.codes
    assert "clients-left-out" in result.codes


@pytest.mark.parametrize(
    "facts",
    [
        {"sampling": "dependent"},
        {"sampling": "pool", "pool": POOL},
        {"sampling": "independent", "scaling": "whole-file"},
        {"sampling": "independent", "pool": POOL, "embedding": "pca"},
    ],
)
def test_no_certificate_without_independence(tmp_path, facts):
    result = only(tmp_path, point(**facts))
    assert result.certificate is None
    assert "no-certificate" in result.codes


def test_privacy_limits_need_scaling_that_ignores_the_data(tmp_path):
    result = only(tmp_path / "declared", point(privacy=PRIVATE))
    assert result.privacy.out_of_sample == pytest.approx(2 * stats.norm.cdf(0.1) - 1)
    result = only(tmp_path / "fitted", point(privacy=PRIVATE, scaling="whole-file"))
    assert result.privacy is None
    assert "outside-privacy-guarantee" in result.codes


def test_privacy_limits_need_every_run(tmp_path):
    entry, runs = point(privacy=PRIVATE)
    result = only(tmp_path, (entry, [diverged(runs[0]), *runs[1:]]))
    assert result.privacy is None
    assert "diverged" in result.codes
