"""MOON (Li, He and Song 2021): features are drawn to the shared model's, away from the last own."""

import copy

import torch
from torch import nn
from torch.nn import functional


class Net(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(input_shape[0], 32), nn.ReLU(), nn.Linear(32, 16))
        self.head = nn.Linear(16, outputs)

    def forward(self, x):
        features = self.body(x)
        return features, self.head(features)


def train(model, loader, epochs, lr, state, mu, temperature=0.5):
    shared, last = copy.deepcopy(model), copy.deepcopy(model)
    if state:
        last.load_state_dict(state)
    for _ in range(epochs):
        for x, y in loader:
            features, logits = model(x)
            with torch.no_grad():
                others = torch.stack([shared(x)[0], last(x)[0]], 1)
            alike = functional.cosine_similarity(features[:, None], others, dim=2)
            contrast = functional.cross_entropy(alike / temperature, torch.zeros_like(y))
            model.zero_grad()
            (functional.cross_entropy(logits, y) + mu * contrast).backward()
            with torch.no_grad():
                for own in model.parameters():
                    own -= lr * own.grad
    state.update(model.state_dict())
