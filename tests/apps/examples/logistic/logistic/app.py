import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import train_test_split

client = ClientApp()
server = ServerApp()


def load_data(partition):
    rng = np.random.default_rng(partition)
    x = rng.normal(size=(80 + 10 * partition, 5))
    y = x @ (1 + 2 * rng.normal(size=5)) > rng.logistic(size=len(x))
    return train_test_split(x, y.astype(int), test_size=0.25, random_state=0)


def model_of(message):
    model = LogisticRegression(max_iter=2, warm_start=True)
    model.coef_, model.intercept_ = message.content["arrays"].to_numpy_ndarrays()
    model.classes_ = np.arange(2)
    return model


@client.train()
def train(message, context):
    x, _, y, _ = load_data(context.node_config["partition-id"])
    model = model_of(message).fit(x, y)
    arrays = ArrayRecord([model.coef_, model.intercept_])
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": len(y)})})
    return Message(content, reply_to=message)


@client.evaluate()
def evaluate(message, context):
    _, x, _, y = load_data(context.node_config["partition-id"])
    risk = model_of(message).predict_proba(x)[:, 1]
    metrics = {"auc": roc_auc_score(y, risk), "test_logloss": log_loss(y, risk, labels=[0, 1])}
    content = RecordDict({"metrics": MetricRecord(metrics | {"num-examples": len(y)})})
    return Message(content, reply_to=message)


@server.main()
def main(grid, context):
    strategy = FedAvg(fraction_evaluate=context.run_config["fraction-evaluate"])
    initial = ArrayRecord([np.zeros((1, 5)), np.zeros(1)])
    strategy.start(grid, initial, context.run_config["num-server-rounds"])
