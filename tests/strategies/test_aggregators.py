"""The aggregators and the designs at their seams, on arrays with known answers."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from studies import job, write_clients

from fedcmi_flwr.sampling.designs import Assignment, design_of
from fedcmi_flwr.strategies.fedavg import select_clients
from fedcmi_flwr.strategies.interface import State, Update
from fedcmi_flwr.strategies.registry import make_aggregator

TRAINED = np.array([1, 5, 3, 4])
ASSIGNMENT = Assignment(0, 0, np.arange(4), 2 * TRAINED, TRAINED, np.array([1, 0, 1, 0], bool))
START = State(np.ones(3, np.float32))  # two parameters and a buffer
UPDATES = [Update([0], np.float32([3, 4, 8]), 1, 0.5), Update([2], np.float32([0, -1, 4]), 3, 0.5)]


def aggregator(keys=None):
    return make_aggregator(job(keys).studies[0], ASSIGNMENT, {"w": (2,)}, None, {})


def test_v_selects_who_trains_and_everyone_is_scored():
    clients = select_clients(job().studies[0], ASSIGNMENT, 1)
    assert [task.clients for task in aggregator().configure(START, clients)] == [[0, 2]]
    assert [task.clients for task in aggregator().configure_evaluate(START)] == [[0, 1, 2, 3]]


@pytest.mark.parametrize("keys", [{}, {"strategy.options.fraction_train": 1.0}])
def test_fedavg_weights_by_records_as_flowers_does(keys):
    fedavg = aggregator(keys)
    fedavg.configure(START, [0, 2])
    assert fedavg.aggregate(START, UPDATES).weights.tolist() == [1.75, 1.25, 6]
    assert fedavg.shares().tolist() == [0.25, 0, 0.75, 0]


def test_a_nodes_mean_counts_as_its_clients_do():
    summed = Update([0, 2], np.array([0.75, 0.25, 5]), 4, 0.5)
    other = Update([3], np.float32([1, 2, 3]), 4, 0.5)
    together, apart = (
        aggregator().aggregate(START, [*part, other]) for part in ([summed], UPDATES)
    )
    assert together.weights.tolist() == apart.weights.tolist() == [1.875, 2.125, 5]


def test_local_only_scores_each_participant_on_its_own_weights():
    local = aggregator({"train.alone": True})
    state = local.aggregate(local.aggregate(START, UPDATES), UPDATES)
    tasks = [(task.clients, task.weights.tolist()) for task in local.configure_evaluate(state)]
    assert tasks == [([0], [7, 9, 17]), ([2], [1, -1, 9])]


def test_centralized_pools_the_participants():
    (task,) = aggregator({"train.centralized": True}).configure(START, [0, 2])
    assert (task.clients, task.pooled) == ([0, 2], True)


def test_client_privacy_clips_each_update_and_leaves_buffers_alone():
    private = aggregator({"privacy": {"level": "client", "clip": 2.5, "noise": 0.1}})
    rounds = [replace(START, round=round_) for round_ in range(1, 401)]
    weights = np.array([private.aggregate(state, UPDATES).weights for state in rounds])
    assert weights.mean(axis=0) == pytest.approx([1.75, 1.5, 1], abs=0.02)
    assert weights.std(axis=0) == pytest.approx([0.125, 0.125, 0], rel=0.1)


@pytest.mark.parametrize("kind", ["fresh", "mirror", "audit", "split", "crossval"])
def test_another_seed_gives_another_u_of_the_size_that_the_server_expects(kind):
    sizes = [21, 24, 27, 30, 33, 36, 39, 42]
    keys = write_clients("d.npz", sizes) | {"design.kind": kind}
    design = design_of(job(keys).studies[0])
    assignment = design.assign(SimpleNamespace(names=list("abcdefgh"), sizes=sizes, minimums=()), 1)
    known, secret = (
        [design.split(seed, 1, seat, size) for seat, size in enumerate(assignment.sizes)]
        for seed in (design.study.seed, 2**127 + 5)
    )
    assert [mask.sum() for mask in secret] == assignment.trained.tolist()
    assert not np.array_equal(np.concatenate(known), np.concatenate(secret))
