"""The engine that a job's options name."""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from fedcmi_flwr.engines.flower_run import FlowerRun, Resources
from fedcmi_flwr.helpers.global_state import quickly
from fedcmi_flwr.study.job import Job, Options
from fedcmi_flwr.wire.events import Listener

if TYPE_CHECKING:
    from fedcmi_flwr.engines.engine import Engine, Outcome

GPU_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")


def engine_of(options: Options, started: FlowerRun | None = None) -> "Engine":
    with quickly():  # these bring torch
        from fedcmi_flwr.engines.cluster import Cluster
        from fedcmi_flwr.engines.deployment import Deployment
        from fedcmi_flwr.engines.local import LocalEngine
        from fedcmi_flwr.engines.simulation import Simulation

    engines: dict[str, Engine] = {
        "local": LocalEngine(),
        "simulation": Simulation(started),
        "cluster": Cluster(),
        "deployment": Deployment(),
    }
    return engines[options.mode]


def launch(job: Job, listener: Listener) -> "Outcome":
    options = job.options
    # How many actors Ray needs is known without torch, unless there may be a GPU.
    on_cores = options.device == "cpu" or not any(Path(own).exists() for own in GPU_DRIVERS)
    early = options.mode == "simulation" and on_cores and not options.gpus_per_client
    with FlowerRun(Resources.of_cores(options)) if early else nullcontext() as started:
        engine = engine_of(options, started)
        engine.check(job)
        return engine.launch(job, listener)
