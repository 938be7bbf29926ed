"""Fetches a ledger's records as images, from the data that it was trained on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.ledger import Ledger
from fedcmi_flwr.report import Images
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.study.keys import Study


def images_of(ledger: Path) -> Images:
    catalog, datasets = Catalog(), []
    for point in Ledger(ledger).manifest.points:
        study = Study.model_validate(point.study)
        dataset = catalog.population(study).dataset
        if dataset.hash != point.facts.data_hash:
            raise InputError(f"--data: {study.data.source} is not what the ledger was trained on")
        if dataset.image_shape is None:
            raise InputError(f"--data: the records of {study.data.source} are not images")
        datasets.append((dataset.x, dataset.image_shape))

    def fetch(point: int, records: Sequence[int]) -> NDArray[Any]:
        x, shape = datasets[point]
        return x[list(records)].reshape(-1, *shape)

    return fetch
