"""Each design, trainer and engine keeps giving the risks in `golden/training.json`.

After a change that is meant to move them, `python tests/test_golden_training.py` records them.
"""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

import fedcmi_flwr

GOLDEN = Path(__file__).with_name("golden") / "training.json"
CODE = """
import torch
from torch import nn

def small(input_shape, outputs):
    return nn.Sequential(nn.Linear(input_shape[0], 6), nn.Tanh(), nn.Linear(6, outputs))

def normed(input_shape, outputs):
    frozen = nn.Linear(input_shape[0], 6).requires_grad_(False)
    return nn.Sequential(frozen, nn.BatchNorm1d(6), nn.Linear(6, outputs))

def train(model, loader, epochs, lr):
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
"""
BASE = {
    "data": {"source": "digits"},
    "population": {"partition": "shards", "clients": 3, "samples": 6},
    "design": {"runs": 2},
    "train": {"rounds": 3, "epochs": 2, "batch_size": 4, "lr": 0.2},
    "evaluate": {"count": 1},
}
UNEVEN = {"data.source": "uneven.npz", "population": {"partition": "natural"}}
SMALL = {"model.name": "mine.py:small"}
PROX = {"strategy": {"name": "FedProx", "options": {"proximal_mu": 0.5}}}
RECORD = {"privacy": {"level": "record", "noise": 0.5}}
STUDIES = {
    "fresh": {},
    "mirror": {"design.kind": "mirror"},
    "paper": {"design": {"kind": "paper", "draws": 2, "repeats": 2}},
    "audit": {"design.kind": "audit"},
    "split": UNEVEN | {"design.kind": "split"},
    "crossval": UNEVEN | {"design": {"kind": "crossval"}},
    "dirichlet": {"population.partition": "dirichlet", "train.fraction": 0.7},
    "convolutions": {"data.source": "images.npz", "model.name": "mnist-cnn", "train.lr": 0.02},
    "vectorized": SMALL | {"optimizer.options": {"momentum": 0.5}},
    "vectorized-uneven": SMALL | UNEVEN | {"design.kind": "split"},
    "frozen-and-buffers": {"model.name": "mine.py:normed"},
    "function": SMALL | {"method.name": "mine.py:train"},
    "scaffold": {"method.name": "scaffold"},
    "sam": {"method.name": "sam"},
    "personal": SMALL | {"model.personal": ["2.*"]},
    "fedprox": PROX,
    "fedprox-vectorized": SMALL | PROX,
    "fedprox-sequential": PROX | {"method.name": "sam"},
    "fedavgm": {"strategy": {"name": "FedAvgM", "options": {"server_momentum": 0.5}}},
    "alone": {"train.alone": True},
    "centralized": {"train.centralized": True},
    "record-privacy": RECORD | {"model.name": "linear", "train.batch_size": "full"},
    "record-privacy-batches": RECORD | SMALL,
    "client-privacy": {"privacy": {"level": "client", "noise": 0.05}},
}


def risks(name, engine="local"):
    rng = np.random.default_rng(0)
    client = np.repeat(np.arange(5), [5, 9, 9, 22, 14])
    x = rng.normal(size=(len(client), 5)) + rng.normal(size=(5, 5))[client]
    np.savez("uneven.npz", x=x, y=x[:, :3].argmax(axis=1), client=client)
    np.savez("images.npz", x=rng.integers(256, size=(80, 8, 8), dtype="u1"), y=np.arange(80) % 4)
    Path("mine.py").write_text(CODE)
    fedcmi_flwr.run(BASE, set=STUDIES[name], out=name, engine=engine, report=False, quiet=True)
    (point,) = fedcmi_flwr.analyze(name, loss="cross_entropy").points
    return {role: risk.value for role, risk in point.risk.items()}


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        *((name, "local") for name in STUDIES),
        pytest.param("fedprox-vectorized", "flower", marks=pytest.mark.processes),
    ],
)
def test_a_study_gives_its_recorded_risks(name, engine):
    # Another processor rounds differently, and a few rounds magnify that.
    assert risks(name, engine) == pytest.approx(json.loads(GOLDEN.read_text())[name], abs=1e-4)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        lines = [f' "{name}": {json.dumps(risks(name))}' for name in STUDIES]
    GOLDEN.write_text("{\n" + ",\n".join(lines) + "\n}\n")
