"""Users' functions get labels as they were stored, and the usual losses read them rightly."""

import numpy as np
import pandas as pd
import pytest
import torch
from studies import own, train
from torch.nn import functional

import fedcmi_flwr
from fedcmi_flwr.errors import InputError

COUNT = 96
RNG = np.random.default_rng(0)
X = RNG.normal(size=(COUNT, 6)).astype(np.float32)
CLASS = X[:, :3].argmax(1)
ARRAYS = {"data.source": "data.npz", "population.partition": "iid"}
CODE = """
from torch.nn import functional

def wide(): return nn.Linear(6, 12)
def channels(outputs): return nn.Conv2d(1, outputs, 1)
def one_channel(): return nn.Conv2d(1, 1, 1)
def tagger(outputs): return nn.Embedding(5, outputs)

def record(model, loader):
    np.savez("seen.npz", **dict(zip("xy", loader.dataset[:])), one=loader.dataset[0][1])
    model(next(iter(loader))[0]).sum().backward()
    torch.optim.SGD(model.parameters(), 1e-3).step()

def plain(model, loader, epochs, lr):
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            functional.cross_entropy(model(x), y).backward()
            optimizer.step()

def number(model, batch):
    return {"size": model(batch[0]).square().sum(1), "label": batch[1]}

def label(model, batch):
    x, y = batch
    return {"squared": (model(x) - y).square().sum(1), "label": y.sum(1)}
"""


def last_losses(ledger):
    run = next(iter(ledger.runs(0)))
    return run.table.record, {name: values[-1] for name, values in run.losses.items()}


@pytest.mark.parametrize(
    ("stored", "keys", "expected"),
    [
        (X[:, 0], {}, None),
        (X[:, :1], {}, None),
        (CLASS[:, None], {}, None),
        (CLASS + 1, {}, None),
        (np.where(CLASS, 1, -1), {}, None),
        ((CLASS > 0).astype(np.float32), {}, None),
        (CLASS > 0, {}, None),
        (np.eye(3, dtype=np.float32)[CLASS], {"data.task": "classes"}, None),
        (X[:, 0] > 0, {"data.task": "multi-label"}, (X[:, 0] > 0).astype(np.float32)),
        (np.array(["a", "b", "c"])[CLASS], {}, CLASS),
        (CLASS + 1, {"data.classes": [3, 2, 1]}, 2 - CLASS),
    ],
)
def test_a_function_gets_labels_as_they_were_stored(stored, keys, expected):
    np.savez("data.npz", x=X, y=stored)
    train(ARRAYS | keys | {"method.name": f"{own(CODE)}:record"})
    seen = np.load("seen.npz")
    rows = [np.flatnonzero((x == X).all(1))[0] for x in seen["x"]]
    expected = (stored if expected is None else expected)[rows]
    np.testing.assert_array_equal(seen["y"], expected, strict=True)
    np.testing.assert_array_equal(seen["one"], expected[0], strict=True)


@pytest.mark.parametrize("stored", [CLASS + 1, np.where(CLASS, 1, -1)])
def test_a_tables_classes_keep_their_numbers(stored):
    pd.DataFrame({"a": X[:, 0], "b": X[:, 4], "kind": stored}).to_csv("t.csv", index=False)
    keys = ARRAYS | {"data.source": "t.csv", "data.label": "kind", "data.task": "classes"}
    records, losses = last_losses(train(keys | {"model.losses": f"{own(CODE)}:number"}))
    np.testing.assert_array_equal(losses["label"], stored[records])


def test_a_tables_label_reaches_a_function_in_its_own_units():
    price = 30 + 4 * X[:, 0].astype(float)
    pd.DataFrame({"a": X[:, 0] + X[:, 1], "b": X[:, 2], "price": price}).to_csv(
        "t.csv", index=False
    )
    keys = ARRAYS | {"data.source": "t.csv", "data.label": "price", "train.lr": 0.001}
    records, losses = last_losses(train(keys | {"model.losses": f"{own(CODE)}:label"}))
    np.testing.assert_allclose(losses["label"], price[records], rtol=1e-6)


def test_a_wide_head_is_scored_as_torch_would_by_the_stored_numbers():
    y = np.array([2, 7, 11])[CLASS]
    np.savez("data.npz", x=X, y=y)
    code = own(CODE)
    keys = ARRAYS | {"model.name": f"{code}:wide", "data.task": "classes"}
    _, built_in = last_losses(train(keys, "built-in"))
    _, written = last_losses(train(keys | {"method.name": f"{code}:plain"}, "written"))
    np.testing.assert_allclose(written["cross_entropy"], built_in["cross_entropy"], rtol=1e-4)
    np.testing.assert_array_equal(written["error"], built_in["error"])

    study = {"data": {"source": "data.npz", "task": "classes"}, "model": {"name": f"{code}:wide"}}
    study["population"] = {"partition": "iid", "clients": 4, "samples": 6}
    file = fedcmi_flwr.fit(study, "model.npz", quiet=True)
    model = fedcmi_flwr.load_model(file, torch.nn.Linear(6, 12))
    expected = model.module(torch.tensor(X))[:, [2, 7, 11]].softmax(1).detach()
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["channels", "one_channel", "tagger"])
def test_labels_for_each_pixel_or_token_have_torchs_cross_entropy(kind):
    keys = ARRAYS | {"model.name": f"{own(CODE)}:{kind}", "evaluate.weights": "first"}
    if kind == "tagger":
        x = RNG.integers(5, size=(COUNT, 7))
        y = np.where(np.arange(7) < 2 + CLASS[:, None], x % 3, -100)
        keys |= {"data.inputs": "raw", "data.task": "classes"}
        module = torch.nn.Embedding(5, 3)
    else:
        x = RNG.normal(size=(COUNT, 1, 4, 5)).astype(np.float32)
        y = np.digitize(x[:, 0], [-0.5, 0.5] if kind == "channels" else [0]).astype(np.uint8)
        module = torch.nn.Conv2d(1, 3 if kind == "channels" else 1, 1)
    np.savez("data.npz", x=x, y=y)
    ledger = train(keys)
    records, losses = last_losses(ledger)

    file = ledger.model_file(0, 0)
    logits = fedcmi_flwr.load_model(file, module).module(torch.tensor(x[records])).detach()
    logits = logits.mT if kind == "tagger" else logits
    logits = torch.cat([0 * logits, logits], 1) if kind == "one_channel" else logits
    targets = torch.tensor(y[records]).long()
    expected = [
        functional.cross_entropy(one[None], target[None])
        for one, target in zip(logits, targets, strict=True)
    ]
    np.testing.assert_allclose(losses["cross_entropy"], expected, rtol=1e-4)


def test_a_built_in_model_is_refused_for_labels_of_each_pixel():
    np.savez("data.npz", x=X, y=RNG.integers(3, size=(COUNT, 2, 3)))
    with pytest.raises(InputError, match=r"model\.name"):
        train(ARRAYS)
