"""The Flower ClientApp. Flower loads it by a module that really lies in this package."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fedcmi_flwr.clients.app import make_app, node_site

app = make_app(node_site)

# Flower's simulation feeds each Ray actor from a thread, in a pool of the default size: four more
# than this machine has cores. The rest of a cluster would stand idle. It loads this module just
# before it makes that pool, which starts only the threads that it needs.
if simulation := sys.modules.get("flwr.server.superlink.fleet.vce.vce_api"):
    vars(simulation)["ThreadPoolExecutor"] = partial(ThreadPoolExecutor, max_workers=2**16)
