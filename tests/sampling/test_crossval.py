"""Design `crossval`: who has which role in a block, in a simulation and on real nodes."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from nodes import Sites
from processes import write_node_files
from studies import job, losses, train, write_clients

from fedcmi_flwr import InputError
from fedcmi_flwr.ledger import Role
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.sampling.designs import design_of

CROSSVAL = {"design": {"kind": "crossval"}, "train.rounds": 2}


def pool_info(sizes, keys):
    (study,) = job(write_clients("d.npz", sizes) | keys).studies
    return Catalog().population(study).pool_info


@pytest.mark.parametrize(("clients", "folds"), [(2, 2), (4, 4), (10, 10), (11, 5), (23, 5)])
def test_every_record_has_every_role_equally_often_in_a_block(clients, folds):
    sizes = [2 + client**2 % 13 for client in range(clients)]
    (study,) = job(write_clients("d.npz", sizes) | CROSSVAL | {"design.blocks": 2}).studies
    design, pool = design_of(study), SimpleNamespace(names=range(clients), sizes=sizes, minimums=())
    assert design.runs(pool) == 2 * design.facts_for(pool).block == 2 * 5 * folds
    roles = []
    for run in range(design.runs(pool)):
        seats = design.assign(pool, run)
        chosen = [design.split(study.seed, run, seat, size) for seat, size in enumerate(sizes)]
        assert [mask.sum() for mask in chosen] == seats.trained.tolist()
        assert seats.trained.min() >= 1
        assert seats.draw == run // (5 * folds)
        roles.append(Role.of(seats.takes_part.repeat(sizes), np.concatenate(chosen)))
    blocks = np.reshape(roles, (2, 5 * folds, -1))
    for role, times in zip(Role, (4 * (folds - 1), folds - 1, 1, 4), strict=True):
        assert ((blocks == role).sum(axis=1) == times).all()
    assert (blocks[0] != blocks[1]).any()


def test_more_blocks_are_added_to_a_ledger_and_tiny_clients_have_finite_weights():
    keys = write_clients("d.npz", [2, 3, 1, 17]) | CROSSVAL
    first = losses(train(keys))
    ledger = train(keys | {"design.blocks": 2})
    (entry,) = ledger.manifest.points
    assert (entry.runs, entry.facts.design.block, entry.facts.left_out) == (30, 15, ["c2"])
    np.testing.assert_array_equal(losses(ledger)[: len(first)], first)
    for run in ledger.runs(0):
        chosen = np.isin(run.table.role, (Role.TRAIN, Role.SPARE))
        assert np.isfinite(run.table.weight).all()
        assert np.bincount(run.table.client, run.table.weight * chosen) == pytest.approx([2, 3, 17])


def test_real_nodes_give_a_simulations_losses():
    keys = write_node_files(3, records=3) | CROSSVAL | {"design.blocks": 2}
    del keys["design.runs"], keys["population.clients"], keys["population.samples"]
    keys |= {"train.lr": 0.3, "train.epochs": 2, "train.rounds": 1}
    simulated = losses(train(keys | {"model.hidden": [64], "evaluate.count": 1}, "simulated"))
    ledger = Sites(sorted(Path("nodes").iterdir()), secret=0, share="records").run(keys)
    np.testing.assert_allclose(losses(ledger), simulated, atol=1e-5)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"population.partition": "iid"}, "population.partition"),
        ({"sweep": [{"design.blocks": [1, 2]}]}, "design.blocks"),
        ({"design.blocks": 10_001}, "design.blocks"),
        ({"population.min_records": 6}, "population.min_records"),
    ],
)
def test_what_it_refuses(keys, message):
    with pytest.raises(InputError, match=message):
        train(write_clients("d.npz", [5, 9]) | CROSSVAL | keys)


def test_a_supersample_that_drops_most_of_a_pool_points_to_it():
    keys = {"population.clients": 2, "population.samples": 5}
    with pytest.raises(InputError, match="crossval"):
        pool_info([100, 100, 100], keys)
    (records,) = pool_info([100] * 4, keys).warnings
    (clients,) = pool_info([10] * 4 + [3] * 5, keys).warnings
    assert (records.code, clients.code) == ("few-records-used", "small-clients")
    assert not pool_info([12] * 4, keys).warnings
    assert not pool_info([12] * 40, keys).warnings


@pytest.mark.parametrize(("clients", "cycle"), [(4, 4), (10, 5), (13, 5), (100, 5)])
def test_a_split_leaves_every_client_out_in_each_cycle(clients, cycle):
    keys = write_clients("d.npz", [5] * clients) | {"design": {"kind": "split"}}
    design = design_of(job(keys).studies[0])
    pool = SimpleNamespace(names=range(clients), sizes=[5] * clients, minimums=())
    unseen = np.array([~design.assign(pool, run).takes_part for run in range(3 * cycle)])
    assert set(unseen.sum(axis=1)) == {round(clients / 5)}
    assert unseen.reshape(3, cycle, -1).any(axis=1).all()
    assert (unseen[:cycle] != unseen[cycle : 2 * cycle]).any()
