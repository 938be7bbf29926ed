"""The ClientApp: Flower's messages in, a node's replies out."""

import functools
import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from logging import WARNING
from pathlib import Path
from typing import TYPE_CHECKING

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import log

from fedcmi_flwr.data.folders import client_name
from fedcmi_flwr.errors import InputError, RunError, blaming
from fedcmi_flwr.helpers.global_state import quickly
from fedcmi_flwr.helpers.machine import usable_cores
from fedcmi_flwr.sampling.catalog import Catalog, NodeCatalog
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.wire import job_delivery
from fedcmi_flwr.wire.messages import field, pack, unpack_requests

if TYPE_CHECKING:
    from fedcmi_flwr.clients.node import Node


def make_app(find: Callable[[Message, Context], "Node"]) -> ClientApp:
    app = ClientApp()

    def reply(message: Message, context: Context, *, training: bool) -> Message:
        with blaming("", RunError):
            node = find(message, context)
            node.enter(json.loads(field(message.content, "config", "stack")))
            replies = node.reply(unpack_requests(message.content), training=training)
        return Message(pack(replies), reply_to=message)

    app.train()(functools.partial(reply, training=True))
    app.evaluate()(functools.partial(reply, training=False))

    @app.query()
    def describe(message: Message, context: Context) -> Message:
        return Message(pools(*own_data(context)), reply_to=message)

    return app


def pools(job: Job, catalog: Catalog) -> RecordDict:
    """What a real node tells of itself, for each point."""
    described = [asdict(catalog.population(study).pool_info) for study in job.studies]
    return RecordDict({"pools": ConfigRecord({"json": json.dumps(described)})})


def own_data(context: Context) -> tuple[Job, Catalog]:
    """A real node takes its job from the app and its file from its config, never from a message."""
    if "data" not in context.node_config:
        raise InputError("""it has no data: start it with --node-config 'data="/path/file.npz"'""")
    file = Path(str(context.node_config["data"]))
    name = str(context.node_config.get("name", client_name(file)))
    return job_delivery.from_app(), NodeCatalog(file, name)


def import_node() -> type["Node"]:
    """Torch takes seconds, which Ray's start and a real node's query need not wait for."""
    with quickly():
        from fedcmi_flwr.clients.node import Node
    return Node


def find_node(message: Message, context: Context) -> "Node":
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        return _simulated_node(field(message.content, "config", "job"))
    node = import_node()(*own_data(context))
    if node.gpus.fault:  # for whoever runs the node
        log(WARNING, "Training on the CPU: torch cannot use the GPU here (%s)", node.gpus.fault)
    return node


@functools.lru_cache(maxsize=1)
def _simulated_node(ticket: bytes) -> "Node":
    job = job_delivery.from_ray(ticket)
    job.enter_folder()
    # A plain `flwr run` tells the fraction only to Ray.
    given = sys.modules["ray"].get_runtime_context().get_assigned_resources()
    here = None if job.options.ray_address else job.options.nodes
    job = job.with_options(gpus_per_client=given.get("GPU"))
    return import_node()(job, Catalog(job.datasets), processes=here or usable_cores())
