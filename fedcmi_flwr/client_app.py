"""The Flower ClientApp. Flower loads it by a module that really lies in this package."""

import os

from fedcmi_flwr.clients.app import find_node, import_node, make_app
from fedcmi_flwr.engines.flower_run import PLAN, sent_cores
from fedcmi_flwr.wire.internals import start_ray_lightly, tune_simulation

app = make_app(find_node)
tune_simulation()
if PLAN in os.environ and os.environ["RAY_ADDRESS"] == "local":  # the launcher's, on this machine
    start_ray_lightly(sent_cores, import_node)
