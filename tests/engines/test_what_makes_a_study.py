"""A ledger is resumed only by the study that it holds, whatever else has changed meanwhile."""

import copy
import importlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.serverapp.strategy import FedAvgM, FedProx
from studies import MODELS, SMALL, losses, own, train

import fedcmi_flwr
from fedcmi_flwr import InputError
from fedcmi_flwr.study.callables import callable_digest

TABLE = {
    "data": {"source": "table.csv", "label": "y", "task": "regression"},
    "population.partition": "iid",
    "train.lr": 0.01,
}
READS_A_FILE = """
    from pathlib import Path

    def train(model, loader):
        optimizer = torch.optim.SGD(model.parameters(), float(Path("rate.txt").read_text()))
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
"""


def write_table(scale=1, shift=0):
    rng = np.random.default_rng(0)
    a, noise = rng.normal(size=(2, 400))
    pd.DataFrame({"a": a, "y": (a + noise) * scale + shift}).to_csv("table.csv", index=False)


@pytest.mark.parametrize("units", [{"scale": 1024}, {"shift": 273}])
def test_a_label_in_other_units_is_another_study(units):
    write_table()
    train(TABLE)
    write_table(**units)
    with pytest.raises(InputError, match="different study"):
        train(TABLE)


def test_a_change_in_a_file_that_a_function_reads_is_another_study():
    keys = {"method.name": f"{own(READS_A_FILE)}:train"}
    Path("rate.txt").write_text("0.1")
    train(keys)
    assert len(train(keys | {"design.runs": 3}).runs(0)) == 3
    Path("rate.txt").write_text("0.10001")
    with pytest.raises(InputError, match="different study"):
        train(keys | {"design.runs": 4})


def test_a_file_that_reads_its_settings_as_it_is_imported_reads_them_for_each_study():
    source = """
        SCALE = float(np.loadtxt("scale.txt"))
        class Net(nn.Linear):
            def forward(self, x): return super().forward(SCALE * x)
        def build(): return Net(64, 10)
        """
    keys = {"model.name": own(source) + ":build"}
    np.savetxt("scale.txt", [1])
    train(keys)
    np.savetxt("scale.txt", [1.0001])
    with pytest.raises(InputError, match="different study"):
        train(keys)


def test_one_bit_of_a_checkpoint_makes_another_study():
    source = """
        def build():
            model = nn.Sequential(nn.Linear(64, 100), nn.Linear(100, 10))
            model[0].weight.data = torch.load("start.pt")
            return model
        """
    keys, start = {"model.name": own(source) + ":build"}, torch.full((100, 64), 0.01)
    torch.save(start, "start.pt")
    train(keys)
    start.view(torch.int32)[0, 1] += 1
    torch.save(start, "start.pt")
    with pytest.raises(InputError, match="different study"):
        train(keys)


def run(keys=None, **arguments):
    study = {name: table for name, table in SMALL.items() if name != "model"}
    options = {"engine": "local", "report": False, "quiet": True}
    return fedcmi_flwr.run(study, set=keys, **options, **arguments).ledger


def notebook(source):
    cells = {"__name__": "__main__"}
    exec(f"import argparse, enum, functools, numpy as np, pydantic, torch\n{source}", cells)
    return cells


NOTEBOOK = """
WIDTH, PENALTY = 2, {"value": 0.0}
class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(64, WIDTH), torch.nn.Linear(WIDTH, 10))
    def forward(self, x):
        PENALTY["value"] = WIDTH
        return super().forward(x)
def losses(model, batch):
    assert isinstance(model, Net)
    return {"penalty": 0 * model(batch[0]).sum(1) + PENALTY["value"]}
"""


def test_a_notebooks_new_global_is_trained_and_its_class_stays_its_own():
    cells = notebook(NOTEBOOK)
    net, keys = cells["Net"], {"evaluate.weights": "first"}
    members = dict(vars(net))
    first = run(keys, model=net)
    assert run(keys, model=net) == first
    cells["WIDTH"] = 7
    second = run(keys, model=net)
    assert second != first
    assert np.load(Path(second, "models/point-0/run-00000.npz"))["weights.0.bias"].shape == (7,)
    assert net()[0].out_features == 7
    assert dict(vars(net)) == members
    assert cells["PENALTY"] == {"value": 0.0}


def test_a_notebooks_functions_share_their_classes_and_globals():
    cells = notebook(NOTEBOOK)
    assert (losses(run(model=cells["Net"], losses=cells["losses"])) == 2).all()


def test_a_strategy_object_counts_by_its_settings_and_is_left_alone():
    def trained(momentum):
        strategy = FedAvgM(server_momentum=momentum)
        before = dict(vars(strategy))
        ledger = run(strategy=lambda: strategy)
        assert vars(strategy) == before
        return losses(ledger)

    assert not np.allclose(trained(0.0), trained(0.9))
    assert np.array_equal(trained(0.9), losses(run(strategy=lambda: FedAvgM(server_momentum=0.9))))


