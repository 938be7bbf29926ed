"""The first recipe: our federation of a torch model, on the engine that the options name."""

from fedcmi_flwr.clients.devices import gpus_for, no_gpu, within_cores
from fedcmi_flwr.engines import cluster, local, simulation
from fedcmi_flwr.engines.cost import estimate_cost
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.planning.plan import ModelPlan, plan_simulation
from fedcmi_flwr.running.recipe import Cost, RunId
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.wire.events import Event, Listener


class ModelRecipe:
    """Simulates clients from the data in a catalog. Real nodes are planned for in `deployment`."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    @within_cores()
    def plan(self, job: Job, listener: Listener) -> ModelPlan:
        if job.options.ray_address:
            cluster.check_address(job.options.ray_address)
        elif not (gpus := gpus_for(job.options)).count:
            if job.options.gpus_per_client:
                raise InputError(f"--gpus-per-client: {no_gpu(gpus)}. Leave it out to use the CPU.")
            if gpus.fault:
                listener(Event("note", f"Training on the CPU: {no_gpu(gpus)}"))
        return plan_simulation(job, self._catalog, listener)

    @within_cores()
    def train(self, plan: ModelPlan, listener: Listener) -> None:
        options = plan.job.options
        if options.engine == "local":
            local.train(plan, self._catalog, listener)
        else:
            self._catalog.keep([])  # the nodes read the data themselves
            gpus = 0 if options.ray_address else gpus_for(options).count
            simulation.train(plan, simulation.Actors.of(options, gpus), listener)

    @within_cores()
    def cost(self, plan: ModelPlan, runs: list[RunId], further: list[RunId]) -> Cost:
        return estimate_cost(plan, self._catalog, runs, further)
