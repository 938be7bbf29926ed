"""Blocks, metrics, what lies beyond a pool, and its sites, on planted ledgers."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from ledgers import (
    informed,
    only,
    point,
    pool_point,
    scored_point,
    with_facts,
    with_twins,
    write,
)
from scipy import stats
from sklearn.metrics import roc_auc_score

from fedcmi_flwr import InputError
from fedcmi_flwr.results import analyze, export, site_table

SIZES = [120, 2, 7, 60, 200]
ENDLESS = {"error": [0.0, None]}
GOOD = informed(2, 1, 0.3)
DESIGNS = [{"kind": "crossval", "blocks": 2}, {"kind": "split", "runs": 8}, {"kind": "mirror"}]
METRICS = ["auc", "brier", "balanced_error", "observed_less_predicted"]


def rows_of(runs):
    tables = (
        {
            **vars(r.table),
            "run": r.index,
            "y": r.labels,
            "p": r.scores[0, :, 1] - r.scores[0, :, 0],
            "loss": r.losses["error"][0],
        }
        for r in runs
    )
    rows = pd.concat(map(pd.DataFrame, tables))
    return rows.assign(role=rows.role.clip(upper=2))


@pytest.mark.parametrize("loss", [None, "brier", "balanced_error"])
@pytest.mark.parametrize("sizes", [SIZES, [2, 2], [2, 3, 50] * 4])
def test_a_model_that_never_changes_has_gaps_of_exactly_zero(tmp_path, sizes, loss):
    planted = scored_point(
        sizes, lambda rng, client, role, label: 0.9 / (1 + client), design=DESIGNS[0]
    )
    result = only(tmp_path, planted, loss=loss)
    gaps = [
        *result.gap.values(),
        *result.unweighted["gap"].values(),
        *result.beyond_pool.gap.values(),
        *result.these_sites["gap"].values(),
    ]
    assert {(gap.value, gap.excludes_zero) for gap in gaps} == {(0, False)}


def test_a_clients_mean_is_its_sum_over_its_count_and_the_rest_follows(tmp_path):
    planted = scored_point(SIZES, GOOD)
    analysis = analyze(write(tmp_path, planted))
    (result,), means = analysis.points, rows_of(planted[1]).pivot_table("loss", "client", "role")
    assert [own.value for own in result.risk.values()] == pytest.approx(np.average(means, 0, SIZES))
    assert analysis.clients().mean_loss.tolist() == pytest.approx(means.to_numpy().ravel())
    assert result.gap["total"].se is None
    wider = json.loads(json.dumps(result.to_dict(), allow_nan=False))["beyond_pool"]
    assert [*wider] == ["clients", "risk", "gap", "gap_difference", "new_client", "observed"]
    assert wider["clients"] == 5
    for found, z in (
        (wider["risk"]["unseen"], means[2]),
        (wider["gap"]["participation"], means[2] - means[1]),
        (wider["gap"]["out_of_sample"], means[1] - means[0]),
    ):
        assert (found["value"], found["se"]) == pytest.approx((z.mean(), stats.sem(z)))
    assert "beyond-pool" in result.codes
    assert only(tmp_path / "no pool", point()).beyond_pool is None


def test_only_whole_blocks_count(tmp_path):
    entry, runs = scored_point(SIZES, GOOD, design={"kind": "crossval", "blocks": 4})
    result = only(tmp_path, (entry, runs[1:-1]))
    assert (result.runs, result.draws) == (50, 2)
    assert "blocks" in result.codes


def test_auc_sums_wins_and_pairs_over_runs_and_a_positive_gap_is_worse(tmp_path):
    planted = scored_point(SIZES, GOOD)
    analysis, rows = analyze(write(tmp_path, planted), loss="auc"), rows_of(planted[1])

    def wins(own):
        pairs = own.y.sum() * (1 - own.y).sum()
        return pd.Series({"wins": pairs and pairs * roc_auc_score(own.y, own.p), "pairs": pairs})

    sums = (
        rows.groupby(["client", "role", "run"])[["y", "p"]].apply(wins).groupby(level=[0, 1]).sum()
    )
    expected = sums.wins / sums.pairs
    assert analysis.clients().mean_loss.tolist() == pytest.approx(expected.tolist(), nan_ok=True)
    (result,) = analysis.points
    assert result.risk["train"].value > result.risk["val"].value > result.risk["unseen"].value
    assert min(gap.value for gap in (*result.gap.values(), *result.beyond_pool.gap.values())) > 0
    assert result.trivial == 0.5
    assert "metric-undefined" in result.codes


@pytest.mark.parametrize("loss", METRICS)
@pytest.mark.parametrize("design", DESIGNS, ids=lambda design: design["kind"])
def test_every_metric_works_in_every_design_and_alone(tmp_path, design, loss):
    ledger = write(tmp_path, *with_twins([40, 30, 50], GOOD, informed(2, 0.5, 0), design=design))
    analysis = analyze(ledger, loss=loss)
    federated, alone = json.loads(json.dumps(analysis.to_dict(), allow_nan=False))["points"]
    assert None not in (federated["risk"]["unseen"]["value"], federated["trivial"])
    has_bounds = design["kind"] == "mirror" and loss in ("brier", "observed_less_predicted")
    assert (federated["gap_bound"]["sqrt"]["value"] is not None) == has_bounds
    assert alone["gap"]["out_of_sample"]["se"] > 0
    nothing = [alone["risk"]["unseen"], alone["gap"]["participation"], *alone["gap_bound"].values()]
    assert {value for estimate in nothing for value in estimate.values()} == {None}
    assert alone["certificate"] is None
    table = site_table(analysis).dropna(subset="alone")
    assert len(table) >= 2
    assert table.federated_less_alone.tolist() == pytest.approx(table.federated - table.alone)
    change = analysis.comparisons[0].beyond_pool["risk"]["val"]
    assert change.value == pytest.approx(-table.federated_less_alone.mean())


def test_a_regression_has_its_absolute_error_beside_the_medians(tmp_path):
    entry, runs = with_facts(scored_point([20, 30], GOOD), classes=None)
    values = [(run.table.record**2.0)[:, None] for run in runs]
    runs = [
        replace(run, labels=y, scores=(y - 3)[None]) for run, y in zip(runs, values, strict=True)
    ]
    result = only(tmp_path, (entry, runs), loss="absolute")
    assert result.risk["unseen"].value == pytest.approx(3)
    assert result.trivial == pytest.approx(np.abs(values[0] - np.median(values[0])).mean())
    with pytest.raises(InputError, match=r"no loss 'auc'.* scores give absolute"):
        analyze(tmp_path, loss="auc")


def test_what_cannot_be_given_is_refused_with_the_reason(tmp_path):
    with pytest.raises(InputError, match=r"evaluate\.scores = true"):
        only(tmp_path / "plain", point(), loss="auc")
    ledger = write(tmp_path / "l", *with_twins([20, 20], GOOD, GOOD, design={"kind": "mirror"}))
    with pytest.raises(InputError, match="auc has none"):
        export(ledger, tmp_path / "out.npz", point=0, loss="auc")
    with pytest.raises(InputError, match=r"train\.alone"):
        export(ledger, tmp_path / "out.npz", point=1)


def test_sites_are_ranked_only_if_large_enough_and_paired_by_record(tmp_path):
    federated, alone = with_twins(SIZES, GOOD, informed(2, 3, 0))
    table = site_table(analyze(write(tmp_path, federated, alone))).set_index("site")
    assert table.records[[f"site {at}" for at in range(5)]].tolist() == SIZES
    assert table["rank"].tolist() == [1, 2, 3, pd.NA, pd.NA]
    assert table.too_small.tolist() == [False] * 3 + [True] * 2
    assert table.left_out[:3].is_monotonic_decreasing
    ours, theirs = (
        rows_of(runs).query("client == 4 and role == 1").groupby("record").loss.mean()
        for _, runs in (federated, alone)
    )
    found = table.loc["site 4", ["federated_less_alone_low", "federated_less_alone_high"]]
    assert found.tolist() == pytest.approx(stats.ttest_rel(ours, theirs).confidence_interval())
    labels = federated[1][0].labels
    assert table.trivial["site 0"] == pytest.approx(1 - labels[:120].mean())

    by_auc = site_table(analyze(tmp_path, loss="auc")).set_index("site")
    assert by_auc.too_small["site 0"]  # few of its 120 records are of the first class
    assert by_auc.left_out[by_auc["rank"].notna()].is_monotonic_increasing


def test_twins_are_paired_on_the_blocks_that_both_have(tmp_path):
    federated, (entry, runs) = with_twins([30, 40], GOOD, GOOD, design=DESIGNS[0])
    runs = [
        replace(own, losses={"error": run.losses["error"][:, run.table.role < 2]})
        for own, run in zip(runs[:10], federated[1], strict=False)
    ]
    table = site_table(analyze(write(tmp_path, federated, (entry, runs))))
    assert (table.federated != table.alone).any()
    assert table.federated_less_alone.tolist() == [0, 0]


def test_centring_takes_out_the_luck_of_the_held_out_records_and_keeps_the_gap(tmp_path):
    hardness = np.random.default_rng(0).random(300) / 2
    planted = pool_point(
        [50, 100, 150], lambda rng, client, role: hardness + 0.1 * np.minimum(role, 2)
    )
    result = only(tmp_path, planted)
    raw = result.risk["val"].value - result.risk["train"].value
    assert abs(result.gap["out_of_sample"].value - 0.1) < min(abs(raw - 0.1), 0.002)
    assert result.gap["out_of_sample"].se < result.risk["val"].se / 4
    assert "centred" in result.codes


def test_few_sites_get_their_range_and_an_interval_for_themselves_only(tmp_path):
    planted = scored_point(SIZES, GOOD)
    result = only(tmp_path, planted)
    left_out = rows_of(planted[1]).query("role == 2").groupby("client").loss.mean()
    wider = result.beyond_pool
    assert {each.low for each in (*wider.risk.values(), *wider.gap.values())} == {None}
    assert wider.new_client.low is None
    assert [*vars(wider.observed).values()] == pytest.approx(
        [left_out.min(), left_out.max(), 4 / 6]
    )
    here = result.these_sites["risk"]["unseen"]
    assert here.low < here.value == pytest.approx(np.average(left_out, weights=SIZES))
    assert "few-sites" in result.codes
    ten = only(tmp_path / "ten", scored_point([20] * 10, GOOD))
    assert ten.beyond_pool.risk["unseen"].low > 0
    assert "few-sites" not in ten.codes


def test_a_large_sites_interval_allows_for_the_models_that_left_it_out(tmp_path):
    def varying(rng, client, role, label):  # each model errs at a rate of its own
        return np.abs(label - (rng.random(len(label)) < rng.uniform(0.28, 0.32)))

    planted = scored_point([20, 20, 5000], varying)
    site = site_table(analyze(write(tmp_path, planted))).set_index("site").loc["site 2"]
    rows = rows_of(planted[1]).query("client == 2 and role == 2")
    records, models = (rows.groupby(key).loss.mean() for key in ("record", "run"))
    variance = 4 / 5 * ((models - models.mean()) ** 2).sum()
    side = np.hypot(stats.t.ppf(0.975, 4999) * records.sem(), stats.t.ppf(0.975, 4) * variance**0.5)
    assert [site.left_out_low, site.left_out_high] == pytest.approx(
        [records.mean() - side, records.mean() + side]
    )


@pytest.mark.parametrize("pool", [True, False])
@pytest.mark.parametrize("kind", ["split", "mirror"])
def test_balanced_error_has_no_gap_where_few_held_out_records_lack_a_class(tmp_path, kind, pool):
    def always_no(rng, client, role, label):
        return np.full(len(label), 0.1)

    entry, runs = scored_point([20] * 6, always_no, design={"kind": kind})
    runs = [replace(run, labels=(run.table.record % 10 == 0) * 1) for run in runs]
    planted = (entry, runs) if pool else with_facts((entry, runs), pool=None)
    result = only(tmp_path, planted, loss="balanced_error")
    assert [risk.value for risk in result.risk.values()] == pytest.approx([0.5] * 3)
    assert [gap.value for gap in result.gap.values()] == [0] * 3
    assert result.trivial == 0.5


def test_two_similar_models_get_an_interval_as_narrow_as_their_differences(tmp_path):
    losses = np.random.default_rng(0).pareto(1, 400)
    points = [
        pool_point([100] * 4, lambda *_, lr=lr: losses + lr, {"train.lr": lr}, losses=ENDLESS)
        for lr in (0.001, 0.002)
    ]
    change = analyze(write(tmp_path, *points)).comparisons[0].risk["val"]
    assert 0.00099 < change.low < 0.001 < change.high < 0.00101
