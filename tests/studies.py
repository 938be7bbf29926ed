"""Small studies, and ways to look inside their training."""

import copy
import textwrap
from dataclasses import replace
from pathlib import Path

import numpy as np

import fedcmi_flwr
from fedcmi_flwr.api import launch
from fedcmi_flwr.clients.node import Node
from fedcmi_flwr.engines.local import LocalGrid
from fedcmi_flwr.ledger import Ledger
from fedcmi_flwr.planning.plan import plan_simulation
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.strategies.hook import LossHook
from fedcmi_flwr.strategies.interface import Task
from fedcmi_flwr.strategies.placement import SimulatedNodes
from fedcmi_flwr.strategies.rounds import Connection, Rounds
from fedcmi_flwr.strategies.stack import StackedRun, start_stack
from fedcmi_flwr.study.file import read_study, ready_keys_as_defaults
from fedcmi_flwr.study.job import make_job, make_options

SMALL = {
    "population": {"partition": "shards", "clients": 4, "samples": 6},
    "design": {"runs": 2},
    "model": {"hidden": [8]},
    "train": {"rounds": 3, "epochs": 2, "lr": 0.3},
    "evaluate": {"count": 2},
}
MODELS = str(Path(__file__).with_name("own_models.py"))


def job(keys=None, out=None, **options):
    """A user's function need not take SMALL's epochs or rate, unless `keys` has them too."""
    study_file = ready_keys_as_defaults(read_study(copy.deepcopy(SMALL), keys or {}), keys or {})
    return make_job(study_file, out, make_options(**{"engine": "local", **options}), {})


def train(keys=None, out="ledger", listener=lambda event: None, **options):
    return Ledger(launch(job(keys, out, **options), listener))


def losses(ledger):
    """Every stored loss of a ledger, as one array."""
    ledger = ledger if isinstance(ledger, Ledger) else Ledger(ledger)
    runs = [run for point in range(len(ledger.manifest.points)) for run in ledger.runs(point)]
    return np.concatenate([values.ravel() for run in runs for values in run.losses.values()])


def warned(keys=None, out="ledger", **options):
    """All the warnings of a study's first point, as one text."""
    (point, *_) = fedcmi_flwr.analyze(train(keys, out, **options).path).points
    return " ".join(note.text for note in point.notes if note.warning)


def own(source, name="own.py"):
    """Write a user's file, with the usual imports, and give its path."""
    usual = "import numpy as np\nimport torch\nfrom torch import nn\n"
    Path(name).write_text(usual + textwrap.dedent(source))
    return str(Path(name).absolute())


class Stack:
    """A study's runs as one stack, to be trained by hand."""

    def __init__(self, keys=None, *, nodes=1, **options):
        self.job, catalog = job(keys, **options), Catalog()
        self.plan = plan_simulation(self.job, catalog, lambda event: None)
        entries = enumerate(self.plan.manifest.points)
        runs = [(point, run) for point, entry in entries for run in range(entry.runs)]
        self.runs = start_stack(self.plan.points, runs, self.job.code)
        self.node = Node(self.job, catalog)
        self.dataset = catalog.population(self.job.studies[0]).dataset
        self.grid = LocalGrid(self.node, nodes)
        placement = SimulatedNodes(list(self.grid.get_node_ids()), split_above=0)
        self.rounds = Rounds(
            self.runs, Connection(self.grid, placement), LossHook(self._never_ends)
        )
        self.round = 0

    def _never_ends(self, point, run):
        raise AssertionError(run.diverged)

    def using(self, trainer):
        """With this trainer, whatever the plan chose."""
        for run in self.runs:
            run.setup = replace(run.setup, trainer=trainer)
        return self

    @property
    def worker(self):
        return self.node.worker(self.runs[0].request(Task([], self.weights[0]), 1))

    @property
    def weights(self):
        return np.stack([run.state.weights for run in self.runs])

    def messages(self, phase="train", round_=1):
        """What a round would send to the nodes."""
        ask = StackedRun.training_requests if phase == "train" else StackedRun.evaluation_requests
        requests = [(run, request) for run in self.runs for request in ask(run, round_)]
        tiles = self.rounds.connection.placement.tile(requests)
        return [self.rounds.message(node, tile, phase) for node, tile in tiles.items()]

    def play(self, rounds=1):
        """The weights [run, weight] after some more rounds."""
        for _ in range(rounds):
            self.round += 1
            self.rounds.train(self.round)
        return self.weights


def weights(keys=None, *, rounds=1, **options):
    return Stack(keys, **options).play(rounds)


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
