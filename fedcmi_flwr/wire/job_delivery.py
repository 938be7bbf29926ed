"""How a job reaches the nodes: once, since users' code and data in it can be large."""

from pathlib import Path

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.job import Job

JOB_FILE = Path(__file__).with_name("job.json")  # in the Flower app that real nodes are sent


def from_app() -> Job:
    if not JOB_FILE.is_file():
        raise InputError("a study on real nodes is started with `fedcmi run --superlink`")
    return Job.model_validate_json(JOB_FILE.read_bytes())


def to_ray(job: Job) -> bytes:
    """Put it in Ray's store, and give the short ticket that simulated nodes fetch it by."""
    import ray

    return ray.cloudpickle.dumps(ray.put(job))


def from_ray(ticket: bytes) -> Job:
    import ray

    return ray.get(ray.cloudpickle.loads(ticket))
