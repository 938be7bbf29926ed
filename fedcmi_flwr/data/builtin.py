"""The data sets that a study can name without a path."""

import contextlib
import io
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import numpy as np

from fedcmi_flwr.data.arrays import channels_first, image_shape
from fedcmi_flwr.data.batch import batch_of
from fedcmi_flwr.data.cache import cache_folder
from fedcmi_flwr.data.dataset import Dataset
from fedcmi_flwr.data.labels import no_labels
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
        dataset = _digits()
    elif data.source == "gaussian":
        dataset = _gaussian()
    else:
        root = Path(data.root) if data.root else cache_folder() / "data"
        dataset = replace(_download(data.source, root), pixels=data.inputs != "raw")
    if data.task == "unlabelled":
        dataset = replace(dataset, y=no_labels(len(dataset.y)), classes=None, task="unlabelled")
    return replace(dataset, batch=batch_of(data, {}))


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
    x = channels_first(np.concatenate([np.asarray(part.data) for part in parts]))
    y = np.concatenate([np.asarray(part.targets) for part in parts]).astype(np.int64)
    writers = None
    if source == "qmnist":  # its labels have eight columns
        y, writers = y[:, 0], y[:, 2].astype(str)
    classes = tuple("0123456789" if source in ("mnist", "qmnist") else parts[0].classes)
    return Dataset(x, y, classes, client=writers, image_shape=image_shape(x))
