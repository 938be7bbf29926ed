"""`[tune]`: what it reads, whom it trains on, what it chooses, and that it does not flatter."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from studies import job, losses, train, write_clients

import fedcmi_flwr
from fedcmi_flwr import InputError
from fedcmi_flwr.api import dry_run, launch
from fedcmi_flwr.engines.deployment import check_job
from fedcmi_flwr.errors import RunError
from fedcmi_flwr.ledger import Facts, Ledger
from fedcmi_flwr.ledger.runs import Clients, Run, Scores
from fedcmi_flwr.results.risks import risks_of
from fedcmi_flwr.results.selection import select
from fedcmi_flwr.running import runner
from fedcmi_flwr.running.recipe import Plan, make_entry, make_manifest
from fedcmi_flwr.sampling.pilot import in_part
from fedcmi_flwr.study.file import read_study
from fedcmi_flwr.study.identity import identity_of
from fedcmi_flwr.study.job import make_job, make_options

RATES = {"tune": {"train.lr": [0.0, 0.3]}, "design.pilot_runs": 2, "train.epochs": 10}
IID = {"population.partition": "iid"}


def records_of(ledger):
    points = range(len(ledger.manifest.points))
    return {row for point in points for run in ledger.runs(point) for row in run.table.record}


def test_a_sweep_adds_to_the_grid_or_fixes_a_key():
    sweeps = [{}, {"tune": {"train.epochs": [1, 2, 3]}}, {"train.lr": 0.5}]
    points = read_study({"tune": {"train": {"lr": [0.1, 1]}}, "sweep": sweeps}, {}).points
    assert [len(point.candidates) for point in points] == [2, 6, 0]
    assert [point.settings["train.lr"] for point in points] == ["tuned", "tuned", 0.5]
    assert {point.study.population.part for point in points} == {"measured"}
    assert not any(study.finds_rate for point in points for study in point.studies)


def test_set_fixes_a_tuned_key():
    (point,) = read_study({"tune": {"train.lr": [0.1, 1]}}, {"train.lr": 0.2}).points
    assert (point.grid, point.study.train.lr, point.study.population.part) == ({}, 0.2, "all")


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"tune": {"train.lr": [0.1]}}, "train.lr"),
        ({"tune": {"train.lr": [0.1, 0.1]}}, "train.lr"),
        ({"tune": {"train.lr": [0.1, -1]}}, "train.lr"),
        ({"tune": {"train.rate": [1, 2]}}, "train.rate"),
        ({"tune": {"seed": [1, 2]}}, "seed"),
        ({"tune": {"train.lr": [1, 2]}, "train": {"lr": 3}}, "train.lr"),
        ({"tune": {"train.lr": [1, 2]}, "sweep": [{"train.lr": [3, 4]}]}, "train.lr"),
        ({"sweep": [{"train.lr": 3, "tune": {"train.lr": [1, 2]}}]}, "train.lr"),
        ({"sweep": [{"tune": {"train.lr": [1, n]}} for n in (2, 3)]}, "tune"),
        ({"tune": {"train.lr_decay_every": [1, 2]}}, "lr_decay_every"),
        ({"population": {"pilot": 0.5}}, "population.pilot"),
        ({"population": {"part": "pilot"}}, "population.part"),
    ],
)
def test_what_cannot_be_meant_is_refused(keys, named):
    with pytest.raises(InputError, match=named):
        make_job(read_study(keys, {}), None, make_options(), {})


@pytest.mark.parametrize("kind", ["records", "mirror", "crossval"])
def test_pilot_runs_share_no_record_with_the_results(kind):
    keys = IID if kind == "records" else write_clients("clients.npz", [14] * 32)
    if kind == "crossval":
        keys |= {"design": {"kind": kind}, "population": {"partition": "natural"}}
    ledger = train(keys | RATES)
    assert records_of(Ledger("ledger/pilot")).isdisjoint(records_of(ledger))
    (point,) = fedcmi_flwr.analyze("ledger").to_dict()["points"]
    assert point["tuned"] == {"train.lr": 0.3}
    assert ledger.manifest.points[0].study["train"]["lr"] == 0.3
    assert point["pilot_clients"] == (0 if kind == "records" else 8)
    assert {"tuned", "tuned-at-edge"} <= {note["code"] for note in point["notes"]}


def test_data_that_cannot_spare_a_pilot_is_refused_before_training():
    with pytest.raises(InputError, match=r"population\.pilot"):
        train(write_clients("clients.npz", [14] * 12) | RATES)
    assert not Path("ledger").exists()


def test_a_diverged_candidate_loses_and_all_of_them_is_an_error():
    train(RATES | IID | {"tune": {"train.lr": [1e30, 0.3, 0.0]}})
    (point,) = fedcmi_flwr.analyze("ledger").points
    assert (point.tuned, point.at_edge) == ({"train.lr": 0.3}, [])
    with pytest.raises(RunError, match="tune"):
        train(RATES | {"tune": {"train.lr": [1e30, 1e31]}}, "other")


def test_it_resumes_and_another_study_gets_another_folder():
    def stop(event):
        if event.kind == "progress":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        launch(job(RATES), stop)
    assert "pilot" in dry_run(job(RATES), lambda event: None)
    assert train({}, None).path.name == "study-2"
    resumed = train(RATES, None)
    assert resumed.path.name == "study"
    assert np.array_equal(losses(resumed), losses(train(RATES, "unbroken")))
    written = {file: file.stat().st_mtime_ns for file in resumed.path.rglob("run-*.npz")}
    assert train(RATES | {"design.runs": 3}, None).finished(0) == [0, 1, 2]
    assert written == {file: file.stat().st_mtime_ns for file in written}
    assert train(RATES | {"tune": {"train.lr": [0.1, 0.3]}}, None).path.name == "study-3"
    for keys, out in ({}, "ledgers/study"), (RATES, "ledgers/study-2"):
        with pytest.raises(InputError, match="different study"):
            train(keys, out)


def test_real_nodes_and_fit_refuse_it():
    with pytest.raises(InputError, match="tune"):
        check_job(job(RATES, "ledger"))
    with pytest.raises(InputError, match="tune"):
        fedcmi_flwr.fit({"tune": RATES["tune"]}, "model.npz", quiet=True)


@dataclass
class EqualMethods:
    """A recipe whose every setting has a true risk of 0, and suits each client by chance."""

    CLIENTS = 64

    def plan(self, job, listener):
        entries = []
        for point, study in enumerate(job.studies):
            pool = np.flatnonzero(in_part(study, self.CLIENTS)).astype(str).tolist()
            facts = Facts("", {"loss": [None, None]}, "loss", "pool", pool=pool)
            identity = identity_of(study, {}, "")
            entries.append(make_entry(job, point, facts, identity, study.design.runs))
        runs = [entry.runs for entry in entries]
        return Plan(job, make_manifest(job, entries, ()), runs, [1] * len(runs))

    def train(self, plan, listener):
        def save(runs, ledger, progress):
            for point, run in runs:
                ledger.save_run(point, self._run(plan.job.studies[point], run))

        runner.complete(plan, save, listener)

    def _run(self, study, run):
        luck = np.random.default_rng([study.seed, study.train.epochs]).normal(size=self.CLIENTS)
        luck = luck[in_part(study, self.CLIENTS)]
        records = np.tile([1, 1, 0], (len(luck), 1))
        records[run % 2 :: 2] = 0, 0, 1
        means = np.where(records, luck[:, None], np.nan)[None]
        clients = Clients(np.arange(len(luck)), np.ones(len(luck)), records)
        return Run.of_sums(run, run, [1], clients, {"loss": Scores.of_means(means, records)})


def test_among_equal_methods_the_tuned_results_cover_the_truth():
    keys = {"design": {"runs": 2, "pilot_runs": 2}, "tune": {"train.epochs": list(range(1, 9))}}
    covered, reported, picked = [], [], []
    for seed in range(20):
        study = make_job(read_study(keys, {"seed": seed}), str(seed), make_options(), {})
        path = runner.run_job(EqualMethods(), study, lambda event: None)
        (point,) = fedcmi_flwr.analyze(path).points
        risk, best = point.beyond_pool.risk["unseen"], point.tuned["train.epochs"] - 1
        covered.append(risk.low <= 0 <= risk.high)
        reported.append(risk.value)
        picked.append(
            risks_of(select(Ledger(path / "pilot"), best, None, None)).risk["unseen"].value
        )
    assert np.mean(covered) >= 0.85
    assert abs(np.mean(reported)) < 0.1  # three standard errors
    assert np.mean(picked) < -0.25  # what reporting the pilot's own winner would claim
