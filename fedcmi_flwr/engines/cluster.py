"""The ServerApp's view of a Ray cluster: do all hosts hold the same code and data?"""

import time
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fedcmi_flwr import __version__
from fedcmi_flwr.engines.bundle import code_hash
from fedcmi_flwr.engines.plan import Plan
from fedcmi_flwr.engines.superlink import START_SECONDS
from fedcmi_flwr.errors import InputError, NodeLostError, RunError


def working_hosts() -> list[dict[str, Any]]:
    deadline = time.monotonic() + START_SECONDS
    while not ray.is_initialized():  # Flower connects in another thread, and tries for ever
        if time.monotonic() > deadline:
            raise RunError(f"the Ray cluster could not be joined within {START_SECONDS} s")
        time.sleep(0.1)
    return [host for host in ray.nodes() if host["Alive"] and host["Resources"].get("CPU")]


def count_actors(hosts: list[dict[str, Any]], gpus_each: float) -> int:
    """How many actors Flower makes, at one CPU and `gpus_each` apiece."""

    def on(has: dict[str, float]) -> int:
        return int(min(has["CPU"], has.get("GPU", 0) / gpus_each) if gpus_each else has["CPU"])

    return sum(on(host["Resources"]) for host in hosts)


def check_hosts(plan: Plan, hosts: list[dict[str, Any]]) -> None:
    """Flower ships no code to a worker, and a message cannot address one. A pinned task can."""

    # Nested, so that Ray sends the function itself to a host that may lack this package.
    def inspect_host(job_text: str, wanted_code: str, wanted_data: list[str]) -> tuple[str, str]:
        try:
            from fedcmi_flwr.engines.bundle import code_hash
        except ImportError as error:
            return "code", f"cannot import fedcmi ({error})"
        if code_hash() != wanted_code:
            return "code", f"has other fedcmi code ({code_hash()}, not {wanted_code})"
        from fedcmi_flwr.errors import InputError
        from fedcmi_flwr.sampling.catalog import Catalog
        from fedcmi_flwr.study.job import Job

        catalog = Catalog()
        for study, wanted in zip(
            Job.model_validate_json(job_text).studies, wanted_data, strict=True
        ):
            try:
                if catalog.population(study).dataset.hash != wanted:
                    return study.data.source, "has other data"
            except InputError as error:
                return study.data.source, f"cannot read the data ({error})"
        return "", ""

    task: Any = ray.remote(inspect_host)
    wanted = (plan.job.model_dump_json(), code_hash(), [c.data_hash for c in plan.pools])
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