@pytest.mark.parametrize("make", ["FedProx(proximal_mu={})", "FedAvgM(server_momentum={})"])
def test_a_strategy_that_reads_its_setting_from_outside_counts_by_what_it_does(make, monkeypatch):
    source = "import os\nfrom flwr.serverapp.strategy import *\ndef make(): return "
    keys = {"strategy.name": own(source + make.format("float(os.environ['MU'])")) + ":make"}
    monkeypatch.setenv("MU", "0.1")
    first = run(keys)
    assert run(keys) == first
    monkeypatch.setenv("MU", "0.2")
    assert run(keys) != first


def test_a_named_ledger_refuses_a_closure_over_other_values():
    def trained(mu):
        return losses(run(strategy=lambda: FedProx(proximal_mu=mu), out="ledger"))

    assert np.array_equal(trained(0.1), trained(0.1))
    with pytest.raises(InputError, match=r"strategy\.name"):
        trained(0.2)


def test_a_module_counts_as_it_is_in_memory_and_may_hold_a_lock(monkeypatch):
    monkeypatch.syspath_prepend(".")
    own("import threading\nLOCK, MU = threading.Lock(), 0.1", "settings_in_memory.py")
    settings = importlib.import_module("settings_in_memory")

    def make():
        return FedProx(proximal_mu=settings.MU)

    first = run(strategy=make)
    assert run(strategy=make) == first
    settings.MU = 0.2
    assert run(strategy=make) != first
    del sys.modules["settings_in_memory"]


def test_studies_in_threads_equal_those_run_in_turn():
    def trained(seed, out):
        keys = {"seed": seed, "model.name": f"{MODELS}:Noisy"}
        return losses(run(keys, out=f"{out}-{seed}", nodes=1))

    streams = sys.stdout, sys.stderr
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(trained, (0, 1), ["threads"] * 2))
    assert np.array_equal(together, [trained(seed, "alone") for seed in (0, 1)])
    assert (sys.stdout, sys.stderr) == streams


FACTORIES = [
    "def make(s, o): return {}\ndef build(s, o): return make(s, o)",
    "settings = dict(depth={})\ndef build(s, o): return settings",
    "settings = argparse.Namespace(depth={})\ndef build(s, o): return settings",
    "names = set('abcdef{}')\ndef build(s, o): return s in {{'p', 'q', 'r'}} or names",
    "def build(s, o, *, width={}): return width",
    "@functools.cache\ndef width(): return {}\ndef build(s, o): return width()",
    "@torch.no_grad()\ndef build(s, o): return {}",
    "class Net:\n width = {}\ndef build(s, o): return Net()",
    "class Size(enum.Enum):\n WIDE = {}\ndef build(s, o): return Size.WIDE",
    "class Keys(pydantic.BaseModel):\n width: int = {}\ndef build(s, o): return Keys()",
    "import dataclasses\n@dataclasses.dataclass\nclass K:\n w: int = {}\nbuild = K()",
    "class Net:\n @staticmethod\n def width(): return {}\ndef build(s, o): return Net()",
    "W = {}\ndef build(s, o):\n class Net:\n  def f(self): return W\n return Net()",
    "W = {}\ndef build(s, o): return [W for _ in s]",
    "class A:\n def f(self, s, o): return self.w\na = A()\na.w = {}\nbuild = a.f",
    "class A:\n __slots__ = ['w']\na = A()\na.w = {}\ndef build(s, o): return a",
    "links = torch.eye({}).to_sparse()\ndef build(s, o): return links",
    "build = torch.nn.ParameterList([torch.nn.UninitializedParameter()] * {})",
    "start = np.zeros(2000)\nstart[1001] = {}\ndef build(s, o): return start",
    "width = np.int64({})\ndef build(s, o): return width",
    "rng = np.random.default_rng({})\ndef build(s, o): return rng",
    "start = torch.full([3], {}, dtype=torch.bfloat16)\ndef build(s, o): return start",
    "torch.manual_seed({})\nnet = torch.nn.Linear(2, 2)\ndef build(s, o): return net",
]


def digest(source):
    return callable_digest(notebook(source)["build"])


@pytest.mark.parametrize("source", FACTORIES)
def test_a_factory_changes_with_whatever_it_uses_but_not_with_its_line(source):
    assert digest(source.format(8)) == digest("\n" + source.format(8)) != digest(source.format(9))


@pytest.mark.processes
def test_a_factory_has_the_same_digest_in_another_process():
    program = (
        "from test_what_makes_a_study import FACTORIES, digest\n"
        "print(*(digest(source.format(8)) for source in FACTORIES))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.split() == [digest(source.format(8)) for source in FACTORIES]


def test_a_factory_ignores_a_global_that_only_shares_an_attributes_name():
    source = "data = {}\ndef build(s, o): return s.data"
    assert digest(source.format(1)) == digest(source.format(2))


def test_a_factory_may_close_over_a_deep_model():
    def deep(bias):
        model = torch.nn.Linear(1, 1)
        torch.nn.init.zeros_(model.weight), torch.nn.init.constant_(model.bias, bias)
        for _ in range(12):
            model = torch.nn.Sequential(model)
        return callable_digest(lambda: copy.deepcopy(model))

    assert deep(1) == deep(1) != deep(2)
