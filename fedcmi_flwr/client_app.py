"""The Flower ClientApp, on simulated and real nodes alike. The training itself is in `clients/`."""

import json
from dataclasses import asdict

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedcmi_flwr.clients.hosting import answer, find_node, read_node_config
from fedcmi_flwr.wire.internals import tune_simulation

app = ClientApp()
tune_simulation()


@app.train()
def train(message: Message, context: Context) -> Message:
    """Train the message's clients on the records that U selects, and reply with their updates."""
    return answer(find_node(message, context), message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    """Score the message's weights on its clients' records, and reply with the losses."""
    return answer(find_node(message, context), message)


@app.query()
def describe(message: Message, context: Context) -> Message:
    """Reply with a real node's name, size and schema at each point of the study."""
    job, catalog = read_node_config(context)
    pools = json.dumps([asdict(catalog.population(study).pool_info) for study in job.studies])
    return Message(RecordDict({"pools": ConfigRecord({"json": pools})}), reply_to=message)
