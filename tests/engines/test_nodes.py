"""What a real node reads and tells, and what the server makes of it, without processes."""

from pathlib import Path

import numpy as np
import pytest
from flwr.app import ConfigRecord, Context, Message, RecordDict
from processes import write_node_files
from studies import job, losses, own, train

from fedcmi_flwr import InputError, RunError
from fedcmi_flwr.client_app import app
from fedcmi_flwr.clients.hosting import find_node
from fedcmi_flwr.engines import deployment
from fedcmi_flwr.engines.serving import serve
from fedcmi_flwr.sampling.catalog import NodeCatalog
from fedcmi_flwr.wire import job_delivery
from fedcmi_flwr.wire.internals import StandInGrid, stamp
from fedcmi_flwr.wire.messages import unpack_replies


class Nodes(StandInGrid):
    """Real nodes' own code, which as in a deployment starts afresh for each message."""

    def __init__(self, files):
        self.files, self.replies = dict(enumerate(files, 2)), []
        super().__init__(list(self.files))

    def send_and_receive(self, messages, *, timeout=None):
        first = len(self.replies)
        for message in messages:
            stamp(message)
            node = message.metadata.dst_node_id
            context = Context(1, node, {"data": str(self.files[node])}, RecordDict(), {})
            self.replies.append(app(message, context))
        return self.replies[first:]


@pytest.fixture
def deployed(monkeypatch):
    """Puts a study's job where a node finds it, and gives the job and the nodes' files."""
    monkeypatch.setattr(job_delivery, "JOB_FILE", Path("job.json"))

    def deploy(keys):
        sent = job(keys, "ledger", engine="flower", superlink="lab", timeout=0.1)
        Path("job.json").write_text(sent.model_dump_json())
        return sent, sorted(Path("nodes").iterdir())

    return deploy


def connect(sent, grid):
    return deployment.connect(sent, grid, lambda event: None)


def test_a_node_opens_only_its_own_file_whatever_a_message_says(deployed):
    sent, files = deployed(write_node_files(2))
    StandInGrid([])
    other = job({"data.source": "nodes/clinic-0.npz"}).model_dump_json()
    message = Message(RecordDict({"config": ConfigRecord({"job": other})}), 2, "query")

    def node(**config):
        return find_node(message, Context(1, 2, config, RecordDict(), {}))

    found = node(data=str(files[1]))
    assert found.job == sent
    pool = found.catalog.population(sent.studies[0]).pool_info
    assert (pool.names, pool.sizes) == (("clinic-1",), (31,))
    with pytest.raises(InputError, match="it has no data"):
        node()


@pytest.mark.parametrize(
    ("cell", "keys", "message"),
    [
        ("1", {}, r"declare data.categories for \['Note'\]"),
        ("1", {"data.categories": {"note": ["secret"]}}, r"declare data.scaling for \['age'\]"),
        ("secret", {}, "own log says why"),
    ],
)
def test_no_value_leaves_a_node(cell, keys, message):
    rows = [f"{age},secret,0" for age in (cell, *range(30, 0, -2))]
    Path("own.csv").write_text("\n".join(["age,Note,y", *rows]))
    (study,) = job({"data.source": "own.csv", "data.classes": [0, 1], **keys}).studies
    with pytest.raises(InputError, match=message) as error:
        NodeCatalog(Path("own.csv"), "own").population(study)
    assert "secret" not in str(error.value)


def test_a_ledger_keeps_the_nodes_that_it_started_with(deployed):
    sent, files = deployed(write_node_files(4) | {"population.clients": 1})
    first, connection = connect(sent, Nodes(files[:3]))
    serve(first, connection, lambda event: None)
    assert connect(sent, Nodes(files[::-1]))[0].points[0].pool == first.points[0].pool
    with pytest.raises(RunError, match=r"have not joined: clinic-2$"):
        connect(sent, Nodes(files[:2]))


def test_a_file_that_is_replaced_after_its_node_joined_is_not_trained_on(deployed):
    sent, files = deployed(write_node_files(2))
    connected = connect(sent, Nodes(files))
    old = np.load(files[1])
    np.savez(files[1], x=old["x"] + 1, y=old["y"])
    with pytest.raises(RunError, match="has changed since the study started"):
        serve(*connected, lambda event: None)


RECIPE = """
def build(shape, outputs):
    return nn.Sequential(nn.Linear(5, 6).requires_grad_(False), nn.Linear(6, 6), nn.Linear(6, 3))

def train(net, loader, lr, state, send, received):
    state["rounds"] = state.get("rounds", torch.tensor(0)) + 1
    for x, y in loader:
        net.zero_grad()
        nn.functional.cross_entropy(net(x) + received.get("bias", 0), y).backward()
        for own in net[1:].parameters():
            own.data -= lr / state["rounds"] * own.grad
    send["bias"] = net[2].bias
"""


@pytest.mark.parametrize("kind", ["plain", "scaffold", "own"])
def test_real_nodes_give_a_simulations_losses_and_upload_float32(deployed, kind):
    keys = write_node_files(4) | {"train.rounds": 3, "design.runs": 2}
    if kind == "scaffold":
        keys |= {"method.name": "scaffold", "train.fraction": 0.5}
    if kind == "own":
        keys |= {"model": {"name": f"{own(RECIPE)}:build", "personal": ["2.*"]}}
        keys |= {"method.name": f"{own(RECIPE)}:train"}
    simulated = losses(train(keys, "simulated"))
    sent, files = deployed(keys)
    Path("own.py").unlink(missing_ok=True)  # the nodes do not have it
    grid = Nodes(files)
    serve(*connect(sent, grid), print)
    np.testing.assert_allclose(losses(sent.out), simulated, atol=1e-5)
    replies = [own for m in grid.replies[len(files) :] for own in unpack_replies(m.content)]
    assert {own.arrays["update"].dtype.name for own in replies if "update" in own.arrays} == {
        "float32"
    }
