"""FedAvg over the clients that V selects."""

import numpy as np

from fedcmi_flwr.sampling.designs import Assignment
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.study.seeds import Purpose, generator


def select_clients(study: Study, assignment: Assignment, round_: int) -> list[int]:
    """Return the seats that train in a round: all that V selects, or `train.fraction` of them."""
    participants = np.flatnonzero(assignment.takes_part)
    if study.train.fraction == 1:
        return participants.tolist()
    count = max(1, round(study.train.fraction * len(participants)))
    rng = generator(study.seed, Purpose.FRACTION, assignment.run, round_)
    return sorted(rng.choice(participants, count, replace=False).tolist())
