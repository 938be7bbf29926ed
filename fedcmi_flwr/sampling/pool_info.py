"""All that the server knows of a population: who is in it, their sizes, and the records' form."""

from dataclasses import dataclass
from typing import Literal

from fedcmi_flwr.data.dataset import MissingCounts, Schema
from fedcmi_flwr.remarks import Remark

Sampling = Literal["independent", "dependent", "pool"]
Scaling = Literal["none", "declared", "set-aside", "whole-file"]


@dataclass(frozen=True)
class PoolInfo:
    schema: Schema
    data_hash: str
    sampling: Sampling
    scaling: Scaling = "none"
    # The clients of a fixed pool. Both are empty where each draw makes new clients.
    names: tuple[str, ...] = ()
    sizes: tuple[int, ...] = ()
    left_out: tuple[str, ...] = ()
    warnings: tuple[Remark, ...] = ()
    missing: MissingCounts = ()

    def __post_init__(self) -> None:
        # From a real node the counts come through JSON, as lists.
        object.__setattr__(self, "missing", tuple(map(tuple, self.missing)))
