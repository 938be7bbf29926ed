"""Ditto (Li et al. 2021): each client also keeps a model of its own, pulled to the shared one."""

import copy

import torch
from torch.nn import functional


def fit(model, loader, epochs, lr, anchor=None, pull=0.0):
    for _ in range(epochs):
        for x, y in loader:
            model.zero_grad()
            functional.cross_entropy(model(x), y).backward()
            with torch.no_grad():
                for name, own in model.named_parameters():
                    own -= lr * (own.grad + (pull * (own - anchor[name]) if pull else 0))


def adapt(model, loader, epochs, lr, state, pull):
    """Make `model` the client's own. One that never took part starts from the shared model."""
    shared = copy.deepcopy(model.state_dict())
    model.load_state_dict(state or shared)
    fit(model, loader, epochs, lr, shared, pull)


def train(model, loader, epochs, lr, state, pull):
    own = copy.deepcopy(model)
    fit(model, loader, epochs, lr)
    adapt(own, loader, epochs, lr, state, pull)
    state.update(own.state_dict())
