"""What the manifest says of each point: its keys, what makes it this study, and its facts."""

from typing import Any

import numpy as np

from fedcmi_flwr.ledger import Facts, PointEntry
from fedcmi_flwr.sampling.designs import sampler
from fedcmi_flwr.sampling.pool_info import PoolInfo
from fedcmi_flwr.sampling.populations import Population
from fedcmi_flwr.study.identity import digest_of, identity_of
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.study.keys import Point, Study

PREVIEW_CLIENTS, PREVIEW_RECORDS = 16, 8


def entry(
    job: Job, point: Point, pool_info: PoolInfo, privacy: dict[str, Any] | None
) -> PointEntry:
    study, keys = point.study, point.study.model_dump()
    if job.options.superlink:
        keys["data"]["source"] = "the nodes' own files"
    identity, facts = (
        identity_of(study, job.code, pool_info.data_hash),
        _facts(study, pool_info, privacy),
    )
    return PointEntry(
        point.settings, keys, identity, study.design.total_runs, facts, digest_of(identity)
    )


def preview(population: Population) -> list[dict[str, Any]]:
    """What the report needs to picture some clients, which is ids and counts but no record."""
    pool_info, y = population.pool_info, population.dataset.y
    if pool_info.schema.classes is None:
        return []
    clients = sampler(population.study).seats(pool_info, 0).clients[:PREVIEW_CLIENTS]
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
        training_loss=schema.training_loss,
        design=sampler(study).facts,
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
