"""Whether predicted probabilities come true: the points of a calibration plot."""

from collections.abc import Sequence

import numpy as np

from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.metrics import probabilities, ratio
from fedcmi_flwr.ledger import Ledger, Role
from fedcmi_flwr.results.objects import PointResult

BINS, MOST_RUNS = 5, 100


def reliability(ledger: Ledger, point: PointResult, role: Role, sites: Sequence[int]) -> Floats:
    """[2, 1 + site, bin]: the mean prediction, and the observed rate.

    The first row is of all the clients. With two classes the prediction is the probability of the
    second. With more it is that of the likeliest, which is observed where it is right. Each bin has
    a fifth of its row's predictions.
    """
    facts, columns = ledger.manifest.points[point.point].facts, []
    block = facts.design.block
    for index in list(point.details.units)[: block or MOST_RUNS]:
        run = ledger.run(point.point, index)
        assert run.scores is not None
        assert run.labels is not None
        rows = run.table.role == role
        if role == Role.UNSEEN and not (facts.design.supersample or facts.scored == "adapted"):
            rows |= run.table.role == Role.SPARE
        logits, labels = run.scores[run.rounds.tolist().index(point.round), rows], run.labels[rows]
        scores = probabilities(logits, labels)
        if scores.shape[1] == 2:
            predicted, observed = scores[:, 1], labels == 1
        else:
            predicted, observed = scores.max(axis=1), scores.argmax(axis=1) == labels
        columns.append((run.table.client[rows], predicted, observed))
    client, predicted, observed = map(np.concatenate, zip(*columns, strict=True))
    means = np.full((2, 1 + len(sites), BINS), np.nan)
    for position, site in enumerate([None, *sites]):
        rows = np.full(len(client), True) if site is None else client == site
        if len(predictions := predicted[rows]):
            # Equal predictions share a bin, or the records' order would draw a slope.
            bins = np.searchsorted(np.quantile(predictions, np.arange(1, BINS) / BINS), predictions)
            counts = np.bincount(bins, minlength=BINS)
            for row, values in enumerate((predictions, observed[rows])):
                means[row, position] = ratio(np.bincount(bins, values, BINS), counts)
    return means
