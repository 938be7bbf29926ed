"""What the manifest says of each point: its keys, what makes it this study, and its facts."""

from typing import Any

import numpy as np

from fedcmi_flwr.helpers.digests import file_digest
from fedcmi_flwr.helpers.nesting import flatten
from fedcmi_flwr.ledger import Facts, PointEntry
from fedcmi_flwr.sampling.designs import Seats
from fedcmi_flwr.sampling.pool_info import PoolInfo
from fedcmi_flwr.sampling.populations import Population
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.study.keys import Point, Study, is_embedding_file

PREVIEW_CLIENTS, PREVIEW_RECORDS = 16, 8
# These change no loss: how a file is read shows in the data's hash.
NOT_IDENTITY = (
    *(
        f"data.{key}"
        for key in ("source", "root", "separator", "decimal", "header_row", "encoding")
    ),
    *("design.runs", "design.draws", "evaluate.loss_range", "population.independent"),
)


def entry(
    job: Job, point: Point, pool_info: PoolInfo, privacy: dict[str, Any] | None
) -> PointEntry:
    study, keys = point.study, point.study.model_dump()
    if job.options.superlink:
        keys["data"]["source"] = "the nodes' own files"
    identity, facts = _identity(job, study, pool_info), _facts(study, pool_info, privacy)
    return PointEntry(point.settings, keys, identity, study.design.total_runs, facts)


def preview(population: Population) -> list[dict[str, Any]]:
    """What the report needs to picture some clients, which is ids and counts but no record."""
    pool_info, y = population.pool_info, population.dataset.y
    if pool_info.schema.classes is None:
        return []
    clients = Seats.of(population.study, pool_info, 0).clients[:PREVIEW_CLIENTS]
    return [
        {
            "client": pool_info.names[client] if pool_info.names else str(client),
            "labels": np.bincount(y[rows], minlength=pool_info.schema.outputs).tolist(),
            "records": rows[:PREVIEW_RECORDS].tolist(),
        }
        for client, rows in zip(clients, population.records(0, range(len(clients))), strict=True)
    ]


def _facts(study: Study, pool_info: PoolInfo, privacy: dict[str, Any] | None) -> Facts:
    schema, losses = pool_info.schema, pool_info.schema.losses
    if study.evaluate.loss_range:
        losses[schema.training_loss] = [*study.evaluate.loss_range]
    return Facts(
        data_hash=pool_info.data_hash,
        losses=losses,
        sampling=pool_info.sampling,
        pool=list(pool_info.names) or None,
        left_out=list(pool_info.left_out),
        scaling=pool_info.scaling,
        features=list(schema.features),
        classes=None if schema.classes is None else list(schema.classes),
        embedding=study.population.embedding if study.population.partition == "semantic" else None,
        privacy=privacy,
        warnings=list(pool_info.warnings),
    )


def _identity(job: Job, study: Study, pool_info: PoolInfo) -> dict[str, Any]:
    """What makes it this study: no run count, and hashes in place of paths.

    Keys at their defaults are left out, so that a key added later does not disown old ledgers.
    """
    given = flatten(study.model_dump(exclude_defaults=True))
    keys = {key: value for key, value in given if key not in NOT_IDENTITY}
    for section in ("model", "strategy"):
        name = keys.get(f"{section}.name", "")
        if code := job.code.get(name):
            keys[f"{section}.name"] = f"{name.rpartition(':')[2]} in code {code.digest}"
            if code.fine_digest:
                keys[f"{section}.digest"] = code.fine_digest
    if study.population.partition == "semantic" and is_embedding_file(study.population.embedding):
        keys["population.embedding"] = file_digest(study.population.embedding)
    return {**keys, "data hash": pool_info.data_hash}
