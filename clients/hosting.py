"""Finding the `Node` that a Flower message is for, and having it answer."""

import functools
import json
import sys
from logging import WARNING
from pathlib import Path
from typing import TYPE_CHECKING

from flwr.app import Context, Message, MessageType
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


def answer(node: "Node", message: Message) -> Message:
    """Have a node train or score what a message asks for."""
    with blaming("", RunError):
        node.enter(json.loads(field(message.content, "config", "stack")))
        training = message.metadata.message_type == MessageType.TRAIN
        replies = node.reply(unpack_requests(message.content), training=training)
    return Message(pack(replies), reply_to=message)


def read_node_config(context: Context) -> tuple[Job, Catalog]:
    """Take a real node's job from the app and its file from its config, never from a message."""
    if "data" not in context.node_config:
        raise InputError("""it has no data: start it with --node-config 'data="/path/file.npz"'""")
    file = Path(str(context.node_config["data"]))
    name = str(context.node_config.get("name", client_name(file)))
    return job_delivery.from_app(), NodeCatalog(file, name)


def import_node() -> type["Node"]:
    """Import torch, which Ray's start and a real node's query need not wait for."""
    with quickly():
        from fedcmi_flwr.clients.node import Node
    return Node


def find_node(message: Message, context: Context) -> "Node":
    """Return a Ray actor's lasting node, or else a new one on a real node's file."""
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        return _simulated_node(field(message.content, "config", "job"))
    node = import_node()(*read_node_config(context))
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
