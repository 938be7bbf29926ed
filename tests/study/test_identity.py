"""A ledger says what it holds: its labels, its code, and the keys that had no effect."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from studies import SMALL, losses, own, train

import fedcmi_flwr
from fedcmi_flwr import InputError, RunError
from fedcmi_flwr.helpers.nesting import flatten
from fedcmi_flwr.study import callables, code
from fedcmi_flwr.study.file import read_study, ready_studies
from fedcmi_flwr.study.job import Options, make_job


@pytest.mark.parametrize(
    ("name", "overrides", "points"),
    [
        ("privacy", {"privacy": {"level": "client", "noise": 20}}, 1),
        ("privacy", {"privacy": {"level": "client"}}, 5),
        ("strategies", {"strategy.name": "FedMedian"}, 3),
        ("strategies", {"strategy.options.fraction_train": 0.5, "strategy.name": "FedProx"}, 3),
        ("quickstart", {"population": {"clients": 3}}, 3),
    ],
)
def test_labels_come_from_the_study_that_trains(name, overrides, points):
    file = read_study(name, overrides)
    assert len(file.points) == points
    for point in file.points:
        for key, value in flatten(point.settings):
            assert point.study.value(key) == value


def warnings(keys, **options):
    return make_job(read_study(keys, {}), None, Options(**options), {}).warnings


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"privacy": {"noise": 1.0}}, "NO PRIVACY AT ALL"),
        ({"design": {"kind": "paper", "runs": 4}}, "design.runs is ignored"),
        ({"population": {"alpha": 0.1}}, 'needs population.partition = "dirichlet"'),
        ({"data": {"classes": [0, 1]}}, "data.classes is ignored"),
        ({"model": {"name": "linear", "hidden": [4]}}, "model.hidden is ignored"),
        ({"train": {"precision": "bfloat16"}}, "train.precision is ignored"),
        ({"train": {"lr_decay_every": 3}}, "train.lr_decay_every is ignored"),
        ({}, "The study is empty"),
    ],
)
def test_a_key_that_has_no_effect_gets_a_warning(keys, words):
    ((warning,),) = warnings(keys)
    assert words in warning


def test_a_key_counts_as_used_only_among_the_points_that_it_was_given_to():
    swept = {
        "population": {"alpha": 0.1},
        "sweep": [{"population.partition": ["iid", "dirichlet"]}],
    }
    assert warnings(swept) == [[], []]
    tables = [{"privacy.level": "client", "privacy.noise": [2.0]}, {"privacy.noise": [3.0]}]
    assert [len(own) for own in warnings({"sweep": tables})] == [0, 1]
    assert warnings({"data": {"classes": [0, 1]}}, superlink="lab") == [[]]


@pytest.mark.parametrize("name", ready_studies())
def test_no_ready_study_has_a_key_without_effect(name):
    source = read_study(name, {}).points[0].study.data.source
    file = read_study(name, {"data.source": Path(source).name})
    assert not any(make_job(file, None, Options(), {}).warnings)


def test_resuming_compares_defaults_too_but_not_what_is_ignored():
    train({"train.lr": 0.1, "population.alpha": 3.0})
    train({"train.lr": 0.1})
    file = Path("ledger/manifest.json")
    manifest = json.loads(file.read_text())
    identity = manifest["points"][0]["identity"]
    del identity["train.clip"]  # as if the ledger were older than this key
    manifest["versions"]["torch"] = "0.1"
    file.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"its train\.clip is unset, not 2\.0"):
        train({"train.lr": 0.1, "train.clip": 2.0})
    assert train({"train.lr": 0.1}).manifest.versions["torch"].startswith("0.1, 2.")
    identity["train.lr"] = 0.2  # as if that had been the default
    file.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"its train\.lr is 0\.2, not 0\.1"):
        train({"train.lr": 0.1})


def test_another_studys_run_is_noticed():
    shutil.copy(train({"seed": 1}, "other").run_file(0, 1), train().run_file(0, 1))
    with pytest.raises(InputError, match=r"run-00001\.npz belongs to another study"):
        fedcmi_flwr.analyze("ledger")


def test_raising_the_limit_for_divergence_trains_nothing_again():
    keys = {"privacy": {"level": "client", "noise": 20.0}}
    options = {"engine": "local", "out": "ledger", "report": False}
    with pytest.raises(RunError, match=r"train\.diverged_above"):
        fedcmi_flwr.run(SMALL, set=keys, **options)
    written = Path("ledger/runs/point-0/run-00000.npz").stat().st_mtime_ns
    assert (
        fedcmi_flwr.run(SMALL, set=keys | {"train.diverged_above": 1e6}, **options).points[0].runs
        == 2
    )
    assert Path("ledger/runs/point-0/run-00000.npz").stat().st_mtime_ns == written


def write_package(scale):
    Path("app/parts").mkdir(parents=True, exist_ok=True)
    Path("app/__init__.py").touch()
    own("from app.parts.layers import Scaled\ndef build(s, o): return Scaled(64, o)", "app/task.py")
    layers = """
        class Scaled(nn.Linear):
            def forward(self, x):
                from .. import settings
                import neighbour
                return super().forward(x * (settings.SCALE if self.training else neighbour.ONE))
        """
    own(layers, "app/parts/layers.py")
    own(f"SCALE = {scale}", "app/settings.py")
    own("ONE = 1", "app/neighbour.py")


def test_a_file_takes_along_what_it_imports_and_that_is_part_of_the_study():
    write_package(1)
    keys = {"model.name": "app/task.py:build"}
    np.testing.assert_allclose(
        losses(train(keys)), losses(train({"model.name": "linear"}, "b")), atol=1e-5
    )
    job = make_job(read_study(SMALL, keys), None, Options(), {})
    write_package(2)
    with pytest.raises(InputError, match=r"its model\.sources is"):
        train(keys)
    assert not np.allclose(losses(train(keys, "edited")), losses("ledger"))
    shutil.rmtree("app")
    (name,) = job.code
    assert code.load(name, job.code, "model.name")((64,), 10).in_features == 64
    assert "neighbour" not in sys.modules


def test_an_installed_module_is_known_by_its_code(monkeypatch):
    monkeypatch.setattr(callables, "LIBRARIES", (*callables.LIBRARIES, str(Path.cwd())))
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def install(scale):
        write_package(scale)
        for name in [name for name in sys.modules if name.partition(".")[0] == "app"]:
            del sys.modules[name]

    own("ONE = 1", "neighbour.py")
    install(1)
    train({"model.name": "app.task:build"})
    install(2)
    with pytest.raises(InputError, match=r"its model\.sources is"):
        train({"model.name": "app.task:build"})
    install(1)
    del sys.modules["neighbour"]
