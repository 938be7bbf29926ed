"""A model whose defaults format 1 replaced with the data's sizes."""

from torch import nn


def build(shape, hidden=16):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, hidden), nn.Linear(hidden, 10))
