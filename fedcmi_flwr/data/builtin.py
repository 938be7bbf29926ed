"""The data sets that a study can name without a path."""

import contextlib
import io
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.data.cache import cache_folder
from fedcmi_flwr.data.dataset import Dataset
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.data_keys import DataKeys
from fedcmi_flwr.study.seeds import Purpose, generator

_IDX = "train-images-idx3-ubyte, train-labels-idx1-ubyte and the two t10k files, unzipped,"
# For each source: torchvision's class, and what to put where when it cannot be downloaded.
_DOWNLOADS = {
    "mnist": ("MNIST", _IDX, "MNIST/raw"),
    "fashion-mnist": ("FashionMNIST", _IDX, "FashionMNIST/raw"),
    "qmnist": ("QMNIST", "the qmnist-train and qmnist-test files, unzipped,", "QMNIST/raw"),
    "cifar10": ("CIFAR10", "cifar-10-python.tar.gz", "."),
}
GAUSSIAN_SHAPE = (4000, 64, 8)  # clients, records each, dimensions


def load(data: DataKeys) -> Dataset:
    if data.source == "digits":
        return _digits()
    if data.source == "gaussian":
        return _gaussian()
    return _download(data.source, Path(data.root) if data.root else cache_folder() / "data")


def as_images(x: NDArray[Any]) -> tuple[NDArray[Any], tuple[int, ...] | None]:
    """Put images channels-first, as torch expects, and give their shape if that is what x holds."""
    if x.ndim == 3 and x.dtype == np.uint8:
        x = x[:, None]
    elif x.ndim == 4 and x.shape[3] in (1, 3) and x.shape[1] not in (1, 3):
        x = np.ascontiguousarray(x.transpose(0, 3, 1, 2))
    return x, x.shape[1:] if x.ndim == 4 and x.shape[1] in (1, 3) else None


def _digits() -> Dataset:
    # Read without importing scikit-learn, which would add seconds to the start of every process.
    file = metadata.distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(file), delimiter=",")
    x, y = table[:, :-1], table[:, -1]
    return Dataset(
        (x / 16).astype(np.float32), y.astype(np.int64), tuple("0123456789"), image_shape=(1, 8, 8)
    )


def _gaussian() -> Dataset:
    """Clients with means from N(0, I) and labels from N(mean, I): the setting of Theorem 6.1.

    The one input is always 0, so a linear model's output is its bias: an estimate of the mean.
    """
    clients, records, dimensions = GAUSSIAN_SHAPE
    rng = generator(0, Purpose.SOURCE)
    y = rng.normal(size=(clients, 1, dimensions)) + rng.normal(size=GAUSSIAN_SHAPE)
    return Dataset(
        x=np.zeros((clients * records, 1), np.float32),
        y=y.reshape(-1, dimensions).astype(np.float32),
        classes=None,
        task="regression",
        client=np.repeat(np.arange(clients), records).astype("U4"),
    )


def _download(source: str, root: Path) -> Dataset:
    """The training and test parts as one set, since a study makes its own splits."""
    from torchvision import datasets

    name, files, folder = _DOWNLOADS[source]
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            parts = [getattr(datasets, name)(root, train=t, download=True) for t in (True, False)]
    except (RuntimeError, OSError):
        raise InputError(
            f"data.source: {source} could not be downloaded. Put {files} in {root / folder}, "
            "or set data.root to the torchvision folder that has them."
        ) from None
    x, image_shape = as_images(np.concatenate([np.asarray(part.data) for part in parts]))
    y = np.concatenate([np.asarray(part.targets) for part in parts]).astype(np.int64)
    writers = None
    if source == "qmnist":  # its labels have eight columns
        y, writers = y[:, 0], y[:, 2].astype(str)
    classes = tuple("0123456789" if source in ("mnist", "qmnist") else parts[0].classes)
    return Dataset(x, y, classes, client=writers, image_shape=image_shape, pixels=True)
