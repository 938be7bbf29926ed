"""Finding the `Node` that a Flower message is for, and having it answer."""

import functools
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from logging import WARNING
from typing import TYPE_CHECKING

from flwr.app import Context, Message, MessageType
from flwr.common import log

from fedcmi_flwr.clients.real import queries
from fedcmi_flwr.clients.real.site import Site
from fedcmi_flwr.errors import InputError, RunError, blaming
from fedcmi_flwr.helpers.global_state import quickly
from fedcmi_flwr.helpers.machine import usable_cores
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.wire import job_delivery
from fedcmi_flwr.wire.messages import field, pack, unpack_requests
from fedcmi_flwr.wire.requests import Reply
from fedcmi_flwr.wire.terms import (
    Description,
    Introduction,
    RunsToTally,
    Terms,
    as_content,
    from_json,
    to_json,
)

if TYPE_CHECKING:
    from fedcmi_flwr.clients.node import Node


def answer(node: "Node", message: Message) -> Message:
    """Have a node train or score what a message asks for."""
    with blaming("", RunError):
        node.enter(json.loads(field(message.content, "config", "stack")))
        training = message.metadata.message_type == MessageType.TRAIN
        replies = node.reply(unpack_requests(message.content), training=training)
    return Message(pack(replies), reply_to=message)


def answer_query(message: Message, context: Context) -> Message:
    """Answer one of the queries to a real node, which the message's type names."""
    site, job, config = (
        Site.of(context.node_config),
        job_delivery.from_app(),
        message.content["config"],
    )
    with _naming(site):
        if message.metadata.message_type == "query.introduce":
            text = to_json(queries.introduce(site, job), Introduction)
            return Message(as_content(json=text), reply_to=message)
        terms = from_json(config["terms"], Terms)
        if message.metadata.message_type == "query.describe":
            text = to_json(queries.describe(site, job, terms), list[Description])
            return Message(as_content(json=text), reply_to=message)
        sums = queries.tally(site, job, terms, from_json(config["runs"], list[RunsToTally]))
        return Message(pack([Reply(sums)]), reply_to=message)


@contextmanager
def _naming(site: Site) -> Iterator[None]:
    """Name the node in its errors, since the server may know only its number so far."""
    try:
        with blaming("", RunError):
            yield
    except (InputError, RunError) as error:
        raise type(error)(f"{site.name}: {error}") from error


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
    with quickly():
        from fedcmi_flwr.clients.real.node import RealNode

    # Its job comes from the app and its rules from its config, and neither from a message.
    site, job = Site.of(context.node_config), job_delivery.from_app()
    terms = from_json(field(message.content, "config", "terms"), Terms)
    node = RealNode(site, job, terms, field(message.content, "config", "saved-round"))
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
    if given.get("GPU"):  # Ray hands out a GPU whether or not it works
        job = job.with_options(device="cuda")
    return import_node()(job, Catalog(job.datasets), processes=here or usable_cores())
