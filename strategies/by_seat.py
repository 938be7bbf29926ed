"""What the server keeps for each client, and the means that it makes of that."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.errors import RunError
from fedcmi_flwr.helpers.nesting import prefixed, under
from fedcmi_flwr.strategies.aggregators import Replied
from fedcmi_flwr.strategies.stack import StackedRun
from fedcmi_flwr.wire.requests import Arrays


def updated(by_seat: Mapping[int, Arrays], replied: Replied) -> dict[int, Arrays]:
    """After a round. A client that sent nothing in it still counts with what it last sent."""
    after = dict(by_seat)
    for request, reply in replied:
        for seat in request.seats if by_seat or reply.by_seat else ():
            # Copies, since a view would keep its whole message alive.
            own = {name: values.copy() for name, values in reply.by_seat.get(seat, {}).items()}
            earlier = {} if under("send.", own) else under("send.", by_seat.get(seat, {}))
            after[seat] = own | prefixed("send.", earlier)
    return {seat: own for seat, own in sorted(after.items()) if own}


def for_clients(by_seat: Mapping[int, Arrays], seats: list[int]) -> dict[int, Arrays]:
    return {
        seat: {name: own for name, own in by_seat[seat].items() if not name.startswith("send.")}
        for seat in seats
        if seat in by_seat
    }


def means(run: StackedRun, prefix: str) -> dict[str, NDArray[Any]]:
    """Of the arrays so named, over all participants with FedAvg's weights. An absent one is 0."""
    sums: dict[str, NDArray[Any]] = {}
    dtypes = {}
    sizes = run.assignment.trained * run.assignment.takes_part
    for seat, own in run.state.by_seat.items():
        share = 1.0 if run.study.train.centralized else sizes[seat] / sizes.sum()
        for name, values in under(prefix, own).items():
            if name in sums and sums[name].shape != values.shape:
                raise RunError(
                    f"clients sent {name!r} with shapes {sums[name].shape} and {values.shape}, "
                    "which have no mean"
                )
            sums[name] = sums.get(name, 0) + share * values.astype(np.float64)
            dtypes[name] = values.dtype if values.dtype.kind == "f" else np.float32
    return {name: np.asarray(total, dtypes[name]) for name, total in sums.items()}
