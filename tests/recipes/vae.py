"""A variational autoencoder (Kingma and Welling 2014), for inputs in [0, 1]."""

import torch
from torch import nn
from torch.nn import functional


class VAE(nn.Module):
    def __init__(self, input_shape, latent=4):
        super().__init__()
        size = input_shape[0]
        self.encoder = nn.Sequential(nn.Linear(size, 32), nn.ReLU(), nn.Linear(32, 2 * latent))
        self.decoder = nn.Sequential(nn.Linear(latent, 32), nn.ReLU(), nn.Linear(32, size))

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, 1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return self.decoder(code), mean, log_variance


def losses(model, batch):
    x, _ = batch
    logits, mean, log_variance = model(x)
    rebuilding = functional.binary_cross_entropy_with_logits(logits, x, reduction="none").sum(1)
    divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2
    return {
        "negative_elbo": rebuilding + divergence,
        "divergence": divergence,
        "pixel_error": (logits.sigmoid() - x).abs().mean(1),
    }
