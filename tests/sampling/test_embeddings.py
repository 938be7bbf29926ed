"""Pretrained networks that do not take small pictures."""

import numpy as np
import pytest
from studies import job, write_images
from torch import nn

from fedcmi_flwr import InputError
from fedcmi_flwr.sampling import embeddings
from fedcmi_flwr.sampling.catalog import Catalog


@pytest.fixture
def sizes_seen(monkeypatch):
    (study,) = job({"data.source": write_images("images.npz")}).studies
    dataset = Catalog().population(study).dataset

    def embed(kernel, size):
        network, seen = nn.Sequential(nn.AvgPool2d(kernel), nn.Flatten()), []
        network.pretrained_cfg = {"input_size": (3, *size), "mean": [0] * 3, "std": [1] * 3}
        network.register_forward_hook(lambda _, given, out: seen.append(given[0].shape[2:]))
        monkeypatch.setattr(embeddings, "_pretrained", lambda name: network)
        vectors = embeddings.embed(dataset, f"timm:pool{kernel}", 2, np.random.default_rng(0))
        assert vectors.shape == (200, 2)
        return set(seen)

    return embed


def test_a_network_that_refuses_small_pictures_gets_its_own_size(sizes_seen):
    assert sizes_seen(64, (96, 80)) == {(64, 64)}
    assert sizes_seen(75, (96, 80)) == {(96, 80)}


def test_a_network_that_refuses_its_own_size_is_named(sizes_seen):
    with pytest.raises(InputError, match=r"population\.embedding: pool99"):
        sizes_seen(99, (96, 80))
