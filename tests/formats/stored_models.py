"""The stored ledgers know this file by its text, so it never changes."""

from torch import nn


def plain(input_shape, outputs):
    return nn.Sequential(nn.Linear(input_shape[0], 6), nn.Tanh(), nn.Linear(6, outputs))


def stateful(input_shape, outputs):
    frozen = nn.Linear(input_shape[0], 6).requires_grad_(False)
    return nn.Sequential(frozen, nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, outputs))


class Patches(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.patch, self.last = nn.Linear(8, 4), nn.Linear(4, outputs)

    def forward(self, x):
        return self.last(self.patch(x.reshape(-1, 8)).relu()).view(len(x), 8, -1).mean(1)
