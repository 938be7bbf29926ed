"""A table with three names: its defaults, and its measures against scikit-learn and metafor.

`golden/ist_sites.csv` has countries' measures in the International Stroke Trial database
(Sandercock, Niewada and Członkowska 2011, ODC-By), and `ist_pooled.csv` metafor's pooling of them.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, r2_score, roc_auc_score

import fedcmi_flwr
from fedcmi_flwr import InputError
from fedcmi_flwr.analysis.random_effects import pool
from fedcmi_flwr.cli import main
from fedcmi_flwr.ledger import Ledger

GOLDEN = Path(__file__).parents[1] / "golden"
SIZES = {"north": 400, "south": 300, "high": 500, "tiny": 8}


def patients():
    """A rare outcome, three times as likely at one site, and a measurement with gaps."""
    rng = np.random.default_rng(0)
    site = np.repeat([*SIZES], [*SIZES.values()])
    age, sex = rng.integers(40, 80, len(site)), rng.choice(["f", "m"], len(site))
    pressure = np.where(rng.random(len(site)) < 0.1, np.nan, rng.normal(130, 15, len(site)))
    odds = (age - 60) / 9 + 0.5 * (sex == "m") - 3 + 1.3 * (site == "high")
    frame = pd.DataFrame({"site": site, "age": age, "sex": sex, "pressure": pressure.round(1)})
    return frame.assign(died=(rng.random(len(site)) < expit(odds)) * 1)


def run(frame, label="died", out="ledger", **keys):
    keys = {"data.label": label, "data.client": "site"} | keys
    return fedcmi_flwr.run(
        {}, set=keys, data=frame, out=out, engine="local", report=False, quiet=True
    )


@pytest.fixture(scope="module")
def ledger(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    patients().to_csv(folder / "patients.csv", index=False)
    flags = ["--label", "died", "--client", "site", "--set", 'data.groups=["sex", "age"]']
    out = ["--engine", "local", "--out", str(folder / "ledger")]
    assert main(["run", str(folder / "patients.csv"), *flags, *out]) == 0
    return folder / "ledger"


def inputs(frame):
    numbers = frame[["age", "pressure"]]
    scaled = ((numbers - numbers.mean()) / numbers.std(ddof=0)).fillna(0)
    return np.column_stack([scaled, frame.pressure.isna(), pd.get_dummies(frame.sex)]).astype(float)


def test_the_default_model_is_scikit_learns(ledger):
    frame, run = patients(), Ledger(ledger).run(0, 0)
    x, y, trained = inputs(frame)[run.table.record], run.labels, run.table.role == 0
    theirs = LogisticRegression(tol=1e-9).fit(x[trained], y[trained]).decision_function(x)
    np.testing.assert_allclose(np.diff(run.scores[-1])[:, 0], theirs, atol=0.01)

    alone = Ledger(ledger).run(1, 0)
    rows = alone.table.client == np.bincount(alone.table.client).argmax()
    x, y, trained = (
        inputs(frame)[alone.table.record[rows]],
        alone.labels[rows],
        alone.table.role[rows] == 0,
    )
    theirs = LogisticRegression(tol=1e-9).fit(x[trained], y[trained]).decision_function(x)
    np.testing.assert_allclose(np.diff(alone.scores[-1][rows])[:, 0], theirs, atol=0.02)


def test_each_sites_measures_are_those_of_a_fit_that_leaves_it_out(ledger):
    frame, table = patients(), pd.read_csv(ledger / "sites.csv").set_index("site")
    x, y = inputs(frame), frame.died
    for site in ("north", "south", "high"):
        here, row = frame.site == site, table.loc[site]
        p = LogisticRegression().fit(x[~here], y[~here]).predict_proba(x[here])[:, 1]
        slope = LogisticRegression(C=1e12).fit(logit(p)[:, None], y[here]).coef_.item()
        assert (row.records, row.events) == (SIZES[site], y[here].sum())
        assert row.auc == pytest.approx(roc_auc_score(y[here], p), abs=0.01)
        assert row.observed_over_expected == pytest.approx(y[here].sum() / p.sum(), rel=0.03)
        assert row.calibration_slope == pytest.approx(slope, rel=0.06)
        assert row.calibration_slope_low < slope < row.calibration_slope_high
        left_out = fedcmi_flwr.analyze(ledger, loss="cross_entropy").leading_sites.table
        assert left_out.set_index("site").left_out[site] == pytest.approx(
            log_loss(y[here], p), 0.02
        )
    assert table.loc["tiny", ["rank", "observed_over_expected", "calibration_slope"]].isna().all()


def test_the_answer_names_the_miscalibrated_site_and_the_json_has_its_numbers(ledger):
    analysis = fedcmi_flwr.analyze(ledger)
    result = json.loads(json.dumps(analysis.to_dict(), allow_nan=False))["validation"]
    assert [result[name] for name in ("outcome", "event", "sites", "records", "events")] == [
        *("died", "1", 4, 1208, patients().died.sum())
    ]
    ((site, ratio),) = result["miscalibrated"]["observed_over_expected"]["above"].items()
    assert f"{site} ({ratio['value']:.2f})" in (ledger / "report.html").read_text()
    assert site == "high"
    assert result["measures"]["auc"]["random_effects"] is None
    assert not analysis.points[0].codes & {"not-learned", "memorized", "not-converged"}
    assert fedcmi_flwr.analyze(ledger, loss="error").validation is None


def test_a_difference_in_calibration_has_no_interval_at_these_sites(ledger):
    sites = fedcmi_flwr.analyze(ledger, loss="observed_over_expected").points[0].these_sites
    assert sites["risk"]["unseen"].low is not None
    assert all(gap.value is not None and gap.low is None for gap in sites["gap"].values())


def test_groups_have_their_own_records_results(ledger):
    (point, _), frame = fedcmi_flwr.analyze(ledger).points, patients()
    groups = {(group.column, group.value): group for group in point.groups}
    assert groups["age", "70 to under 80"].records == (frame.age >= 70).sum()
    by_sex = [groups["sex", value] for value in "fm"]
    mean = np.average([g.risk["unseen"].value for g in by_sex], weights=[g.records for g in by_sex])
    assert mean == pytest.approx(point.reported["unseen"].value)
    assert (
        groups["age", "70 to under 80"].risk["unseen"].low
        > groups["age", "40 to under 50"].risk["unseen"].high
    )


def test_a_regression_has_the_rmse_and_r2_of_a_ridge_fit():
    frame = patients().assign(
        cost=lambda f: 50 * f.age + 300 * np.random.default_rng(1).normal(size=len(f))
    )
    tables = run(frame.drop(columns="died"), "cost", **{"train.alone": False}).validation.tables
    x, predicted = inputs(frame), np.zeros(len(frame))
    for site in SIZES:
        here = frame.site == site
        predicted[here] = Ridge().fit(x[~here], frame.cost[~here]).predict(x[here])
    rmse, r2 = (tables[name].point.reported["unseen"] for name in ("rmse", "r2"))
    assert rmse.value == pytest.approx(((predicted - frame.cost) ** 2).mean() ** 0.5, rel=0.005)
    assert r2.value == pytest.approx(r2_score(frame.cost, predicted), abs=0.003)
    assert rmse.low < 300 < rmse.high < 340
    assert tables["r2"].point.risk["unseen"].value == pytest.approx(r2.value)


def test_sites_whose_rates_of_events_differ_lose_by_federating_though_auc_does_not_show_it():
    rng = np.random.default_rng(0)
    site, x = np.repeat([*"abcd"], 300), rng.normal(size=1200)
    died = rng.random(1200) < expit(x + np.repeat([-2, -1, 1, 2], 300))
    validation = run(pd.DataFrame({"site": site, "x": x, "died": died * 1})).validation
    assert validation.federating.findings.sites.verdicts == {"alone": 1}
    assert validation.measures["auc"].findings.sites.changes["alone"].value == pytest.approx(0)


def test_a_named_model_is_also_judged_by_auc_and_calibration():
    analysis = run(patients(), **{"model.name": "mlp", "train.rounds": 2})
    assert [*analysis.validation.measures] == ["auc", "observed_over_expected", "calibration_slope"]


def test_the_penalty_grows_with_many_inputs():
    rng = np.random.default_rng(0)
    x, site = rng.normal(size=(200, 90)), np.repeat(["a", "b"], 100)
    y = x[:, 0] + rng.normal(size=200)
    frame = pd.DataFrame(x).add_prefix("x").assign(site=site, y=y)
    default, named = (
        run(frame, "y", out, **keys).points[0].risk["unseen"].value
        for out, keys in {"default": {}, "named": {"strategy.options.penalty": 3}}.items()
    )
    assert default == pytest.approx(named)


def test_noisy_sites_that_happen_to_agree_leave_room_for_a_new_one():
    pooled = pool(1 + 0.01 * np.arange(10), np.full(10, 0.2**2), "plain")
    assert pooled.tau < 1e-3
    assert pooled.new_site.high - pooled.new_site.low > 0.8


@pytest.mark.parametrize(
    ("metric", "variance", "scale"),
    [
        ("auc", "logit_auc_variance", "logit"),
        ("observed_over_expected", "log_ratio_variance", "log"),
        ("calibration_slope", "slope_variance", "plain"),
    ],
)
def test_pooling_gives_metafors_values(metric, variance, scale):
    sites = pd.read_csv(GOLDEN / "ist_sites.csv")
    value = sites[metric].to_numpy()
    factor = {"logit": value * (1 - value), "log": value, "plain": 1}[scale]
    result = pool(value, sites[variance].to_numpy() * factor**2, scale)
    ours = result.mean.value, result.mean.low, result.mean.high, result.tau
    expected = pd.read_csv(GOLDEN / "ist_pooled.csv", index_col=0).loc[metric]
    assert (*ours, *vars(result.new_site).values()) == pytest.approx(tuple(expected), abs=1e-4)


@pytest.mark.parametrize(
    "keys",
    [
        {"model.name": "linear"},
        {"model.name": "linear", "train.batch_size": 4},
        {"model.name": "mlp"},
    ],
)
def test_no_default_rate_diverges(keys):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(240, 1)) * np.repeat([1, 1, 4], 80)[:, None] + 0.1 * rng.normal(
        size=(240, 40)
    )
    frame = pd.DataFrame(x).assign(site=np.repeat([*"abc"], 80), y=x[:, 0] + rng.normal(size=240))
    keys |= {"train.rounds": 5, "design.kind": "split", "design.runs": 3}
    with pytest.raises(fedcmi_flwr.RunError, match="diverged"):
        run(frame, "y", "usual", **keys, **{"train.lr": 0.1})
    (point,) = run(frame, "y", **keys).points
    assert point.risk["val"].value < frame.y.var() / 2
    assert Ledger("ledger").manifest.points[0].study["train"]["lr"] < 0.1


def test_an_optimizer_keeps_its_own_default_rate():
    keys = {"optimizer.name": "Adam", "train.rounds": 1, "design.kind": "split", "design.runs": 1}
    run(patients(), **keys)
    assert Ledger("ledger").manifest.points[0].study["train"]["lr"] == 1e-3


def test_a_model_file_fills_in_and_marks_what_is_missing():
    frame = patients()
    study = {"data": {"label": "died", "client": "site"}}
    model = fedcmi_flwr.load_model(fedcmi_flwr.fit(study, "m.npz", data=frame, quiet=True))
    theirs = (
        LogisticRegression(tol=1e-9).fit(inputs(frame), frame.died).predict_proba(inputs(frame))
    )
    np.testing.assert_allclose(model.predict(frame), theirs, atol=2e-3)


@pytest.mark.parametrize(("label", "cause"), [("time", "censoring"), ("status", "follow-up")])
def test_survival_data_is_refused_for_what_it_is(label, cause):
    frame = patients().rename(columns={"died": "status"})
    frame["time"] = np.random.default_rng(0).exponential(300, len(frame)).round()
    with pytest.raises(InputError, match=cause) as error:
        run(frame, label)
    assert "regression" not in str(error.value)
