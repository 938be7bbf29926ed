"""How one run turns its clients' updates into new weights."""

from dataclasses import dataclass, field, replace

import numpy as np

from fedcmi_flwr.sampling.designs import Assignment
from fedcmi_flwr.strategies.state import RunState
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.study.seeds import Purpose, generator
from fedcmi_flwr.wire.requests import Reply, Request, Vector

Replied = list[tuple[Request, Reply]]


class Aggregator:
    def requests(self, plain: Request) -> list[Request]:
        """This round's requests, given the one that plain FedAvg would send."""
        return [plain]

    def combine(self, state: RunState, replied: Replied) -> RunState:
        """The next weights. The requests may have been split among nodes since they were made."""
        raise NotImplementedError

    def scored(self, plain: Request) -> list[Request]:
        """An evaluation's requests, given the one for all the seats."""
        return [plain]

    def restore(self, state: RunState) -> None:
        """Take up from a checkpoint."""


@dataclass(frozen=True)
class Average(Aggregator):
    """FedAvg: the clients' weights, averaged by their numbers of training records."""

    seats: Assignment

    def combine(self, state: RunState, replied: Replied) -> RunState:
        return replace(state, weights=state.weights + mean_update(self.seats, replied))


def mean_update(seats: Assignment, replied: Replied, start: int = 0) -> Vector:
    """The weighted mean of the updates, from that place in the vector on."""
    records, sums = 0, []
    for request, reply in replied:
        sizes, update = seats.trained[request.seats], reply.arrays["update"][:, start:]
        sums.append(sizes @ update if request.reduce == "each" else update[0])
        records += int(sizes.sum())
    # Partial sums are float64, so adding them up rounds only once, in whatever groups.
    return sum(sums[1:], sums[0]).astype(np.float32, copy=False) / np.float32(records)


@dataclass
class Alone(Aggregator):
    """Each participant goes on from its own weights, and is scored on them. Nobody else is."""

    seats: Assignment
    weights: dict[str, Vector] = field(default_factory=dict)  # by seat, once it has trained

    def requests(self, plain: Request) -> list[Request]:
        return [
            replace(
                plain,
                seats=[seat],
                shared={"weights": self.weights.get(str(seat), plain.weights)},
                reduce="each",
            )
            for seat in np.flatnonzero(self.seats.takes_part).tolist()
        ]

    scored = requests

    def combine(self, state: RunState, replied: Replied) -> RunState:
        self.weights = {
            str(request.seats[0]): request.weights + reply.arrays["update"][0]
            for request, reply in replied
        }
        return replace(state, server=self.weights)

    def restore(self, state: RunState) -> None:
        self.weights = dict(state.server or {})


@dataclass(frozen=True)
class ClippedAverage(Aggregator):
    """Client-level privacy (McMahan et al. 2018): clip each update, and add noise to their sum."""

    study: Study
    trainable: int  # buffers lie past this in the vector; they get no noise, so they do not move

    def requests(self, plain: Request) -> list[Request]:
        return [replace(plain, reduce="each")]

    def combine(self, state: RunState, replied: Replied) -> RunState:
        privacy, request = self.study.privacy, replied[0][0]
        updates = np.concatenate([own.arrays["update"][:, : self.trainable] for _, own in replied])
        norms = np.linalg.norm(updates.astype(np.float64), axis=1)
        total = (privacy.clip / np.maximum(norms, privacy.clip)) @ updates
        rng = generator(self.study.seed, Purpose.NOISE, request.run, request.round)
        total += rng.normal(scale=privacy.noise * privacy.clip, size=self.trainable)
        moved = state.weights.copy()
        moved[: self.trainable] += total / len(updates)
        return replace(state, weights=moved)


def plain_config(study: Study, round_: int) -> dict[str, float]:
    """What clients get unless a strategy says otherwise."""
    return {"lr": study.train.lr, "server-round": round_}
