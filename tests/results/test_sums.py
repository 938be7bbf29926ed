"""Runs that hold only each client's sums, or its sums and tables."""

import json
from dataclasses import replace

import numpy as np
import pytest
from ledgers import (
    as_sums,
    informed,
    only,
    point,
    pool_point,
    scored_point,
    with_facts,
    with_keys,
    with_losses,
    with_twins,
    write,
)

from fedcmi_flwr import InputError, analyze, export, report
from fedcmi_flwr.ledger import Clients, Ledger, Run, Scores

POOL = [f"site {number}" for number in range(14)]
BLOCKS = {"kind": "crossval", "blocks": 2}


def coins(rng, client, role):
    return (rng.random(len(role)) < np.array([0.1, 0.2, 0.5, 0.5])[role]) * 1.0


DESIGNS = {
    "fresh": lambda: point({"population.clients": 30}, sampling="independent"),
    "mirror": lambda: point(kind="mirror", runs=16, sampling="pool", pool=POOL),
    "split": lambda: pool_point([10, 40, 25] * 8, coins, runs=7),
    "crossval": lambda: scored_point([30, 60] * 6, informed(2, 1, 0.5), design=BLOCKS),
}
FROM_SUMS = "risk", "gap", "by_round", "risk_by_round", "beyond_pool", "percentiles", "unweighted"


def leaves(value, path=""):
    if not isinstance(value, dict):
        return {path: value}
    return {k: v for key in value for k, v in leaves(value[key], f"{path}.{key}").items()}


def fields(result, *names):
    return leaves({name: result.to_dict()[name] for name in names})


@pytest.mark.parametrize("design", DESIGNS)
def test_sums_give_what_records_give_with_the_same_intervals(tmp_path, design):
    planted = DESIGNS[design]()
    records, sums = only(tmp_path / "records", planted), only(tmp_path / "sums", as_sums(planted))
    names = *FROM_SUMS, "certificate", "tail_certificate", "clients"
    assert fields(sums, *names) == pytest.approx(fields(records, *names), abs=1e-6)
    assert sums.beyond_pool is None or sums.beyond_pool.gap["participation"].low is not None
    assert sums.reported["participation"].value > 0
    assert vars(sums.worst_tenth.loss) == pytest.approx(vars(records.worst_tenth.loss))
    assert sums.worst_tenth.by_chance is None
    assert "needs-records" in sums.codes - records.codes


def test_a_continuous_loss_has_the_same_values_and_no_narrower_intervals(tmp_path):
    planted, options = DESIGNS["mirror"](), {"loss": "cross_entropy"}
    records = fields(only(tmp_path / "records", planted, **options), *FROM_SUMS)
    sums = fields(only(tmp_path / "sums", as_sums(planted), **options), *FROM_SUMS)
    for path, value in records.items():
        if path.endswith((".value", ".se")):
            assert sums[path] == pytest.approx(value, abs=1e-6)
    assert sums[".risk.unseen.high"] > records[".risk.unseen.high"] - 0.01


def test_tables_give_the_information_and_the_bounds(tmp_path):
    planted = point({"population.samples": 200}, runs=16)
    records = only(tmp_path / "records", planted)
    tables = only(tmp_path / "tables", as_sums(planted, grid=[0, 1]))
    ours, theirs = (fields(each, "information", "terms", "gap_bound") for each in (tables, records))
    for path, value in theirs.items():
        if any(part in path for part in ("information", "out_of_sample", "fast", "js")):
            assert ours[path] == pytest.approx(value, abs=1e-6), path
        elif path.endswith(".value"):  # tables average over the pairings of two sites' records
            assert ours[path] == pytest.approx(value, rel=0.02), path
    assert not tables.codes & {"needs-tables", "client-means"}


def continuous(most):
    def make(run):
        noise = np.random.default_rng(run.index).random(run.losses["error"].shape)
        return {"error": most * (run.losses["error"] + noise) / 2}

    return with_losses(point(), {"error": [0, most]}, make)


def test_a_grid_gives_bounds_only_if_it_covers_the_losses_and_nothing_is_withheld(tmp_path):
    grid = np.linspace(0, 1, 9)
    entry, runs = as_sums(continuous(1), grid)
    covered = only(tmp_path / "covered", (entry, runs))
    assert all(bound.value >= covered.gap["total"].value for bound in covered.gap_bound.values())
    runs[3].sums["error"].extra["table"][-1, 0, 0, 0] = np.nan
    for name, planted in {
        "withheld": (entry, runs),
        "beyond": as_sums(continuous(2), grid),
    }.items():
        result = only(tmp_path / name, planted)
        assert {bound.value for bound in result.gap_bound.values()} == {None}
        assert "needs-tables" in result.codes


