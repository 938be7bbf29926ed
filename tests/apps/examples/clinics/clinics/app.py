import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from .task import errors, load_data

client = ClientApp()
server = ServerApp()


@client.train()
def train(message, context):
    rows, _ = load_data(context.node_config["partition-id"])
    (weights,) = message.content["arrays"].to_numpy_ndarrays()
    gradient = errors(weights, rows) @ rows[:, :-1] / len(rows)
    arrays = ArrayRecord([weights - context.run_config["lr"] * gradient])
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": len(rows)})})
    return Message(content, reply_to=message)


@client.evaluate()
def evaluate(message, context):
    _, rows = load_data(context.node_config["partition-id"])
    (weights,) = message.content["arrays"].to_numpy_ndarrays()
    wrong = np.abs(errors(weights, rows))
    metrics = {
        "loss": float(np.mean(wrong**2)),
        "acc": float(np.mean(wrong < 1)),
        "worst": float(wrong.max()),
        "num-examples": len(rows),
    }
    return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)


@server.main()
def main(grid, context):
    config = context.run_config
    strategy = FedAvg(config["fraction-train"], min_available_nodes=config["min-nodes"])
    result = strategy.start(grid, ArrayRecord([np.zeros(3)]), config["num-server-rounds"])
    np.save("model.npy", result.arrays.to_numpy_ndarrays()[0])
