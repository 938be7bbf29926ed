"""Design `split` on a pool: each client's mean over the runs comes first, and then the weights."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from ledgers import only, pool_point, with_facts, write

import fedcmi_flwr
from fedcmi_flwr.analysis.intervals import percentile
from fedcmi_flwr.results import analyze
from fedcmi_flwr.results.risks import risks_of
from fedcmi_flwr.results.selection import Selection

FOUR = [10, 30, 100, 1000]
HUNDRED = [round(5 * 100 / rank) for rank in range(1, 101)]


def by_size(sizes):
    """A model that never changes, with one loss for each client: the smaller, the worse."""
    return lambda rng, client, role: (min(sizes) / np.array(sizes, np.float32))[client]


def noisy(rng, client, role):
    return (rng.random(len(role)) < np.array([0.1, 0.2, 0.6, 0.6])[role] / (1 + client % 3)) * 1.0


@pytest.mark.parametrize(("sizes", "runs"), [(FOUR, 40), (FOUR, 4), (HUNDRED, 16), (HUNDRED, 4)])
def test_a_model_that_never_changes_has_no_gap_anywhere(tmp_path, sizes, runs):
    planted = pool_point(sizes, by_size(sizes), runs=runs)
    result = only(tmp_path, planted)
    every = [result.gap, result.unweighted["gap"], *result.by_round.values()]
    gaps = [result.gap_difference, *(gap for each in every for gap in each.values())]
    assert [(gap.value, gap.excludes_zero) for gap in gaps] == [(0, False)] * 13
    left_out = {client for run in planted[1] for client in run.table.client[run.table.role >= 2]}
    records = sum(sizes[client] for client in left_out)
    assert result.risk["unseen"].value == pytest.approx(min(sizes) * len(left_out) / records)
    val, unseen = ([p.value for p in result.percentiles[r].values()] for r in ("val", "unseen"))
    assert unseen == pytest.approx(val)
    assert len(set(unseen)) == 5


def test_a_trained_study_of_a_model_that_never_changes_has_no_gap(tmp_path):
    rng, client = np.random.default_rng(0), np.repeat(range(4), [12, 30, 60, 400])
    y = rng.random(len(client)) < np.array([0.9, 0.8, 0.5, 0.1])[client]
    np.savez(tmp_path / "d.npz", x=rng.normal(size=(len(y), 1)), y=y * 1, client=client)
    study = {
        "data": {"source": str(tmp_path / "d.npz")},
        "design": {"kind": "split", "runs": 64},
        "train": {"rounds": 1, "epochs": 1, "lr": 0.0},
    }

    def first_label(shape, outputs):
        model = torch.nn.Linear(1, outputs)
        model.load_state_dict({"weight": torch.zeros(2, 1), "bias": torch.tensor([1.0, 0.0])})
        return model

    options = {"engine": "local", "report": False, "quiet": True}
    (result,) = fedcmi_flwr.run(study, model=first_label, out=tmp_path / "l", **options).points
    assert result.risk["unseen"].value == pytest.approx(y.mean())
    assert [-0.03 < gap.low <= 0 <= gap.high < 0.03 for gap in result.gap.values()] == [True] * 3


@pytest.mark.parametrize("scored", ["shared", "adapted"])
def test_risks_are_weighted_means_of_the_clients_means(scored):
    entry, runs = pool_point(FOUR, noisy, runs=30, scored=scored)
    rows = pd.concat(
        pd.DataFrame(
            {"client": r.table.client, "role": r.table.role, "loss": r.losses["error"][-1]}
        )
        for r in runs
    )
    role = rows.role if scored == "adapted" else rows.role.replace(3, 2)
    means = rows.assign(role=role).pivot_table("loss", "client", "role").loc[:, :2]
    selection = Selection(entry.study, entry.facts, "error", 10, runs)
    for weighted, weights in ((True, FOUR), (False, None)):
        found = [risk.value for risk in risks_of(selection, weighted=weighted).risk.values()]
        assert found == pytest.approx(np.average(means, axis=0, weights=weights))


def test_the_jackknife_leaves_each_run_out_even_where_a_client_loses_a_role():
    entry, runs = pool_point(HUNDRED, noisy, runs=5)

    def gap(chosen):
        return risks_of(Selection(entry.study, entry.facts, "error", 10, chosen)).gap["total"]

    without = [gap(runs[:at] + runs[at + 1 :]).value for at in range(5)]
    assert gap(runs).se == pytest.approx(np.sqrt(4 * np.var(without)))


def test_clients_without_a_role_are_counted_aloud(tmp_path):
    few, usual, many = (
        only(tmp_path / str(runs), pool_point([10] * 100, noisy, runs=runs)) for runs in (4, 16, 60)
    )
    assert "missing-roles" in few.codes
    assert "missing-roles" in usual.codes
    assert "missing-roles" not in many.codes
    means = few.client_table().pivot_table("mean_loss", "client", "role")
    assert few.risk["unseen"].value == pytest.approx(means.unseen.mean())
    assert few.gap["participation"].value == pytest.approx((means.unseen - means.val).mean())
    assert [each.gap["participation"].low is None for each in (few, usual)] == [True, False]


def test_a_large_client_that_was_seldom_unseen_widens_the_interval(tmp_path):
    result = only(tmp_path, pool_point(FOUR, noisy))
    unseen = result.risk["unseen"]
    assert min(unseen.high - unseen.value, unseen.value - unseen.low) > 2.3 * unseen.se > 0


@pytest.mark.parametrize("copies", [1, 3])
def test_a_gap_between_different_clients_is_null(tmp_path, copies):
    entry, (run,) = pool_point(FOUR, by_size(FOUR), runs=1)
    runs = [replace(run, index=at, draw=at) for at in range(copies)]
    result = only(tmp_path, (entry, runs))
    assert result.gap["participation"].value is result.gap["total"].value is None
    assert "no-client-in-both-roles" in result.codes


def test_an_unseen_client_is_scored_on_all_that_it_has_not_adapted_on(tmp_path):
    planted = pool_point(FOUR, lambda rng, client, role: (role == 3) * 1.0, sampling="independent")
    analysis = analyze(write(tmp_path / "all", planted))
    unseen = analysis.clients().query("role == 'unseen'")
    assert unseen.records.tolist() == FOUR
    assert unseen.mean_loss.tolist() == pytest.approx([0.8] * 4)
    assert analysis.points[0].certificate.unseen == pytest.approx(0.8)
    assert "certificate-unweighted" in analysis.points[0].codes


def test_points_are_compared_on_the_clients_means_of_the_runs_that_they_share(tmp_path):
    def gains(rng, client, role):  # only the largest client, by taking part
        return noisy(rng, client, role) / 2 + 0.5 * (client == 3) * (role >= 2)

    old = pool_point(FOUR, lambda *keys: noisy(*keys) / 2, {"train.lr": 1}, runs=30)
    entry, runs = pool_point(FOUR, gains, {"train.lr": 2}, runs=30)
    for name, kept in {"all": runs, "some": runs[3:]}.items():
        (found,) = analyze(write(tmp_path / name, old, (entry, kept))).comparisons
        assert found.runs == len(kept)
        assert found.gap["participation"].value == pytest.approx(0.5 * 1000 / sum(FOUR))
        assert found.gap["out_of_sample"].value == pytest.approx(0)


def test_without_a_pool_percentiles_are_of_all_the_runs_clients(tmp_path):
    planted = pool_point([10] * 4, lambda rng, client, role: rng.random(4)[client], runs=200)
    result = only(tmp_path, with_facts(planted, pool=None, sampling="independent"))
    assert len(result.percentiles["unseen"]) == 5
    for rank, found in result.percentiles["unseen"].items():
        assert found.value == pytest.approx(int(rank) / 100, abs=0.08)
    assert result.gap["participation"].low < 0 < result.gap["participation"].high


def test_a_percentiles_interval_covers():
    samples = np.random.default_rng(0).exponential(size=(400, 16, 8))
    found = [percentile(sample, 75) for sample in samples]
    assert 0.92 < np.mean([each.low < np.log(4) < each.high for each in found]) < 0.98


def test_a_very_large_pool_is_analysed(tmp_path):
    assert only(tmp_path, pool_point([2] * 30_000, noisy, runs=4)).gap["total"].value > 0.2
