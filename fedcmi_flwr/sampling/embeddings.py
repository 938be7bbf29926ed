"""Each record as a short vector, near those of records that resemble it."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.data.cache import cached_array
from fedcmi_flwr.data.dataset import Dataset
from fedcmi_flwr.data.scaling import standardize
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.digests import file_digest
from fedcmi_flwr.study.data_keys import DataKeys
from fedcmi_flwr.study.keys import is_embedding_file

NETWORK = "timm:"
BLOCK_CELLS = 2**24  # the most numbers that PCA is fitted on, or that are converted at once
SMALLEST_SIDE = 64  # an ImageNet network halves a picture five times, so tiny ones are enlarged
BATCH_PIXELS = 2**19


def fingerprint(embedding: str) -> str:
    """Return what identifies an embedding: its name, or for a file its content."""
    if embedding == "pca" or embedding.startswith(NETWORK):
        return embedding
    if not is_embedding_file(embedding):
        raise InputError(
            f'population.embedding is "pca", "timm:NAME" or a .npy file, not {embedding!r}.'
        )
    try:
        return file_digest(embedding)
    except OSError as error:
        raise InputError(f"Cannot read population.embedding: {error}") from error


def embed(
    dataset: Dataset, embedding: str, dimensions: int, rng: np.random.Generator
) -> NDArray[np.float64]:
    """Return each record's first `dimensions` principal components of the named embedding."""
    if embedding == "pca":
        if dataset.x.dtype == np.int64:
            raise InputError(
                'population.embedding = "pca" would take token ids for quantities. Give a .npy '
                "file with a vector for each record."
            )
        # Otherwise the column with the largest units would decide a table's clusters alone.
        vectors = standardize(dataset, DataKeys(), np.arange(len(dataset.x))).x
    elif embedding.startswith(NETWORK):
        key = (dataset.hash, embedding, SMALLEST_SIDE)
        name = embedding.removeprefix(NETWORK)
        vectors = cached_array("embeddings", key, lambda: _network_features(dataset, name))
    else:
        vectors = _stored_vectors(Path(embedding), len(dataset.x))
    return _principal_components(vectors.reshape(len(vectors), -1), dimensions, rng)


def _principal_components(
    vectors: NDArray[Any], dimensions: int, rng: np.random.Generator
) -> NDArray[np.float64]:
    """Fit on a sample and project in blocks. Centre but do not whiten, as in Yuan et al."""
    from sklearn.utils.extmath import randomized_svd

    records, width = vectors.shape
    block = max(BLOCK_CELLS // width, 4 * dimensions)
    sample = _floats(vectors[np.sort(rng.permutation(records)[:block])])
    mean = sample.mean(axis=0)
    sample -= mean
    count = min(dimensions, *sample.shape)
    axes = randomized_svd(sample, count, random_state=int(rng.integers(2**32)))[2].T
    blocks = (_floats(vectors[start : start + block]) for start in range(0, records, block))
    return np.concatenate([(values - mean) @ axes for values in blocks]).astype(np.float64)


def _floats(values: NDArray[Any]) -> NDArray[np.float32]:
    return values / np.float32(255) if values.dtype == np.uint8 else values.astype(np.float32)


def _stored_vectors(path: Path, records: int) -> NDArray[Any]:
    where = f"population.embedding ({path.name})"
    try:
        vectors = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise InputError(f"{where} must be numbers saved by numpy.save: {error}") from error
    if vectors.dtype.kind not in "biuf" or vectors.shape[:1] != (records,) or not vectors.size:
        raise InputError(
            f"{where} is {vectors.dtype} of shape {vectors.shape}, but needs one row of numbers "
            f"for each of the {records:,} records."
        )
    if not np.isfinite([vectors.min(), vectors.max()]).all():
        raise InputError(f"{where} has missing or infinite values.")
    return vectors


def _network_features(dataset: Dataset, name: str) -> NDArray[np.float32]:
    """Return what a pretrained network computes before its classifier."""
    import torch

    if dataset.image_shape is None or dataset.image_shape[0] not in (1, 3):
        raise InputError(
            f'population.embedding = "{NETWORK}{name}" needs grey or RGB images. For other '
            'records use "pca", or your own .npy file.'
        )
    network = _pretrained(name)
    config = network.pretrained_cfg
    size = _picture_size(network, name, max(SMALLEST_SIDE, *dataset.image_shape[1:]))
    mean, sd = (torch.tensor(config[key]).view(-1, 1, 1) for key in ("mean", "std"))
    # The network expects [0, 1], and float images may have been normalized already.
    low, high = _floats(np.array([dataset.x.min(), dataset.x.max()]))
    low, high = min(float(low), 0.0), max(float(high), 1.0)
    batch = max(1, BATCH_PIXELS // math.prod(size))
    features = []
    with torch.inference_mode():
        for start in range(0, len(dataset.x), batch):
            pixels = torch.from_numpy(_floats(dataset.x[start : start + batch]))
            images = (pixels.reshape(-1, *dataset.image_shape) - low) / (high - low)
            images = torch.nn.functional.interpolate(images, size, mode="bilinear", antialias=True)
            features.append(network((images - mean) / sd).numpy())  # grey broadcasts to RGB
    return np.concatenate(features)


def _picture_size(network: Any, name: str, side: int) -> tuple[int, ...]:
    """Return a small square if the network takes one, which few declare, or else its own size."""
    import torch

    config = network.pretrained_cfg
    native = tuple(config["input_size"][-2:])
    small = [] if config.get("fixed_input_size") or side >= native[-1] else [(side, side)]
    for size in (*small, native):
        try:
            with torch.inference_mode():
                if network(torch.zeros(1, 3, *size)).isfinite().all():
                    return size
            problem = "its features are not finite"
        except (AssertionError, RuntimeError, ValueError) as error:
            problem = str(error)
    raise InputError(
        f"population.embedding: {name} fails on an RGB picture of {native[0]} x {native[1]} pixels "
        f"({problem}). Choose another network, or give your own .npy file."
    )


def _pretrained(name: str) -> Any:
    try:
        import timm
    except ImportError as error:
        raise InputError(
            'A pretrained embedding needs timm: pip install "fedcmi-flwr[pretrained]"'
        ) from error
    try:
        return timm.create_model(name, pretrained=True, num_classes=0).eval()
    except (RuntimeError, OSError, ValueError) as error:
        raise InputError(f"Cannot load population.embedding {name!r} from timm: {error}") from error
