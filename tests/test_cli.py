import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import tomli_w
import torch
from studies import SMALL, own, train, write_clients

import fedcmi_flwr
from fedcmi_flwr.cli import main
from fedcmi_flwr.engines.simulation import Actors
from fedcmi_flwr.study.job import Options
from fedcmi_flwr.theory.privacy import GaussianDP

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")


@pytest.fixture
def small():
    Path("small.toml").write_text(tomli_w.dumps(SMALL))
    return "small.toml"


def test_run_export_and_analyze(small, capsys):
    assert main(["run", small, "--engine", "local", "--set", "design.runs=4"]) == 0
    assert "participation" in capsys.readouterr().out
    assert Path("ledgers/small/report.html").is_file()
    assert main(["export", "ledgers/small", "out.npz"]) == 0
    assert np.load("out.npz")["loss"].shape == (4, 4, 2, 6, 2)
    points = []
    for source in ("ledgers/small", "out.npz"):
        capsys.readouterr()
        assert main(["analyze", source, "--json"]) == 0
        points += json.loads(capsys.readouterr().out)["points"]
    assert points[0]["gap_bound"]["fast"] == pytest.approx(points[1]["gap_bound"]["fast"])
    assert points[0]["gap"]["total"].keys() == {"value", "se", "low", "high"}


def test_a_split_reports_weighted_and_unweighted_gaps_and_no_bounds(capsys):
    train(write_clients("d.npz", [4, 9, 9, 30, 17, 6, 50, 8, 8, 8]) | {"design.kind": "split"})
    assert main(["analyze", "ledger", "--json"]) == 0
    output = capsys.readouterr().out
    (point,) = json.loads(output)["points"]
    assert point["gap"]["total"]["value"] != point["unweighted"]["gap"]["total"]["value"]
    assert "supersample" in output


def test_analysis_and_help_import_no_torch_flower_or_ray():
    train()
    code = (
        "import sys, fedcmi_flwr.running.runner, fedcmi_flwr.api; "
        "from fedcmi_flwr.cli import main; assert main(['analyze', 'ledger']) == 0; "
        "assert not {'torch', 'flwr', 'ray', 'matplotlib'} & set(sys.modules); "
        "main(['run', '--help'])"
    )
    assert "--dry-run" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_a_dry_run_counts_what_is_left_and_writes_nothing(small, capsys):
    arguments = ["run", small, "--dry-run", "--out", "ledger", "--set", "design.runs=5"]
    assert main(arguments) == 0
    assert "5 to train" in capsys.readouterr().out
    assert not Path("ledger").exists()
    train()
    assert main(arguments) == 0
    assert "3 to train" in capsys.readouterr().out


def test_a_dry_run_takes_a_strategy_that_sends_nothing_at_first(small, capsys):
    source = """
        from flwr.serverapp.strategy import FedAvg
        class Late(FedAvg):
            def configure_train(self, server_round, *given):
                return super().configure_train(server_round, *given) if server_round > 2 else []
    """
    idle = ["--set", f"strategy.name={own(source)}:Late"]
    assert main(["run", small, "--dry-run", *idle]) == 0
    assert "2 to train" in capsys.readouterr().out


def test_a_dry_run_tells_the_epsilon(small, capsys):
    assert main(["run", small, "--dry-run", "--set", "privacy={level='client', noise=20}"]) == 0
    epsilon = GaussianDP(2 * 3**0.5 / 20).epsilon(1e-5)
    assert f"Noise 20 gives epsilon {epsilon:.3g} at delta 1e-05" in capsys.readouterr().err


def test_exact_and_studies(capsys):
    assert main(["exact", str(Path(__file__).with_name("golden") / "exact.json"), "--json"]) == 0
    toy = json.loads(capsys.readouterr().out)["toys"][0]
    assert toy["expected"]["gap"]["total"] == pytest.approx(0.230625)
    assert main(["studies"]) == 0
    assert "quickstart" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere.toml"], "nowhere.toml"),
        (["--set", "train.lrr=1"], "train.lrr"),
        (["--set", "train.lr"], "KEY=VALUE"),
        (["--set", "train.rounds=many"], "train.rounds"),
        (["--set", "data.source=gone.npz"], "gone.npz"),
        (["--set", "population.clients=500"], "1,797"),
        (["--set", "population.partition=natural"], "names no clients"),
        (["--set", "design.runs=1000000000"], "design.runs"),
        (["--memory", "0.00001"], "--memory"),
        (["--gpus-per-client", "2"], "--gpus-per-client 2"),
        (["--ray-address", "head"], "--ray-address"),
        (["--superlink", "lab"], "--out"),
        (["--superlink", "lab", "--engine", "local"], "--engine"),
        pytest.param(["--device", "cuda"], "--device", marks=no_gpu),
        pytest.param(["--gpus-per-client", "0.5"], "--gpus-per-client", marks=no_gpu),
    ],
)
def test_bad_input_exits_with_2_before_training_and_leaves_nothing(
    arguments, message, capsys, monkeypatch
):
    monkeypatch.setattr("fedcmi_flwr.engines.simulation.train", pytest.fail)
    before = set(psutil.Process().children(recursive=True))
    assert main(["run", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not Path("ledgers").exists()
    assert set(psutil.Process().children(recursive=True)) <= before


def test_actors_share_the_gpus_or_the_cores(monkeypatch):
    monkeypatch.setattr("fedcmi_flwr.engines.simulation.usable_cores", lambda: 64)
    assert Actors.of(Options(gpus_per_client=0.3), 2) == Actors(6, 1, 0.3, 2)
    assert Actors.of(Options(gpus_per_client=0.3, nodes=4), 2).count == 4
    assert Actors.of(Options(), 2) == Actors(2, 1, 1.0, 2)
    assert Actors.of(Options(), 0) == Actors(32, 2, 0, 0)
    assert Actors.of(Options(gpus_per_client=0.4, ray_address="head:1"), 0).gpus_each == 0.5


def test_declaring_a_pool_independent_gives_a_certificate_without_retraining():
    def point(keys, out="ledger"):
        return fedcmi_flwr.analyze(train(keys, out).path).points[0]

    keys, declared = write_clients("d.npz", [15] * 10), {"population.independent": True}
    assert point(keys).certificate is None
    assert point(keys | declared).certificate.clients == 4
    assert any("pool of 10" in note.text for note in point(keys | declared).notes)
    assert point({}, "shards").certificate is None


def test_the_local_engine_needs_no_ray(small):
    code = (
        "import sys; sys.modules['ray'] = None; import fedcmi_flwr; "
        f"print(fedcmi_flwr.run({small!r}, engine='local', report=False).points[0].runs)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "2"
