"""`fedcmi federate`: a SuperLink and real SuperNodes on loopback, with TLS and node keys."""

import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from fedcmi_flwr.data.dataset import StoredLabel
from fedcmi_flwr.data.folders import client_name, data_files
from fedcmi_flwr.data.images import holds_images
from fedcmi_flwr.engines.credentials import make_certificate, make_node_key
from fedcmi_flwr.engines.deployment import Deployment, run_on
from fedcmi_flwr.engines.engine import Outcome
from fedcmi_flwr.engines.plan import plan_simulation
from fedcmi_flwr.engines.processes import Log, ProcessGroup
from fedcmi_flwr.engines.submit import Submission
from fedcmi_flwr.engines.superlink import free_port, private_environment, start_link
from fedcmi_flwr.errors import InputError, RunError
from fedcmi_flwr.ledger import LedgerWriter
from fedcmi_flwr.ledger.store import LOG
from fedcmi_flwr.models.records import passes_labels
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.sampling.designs import design_of
from fedcmi_flwr.study.data_keys import DataKeys
from fedcmi_flwr.study.job import ON_NODES, Job
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.wire.events import Event, Listener

MOST_NODES = 16  # each is three processes


class Federation:
    def __init__(self, group: ProcessGroup, log: Log) -> None:
        self._group, self._log = group, log
        self._certificate = make_certificate(group.scratch)
        public, private = str(self._certificate.public), str(self._certificate.private)
        flags = ["--ssl-ca-certfile", public, "--ssl-certfile", public, "--ssl-keyfile", private]
        flags += ["--enable-supernode-auth", "--database", str(group.scratch / "state.db")]
        env = private_environment(group.scratch)
        self.link, self._address = start_link(group, env, log, flags, self._certificate.public)

    def new_keys(self, count: int) -> list[Path]:
        """Private keys whose public halves the SuperLink knows."""
        keys = [self._group.scratch / f"node-{number}" for number in range(count)]
        commands = [["flwr", "supernode", "register", str(make_node_key(key))] for key in keys]
        for process in [self._group.start(c, self.link.env, self._log) for c in commands]:
            if process.wait():
                raise RunError(f"a node's key could not be registered. See {self._log.path}")
        return keys

    def start_node(
        self, data: Path, key: Path, env: Mapping[str, str] | None = None, *, name: str = ""
    ) -> "subprocess.Popen[str]":
        config = key.with_suffix(".toml")
        settings = {"data": str(data), "name": name or client_name(data)}
        config.write_text(tomli_w.dumps(settings), encoding="utf-8")
        command = [
            *("flower-supernode", "--superlink", self._address, "--port", str(free_port())),
            *("--root-certificates", str(self._certificate.public)),
            *("--auth-supernode-private-key", str(key), "--node-config", str(config)),
        ]
        own = {"FLWR_HOME": f"{key}-home", "OMP_NUM_THREADS": "1", **(env or {})}
        return self._group.start(command, {**self.link.env, **own}, self._log)


def run_federation(job: Job, listener: Listener) -> Outcome:
    out = job.out or str(Path("ledgers", f"{job.study_file.name}-nodes").absolute())
    catalog = Catalog()
    plan_simulation(job, catalog, lambda event: None)  # bad input is refused before Flower starts
    if len({(own.data.model_dump_json(), own.population.partition) for own in job.studies}) > 1:
        raise InputError(
            "sweep: the nodes keep one data set, so it cannot be swept, nor its partition"
        )
    with ProcessGroup() as group:
        source = Path(job.studies[0].data.source)
        if source.is_dir() and not holds_images(source, job.studies[0].data):
            data = job.studies[0].data
            names = data_files(source, data)
            files = list(names)
            if len(set(names.values())) < len(files):
                raise InputError("data.source: a local federation takes one file for each client")
        else:
            files, data = _split(job.studies, catalog, group.scratch)
            names = {file: client_name(file) for file in files}
        if len(files) > MOST_NODES:
            raise InputError(f"a local federation has at most {MOST_NODES} nodes, not {len(files)}")
        job = _on_nodes(job, data, out, len(files))
        Deployment().check(job)
        with LedgerWriter.locked(Path(out)):
            pass  # a folder that cannot be a ledger is refused before Flower starts
        listener(Event("status", f"Starting a SuperLink and {len(files)} nodes"))
        log = Log(Path(out, LOG))
        federation = Federation(group, log)
        for file, key in zip(files, federation.new_keys(len(files)), strict=True):
            federation.start_node(file, key, name=names[file])
        return run_on(Submission(group, federation.link, log), job, listener)


def _split(studies: list[Study], catalog: Catalog, folder: Path) -> tuple[list[Path], DataKeys]:
    """Give each client of the largest point's first draw a file of its own."""
    study = max(studies, key=lambda own: (own.population.clients, own.population.samples))
    population = catalog.population(study)
    dataset, files = population.dataset, []
    if population.scaling != "none":
        raise InputError(
            "data.source: real nodes scale a table themselves, so name a folder with a file for "
            "each node, and declare data.scaling"
        )
    if dataset.vocabulary:
        raise InputError("data.source: real nodes cut texts themselves, so name a folder of files")
    has_stored_form = dataset.stored_label != StoredLabel() and any(map(passes_labels, studies))
    if dataset.task == "segmentation" or has_stored_form:
        raise InputError(
            "data.source: real nodes read such labels themselves, so name a folder with a file "
            "for each node"
        )
    seats = len(design_of(study).assign(population.pool_info, 0))
    for seat, rows in enumerate(population.records(0, range(seats))):
        y = np.take(dataset.classes, dataset.y[rows]) if dataset.classes else dataset.y[rows]
        arrays: dict[str, Any] = {name: own[rows] for name, own in dataset.more.items()}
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


def _on_nodes(job: Job, data: DataKeys, out: str, nodes: int) -> Job:
    keys = dict(data) | {"source": ON_NODES}
    job = job.with_studies(lambda own: own.changed(data=keys, population={"partition": "natural"}))
    return job.model_copy(update={"out": out}).with_options(superlink="fedcmi", nodes=nodes)
