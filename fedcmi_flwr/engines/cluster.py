"""A simulation on a Ray cluster, whose hosts must all hold the same code and data."""

import hashlib
from dataclasses import replace
from typing import Any

from flwr.serverapp import Grid

from fedcmi_flwr import __version__
from fedcmi_flwr.engines.flower_run import Resources
from fedcmi_flwr.engines.plan import Plan
from fedcmi_flwr.engines.simulation import Simulation
from fedcmi_flwr.engines.submit import source_files
from fedcmi_flwr.engines.superlink import is_listening
from fedcmi_flwr.errors import InputError, NodeLostError
from fedcmi_flwr.strategies.placement import SimulatedNodes
from fedcmi_flwr.strategies.rounds import Connection
from fedcmi_flwr.study.job import Job, Options
from fedcmi_flwr.wire.events import Event, Listener

CLUSTER_NODES = 256  # the ServerApp uses as many of them as there turn out to be actors
Host = dict[str, Any]  # as `ray.nodes()` has them


class Cluster(Simulation):
    def check(self, job: Job) -> None:
        address = job.options.ray_address or ""
        host, _, port = address.rpartition(":")
        if not host or not port.isdecimal() or int(port) > 65535:
            raise InputError(f"--ray-address: expected HOST:PORT, not {address}")
        if not is_listening(host, int(port)):
            raise InputError(f"--ray-address: nothing answers at {address}")

    def resources(self, options: Options) -> Resources:
        # At 0.4, Flower would make five actors for two GPUs, and Ray could place only four.
        fraction = options.gpus_per_client
        share = 1 / int(1 / fraction) if fraction else float(options.device == "cuda")
        return Resources(options.nodes or CLUSTER_NODES, 1, share, None)

    def environment(self, options: Options) -> dict[str, str]:
        return {"RAY_ADDRESS": options.ray_address or "", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}

    def connect(self, given: Plan, grid: Grid, listener: Listener) -> tuple[Plan, Connection]:
        import ray

        plan, connection = super().connect(given, grid, listener)
        hosts = [host for host in ray.nodes() if host["Alive"] and host["Resources"].get("CPU")]
        listener(Event("status", f"Checking the code and data on {len(hosts)} hosts"))
        _check_hosts(plan, hosts)
        options = plan.job.options
        gpus_each = self.resources(options).gpus_each
        if options.device == "auto" and not gpus_each and _count_actors(hosts, 1):
            listener(Event("note", "The cluster has GPUs. To use them, add --gpus-per-client."))
        if not (actors := _count_actors(hosts, gpus_each)):
            raise InputError("the Ray cluster has no GPU to give a client")
        nodes = sorted(grid.get_node_ids())[:actors]
        return plan, replace(connection, placement=SimulatedNodes(nodes))


def code_hash() -> str:
    digest = hashlib.sha256()
    for name, file in source_files().items():
        digest.update(name.encode() + file.read_bytes())
    return digest.hexdigest()[:12]


def _count_actors(hosts: list[Host], gpus_each: float) -> int:
    """How many actors Flower makes, at one CPU and `gpus_each` apiece."""

    def on(has: dict[str, float]) -> int:
        return int(min(has["CPU"], has.get("GPU", 0) / gpus_each) if gpus_each else has["CPU"])

    return sum(on(host["Resources"]) for host in hosts)


def _check_hosts(plan: Plan, hosts: list[Host]) -> None:
    """Flower ships no code to a worker, and a message cannot address one. A pinned task can."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # Nested, so that Ray sends the function itself to a host that may lack this package.
    def inspect_host(wanted_code: str, wanted_data: list[tuple[str, str]]) -> tuple[str, str]:
        try:
            from fedcmi_flwr.engines.cluster import code_hash
        except ImportError as error:
            return "code", f"cannot import fedcmi ({error})"
        if code_hash() != wanted_code:
            return "code", f"has other fedcmi code ({code_hash()}, not {wanted_code})"
        from fedcmi_flwr.errors import InputError
        from fedcmi_flwr.sampling.catalog import Catalog
        from fedcmi_flwr.sampling.summaries import digest
        from fedcmi_flwr.study.keys import Study

        catalog = Catalog()
        for text, wanted in wanted_data:
            catalog.keep([study := Study.model_validate_json(text)])
            try:
                if digest(catalog.population(study)) != wanted:
                    return study.data.source, "has other data"
            except InputError as error:
                return study.data.source, f"cannot read the data ({error})"
        return "", ""

    task: Any = ray.remote(inspect_host)
    # Data from Python comes with the job, so no host needs a copy.
    from_files = [] if plan.job.datasets else plan.points
    data = [(point.study.model_dump_json(), point.setup.data) for point in from_files]
    wanted = code_hash(), data
    pinned = [NodeAffinitySchedulingStrategy(host["NodeID"], soft=False) for host in hosts]
    # The actors already hold every CPU, so the tasks ask for none.
    tasks = [task.options(num_cpus=0, scheduling_strategy=p).remote(*wanted) for p in pinned]
    try:
        found = ray.get(tasks)
    except ray.exceptions.RayError as error:
        raise NodeLostError(f"a host was lost while it was being checked: {error}") from error
    problems = []
    for host, (subject, problem) in zip(hosts, found, strict=True):
        remedy = f"Copy {subject} to the same place there."
        if subject == "code":
            remedy = f"Install the same fedcmi-flwr {__version__} there, and restart its Ray."
        if problem:
            name = f"{host['NodeManagerHostname']} ({host['NodeManagerAddress']})"
            problems.append(f"host {name} {problem}. {remedy}")
    if problems:
        raise InputError("\n".join(problems))
