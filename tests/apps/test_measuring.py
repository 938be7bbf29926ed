"""An app's numbers are right, in each framework and at each level."""

import json
import re
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from flower_apps import EXAMPLES, measure, runs, variant
from processes import OFFLINE

import fedcmi_flwr
from fedcmi_flwr.apps.host import Host, Task
from fedcmi_flwr.apps.project import read_app
from fedcmi_flwr.apps.scoring import Method, RunSpec, Seat, measure_run
from fedcmi_flwr.ledger import Role

TABLE = np.loadtxt(EXAMPLES / "clinics/clinics/patients.csv", delimiter=",", skiprows=1)
CLINICS = [np.random.default_rng(0).permutation(TABLE[TABLE[:, 0] == c, 1:]) for c in range(6)]
THREE = {"app.partitions": 3}


def descend(rows, rounds=4):
    """The clinics' FedAvg takes one step a round, so it is gradient descent on the pooled rows."""
    weights = np.zeros(3)
    for _ in range(rounds):
        weights -= 0.2 * (rows[:, :3] @ weights - rows[:, 3]) @ rows[:, :3] / len(rows)
    return weights


def squared(weights, rows):
    return (rows[:, :3] @ weights - rows[:, 3]) ** 2


def test_the_command_measures_an_app_without_torch_and_leaves_its_folder_alone():
    app = variant("clinics")
    before = sorted(app.rglob("*"))
    code = (
        "import sys; from fedcmi_flwr.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, "run", "clinics"], check=True)
    assert sorted(app.rglob("*")) == before
    assert Path("ledgers/clinics/report.html").is_file()

    left_out = []
    for run in runs("ledgers/clinics"):
        (unseen,) = np.flatnonzero(run.clients.records[:, Role.UNSEEN])
        left_out.append(unseen)
        training = np.concatenate([rows[8:] for c, rows in enumerate(CLINICS) if c != unseen])
        for place, round_ in enumerate(run.rounds):
            weights, expected = descend(training, round_), np.zeros((6, 3))
            for client, rows in enumerate(CLINICS):
                train, test = squared(weights, rows[8:]).sum(), squared(weights, rows[:8]).sum()
                expected[client] = (0, 0, test) if client == unseen else (train, test, 0)
            np.testing.assert_allclose(run.sums["loss"].total[place], expected)
    assert sorted(left_out) == list(range(6))
    (accuracy,) = fedcmi_flwr.analyze("ledgers/clinics", loss="acc").points
    assert accuracy.best == "highest"
    assert "few-clients" in accuracy.codes


def test_records_are_trained_on_and_scored_as_v_and_u_say():
    point = measure("clinics", {"population.samples": 5, "design.runs": 4, "evaluate.count": 1})
    for run in runs():
        table = run.table
        rows = np.array(
            [CLINICS[c][8 + r] for c, r in zip(table.client, table.record, strict=True)]
        )
        weights = descend(rows[table.role == Role.TRAIN])
        assert list(run.losses) == ["loss", "acc"]  # a maximum is no mean over records
        np.testing.assert_allclose(run.at("loss", 4), squared(weights, rows))
    assert "not-a-mean" in point.codes
    assert point.gap_bound["chi2"].value > 0


def test_drawing_clients_alone_gives_the_information_in_v():
    point = measure("clinics", {"design.kind": "mirror", "population.clients": 2})
    assert {"client-means", "needs-tables", "fixed-split"} <= point.codes
    assert point.information["participation"].value is not None
    assert point.information["out_of_sample"].value is None
    assert point.gap["participation"].low is not None


@pytest.mark.slow
def test_an_audit_names_clients_and_records():
    keys = {"design.kind": "audit", "design.runs": 16, "population.samples": 4, "evaluate.count": 1}
    audit = measure("clinics", keys).audit
    assert len(audit.clients) == 6
    assert len(audit.records) == 6 * 8


@pytest.mark.parametrize(
    ("app", "metrics"),
    [
        ("convnet", ["eval_loss", "eval_acc", "eval_error"]),
        pytest.param("logistic", ["test_logloss", "auc"], marks=pytest.mark.slow),
        pytest.param("boosted", ["logloss"], marks=pytest.mark.slow),
        ("legacy", ["loss", "mae"]),
    ],
)
def test_each_framework_gives_both_gaps_of_its_own_metrics(app, metrics):
    if app == "boosted":
        pytest.importorskip("xgboost")
    point = measure(app, THREE)
    assert list(runs()[0].sums) == metrics
    assert list(point.risk_by_round) == list(range(1, point.round + 1))
    assert point.gap["participation"].value > 0
    assert point.risk["train"].value not in (None, point.risk["val"].value)


def test_a_client_that_took_no_part_has_no_state():
    point = measure("stateful")
    assert "client-state" in point.codes
    assert point.risk["val"].value == pytest.approx(1, abs=0.3)  # the variance of the noise
    gap = point.beyond_pool.gap["participation"]
    assert gap.low < 9 < gap.high  # the square of its intercept


def test_a_participant_that_was_never_sampled_counts_in_no_risk():
    keys = {"app.config": {"fraction-train": 0.4, "num-server-rounds": 1}}
    assert "never-sampled" in measure("clinics", keys).codes
    for run in runs():
        assert (run.clients.records > 0).sum(axis=0).tolist() == [2, 2, 1]


def test_the_final_model_is_scored_though_the_app_has_nobody_evaluate():
    app = variant("clinics", {'config["fraction-train"],': "fraction_evaluate=0.0,"})
    assert measure(app, THREE).risk == measure("clinics", THREE, out="usual").risk


def with_everyone(folder, metrics):
    """Return [round, client, metric] on the test halves, with three clients that all take part."""
    app, seats = read_app(folder, {}, 3, None, None), [Seat(c, True, 0, 1) for c in range(3)]
    spec = RunSpec(app, app.source_digest(), 0, seats, [1, 2, 3], Method(metrics))
    with closing(Host(threads=1)) as host:
        return host.call(Task(partial(measure_run, spec))).value.values[:, :, 1]


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.skipif(not OFFLINE, reason="Ray starts only where there is no network")
def test_with_every_client_the_metrics_are_those_of_flwr_run():
    from benchmarks.apps import stock_flower

    start = 'strategy.start(grid, initial, context.run_config["num-server-rounds"])'
    shown = f"print('>>>', [list(m.values()) for m in {start}.evaluate_metrics_clientapp.values()])"
    logistic = variant("logistic", {start: shown})
    with stock_flower() as flower:
        logs = [flower.run(app, 3, {}) for app in (logistic, EXAMPLES / "legacy")]

    ours = np.average(with_everyone(logistic, ["auc", "test_logloss"]), 1, [20, 23, 25])
    np.testing.assert_allclose(ours, json.loads(re.search(">>> (.*)", logs[0])[1]), rtol=1e-9)
    ours = with_everyone(EXAMPLES / "legacy", ["loss"]).mean(axis=(1, 2))
    theirs = re.findall(r"round \d: (\S+)", logs[1])
    np.testing.assert_allclose(ours, np.array(theirs, float), rtol=1e-9)
