"""The Flower ClientApp. Flower loads it by a module that really lies in this package."""

from fedcmi_flwr.clients.app import make_app, node_site

app = make_app(node_site)
