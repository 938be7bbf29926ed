"""The ClientApp: Flower's messages in, a host's answers out."""

import functools
import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.sampling.catalog import Catalog, NodeCatalog
from fedcmi_flwr.study.job import JOB_FILE, Job
from fedcmi_flwr.wire.messages import pack_arrays, unpack_orders

if TYPE_CHECKING:
    from fedcmi_flwr.clients.node import Node

if TYPE_CHECKING:
    pass


@dataclass(frozen=True)
class Site:
    """The job that a node works on, and the data that it may read."""

    job: Job
    catalog: Catalog
    processes: int = 1  # that share this machine's memory budget

    @functools.cached_property
    def host(self) -> "Node":
        # Importing torch takes seconds, which Ray's start and a node's census need not wait for.
        from fedcmi_flwr.clients.node import Node

        return Node(self.job, self.catalog, self.processes)


def make_app(find_site: Callable[[Message, Context], Site]) -> ClientApp:
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        stack = str(message.content.config_records["config"]["stack"])
        answers = find_site(message, context).host.train(unpack_orders(message.content), stack)
        return Message(pack_arrays(answers), reply_to=message)

    @app.evaluate()
    def evaluate(message: Message, context: Context) -> Message:
        answers = find_site(message, context).host.evaluate(unpack_orders(message.content))
        return Message(pack_arrays(answers), reply_to=message)

    @app.query()
    def pool_info(message: Message, context: Context) -> Message:
        site = find_site(message, context)
        counts = [asdict(site.catalog.population(study).pool_info) for study in site.job.studies]
        content = RecordDict({"census": ConfigRecord({"points": json.dumps(counts)})})
        return Message(content, reply_to=message)

    return app


def node_site(message: Message, context: Context) -> Site:
    """Only a simulated node, which is a Ray actor, lets a message say what to read."""
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        return _simulated_site(str(message.content.config_records["config"]["job"]))
    if "data" not in context.node_config:
        raise InputError("""it has no data: start it with --node-config 'data="/path/file.npz"'""")
    if not JOB_FILE.is_file():
        raise InputError("a study on real nodes is started with `fedcmi run --superlink`")
    file = Path(str(context.node_config["data"]))
    catalog = NodeCatalog(file, str(context.node_config.get("name", file.stem)))
    return Site(Job.model_validate_json(JOB_FILE.read_bytes()), catalog)


@functools.lru_cache(maxsize=1)
def _simulated_site(text: str) -> Site:
    job = Job.model_validate_json(text)
    job.enter_folder()
    # A plain `flwr run` tells the fraction only to Ray.
    given = sys.modules["ray"].get_runtime_context().get_assigned_resources()
    here = None if job.options.ray_address else job.options.nodes
    job = job.with_options(gpus_per_client=given.get("GPU"))
    return Site(job, Catalog(), processes=here or os.cpu_count() or 1)
