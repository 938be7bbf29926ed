"""One run while it is in a stack."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.models.layout import State
from fedcmi_flwr.sampling.designs import Seats, sampler
from fedcmi_flwr.sampling.pool_info import PoolInfo
from fedcmi_flwr.strategies.adapter import StrategyAdapter, make_strategy
from fedcmi_flwr.strategies.aggregators import Aggregator, Average, ClippedAverage
from fedcmi_flwr.study.code import Code
from fedcmi_flwr.study.keys import Study


@dataclass(eq=False)
class RunState:
    point: int
    run: int
    study: Study
    pool_info: PoolInfo
    roster: Seats
    aggregator: Aggregator
    untrained_loss: float = 0.0  # in round 1; the yardstick for divergence
    records: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    losses: dict[str, list[NDArray[Any]]] = field(default_factory=dict)  # by evaluated round
    done: bool = False  # finished or diverged, and in the ledger

    @property
    def key(self) -> str:
        """The name of its weights in the stack's ArrayRecord."""
        return f"{self.point}/{self.run}"


def make_aggregator(study: Study, roster: Seats, state: State, code: dict[str, Code]) -> Aggregator:
    if study.strategy.name != "fedavg":
        strategy = make_strategy(study, code, len(sampler(study).training_seats(roster, 0, 1)))
        return StrategyAdapter(study, strategy, roster, state.shapes)
    if study.privacy.level == "client":
        return ClippedAverage(study, sum(p.numel() for p in state.trainable.values()))
    return Average(roster)
