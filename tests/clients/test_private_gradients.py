"""Record-level privacy trains on true gradients, and one record moves it by at most the clip."""

import numpy as np
import pytest
from studies import Stack, own, train, weights, write_images

from fedcmi_flwr import InputError
from fedcmi_flwr.ledger import Role

OPEN = {"privacy": {"level": "record", "noise": 1e-12, "clip": 1e4}}
MODEL = """
class Net(nn.Module):
    def __init__(self, shape, outputs):
        super().__init__()
        self.head, self.layer = nn.Linear(64, outputs), {layer}
    def forward(self, x):
        return {forward}
class AlwaysEval(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)
class Centres(nn.Module):
    def forward(self, x):
        return x - x.mean(0)
"""
ORDINARY = {
    "reshaped": ("nn.Linear(8, 8)", "self.head(self.layer(x.reshape(-1, 8)).view(len(x), 64))"),
    "records second": (
        "nn.Linear(8, 8)",
        "self.head(self.layer(x.view(-1, 8, 8).transpose(0, 1)).transpose(0, 1).flatten(1))",
    ),
    "weight used directly": ("nn.Linear(64, 1)", "x @ self.head.weight.T + self.layer(x)"),
    "layer used twice": ("nn.Linear(64, 64)", "self.head(self.layer(self.layer(x).tanh()))"),
    "in place": ("nn.Sequential(nn.Linear(64, 64), nn.ReLU(True))", "self.head(self.layer(x))"),
    "squeezed": ("nn.LayerNorm(64)", "self.head(self.layer(x)).squeeze()"),
    "LSTM": (
        "nn.LSTM(8, 8, batch_first=True)",
        "self.head(self.layer(x.view(-1, 8, 8))[0].flatten(1))",
    ),
    "attention": (
        "nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True)",
        "self.head(self.layer(x.view(-1, 8, 8)).flatten(1))",
    ),
    "branches on data": ("nn.Tanh()", "self.head(x if x.max() > 9 else self.layer(x))"),
    "BatchNorm in eval mode": ("AlwaysEval(64)", "self.head(self.layer(x))"),
}


def model(layer, forward="self.head(self.layer(x))"):
    return {"model.name": own(MODEL.format(layer=layer, forward=forward)) + ":Net"}


@pytest.mark.parametrize("name", ORDINARY)
def test_without_noise_or_clipping_an_ordinary_model_trains_as_without_privacy(name):
    keys = model(*ORDINARY[name])
    np.testing.assert_allclose(weights(keys | OPEN), weights(keys), atol=1e-5)


@pytest.mark.parametrize(("name", "side"), [("mnist-cnn", 12), ("cifar-cnn", 24)])
def test_so_do_the_built_in_convolutions(name, side):
    keys = {"model.name": name, "data.source": write_images("d.npz", (side, side, 3))}
    keys |= {"population.clients": 1, "design.runs": 1, "train.lr": 0.02}
    if name == "cifar-cnn":
        keys["train.augment"] = False
    np.testing.assert_allclose(weights(keys | OPEN), weights(keys), atol=1e-5)


def test_so_does_an_own_loss_under_another_optimizer():
    file = own(
        """
        def losses(model, batch):
            return {"mine": model(batch[0]).square().sum(1) + model.dense[0].weight.abs().sum()}
        """
    )
    keys = {"model.losses": f"{file}:losses", "optimizer.options.momentum": 0.9, "train.lr": 0.01}
    np.testing.assert_allclose(weights(keys | OPEN), weights(keys), atol=1e-5)


@pytest.mark.parametrize("name", ["reshaped", "records second", "LSTM"])
def test_replacing_one_record_moves_the_sum_by_at_most_twice_the_clip(name):
    keys = model(*ORDINARY[name]) | {"privacy": {"level": "record", "noise": 1.0, "clip": 0.01}}
    keys |= {"population.clients": 1, "design.runs": 1, "train.epochs": 1, "train.lr": 6.0}
    table = train(keys | {"train.rounds": 1}).run(0, 0).table
    other = Stack(keys)
    other.dataset.x[table.record[table.role == Role.TRAIN][0]] = 50
    assert 0.005 < np.linalg.norm(other.play() - weights(keys)) <= 0.02 * 1.001


@pytest.mark.parametrize(
    "layer",
    ["nn.BatchNorm1d(64, affine=False)", "nn.BatchNorm1d(64).requires_grad_(False)", "Centres()"],
)
def test_a_layer_that_mixes_a_batchs_records_is_refused_by_name(layer):
    with pytest.raises(InputError, match=r"^privacy\.level.*`layer`"):
        train(model(layer) | OPEN)


@pytest.mark.parametrize("layer", ["nn.Dropout()", "nn.RReLU()"])
def test_noise_is_not_taken_for_mixing_and_differs_from_record_to_record(layer):
    stack = Stack(model(layer, "self.head(self.layer(-torch.ones_like(x)))") | OPEN)
    start = stack.weights
    change = (stack.play() - start)[0, :640].reshape(10, 64)
    # With one mask for a whole batch, many inputs would share a change.
    assert len(np.unique(change[0].round(7))) > 60


def test_what_cannot_be_accounted_for_is_refused():
    file = own("def train(net, loader, send): pass")
    for keys, named in [
        (OPEN | {"method.name": f"{file}:train"}, r"method\.name|privacy\.level"),
        (OPEN | {"optimizer.name": "LBFGS"}, r"^optimizer\.name"),
        ({"privacy.level": "client", "method.name": "scaffold"}, r"^privacy\.level"),
        ({"privacy.level": "client", "method.name": f"{file}:train"}, r"^privacy\.level"),
    ]:
        with pytest.raises(InputError, match=named):
            train(keys)


WRITES = """
class Writes(nn.Module):
    def __init__(self, is_trained=True, writes=True):
        super().__init__()
        self.head, self.writes = nn.Linear(64, 10), writes
        self.centre = nn.Parameter(torch.zeros(64), requires_grad=is_trained)
    def forward(self, x):
        if self.training and self.writes:
            self.centre.data.lerp_(x.mean(0), 0.1)
        return self.head(x if self.training else x - self.centre)

class Replaces(torch.optim.SGD):
    def step(self, closure=None):
        for own in self.param_groups[0]["params"]:
            own.data = own.data - self.defaults["lr"] * own.grad
"""


@pytest.mark.parametrize("is_trained", [True, False])
def test_what_a_layer_writes_into_its_weights_does_not_pass_the_noise(is_trained):
    model = {"name": f"{own(WRITES)}:Writes", "options": {"is_trained": is_trained}}
    stack = Stack({"model": model, "privacy": {"level": "record", "noise": 9.0}, "train.lr": 0})
    before = stack.weights
    np.testing.assert_array_equal(stack.play(2), before)


def test_an_optimizer_may_replace_the_data_of_its_weights():
    keys = OPEN | {"model": {"name": f"{own(WRITES)}:Writes", "options": {"writes": False}}}
    replacing = weights(keys | {"optimizer.name": f"{own(WRITES)}:Replaces", "train.lr": 0.3})
    np.testing.assert_allclose(replacing, weights(keys), atol=1e-6)
