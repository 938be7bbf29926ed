"""A ledger says what it holds: its labels, its keys and its code."""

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
from fedcmi_flwr.study import code
from fedcmi_flwr.study.file import read_study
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


def test_resuming_compares_defaults_too():
    train({"train.lr": 0.1})
    file = Path("ledger/manifest.json")
    manifest = json.loads(file.read_text())
    manifest["versions"]["torch"] = "0.1"
    file.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"train\.clip"):
        train({"train.lr": 0.1, "train.clip": 2.0})
    assert train({"train.lr": 0.1}).manifest.versions["torch"].startswith("0.1, 2.")
    manifest["points"][0]["identity"]["train.fraction"] = 0.5  # as if that had been the default
    file.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"train\.fraction"):
        train({"train.lr": 0.1})


def test_another_studys_run_is_noticed():
    shutil.copy(train({"seed": 1}, "other").run_file(0, 1), train().run_file(0, 1))
    with pytest.raises(InputError, match=r"run-00001\.npz"):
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
    with pytest.raises(InputError, match=r"model\.name"):
        train(keys)
    assert not np.allclose(losses(train(keys, "edited")), losses("ledger"))
    shutil.rmtree("app")
    (name,) = job.code
    assert code.load(name, job.code, "model.name")((64,), 10).in_features == 64
    assert "neighbour" not in sys.modules


@pytest.fixture
def forget_app(monkeypatch):
    """Put the folder on the path, and give a function that undoes the imports from it."""
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    own("ONE = 1", "neighbour.py")

    def forget():
        for name in [name for name in sys.modules if name.split(".")[0] in ("app", "neighbour")]:
            del sys.modules[name]

    yield forget
    forget()


@pytest.mark.parametrize("other_files", [0, 300])
def test_a_users_module_is_known_by_its_files(forget_app, other_files):
    write_package(1)
    for number in range(other_files):
        Path(f"app/other_{number}.py").touch()
    train({"model.name": "app.task:build"})
    forget_app()
    train({"model.name": "app.task:build"})
    own("SCALE = 1  # no loss shows this", "app/settings.py")
    with pytest.raises(InputError, match=r"model\.name"):
        train({"model.name": "app.task:build"})


def test_a_file_is_known_by_the_users_modules_that_it_finds_on_the_path(forget_app):
    write_package(1)
    Path("study").mkdir()
    keys = {"model.name": own("from app.task import build", "study/mine.py") + ":build"}
    train(keys)
    own("SCALE = 1  # no loss shows this", "app/settings.py")
    with pytest.raises(InputError, match=r"model\.name"):
        train(keys)


def test_a_library_outside_site_packages_counts_by_its_version(forget_app, monkeypatch):
    def install(folder, version, comment):
        Path(folder, f"app-{version}.dist-info").mkdir(parents=True)
        Path(folder, f"app-{version}.dist-info/RECORD").write_text("app.py,,\n")
        own(f"def build(s, o): return nn.Linear(64, o)  # {comment}", f"{folder}/app.py")
        monkeypatch.syspath_prepend(Path(folder).absolute())
        forget_app()

    for folder in "first", "second":
        install(folder, "1.0", comment=folder)
        train({"model.name": "app:build"})
    install("third", "1.1", comment="first")
    with pytest.raises(InputError, match=r"model\.name"):
        train({"model.name": "app:build"})


def test_two_studies_may_each_have_a_utils_file():
    for width in 3, 5:
        Path(f"w{width}").mkdir()
        own(f"WIDTH = {width}", f"w{width}/utils.py")
        own("import utils\ndef width(): return utils.WIDTH", f"w{width}/task.py")
    names = [f"{Path(folder).absolute()}/task.py:width" for folder in ("w3", "w5")]
    both = code.read_code(dict.fromkeys(names, "model.name"))
    assert [code.load(name, both, "model.name")() for name in names] == [3, 5]
