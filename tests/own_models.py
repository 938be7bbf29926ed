"""Models and strategies as users write them."""

import math

import torch
from flwr.serverapp import strategy
from torch import nn


def plain(input_shape, outputs, width=8):
    """The built-in MLP, with the same initial weights."""
    size = math.prod(input_shape)
    return nn.Sequential(nn.Flatten(), nn.Linear(size, width), nn.ReLU(), nn.Linear(width, outputs))


class Stateful(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.frozen = nn.Linear(input_shape[0], 8).requires_grad_(False)
        self.norm = nn.BatchNorm1d(8)
        self.dropout = nn.Dropout(0.3)
        self.last = nn.Linear(8, outputs)
        self.unused = nn.Parameter(torch.ones(2))
        self.register_buffer("order", torch.randperm(8))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        if self.training:
            self.calls = self.calls + 1
        return self.last(self.dropout(self.norm(self.frozen(x))[:, self.order]))


def lazy(input_shape, outputs):
    return nn.LazyLinear(outputs)


def wrong_inputs(input_shape, outputs):
    return nn.Linear(3, outputs)


def wrong_outputs(input_shape, outputs):
    return nn.Linear(input_shape[0], outputs - 1)


def not_a_model(input_shape, outputs):
    return "model"


class FailsOnData(nn.Linear):
    """Passes the preflight check."""

    def __init__(self, input_shape, outputs):
        super().__init__(input_shape[0], outputs)
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        self.steps += self.training
        if self.steps > 5:
            raise ValueError("out of cheese")
        return super().forward(x)


def flowers_fedavg():
    return strategy.FedAvg()


class OwnLoop(strategy.FedAvg):
    def start(self, *args, **kwargs):
        return super().start(*args, **kwargs)


def clips_on_clients():
    return strategy.DifferentialPrivacyClientSideFixedClipping(strategy.FedAvg(), 1.0, 1.0, 4)


def clips_on_server():
    return strategy.DifferentialPrivacyServerSideFixedClipping(strategy.FedAvg(), 0.1, 1.0, 4)


class HalvesTheRate(strategy.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        config["lr"] *= 0.5
        return super().configure_train(server_round, arrays, config, grid)


class Noisy(nn.Linear):
    def __init__(self, input_shape, outputs):
        super().__init__(input_shape[0], outputs)

    def forward(self, x):
        return super().forward(nn.functional.dropout(x, training=True))


def masked(input_shape, outputs):
    model = plain(input_shape, outputs)
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    return model
