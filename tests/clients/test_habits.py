"""Usual habits in users' code, each of which could give a wrong number without a word."""

from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from studies import Stack, losses, own, train, weights, write_clients

import fedcmi_flwr
from fedcmi_flwr.models.layout import Layout
from fedcmi_flwr.sampling.designs import DESIGNS
from fedcmi_flwr.study.keys import DesignKeys

CODE = """
    import collections

    def each(model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")

    def plain(model, batch):
        return {"ce": each(model, batch)}

    def reseeds(model, batch):
        torch.manual_seed(0)
        return plain(model, batch)

    def negative(model, batch):
        return {"ce": each(model, batch) - 5}

    def by_config(model, loader, config, epochs):
        optimizer = torch.optim.SGD(model.parameters(), config["lr"])
        for _ in range(epochs):
            for batch in loader:
                optimizer.zero_grad()
                each(model, batch).mean().backward()
                optimizer.step()

    def normed():
        return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, 10))

    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(8, 10)
            self.net = nn.Sequential(nn.Linear(64, 8), self.head)

        def forward(self, x):
            return self.net(x.flatten(1))

    class Features(nn.Module):
        def __init__(self, is_buffer=True):
            super().__init__()
            self.head = nn.Linear(16, 10)
            if is_buffer:
                self.register_buffer("P", torch.randn(64, 16) / 8, persistent=False)
            else:
                self.P = torch.randn(64, 16) / 8

        def forward(self, x):
            return self.head(x.flatten(1) @ self.P)

    class Counts(nn.Linear):
        def __init__(self):
            super().__init__(64, 10)
            self.counts = collections.Counter({0: 1})

        def forward(self, x):
            return super().forward(x) * self.counts[0]

    class Penalized(nn.Linear):
        def __init__(self, shape, outputs):
            super().__init__(shape[0], outputs)

        def forward(self, x):
            return super().forward(x), self.weight.square().sum()

    def linear(shape, outputs):
        return nn.Linear(shape[0], outputs)

    def keeps_a_step(model, loader, state):
        step = state.setdefault("step", torch.zeros((), requires_grad=True))
        optimizer = torch.optim.SGD([step], 1.0)
        (model.bias.sum() * 0 - step).backward()
        optimizer.step()
        model.bias.data += step.detach()

    def by_index(model, loader):
        for rows in torch.randperm(len(loader.dataset)).split(5):
            assert loader.dataset[rows][0].shape == (len(rows), 64)
        model.bias.data += 1
"""


@pytest.fixture
def file():
    return own(CODE)


def new(name, **options):
    names = {}
    exec(Path("own.py").read_text(), names)
    return names[name](**options)


def test_reseeding_torch_does_not_repeat_the_noise_of_private_training(file):
    privacy = {"privacy": {"level": "record", "noise": 3.0}}
    plain, reseeds = (
        losses(train(privacy | {"model.losses": f"{file}:{name}"}, name))
        for name in ("plain", "reseeds")
    )
    np.testing.assert_allclose(reseeds, plain, atol=1e-3)


def test_a_loss_that_starts_below_zero_can_diverge(file):
    keys = {"model.name": "linear", "model.losses": f"{file}:negative", "train.lr": 1000.0}
    assert fedcmi_flwr.analyze(train(keys).path).points[0].diverged == 2


def test_the_rate_in_config_decays(file):
    keys = {"train.lr_decay": 0.5}
    by_config = train(keys | {"method.name": f"{file}:by_config"}, "own")
    np.testing.assert_allclose(losses(by_config), losses(train(keys)), atol=1e-4)


def test_a_function_that_takes_only_its_rate_from_config_is_not_fedprox(file):
    prox = {"name": "FedProx", "options": {"proximal_mu": 5.0}}
    with pytest.raises(fedcmi_flwr.InputError, match="proximal-mu"):
        train({"method.name": f"{file}:by_config", "strategy": prox})


def test_batchnorm_under_client_privacy_gets_a_remark(file):
    keys = {"model.name": f"{file}:normed", "privacy": {"level": "client", "noise": 0.01}}
    assert "buffers-not-trained" in fedcmi_flwr.analyze(train(keys).path).points[0].codes


