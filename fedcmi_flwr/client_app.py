"""The Flower ClientApp. Flower loads it by a module that really lies in this package."""

from fedcmi_flwr.clients.app import find_node, make_app
from fedcmi_flwr.wire.internals import tune_simulation

app = make_app(find_node)
tune_simulation()
