import numpy as np
import xgboost
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedXgbBagging

PARAMS = {"objective": "binary:logistic", "eval_metric": "logloss", "max_depth": 4, "eta": 0.2}
client = ClientApp()
server = ServerApp()


def load_data(partition):
    rng = np.random.default_rng(partition)
    x = rng.normal(size=(100, 4))
    y = x[:, partition % 4] > rng.normal(size=100)
    return xgboost.DMatrix(x[:70], y[:70]), xgboost.DMatrix(x[70:], y[70:]), 70, 30


def booster_of(message):
    trees = bytearray(message.content["arrays"]["0"].numpy().tobytes())
    return xgboost.Booster(PARAMS, model_file=trees) if trees else None


def arrays_of(trees):
    return ArrayRecord([np.frombuffer(trees, np.uint8)])


@client.train()
def train(message, context):
    matrix, _, count, _ = load_data(context.node_config["partition-id"])
    booster = xgboost.train(PARAMS, matrix, 1, xgb_model=booster_of(message))
    newest = booster[booster.num_boosted_rounds() - 1 :].save_raw("json")
    content = {"arrays": arrays_of(newest), "metrics": MetricRecord({"num-examples": count})}
    return Message(RecordDict(content), reply_to=message)


@client.evaluate()
def evaluate(message, context):
    _, matrix, _, count = load_data(context.node_config["partition-id"])
    loss = float(booster_of(message).eval(matrix).rpartition(":")[2])
    metrics = MetricRecord({"logloss": loss, "num-examples": count})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@server.main()
def main(grid, context):
    FedXgbBagging().start(grid, arrays_of(b""), context.run_config["num-server-rounds"])