def test_scaffold_leaves_personal_tensors_alone(file):
    keys = {"model": {"name": f"{file}:Twice", "personal": ["*"]}}
    scaffold = train(keys | {"method.name": "SCAFFOLD"}, "scaffold")
    np.testing.assert_allclose(losses(scaffold), losses(train(keys)), atol=1e-5)


def test_a_layer_is_personal_by_either_of_its_names(file):
    assert Layout.of(new("Twice"), ["net.1.*"]).names("personal") == ["head.weight", "head.bias"]


def test_a_clients_own_layer_loads_under_both_its_names(file):
    model = {"name": f"{file}:Twice", "personal": ["head.*"]}
    kept = train({"model": model, "evaluate.weights": "first"}).model_file(0, 0)
    arrays = np.load(kept)
    key = next(key for key in arrays if key.startswith("personal.") and key.endswith("weight"))
    client = key.removeprefix("personal.").partition("/")[0]
    loaded = fedcmi_flwr.load_model(kept, new("Twice"), client=client)
    assert torch.equal(loaded.module.net[1].weight, torch.tensor(arrays[key]))


def test_a_kept_model_has_the_random_buffers_that_it_trained_with(file):
    ledger = train({"model.name": f"{file}:Features", "evaluate.weights": "all"})
    x = torch.tensor(load_digits().data / 16).float()
    y = torch.tensor(load_digits().target)
    run = ledger.run(0, 1)
    module = fedcmi_flwr.load_model(ledger.model_file(0, 1), new("Features")).module
    rows = run.table.record
    found = torch.nn.functional.cross_entropy(module(x[rows]), y[rows], reduction="none")
    np.testing.assert_allclose(found.detach(), run.losses["cross_entropy"][-1], atol=1e-4)


def test_a_model_that_cannot_be_given_its_random_tensors_is_refused(file):
    model = {"name": f"{file}:Features", "options": {"is_buffer": False}}
    kept = train({"model": model, "evaluate.weights": "first"}).model_file(0, 0)
    with pytest.raises(fedcmi_flwr.InputError, match=kept.name):
        fedcmi_flwr.load_model(kept, new("Features", is_buffer=False))


def test_a_counter_that_a_model_holds_keeps_its_counts(file):
    counted, plain = (weights({"model.name": f"{file}:{name}"}) for name in ("Counts", "linear"))
    np.testing.assert_allclose(counted, plain, atol=1e-6)


def test_a_penalty_beside_the_prediction_is_not_taken_for_that_of_one_record(file):
    keys = write_clients("sites.npz", [12] * 8, regression=True)
    keys |= {"train.batch_size": 1, "train.lr": 0.01, "data.task": "regression"}
    both, plain = (weights(keys | {"model.name": f"{file}:{n}"}) for n in ("Penalized", "linear"))
    np.testing.assert_allclose(both, plain, atol=1e-6)


@pytest.mark.parametrize(("function", "moved"), [("keeps_a_step", 1 + 2 + 3), ("by_index", 3)])
def test_a_trained_tensor_in_state_goes_on_and_one_index_is_a_batch(file, function, moved):
    keys = {"model": {"name": f"{file}:linear"}, "train": {"rounds": 3}}
    stack = Stack(keys | {"method.name": f"{file}:{function}"})
    before = stack.weights
    np.testing.assert_allclose((stack.play(3) - before)[:, -10:], moved, atol=1e-5)


def test_asking_the_dataset_for_its_targets_says_what_it_offers():
    name = own("def train(model, loader):\n    return loader.dataset.targets", "targets.py")
    with pytest.raises(fedcmi_flwr.InputError, match=r"`targets`.*loader\.dataset\[:\]"):
        train({"method.name": f"{name}:train"})


def test_fit_replaces_no_file_but_a_model(file):
    study = {"train": {"rounds": 1}}
    for _ in range(2):
        fedcmi_flwr.fit(study, "model.npz", quiet=True)
    np.savez("data.npz", x=[1])
    for other in Path(file), Path("data.npz"):
        before = other.read_bytes()
        with pytest.raises(fedcmi_flwr.InputError, match=other.name):
            fedcmi_flwr.fit(study, other, quiet=True)
        assert other.read_bytes() == before


def test_a_designs_key_and_its_sampler_agree_on_what_it_is():
    for kind, sampler in DESIGNS.items():
        assert DesignKeys.model_construct(kind=kind).is_supersample == sampler.facts.supersample
