"""What a ledger, or a node, needs to know of a population's records without holding any."""

from typing import Any

import numpy as np

from fedcmi_flwr.helpers.digests import file_digest
from fedcmi_flwr.sampling.designs import design_of
from fedcmi_flwr.sampling.populations import Population
from fedcmi_flwr.study.keys import is_embedding_file

PREVIEW_CLIENTS, PREVIEW_RECORDS = 16, 8
TRIVIAL_DRAWS = 16


def digest(population: Population) -> str:
    """Return a hash of every file that decides a draw's records."""
    keys = population.study.population
    is_file = keys.partition == "semantic" and is_embedding_file(keys.embedding)
    return population.data_hash + (file_digest(keys.embedding) if is_file else "")


def preview(population: Population) -> list[dict[str, Any]]:
    """Return the row numbers and label counts from which the report plots some clients."""
    pool, y = population.pool_info, population.dataset.y
    if pool.schema.classes is None:
        return []
    clients = design_of(population.study).assign(pool, 0).clients[:PREVIEW_CLIENTS]
    return [
        {
            "client": pool.names[client] if pool.names else str(client),
            "labels": np.bincount(y[rows], minlength=pool.schema.outputs).tolist(),
            "records": rows[:PREVIEW_RECORDS].tolist(),
        }
        for client, rows in zip(clients, population.records(0, range(len(clients))), strict=True)
    ]


def trivial_risks(population: Population) -> dict[str, float]:
    """Return each loss's least risk for a model that ignores its input, on the first draws."""
    study, dataset, design = population.study, population.dataset, design_of(population.study)
    draws = design.draw(design.runs(population.pool_info) - 1) + 1
    if study.population.is_pool and not study.design.is_supersample:
        draws = 1  # each has every record
    seats = range(len(design.assign(population.pool_info, 0)))
    rows = [
        held
        for draw in range(min(draws, TRIVIAL_DRAWS))
        for held in population.records(draw, seats)
    ]
    y = dataset.y[np.concatenate(rows)]
    if dataset.task == "regression":
        return {"squared": float(y.var(axis=0, dtype=np.float64).sum()) * dataset.label_scale**2}
    if dataset.task == "multi-label":
        positive = y.mean(axis=0, dtype=np.float64)
        shares = np.stack([positive, 1 - positive], axis=1)
    else:  # each record counts once, however many targets it has
        y = y.reshape(len(y), -1)
        weights = (y >= 0) / (y >= 0).sum(axis=1, keepdims=True)
        shares = np.bincount(y.clip(0).ravel(), weights.ravel())[None] / len(y)
    entropy = -(shares * np.log(np.where(shares > 0, shares, 1))).sum(axis=1)
    return {"error": float(1 - shares.max(axis=1).mean()), "cross_entropy": float(entropy.mean())}
