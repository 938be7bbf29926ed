import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client = ClientApp()
server = ServerApp()


def load_data(partition):
    rng = np.random.default_rng(partition)
    x = rng.normal(size=(50, 2))
    y = x.sum(axis=1) + (-1) ** partition * 3 + rng.normal(size=50)
    return x[:40], y[:40], x[40:], y[40:]


def residuals(x, y, message, context):
    (weights,) = message.content["arrays"].to_numpy_ndarrays()
    kept = context.state.get("intercept")
    return y - x @ weights - (kept.to_numpy_ndarrays()[0] if kept else 0)


@client.train()
def train(message, context):
    x, y, _, _ = load_data(context.node_config["partition-id"])
    context.state.pop("intercept", None)
    context.state["intercept"] = ArrayRecord([residuals(x, y, message, context).mean()[None]])
    step = x.T @ residuals(x, y, message, context) / len(y)
    return Message(RecordDict({"step": ArrayRecord([step])}), reply_to=message)


@client.evaluate()
def evaluate(message, context):
    _, _, x, y = load_data(context.node_config["partition-id"])
    loss = float(np.mean(residuals(x, y, message, context) ** 2))
    metrics = MetricRecord({"loss": loss, "num-examples": len(y)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@server.main()
def main(grid, context):
    """A loop of its own, with no strategy."""

    def ask(kind):
        content = RecordDict({"arrays": ArrayRecord([weights])})
        return grid.send_and_receive([Message(content, n, kind) for n in grid.get_node_ids()])

    weights = np.zeros(2)
    for _ in range(context.run_config["num-server-rounds"]):
        steps = [reply.content["step"].to_numpy_ndarrays()[0] for reply in ask("train")]
        weights = weights + np.mean(steps, axis=0)
        ask("evaluate")
