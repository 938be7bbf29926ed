import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from fedcmi_flwr.data.cache import cache_folder
from fedcmi_flwr.data.dataset import Dataset
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.sampling import embeddings, semantic
from fedcmi_flwr.sampling.semantic import Clusters, divergences, equal_kmeans, semantic_clients
from fedcmi_flwr.study.keys import PopulationKeys

# Five writers, far apart in style, each write three labels twenty times.
RNG = np.random.default_rng(0)
WRITER, LABEL = np.divmod(RNG.permutation(300) % 15, 3)
STYLE = 30 * np.eye(8)[WRITER] + RNG.normal(size=(300, 8))
WRITTEN = Dataset(np.float32(STYLE + 5 * np.eye(8)[5 + LABEL]), LABEL, ("a", "b", "c"))
NOISE = replace(WRITTEN, x=RNG.random((300, 1, 4, 4), np.float32), image_shape=(1, 4, 4))


@pytest.fixture(autouse=True)
def empty_cache(private_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDCMI_CACHE", str(tmp_path / "cache"))


def clients(dataset, seed=0, **keys):
    return semantic_clients(
        dataset, PopulationKeys(partition="semantic", **{"pool": 5, **keys}), seed
    )


def are_the_writers(actual):
    return set(actual) == set(range(5)) and len(set(zip(actual, WRITER, strict=True))) == 5


@pytest.mark.parametrize("clustering", ["kmeans", "gmm"])
def test_planted_writers_are_found_across_labels(clustering):
    assert are_the_writers(clients(WRITTEN, clustering=clustering, dimensions=6))


def test_clusters_are_equal_even_if_the_records_are_not_spread():
    points = np.concatenate([np.zeros((90, 2)), np.ones((13, 2))])
    member = equal_kmeans(points, 10, np.random.default_rng(0)).member
    assert sorted(np.bincount(member)) == [10] * 7 + [11] * 3


def test_divergences_agree_with_torch():
    rng = np.random.default_rng(1)
    means, roots = rng.normal(size=(2, 4, 3)), rng.normal(size=(2, 4, 3, 5))
    covariances = roots @ roots.swapaxes(2, 3)
    old, new = (Clusters(None, *moments) for moments in zip(means, covariances, strict=True))
    normal = torch.distributions.MultivariateNormal
    expected = torch.distributions.kl_divergence(
        normal(torch.tensor(means[0, :, None]), torch.tensor(covariances[0, :, None])),
        normal(torch.tensor(means[1]), torch.tensor(covariances[1])),
    )
    np.testing.assert_allclose(divergences(old, new), expected.numpy())


def test_pca_on_a_sample_keeps_the_distances_of_a_plane(monkeypatch):
    monkeypatch.setattr(embeddings, "BLOCK_CELLS", 400)
    plane = STYLE[:, :2]
    dataset = replace(WRITTEN, x=np.float32(plane @ np.linalg.qr(STYLE[:8, :2])[0].T + 3))
    points = embeddings.embed(dataset, "pca", 2, np.random.default_rng(0))
    actual, expected = (np.linalg.norm(p - p[0], axis=1) for p in (points, plane))
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_the_seed_decides_and_the_cache_remembers(monkeypatch):
    first = clients(NOISE)
    (stored,) = cache_folder().glob("semantic/*.npy")
    stored.write_bytes(b"damaged")
    np.testing.assert_array_equal(clients(NOISE), first)
    for other in ({"seed": 1}, {"pool": 6}, {"dimensions": 2}, {"clustering": "gmm"}):
        assert (clients(NOISE, **other) != first).any()
    monkeypatch.delattr(semantic, "_partition")
    np.testing.assert_array_equal(clients(NOISE), first)


def test_an_own_embedding_counts_by_its_content(tmp_path):
    path = tmp_path / "vectors.npy"
    np.save(path, STYLE[::-1])
    assert not are_the_writers(clients(NOISE, embedding=str(path)))
    np.save(path, STYLE)
    assert are_the_writers(clients(NOISE, embedding=str(path)))


def test_a_network_sees_normalized_rgb_images(monkeypatch):
    network = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    network.pretrained_cfg = {"input_size": (3, 224, 224), "mean": [0.5] * 3, "std": [0.5, 0.25, 1]}
    monkeypatch.setattr(embeddings, "_pretrained", lambda name: network)
    grey = replace(NOISE, x=np.tile(np.uint8(51 * WRITER)[:, None, None, None], (1, 1, 4, 4)))
    assert are_the_writers(clients(grey, embedding="timm:pool"))
    (stored,) = cache_folder().glob("embeddings/*.npy")
    np.testing.assert_allclose(np.load(stored)[WRITER.argmax()], [0.6, 1.2, 0.3], rtol=1e-4)


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        (STYLE[:299], "population.embedding"),
        (STYLE * np.nan, "population.embedding"),
        (STYLE.astype(object), "population.embedding"),
    ],
)
def test_unusable_own_embeddings(vectors, message, tmp_path):
    np.save(tmp_path / "vectors.npy", vectors)
    with pytest.raises(InputError, match=message):
        clients(NOISE, embedding=str(tmp_path / "vectors.npy"))


@pytest.mark.parametrize(
    ("dataset", "keys", "message"),
    [
        (WRITTEN, {"pool": 101}, "population.pool"),
        (WRITTEN, {"embedding": "umap"}, "population.embedding"),
        (WRITTEN, {"embedding": "absent.npy"}, "population.embedding"),
        (WRITTEN, {"embedding": "timm:resnet18"}, "population.embedding"),
        (NOISE, {"embedding": "timm:resnet18"}, r"fedcmi-flwr\[pretrained\]"),
    ],
)
def test_refusals(dataset, keys, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match=message):
        clients(dataset, **keys)
