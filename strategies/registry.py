"""The one place where a study's keys choose its aggregator."""

import math
from collections.abc import Mapping

from fedcmi_flwr.sampling.designs import Assignment
from fedcmi_flwr.strategies.centralized import Centralized
from fedcmi_flwr.strategies.client_private import ClientPrivate
from fedcmi_flwr.strategies.fedavg import FedAvg
from fedcmi_flwr.strategies.flower import FlowerAggregator
from fedcmi_flwr.strategies.interface import Aggregator
from fedcmi_flwr.strategies.lbfgs import Lbfgs
from fedcmi_flwr.strategies.local_only import LocalOnly
from fedcmi_flwr.study.code import Code
from fedcmi_flwr.study.defaults import LBFGS
from fedcmi_flwr.study.keys import Study


def make_aggregator(
    study: Study,
    assignment: Assignment,
    shapes: Mapping[str, tuple[int, ...]],
    reads: frozenset[str] | None,
    code: Mapping[str, Code],
) -> Aggregator:
    """Return a new aggregator for one run.

    Args:
        study: The run's point.
        assignment: Its clients and V.
        shapes: Those of the shared trainable parameters, by name.
        reads: The keys of a strategy's config that the clients read. None stands for all.
        code: The user's files.
    """
    if study.strategy.name == LBFGS:
        return Lbfgs(assignment, study, shapes)
    if study.train.alone:
        return LocalOnly(assignment)
    if study.train.centralized:
        return Centralized(assignment)
    if study.privacy.level == "client":
        return ClientPrivate(assignment, study, sum(map(math.prod, shapes.values())))
    if study.strategy.name == "fedavg":
        return FedAvg(assignment)
    return FlowerAggregator(assignment, study, shapes, reads, code)
