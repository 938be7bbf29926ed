"""A user's training function runs as it is written, or is refused before training."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from studies import SMALL, losses, own, train, weights

import fedcmi_flwr
from fedcmi_flwr import InputError

CODE = """
    import copy

    def fit(model, loader, epochs, optimizer):
        for _ in range(epochs):
            for x, y in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()

    def plain(model, loader, epochs, lr):
        fit(model, loader, epochs, torch.optim.SGD(model.parameters(), lr))

    def defaults(model, loader, epochs=1, lr=0.02, optimizer=None):
        fit(model, loader, epochs, optimizer or torch.optim.Adam(model.parameters(), lr))

    def adam(parameters, lr=0.02):
        return torch.optim.Adam(parameters, lr)

    def wrapped(*args, **kwargs):
        return plain(*args, **kwargs)

    def returns(model, loader, epochs, lr, what):
        new = copy.deepcopy(model)
        plain(new, loader, epochs, lr)
        plain(model, loader, 1, 1.0)
        state = new.state_dict()
        return eval(what)

    def trains_a_copy(model, loader, epochs, lr):
        plain(copy.deepcopy(model), loader, epochs, lr)

    def reports(model, loader, epochs, lr):
        plain(model, loader, epochs, lr)
        return model, [0.3, 0.2], {"loss": torch.tensor(0.2), "means": {0: torch.ones(8)}}

    def no_rate(model, loader, epochs):
        plain(model, loader, epochs, 0.1)

    def ignores_rate(model, loader, epochs, lr):
        plain(model, loader, epochs, 0.1)

    def one_epoch(model, loader, lr):
        plain(model, loader, 1, lr)

    def makes_batches(model, loader, epochs, lr):
        plain(model, torch.utils.data.DataLoader(loader.dataset, 4), epochs, lr)

    def takes_batch_size(model, loader, epochs, lr, batch_size=4):
        assert batch_size == loader.batch_size
        plain(model, torch.utils.data.DataLoader(loader.dataset, batch_size), epochs, lr)

    def old_rate(model, loader, epochs, lr, state):
        plain(model, loader, epochs, state.setdefault("lr", lr))

    def late_rate(model, loader, epochs, lr, round):
        plain(model, loader, epochs, lr if round > 2 else 0.01)

    def noisy(model, batch, always=True):
        x, y = batch
        x = x + torch.randn_like(x) if always or model.training else x
        return {"ce": nn.functional.cross_entropy(model(x), y, reduction="none")}

    def noisy_in_training(model, batch):
        return noisy(model, batch, always=False)

    def squeezes(model, loader, epochs, lr):
        optimizer = torch.optim.SGD(model.parameters(), lr)
        for x, y in list(loader) * epochs:
            optimizer.zero_grad()
            (model(x).squeeze(1) - y).square().mean().backward()
            optimizer.step()

    def softmax(): return nn.Sequential(nn.Linear(64, 10), nn.Softmax(1))
    def log_softmax(): return nn.Sequential(nn.Linear(64, 10), nn.LogSoftmax(1))
    def unsteady():
        return nn.Sequential(nn.BatchNorm1d(64, track_running_stats=False), log_softmax())
