"""A quickstart-style Flower app: built-in FedAvg, a message a client, data and model cached."""

import functools

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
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
    task = load(str(context.run_config["folder"]))
    task.model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    round_ = int(str(message.content.config_records["config"]["server-round"]))
    own = int(context.node_config["partition-id"])
    task.train(own, round_)
    metrics = MetricRecord({"num-examples": task.sizes[own]})
    content = RecordDict({"arrays": ArrayRecord(task.model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    task = Task(str(context.run_config["folder"]))
    everyone = task.clients
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=everyone, min_available_nodes=everyone)
    result = strategy.start(
        grid,
        ArrayRecord(task.model.state_dict()),
        num_rounds=task.settings["rounds"],
        evaluate_fn=lambda round_, _: task.end_round() if round_ else None,
    )
    task.model.load_state_dict(result.arrays.to_torch_state_dict())
    task.finish("stock")
