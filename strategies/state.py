"""All that a run carries from round to round. A checkpoint is exactly these."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.helpers.nesting import prefixed, under
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.wire.requests import Arrays, Vector


@dataclass(frozen=True, eq=False)
class RunState:
    """A run between two rounds. It is replaced and never changed, so a failed round loses nothing.

    Example:
        RunState(weights, by_seat={3: {"state.steps": np.array(5)}})
    """

    weights: Vector
    # For each participant that has any: "personal", "state.NAME" and its latest "send.NAME".
    by_seat: Mapping[int, Arrays] = field(default_factory=dict)
    server: Arrays | None = field(default_factory=dict)  # the strategy's; None if it cannot be kept
    columns: Arrays = field(default_factory=dict)  # by loss: [evaluated round so far, record]
    untrained: float = 0.0  # the training loss in round 1
    warnings: tuple[Remark, ...] = ()

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        by_seat = {f"{seat}.{k}": v for seat, own in self.by_seat.items() for k, v in own.items()}
        return {
            "weights": self.weights,
            "untrained": np.array(self.untrained),
            "warnings": np.array(self.warnings, str),
            **prefixed("seat.", by_seat),
            **prefixed("server.", self.server or {}),
            **prefixed("loss.", self.columns),
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        by_seat: dict[int, dict[str, NDArray[Any]]] = {}
        for key, values in under("seat.", arrays).items():
            seat, _, name = key.partition(".")
            by_seat.setdefault(int(seat), {})[name] = values
        return cls(
            weights=arrays["weights"],
            by_seat=by_seat,
            server=under("server.", arrays),
            columns=under("loss.", arrays),
            untrained=float(arrays["untrained"]),
            warnings=tuple(Remark(*pair) for pair in arrays["warnings"].tolist()),
        )
