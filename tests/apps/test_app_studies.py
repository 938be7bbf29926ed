"""A study of an app is like any other: it resumes, sweeps, stops at a margin and spreads out."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from flower_apps import EXAMPLES, measure, runs, variant
from processes import OFFLINE, Cluster

import fedcmi_flwr
from fedcmi_flwr import InputError, RunError
from fedcmi_flwr.cli import main
from fedcmi_flwr.ledger import Ledger

THREE = {"app.partitions": 3}
SAMPLED = {"app.config.fraction-train": 0.5, "evaluate.count": 1}


def test_a_study_resumes_to_the_same_numbers_and_leaves_no_process():
    before, app = set(psutil.Process().children()), variant("clinics")
    first = measure(app, SAMPLED)
    kept, lost, *_ = sorted(Path("out/runs/point-0").iterdir())
    written = kept.stat().st_mtime_ns
    lost.unlink()
    assert measure(app, SAMPLED).risk == first.risk
    assert kept.stat().st_mtime_ns == written

    table = app / "clinics" / "patients.csv"
    table.write_text(table.read_text() + "0,1,1,1,1\n")
    with pytest.raises(InputError, match="different study"):
        measure(app, SAMPLED)
    assert set(psutil.Process().children()) <= before


def test_sweeps_over_the_config_and_over_folders_are_paired():
    other = variant("clinics", {'context.run_config["lr"]': "0.4"})
    sweeps = [{"app.config.lr": [0.2, 0.4]}, {"app.path": [str(EXAMPLES / "clinics"), str(other)]}]
    study = {"app": {"path": str(EXAMPLES / "clinics"), "partitions": 3}, "sweep": sweeps}
    analysis = fedcmi_flwr.run(study, out="out", report=False, quiet=True)
    slow, fast, *_, rewritten = (point.risk["unseen"].value for point in analysis.points)
    assert fast == rewritten != slow
    assert analysis.comparisons[0].risk["unseen"].value == pytest.approx(fast - slow)


def test_apps_whose_records_are_out_of_reach_are_paired_too():
    apps = [
        str(variant("legacy", {"load_data": "records_of", "0.5 *": f"{rate} *"}, f"rate-{rate}"))
        for rate in (0.1, 0.5)
    ]
    study = {"app": {"path": apps[0], "partitions": 3}, "sweep": [{"app.path": apps}]}
    assert len(fedcmi_flwr.run(study, out="out", report=False, quiet=True).comparisons) == 1


def test_a_dry_run_writes_nothing(capsys):
    assert main(["run", str(EXAMPLES / "legacy"), "--dry-run"]) == 0
    assert "10 to train" in capsys.readouterr().out
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_a_margin_stops_it():
    point = measure("clinics", {"design.margin": 3.0, "evaluate.count": 1})
    assert point.stopping.reason == "margin"
    assert point.runs == len(runs()) < 512


@pytest.mark.slow
def test_a_loss_that_overflows_is_a_divergence():
    with pytest.raises(RunError, match="diverged"):
        measure("clinics", THREE | {"app.config.lr": 1e100})


@pytest.mark.slow
def test_with_one_node_it_stops_at_a_breakpoint():
    app = variant("clinics", {"    return train, test": "    breakpoint()\n    return train, test"})
    command = [sys.executable, "-m", "fedcmi_flwr", "run", app, "--nodes=1"]
    typed = "p len(test) * 1111\nquit\n"
    ended = subprocess.run(command, input=typed, capture_output=True, text=True, check=False)
    assert "(Pdb) 8888" in ended.stdout


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.skipif(not OFFLINE, reason="Ray starts only where there is no network")
def test_a_ray_cluster_gives_the_same_numbers():
    with Cluster() as cluster:
        far = measure("clinics", SAMPLED, out="far", ray_address=cluster.address)
    assert far.risk == measure("clinics", SAMPLED).risk


def test_an_app_is_tuned_on_clients_that_it_then_leaves_out():
    keys = {"app.partitions": 6, "population.pilot": 0.5, "design.pilot_runs": 3}
    point = measure("clinics", keys | {"tune": {"app.config.lr": [0.0, 0.4]}})
    assert (point.tuned, point.pilot_clients, point.too_small) == ({"app.config.lr": 0.4}, 3, 0)
    pilot, measured = (Ledger(path).manifest.points[0].facts.pool for path in ("out/pilot", "out"))
    assert sorted(pilot + measured) == list("012345")
    with pytest.raises(InputError, match=r"population\.pilot"):
        measure("clinics", THREE | {"tune": {"app.config.lr": [0.0, 0.4]}}, "other")
