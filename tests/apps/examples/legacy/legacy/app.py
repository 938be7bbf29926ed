import numpy as np
from flwr.client import ClientApp, NumPyClient
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg


def load_data(partition):
    rng = np.random.default_rng(partition)
    x = rng.normal(size=(40, 3))
    y = x @ (1 + rng.normal(size=3)) + rng.normal(size=40)
    return (x[:30], y[:30]), (x[30:], y[30:])


class Client(NumPyClient):
    def __init__(self, train, test):
        self.train, self.test = train, test

    def fit(self, parameters, config):
        (x, y), (weights,) = self.train, parameters
        return [weights - 0.5 * x.T @ (x @ weights - y) / len(y)], len(y), {}

    def evaluate(self, parameters, config):
        x, y = self.test
        errors = x @ parameters[0] - y
        return float(np.mean(errors**2)), len(y), {"mae": float(np.abs(errors).mean())}


class Median(FedAvg):
    def aggregate_fit(self, server_round, results, failures):
        weights = [parameters_to_ndarrays(result.parameters)[0] for _, result in results]
        return ndarrays_to_parameters([np.median(weights, axis=0)]), {}


def client_fn(context):
    return Client(*load_data(context.node_config["partition-id"])).to_client()


def server_fn(context):
    strategy = Median(
        initial_parameters=ndarrays_to_parameters([np.zeros(3)]),
        min_available_clients=context.run_config["min-clients"],
    )
    config = ServerConfig(context.run_config["num-server-rounds"])
    return ServerAppComponents(strategy=strategy, config=config)


client = ClientApp(client_fn)
server = ServerApp(server_fn=server_fn)
