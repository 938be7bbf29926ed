"""The engine that a job's options name."""

from fedcmi_flwr.engines.cluster import Cluster
from fedcmi_flwr.engines.deployment import Deployment
from fedcmi_flwr.engines.engine import Engine, Outcome
from fedcmi_flwr.engines.local import Local
from fedcmi_flwr.engines.simulation import Simulation
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.wire.events import Listener

ENGINES: dict[str, Engine] = {
    "local": Local(),
    "simulation": Simulation(),
    "cluster": Cluster(),
    "deployment": Deployment(),
}


def launch(job: Job, listener: Listener) -> Outcome:
    engine = ENGINES[job.options.mode]
    engine.check(job)
    return engine.launch(job, listener)
