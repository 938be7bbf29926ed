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
    minimums: tuple[int, ...] = ()  # each real node's `min-records`
    hashes: tuple[str, ...] = ()  # of each real node's data, keyed by its secret
    events: tuple[int | None, ...] = ()  # each one's records of the second of two classes
    left_out: tuple[str, ...] = ()
    warnings: tuple[Remark, ...] = ()
    missing: MissingCounts = ()
    groups: tuple[
        tuple[str, tuple[str, ...]], ...
    ] = ()  # each column of data.groups, and its values
    label: str = "y"  # its name
    trivial: tuple[tuple[str, float], ...] = ()  # as `Facts.trivial`, if real nodes' sums give it
    has_records: bool = True  # whether each record's loss may reach the server, and not only sums
