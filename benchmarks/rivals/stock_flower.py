"""A quickstart-style Flower app: built-in FedAvg, a message a client, data and model cached."""

import functools
import json

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from benchmarks.rivals.task import Task

client = ClientApp()
server = ServerApp()


@functools.cache
def load(folder: str) -> Task:
    return Task(folder)


@client.train()
def train(message: Message, context: Context) -> Message:
    config = message.content.config_records["config"]
    task = load(str(config["folder"]))
    task.model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    round_ = int(str(config["server-round"]))
    own = int(context.node_config["partition-id"])
    task.train(own, round_)
    metrics = MetricRecord({"num-examples": task.sizes[own]})
    content = RecordDict({"arrays": ArrayRecord(task.model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    for folder in json.loads(str(context.run_config["folders"])):
        federate(grid, Task(folder))


def federate(grid: Grid, task: Task) -> None:
    everyone = task.clients
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=everyone, min_available_nodes=everyone)
    result = strategy.start(
        grid,
        ArrayRecord(task.model.state_dict()),
        num_rounds=task.settings["rounds"],
        train_config=ConfigRecord({"folder": str(task.folder)}),
        evaluate_fn=lambda round_, _: task.end_round() if round_ else None,
    )
    task.model.load_state_dict(result.arrays.to_torch_state_dict())
    task.finish("stock")
