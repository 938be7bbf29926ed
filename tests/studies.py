"""Small studies, and ways to look inside their training."""

import copy
from pathlib import Path

import numpy as np
from flwr.app import ConfigRecord

from fedcmi_flwr.clients.app import Site
from fedcmi_flwr.engines.driver import start_stack, unfinished
from fedcmi_flwr.engines.launch import launch
from fedcmi_flwr.engines.local import LocalGrid
from fedcmi_flwr.engines.plan import prepare
from fedcmi_flwr.ledger import Ledger
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.strategies.placement import SimulatedNodes
from fedcmi_flwr.strategies.selected import SelectedFedAvg
from fedcmi_flwr.study.file import read_study
from fedcmi_flwr.study.job import make_job, make_options
from fedcmi_flwr.wire.messages import from_array

SMALL = {
    "population": {"partition": "shards", "clients": 4, "samples": 6},
    "design": {"runs": 2},
    "model": {"hidden": [8]},
    "train": {"rounds": 3, "epochs": 2, "lr": 0.3},
    "evaluate": {"count": 2},
}
MODELS = str(Path(__file__).with_name("own_models.py"))


def job(keys=None, out=None, **options):
    study_file = read_study(copy.deepcopy(SMALL), keys or {})
    return make_job(study_file, out, make_options(**{"engine": "local", **options}), {})


def train(keys=None, out="ledger", listener=lambda event: None, **options):
    return Ledger(launch(job(keys, out, **options), listener))


def losses(ledger):
    """Every stored loss of a ledger, as one array."""
    ledger = ledger if isinstance(ledger, Ledger) else Ledger(ledger)
    runs = [run for point in range(len(ledger.manifest.points)) for run in ledger.runs(point)]
    return np.concatenate([values.ravel() for run in runs for values in run.losses.values()])


def stack(keys=None, *, nodes=1, **options):
    """A study's runs as one stack: the strategy, the initial weights, the grid and its site."""
    site = Site(job(keys, **options), Catalog())
    plan = prepare(site.job, site.catalog)
    members, arrays = start_stack(plan, unfinished(plan, None))
    grid = LocalGrid(site, nodes)
    placement = SimulatedNodes(list(grid.get_node_ids()), split_above=0)
    return SelectedFedAvg(members, placement, hook=None), arrays, grid, site


def play(strategy, arrays, grid, rounds=1):
    """The weights [run, weight] after some rounds."""
    for round_ in range(1, rounds + 1):
        messages = strategy.configure_train(round_, arrays, ConfigRecord(), grid)
        arrays, _ = strategy.aggregate_train(round_, grid.send_and_receive(messages))
    return np.stack([from_array(array) for array in arrays.values()])


def weights(keys=None, *, rounds=1, **options):
    return play(*stack(keys, **options)[:3], rounds)


def write_images(path, shape=(12, 12), records=200, **more):
    rng = np.random.default_rng(0)
    x = rng.integers(256, size=(records, *shape), dtype=np.uint8)
    np.savez(path, x=x, y=np.arange(records) % 4, **more)
    return str(path)


def write_clients(path, sizes, *, regression=False):
    """Clients named c0, c1, ... whose records have an offset of their own."""
    rng = np.random.default_rng(0)
    client = np.repeat(np.arange(len(sizes)), sizes)
    x = rng.normal(size=(len(client), 5)) + rng.normal(size=(len(sizes), 5))[client]
    y = x[:, 0] + rng.normal(size=len(x)) if regression else x[:, :3].argmax(axis=1)
    np.savez(path, x=x, y=y, client=[f"c{number}" for number in client])
    return {"data.source": str(path), "population.partition": "natural"}