"""
GIVEN = {"train.epochs": 2, "train.lr": 0.3}


@pytest.fixture
def file():
    return own(CODE)


def codes(keys):
    return fedcmi_flwr.analyze(train(GIVEN | keys).path).points[0].codes


@pytest.mark.parametrize(
    "what",
    [
        "new",
        "state",
        "(state, 6, {'loss': 0.1})",
        "{'weights': state, 'loss': 0.1}",
        "([tensor.numpy() for tensor in state.values()], 6, {})",
        "{name: tensor.numpy() for name, tensor in state.items()}",
    ],
)
def test_returned_weights_are_the_clients(file, what):
    method = {"name": f"{file}:returns", "options": {"what": what}}
    np.testing.assert_allclose(weights({"method": method}, rounds=2), weights(rounds=2), atol=1e-6)


def test_returned_metrics_are_no_weights(file):
    np.testing.assert_allclose(weights({"method.name": f"{file}:reports"}), weights(), atol=1e-6)


@pytest.mark.parametrize(
    "what", ["(new, model)", "nn.Linear(2, 2)", "nn.Sequential(new).state_dict()"]
)
def test_returned_weights_that_are_ambiguous_or_of_another_model_are_refused(file, what):
    with pytest.raises(InputError, match=r"method\.name"):
        train({"method": {"name": f"{file}:returns", "options": {"what": what}}})


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({}, {}),
        ({"train.lr": 0.1}, {"train.lr": 0.1}),
        ({"train.epochs": 5}, {"train.epochs": 5}),
        ({"train.lr_decay": 0.5}, {"train.lr_decay": 0.5}),
        ({"optimizer.name": "sgd"}, {"optimizer.name": "SGD", "train.lr": 0.1}),
    ],
)
def test_a_default_stands_unless_the_study_gives_its_key(file, given, meant):
    def run(keys):
        study = SMALL | {"train": {"rounds": 2}}
        return losses(fedcmi_flwr.run(study, set=keys, engine="local", report=False).ledger)

    built_in = {"optimizer.name": "Adam", "train.lr": 0.02, "train.epochs": 1} | meant
    written = run(given | {"method.name": f"{file}:defaults"})
    np.testing.assert_allclose(written, run(built_in), atol=1e-3)


@pytest.mark.parametrize("given", [{}, {"train.lr": 0.05}])
def test_an_optimizers_default_rate_stands_too(file, given):
    expected = weights({"optimizer.name": "Adam", "train.lr": 0.02} | given)
    np.testing.assert_allclose(
        weights({"optimizer.name": f"{file}:adam"} | given), expected, atol=1e-4
    )


def test_a_ready_study_gives_a_function_no_rate(file):
    keys = {"sweep": [], "design.runs": 2, "train.rounds": 1, "population.clients": 2}

    def run(more):
        return losses(fedcmi_flwr.run(set=keys | more, engine="local", report=False).ledger)

    built_in = run({"optimizer.name": "Adam", "train.lr": 0.02, "train.epochs": 1})
    np.testing.assert_allclose(run({"method.name": f"{file}:defaults"}), built_in, atol=1e-3)


def test_given_keys_go_into_kwargs(file):
    wrapped = weights(GIVEN | {"method.name": f"{file}:wrapped"})
    np.testing.assert_allclose(wrapped, weights(), atol=1e-6)


@pytest.mark.parametrize(
    ("function", "keys", "named"),
    [
        ("no_rate", {}, "train.lr"),
        ("ignores_rate", {}, "train.lr"),
        ("one_epoch", {}, "train.epochs"),
        ("plain", {"optimizer.name": "Adam"}, "optimizer.name"),
        ("plain", {"optimizer.options": {"momentum": 0.9}}, "optimizer.options"),
        ("plain", {"train.clip": 1.0}, "train.clip"),
        ("makes_batches", {"train.batch_size": 3}, "train.batch_size"),
        ("old_rate", {"train.lr_decay": 0.5}, "train.lr_decay"),
        ("trains_a_copy", {}, "method.name"),
    ],
)
def test_a_key_without_effect_on_a_function_is_refused(file, function, keys, named):
    with pytest.raises(InputError, match=f"^{named}[: ]"):
        train(GIVEN | keys | {"method.name": f"{file}:{function}"})
    assert not Path("ledger").exists()


@pytest.mark.parametrize(
    ("function", "keys"), [("takes_batch_size", {"train.batch_size": 3}), ("late_rate", {})]
)
def test_a_key_with_any_effect_is_accepted(file, function, keys):
    assert np.isfinite(losses(train(GIVEN | keys | {"method.name": f"{file}:{function}"}))).all()


@pytest.mark.parametrize(
    ("code", "keys", "is_remarked"),
    [
        ("random-scoring", {"model.losses": "own.py:noisy"}, True),
        ("random-scoring", {"model.losses": "own.py:noisy_in_training"}, False),
        ("batch-dependent-scoring", {"model": {"name": "own.py:unsteady"}}, True),
        ("batch-dependent-scoring", {"model": {"name": "own.py:log_softmax"}}, False),
        ("adaptation-changed-nothing", {"evaluate.adapt": "own.py:trains_a_copy"}, True),
        ("adaptation-changed-nothing", {"evaluate.adapt": "own.py:plain"}, False),
        ("key-only-adapts", {"method.name": "own.py:no_rate", "evaluate.adapt": 1}, True),
    ],
)
def test_what_is_legal_but_may_surprise_gets_a_remark(file, code, keys, is_remarked):
    assert (code in codes(keys)) == is_remarked


def test_a_client_that_trains_alone_cannot_send():
    sends = own("def train(net, loader, send): net.dense[0].bias.data += 1") + ":train"
    for method in sends, "scaffold":
        with pytest.raises(InputError, match=r"^method\.name.*train\.alone"):
            train({"method.name": method, "train.alone": True})


def test_labels_that_would_broadcast_against_outputs_are_refused(file):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 3)), columns=["a", "b", "y"])
    table.to_csv("t.csv", index=False)
    keys = {"data": {"source": "t.csv", "label": "y"}, "population.partition": "iid"}
    with pytest.raises(InputError, match=r"\[6, 1\].*own\.py, line"):
        train(keys | {"method.name": f"{file}:squeezes"})


def test_names_in_another_letter_case_keep_the_fast_trainer():
    ledger = train({"optimizer.name": "sgd", "method.name": "SGD", "model.name": "MLP"})
    assert ledger.manifest.points[0].facts.trainer == "batched"
