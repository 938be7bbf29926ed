"""One run while it is in a stack."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.data.census import Census
from fedcmi_flwr.data.designs import Roster
from fedcmi_flwr.strategies.aggregators import Aggregator
from fedcmi_flwr.study import Study


@dataclass(eq=False)
class Member:
    point: int
    run: int
    study: Study
    census: Census
    seats: Roster
    aggregator: Aggregator
    untrained_loss: float = 0.0  # in round 1; the yardstick for divergence
    records: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    losses: dict[str, list[NDArray[Any]]] = field(default_factory=dict)  # by evaluated round
    done: bool = False  # finished or diverged, and in the ledger

    @property
    def key(self) -> str:
        """The name of its weights in the stack's ArrayRecord."""
        return f"{self.point}/{self.run}"
