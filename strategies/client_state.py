"""What the server keeps for each client: "personal", "state.NAME" and its latest "send.NAME"."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.errors import RunError
from fedcmi_flwr.helpers.nesting import prefixed, under
from fedcmi_flwr.wire.requests import Arrays, Reply, Request

BySeat = Mapping[int, Arrays]


def updated(by_seat: BySeat, replied: list[tuple[Request, Reply]]) -> BySeat:
    """Return the state after a round. A client that sent nothing keeps what it last sent."""
    if not (by_seat or any(reply.by_seat for _, reply in replied)):
        return {}
    after = dict(by_seat)
    for request, reply in replied:
        for seat in request.seats:
            # Copies, since a view would keep its whole message alive.
            arrays = {name: values.copy() for name, values in reply.by_seat.get(seat, {}).items()}
            if not under("send.", arrays):
                arrays |= prefixed("send.", under("send.", by_seat.get(seat, {})))
            after[seat] = arrays
    return {seat: arrays for seat, arrays in sorted(after.items()) if arrays}


def for_clients(by_seat: BySeat, seats: list[int]) -> BySeat:
    """Return what those clients get back: all of their state but what they sent."""
    return {
        seat: {name: part for name, part in by_seat[seat].items() if not name.startswith("send.")}
        for seat in seats
        if seat in by_seat
    }


def means(by_seat: BySeat, shares: NDArray[np.float64], prefix: str) -> Arrays:
    """Return the weighted means of the arrays with that prefix. An absent one counts as 0."""
    sums: dict[str, NDArray[Any]] = {}
    dtypes = {}
    for seat, arrays in by_seat.items():
        for name, values in under(prefix, arrays).items():
            if name in sums and sums[name].shape != values.shape:
                raise RunError(
                    f"clients sent {name!r} with shapes {sums[name].shape} and {values.shape}, "
                    "which have no mean"
                )
            sums[name] = sums.get(name, 0) + shares[seat] * values.astype(np.float64)
            dtypes[name] = values.dtype if values.dtype.kind == "f" else np.float32
    return {name: np.asarray(total, dtypes[name]) for name, total in sums.items()}
