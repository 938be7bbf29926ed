"""`fedcmi federate`: a study's clients as real nodes on this machine, each with a file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from fedcmi_flwr.data.cache import cache_folder
from fedcmi_flwr.data.dataset import StoredLabel
from fedcmi_flwr.data.folders import client_name, data_files
from fedcmi_flwr.data.images import holds_images
from fedcmi_flwr.engines.deployment import check_job, run_on_nodes
from fedcmi_flwr.engines.processes import ProcessGroup
from fedcmi_flwr.engines.superlink import CONNECTION, Federation
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.ledger import LedgerWriter
from fedcmi_flwr.ledger.store import LOG
from fedcmi_flwr.models.records import passes_labels
from fedcmi_flwr.planning.plan import plan_simulation
from fedcmi_flwr.running.ending import FarLedger
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.sampling.designs import design_of
from fedcmi_flwr.study.data_keys import ON_NODES, DataKeys
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.wire.events import Event, Listener

MOST_NODES = 16  # each is three processes


def run_federation(job: Job, listener: Listener, rules: Mapping[str, Any]) -> Path | FarLedger:
    """Start a node for each client, train the job on them, and stop everything.

    Args:
        rules: For every node's config: "share" and "min-records".
    """
    out = Path(job.out or Path("ledgers", f"{job.study_file.name}-nodes")).absolute()
    catalog = Catalog()
    plan_simulation(job, catalog, lambda event: None)  # bad input is refused before Flower starts
    if len({(s.data.model_dump_json(), s.population.partition) for s in job.studies}) > 1:
        raise InputError("sweep: the nodes keep their data, so neither it nor its partition varies")
    with ProcessGroup() as group:
        configs, data = _nodes(job.studies, catalog, group.scratch)
        if len(configs) > MOST_NODES:
            raise InputError(
                f"a local federation has at most {MOST_NODES} nodes, not {len(configs)}"
            )
        changes: dict[str, Any] = {"population": {"partition": "natural"}}
        changes["data"] = dict(data) | {"source": ON_NODES}
        job = job.with_studies(study.changed(**changes) for study in job.studies)
        job = job.model_copy(update={"out": str(out)})
        job = job.with_options(superlink=CONNECTION, nodes=len(configs))
        check_job(job)
        with LedgerWriter.locked(out):
            pass  # a folder that cannot be a ledger is refused before Flower starts

        homes = cache_folder() / "nodes"
        listener(
            Event("note", f"Each node keeps its secret and its log of what it sent in {homes}")
        )
        listener(Event("status", f"Starting a SuperLink and {len(configs)} nodes"))
        federation = Federation(group, out / LOG)
        for config, key in zip(configs, federation.new_keys(len(configs)), strict=True):
            folder = homes / quote(config["name"], safe=" ")
            federation.start_node({**config, **rules, "folder": str(folder)}, key)
        return run_on_nodes(job, group, federation.env, out / LOG, listener)


def _nodes(
    studies: list[Study], catalog: Catalog, scratch: Path
) -> tuple[list[dict[str, str]], DataKeys]:
    """Return each node's config, and the keys with which they all read their data."""
    data, source = studies[0].data, Path(studies[0].data.source)
    clients = catalog.population(studies[0]).pool_info.names
    if source.is_dir() and not holds_images(source, data):
        names = data_files(source, data)
        if len(set(names.values())) == len(names):
            return [{"data": str(file), "name": name} for file, name in names.items()], data
    if (
        source.exists()
        and studies[0].population.partition == "natural"
        and len(clients) <= MOST_NODES
    ):
        return [{"data": str(source), "name": name, "client": name} for name in clients], data
    files, data = _split(studies, catalog, scratch)
    return [{"data": str(file), "name": client_name(file)} for file in files], data


def _split(studies: list[Study], catalog: Catalog, folder: Path) -> tuple[list[Path], DataKeys]:
    """Give each client of the largest point's first draw a file of its own."""
    study = max(studies, key=lambda s: (s.population.clients, s.population.samples))
    population = catalog.population(study)
    dataset, files = population.dataset, []
    has_stored_form = dataset.stored_label != StoredLabel() and any(map(passes_labels, studies))
    is_encoded = population.scaling != "none" or dataset.vocabulary or has_stored_form
    if is_encoded or dataset.task == "segmentation":
        raise InputError(
            "data.source: real nodes encode such data themselves, so name a folder with a file for "
            f"each node, or a file with at most {MOST_NODES} clients"
        )
    seats = len(design_of(study).assign(population.pool_info, 0))
    for seat, rows in enumerate(population.records(0, range(seats))):
        y = np.take(dataset.classes, dataset.y[rows]) if dataset.classes else dataset.y[rows]
        arrays: dict[str, Any] = {name: more[rows] for name, more in dataset.more.items()}
        files.append(folder / f"client-{seat:02d}.npz")
        np.savez(files[-1], x=dataset.x[rows], y=y, **arrays)
    keys = DataKeys(
        task=None if dataset.classes else dataset.task,
        classes=list(dataset.classes) if dataset.classes else None,
        inputs="pixels" if dataset.pixels else study.data.inputs,
        duplicates="keep",  # the whole data set has been through that question
        batch=dict(dataset.batch),
    )
    return files, keys
