"""What a real node reads and tells, and what the server makes of it, without processes."""

from pathlib import Path

import pytest
from flwr.app import ConfigRecord, Context, Message, RecordDict
from processes import write_node_files
from studies import job

from fedcmi_flwr import InputError, RunError
from fedcmi_flwr.clients import app
from fedcmi_flwr.engines.local import LocalGrid
from fedcmi_flwr.engines.nodes import take_census
from fedcmi_flwr.engines.plan import plan_for
from fedcmi_flwr.engines.resuming import merged
from fedcmi_flwr.ledger import LedgerWriter
from fedcmi_flwr.sampling.catalog import NodeCatalog
from fedcmi_flwr.strategies.grids import StandInGrid


def test_a_node_opens_only_its_own_file_whatever_a_message_says(monkeypatch):
    own = job(write_node_files(2))
    Path("job.json").write_text(own.model_dump_json())
    monkeypatch.setattr(app, "JOB_FILE", Path("job.json"))
    StandInGrid([])
    other = job({"data.source": "nodes/clinic-0.npz"}).model_dump_json()
    message = Message(RecordDict({"config": ConfigRecord({"job": other})}), 2, "query")

    def site(**config):
        return app.node_site(message, Context(1, 2, config, RecordDict(), {}))

    found = site(data="nodes/clinic-1.npz")
    assert found.job == own
    pool_info = found.catalog.population(own.studies[0]).pool_info
    assert (pool_info.names, pool_info.sizes) == (("clinic-1",), (31,))
    with pytest.raises(InputError, match="it has no data"):
        site()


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
    (study,) = job({"data.classes": [0, 1], **keys}).studies
    with pytest.raises(InputError, match=message) as error:
        NodeCatalog(Path("own.csv"), "own").population(study)
    assert "secret" not in str(error.value)


class Nodes(StandInGrid):
    def __init__(self, own, files):
        sites = [app.Site(own, NodeCatalog(file, file.stem)) for file in files]
        self.grids = {node: LocalGrid(site) for node, site in enumerate(sites, 2)}
        super().__init__(list(self.grids))

    def send_and_receive(self, messages, *, timeout=None):
        return [self.grids[m.metadata.dst_node_id].send_and_receive([m])[0] for m in messages]


def test_a_ledger_keeps_the_nodes_that_it_started_with():
    keys = write_node_files(4) | {"population.clients": 1}
    own = job(keys, "ledger", engine="flower", superlink="lab", timeout=0.1)
    files = sorted(Path("nodes").iterdir())
    first, _ = take_census(own, Nodes(own, files[:3]))
    with LedgerWriter.open(Path("ledger"), plan_for(own, first).manifest, merged):
        assert take_census(own, Nodes(own, files[::-1]))[0] == first
        with pytest.raises(RunError, match=r"have not joined: clinic-2$"):
            take_census(own, Nodes(own, files[:2]))
