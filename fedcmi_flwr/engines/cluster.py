"""Checks of a Ray cluster, whose hosts must all hold the same code and data."""

import hashlib
from typing import TYPE_CHECKING, Any

from fedcmi_flwr import __version__
from fedcmi_flwr.engines.submit import source_files
from fedcmi_flwr.engines.superlink import is_listening
from fedcmi_flwr.errors import InputError, NodeLostError
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.sampling.summaries import digest
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.wire.events import Event, Listener

if TYPE_CHECKING:
    from fedcmi_flwr.planning.plan import ModelPlan


def check_address(address: str) -> None:
    """Refuse an address that Flower would try to join for ever."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"--ray-address: expected HOST:PORT, not {address}")
    if not is_listening(host, int(port)):
        raise InputError(f"--ray-address: nothing answers at {address}")


def check_hosts(plan: "ModelPlan", gpus_each: float, listener: Listener) -> int:
    """Refuse hosts with other code or data, and return how many actors Flower makes on them.

    Flower ships no code to a host, and a message cannot address one. A pinned task can.
    """
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    hosts = [host for host in ray.nodes() if host["Alive"] and host["Resources"].get("CPU")]
    listener(Event("status", f"Checking the code and data on {len(hosts)} hosts"))
    code, remedy = code_hash(), f"Install the same fedcmi-flwr {__version__}, and restart its Ray."
    from_files = [] if plan.job.datasets else plan.points  # data from Python comes with the job
    data = [(point.study.model_dump_json(), point.setup.data) for point in from_files]

    def inspect_host() -> str:  # nested, so that Ray sends it to a host that lacks this package
        try:
            from fedcmi_flwr.engines.cluster import code_hash, find_other_data
        except ImportError as error:
            return f"cannot import fedcmi ({error}). {remedy}"
        return find_other_data(data) if code_hash() == code else f"has other fedcmi code. {remedy}"

    task: Any = ray.remote(num_cpus=0)(inspect_host)  # the actors already hold every CPU
    pins = [NodeAffinitySchedulingStrategy(host["NodeID"], soft=False) for host in hosts]
    try:
        problems = ray.get([task.options(scheduling_strategy=pin).remote() for pin in pins])
    except ray.exceptions.RayError as error:
        raise NodeLostError(f"a host was lost while it was being checked: {error}") from error
    if lines := [
        f"host {host['NodeManagerHostname']} ({host['NodeManagerAddress']}) {problem}"
        for host, problem in zip(hosts, problems, strict=True)
        if problem
    ]:
        raise InputError("\n".join(lines))

    sizes = [(host["Resources"]["CPU"], host["Resources"].get("GPU", 0)) for host in hosts]
    has_gpus = any(gpus for _, gpus in sizes)
    if gpus_each and not has_gpus:
        raise InputError("the Ray cluster has no GPU to give a client")
    if has_gpus and not gpus_each and plan.job.options.device == "auto":
        listener(Event("note", "The cluster has GPUs. To use them, add --gpus-per-client."))
    return sum(int(min(cpus, gpus / gpus_each) if gpus_each else cpus) for cpus, gpus in sizes)


def code_hash() -> str:
    """Hash this package's source."""
    files = (name.encode() + file.read_bytes() for name, file in source_files().items())
    return hashlib.sha256(b"".join(files)).hexdigest()


def find_other_data(data: list[tuple[str, str]]) -> str:
    """Describe where this host differs from pairs of a study's JSON and its data's digest."""
    catalog = Catalog()
    for text, wanted in data:
        study = Study.model_validate_json(text)
        remedy = f"Copy {study.data.source} to the same place there."
        catalog.keep([study])
        try:
            if digest(catalog.population(study)) != wanted:
                return f"has other data. {remedy}"
        except InputError as error:
            return f"cannot read the data ({error}). {remedy}"
    return ""