def test_means_alone_give_their_information_in_v_and_no_audit_or_export(tmp_path):
    result = only(tmp_path, as_sums(point(kind="audit", rates=(0, 0, 1))))
    assert result.information["participation"].value == pytest.approx(np.log(2))
    assert result.information["out_of_sample"].value is result.gap_bound["fast"].value is None
    assert result.audit is None
    assert {"client-means", "needs-tables", "needs-records"} <= result.codes
    with pytest.raises(InputError):
        export(tmp_path, "losses.npz")


def app_point(sites):
    """Each site is left out once. It has no train role, and site 1 is never sampled in run 0."""
    entry, _ = scored_point([10] * sites, informed(1, 1, 1))
    design, sizes, runs = replace(entry.facts.design, block=sites), np.arange(sites) + 30, []
    for index in range(sites):
        auc = np.full((2, sites, 3), np.nan)
        auc[:, :, 1] = [[0.6], [0.9]]
        auc[:, index] = np.nan
        auc[-1, index, 2] = 0.8 - index / 100
        if index == 0:
            auc[:, 1] = np.nan
        scores = Scores.of_means(auc, sizes[:, None])
        clients = Clients(np.arange(sites), sizes, scores.weight[-1].astype(int))
        runs.append(Run.of_sums(index, 0, [1, 3], clients, {"my.auc/1": scores}))
    names = {"training_loss": "my.auc/1", "losses": {"my.auc/1": [None, None]}}
    names |= {"not_means": ["my.auc/1"], "higher_is_better": ["my.auc/1"]}
    study = {name: entry.study[name] for name in ("seed", "population", "design")}
    planted = replace(entry, runs=sites, study=study), runs
    return with_keys(with_facts(planted, design=design, scores=False, **names), {"app.path": "."})


@pytest.mark.parametrize(("sites", "scope"), [(4, "these_sites"), (12, "beyond_pool")])
def test_an_apps_means_need_no_train_role_and_may_be_missing(tmp_path, sites, scope):
    result, falls = only(tmp_path, app_point(sites)), 0.1 + np.arange(sites) / 100
    assert (result.round, result.best, result.reported.scope) == (3, "highest", scope)
    expected = np.average(falls, weights=np.arange(sites) + 30)
    assert result.gap["participation"].value == pytest.approx(expected)
    assert result.beyond_pool.gap["participation"].value == pytest.approx(falls.mean())
    assert (result.reported["participation"].low is None) == (sites < 10)
    assert result.risk["train"].value is result.gap["out_of_sample"].value is None
    assert [risk.value for risk in result.risk_by_round[1].values()] == [
        None,
        pytest.approx(0.6),
        None,
    ]
    assert {"role-not-scored", "not-a-mean"} <= result.codes


@pytest.mark.parametrize(
    "points",
    [
        lambda: [app_point(4)],
        lambda: [as_sums(point(), roles=(1, 2))],
        lambda: map(as_sums, with_twins([40] * 4, informed(2, 2, 1), informed(2, 0, 0))),
    ],
    ids=["app", "fresh", "sites"],
)
def test_sums_give_a_whole_report(tmp_path, points):
    page = report.write(write(tmp_path, *points())).read_text()
    analysis = analyze(tmp_path)
    json.dumps(analysis.to_dict(), allow_nan=False)
    assert f"{analysis.findings.headline.reported['unseen'].value:.3f}" in page
    assert 'data-code="needs-records"' in page


def test_named_arrays_are_kept_as_they_are(tmp_path):
    entry, runs = as_sums(point(runs=1))
    runs[0].sums["error"].extra["bins"] = bins = np.array([[1.0, np.nan]])
    stored = Ledger(write(tmp_path, (entry, runs))).run(0, 0)
    np.testing.assert_array_equal(stored.sums["error"].extra["bins"], bins)


def test_blocks_give_no_interval_over_the_deal_of_the_folds(tmp_path):
    result = only(tmp_path, DESIGNS["crossval"]())
    ends = fields(result, "risk", "gap", "by_round", "risk_by_round", "unweighted")
    assert {end for path, end in ends.items() if path.endswith((".low", ".high"))} == {None}
    assert result.draws == 2
