"""The Flower ClientApp. Flower loads it by a module that really lies in this package."""

from fedcmi_flwr.clients.app import find_node, make_app
from fedcmi_flwr.wire.internals import feed_every_actor

app = make_app(find_node)
feed_every_actor()
