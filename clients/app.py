"""The ClientApp: Flower's messages in, a host's answers out."""

import functools
import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedcmi_flwr.clients.host import Host
from fedcmi_flwr.data.catalog import Catalog, NodeCatalog
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.job import JOB_FILE, Job
from fedcmi_flwr.messages import pack_answers, unpack_orders


def make_app(find_host: Callable[[Message, Context], Host]) -> ClientApp:
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        stack = str(message.content.config_records["config"]["stack"])
        answers = find_host(message, context).train(unpack_orders(message.content), stack)
        return Message(pack_answers(answers), reply_to=message)

    @app.evaluate()
    def evaluate(message: Message, context: Context) -> Message:
        answers = find_host(message, context).evaluate(unpack_orders(message.content))
        return Message(pack_answers(answers), reply_to=message)

    @app.query()
    def census(message: Message, context: Context) -> Message:
        host = find_host(message, context)
        counts = [asdict(host.catalog.population(study).census) for study in host.job.studies]
        content = RecordDict({"census": ConfigRecord({"points": json.dumps(counts)})})
        return Message(content, reply_to=message)

    return app


def node_host(message: Message, context: Context) -> Host:
    """The host behind a Flower node. Only a simulated one lets the message say what to read."""
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        return _simulated_host(str(message.content.config_records["config"]["job"]))
    if "data" not in context.node_config:
        raise InputError("""it has no data: start it with --node-config 'data="/path/file.npz"'""")
    if not JOB_FILE.is_file():
        raise InputError("a study on real nodes is started with `fedcmi run --superlink`")
    file = Path(str(context.node_config["data"]))
    catalog = NodeCatalog(file, str(context.node_config.get("name", file.stem)))
    return Host(Job.model_validate_json(JOB_FILE.read_bytes()), catalog)


@functools.lru_cache(maxsize=1)
def _simulated_host(job: str) -> Host:
    return Host(Job.model_validate_json(job), Catalog(), processes=os.cpu_count() or 1)
