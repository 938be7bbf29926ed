"""Whether a few huge values decide a second moment, which then has no interval worth the name."""

import numpy as np

from fedcmi_flwr.analysis.information import Floats

# From this shape on there is no fourth moment, so the second has no finite standard error.
HEAVY = 0.25
_FEWEST = 10


def is_heavy(*samples: Floats) -> bool:
    return any(shape(values) > HEAVY for values in samples)


def shape(values: Floats) -> float:
    """The shape of a generalized Pareto law fitted to the largest sizes, or NaN if they are few.

    It is 0 for an exponential tail, 1 / a for a power law of index a, and negative for one that
    ends. Hosking and Wallis's weighted moments give it. They rest on the whole tail, so a sample
    that lacks the one huge value still shows it.

    >>> round(shape(np.random.default_rng(0).pareto(2.5, 100_000)), 1)
    0.4
    """
    sizes = np.abs(values).ravel()
    count = int(min(len(sizes) / 5, 3 * len(sizes) ** 0.5))
    largest = np.sort(np.partition(sizes, -count - 1)[-count - 1 :])
    excess = largest[largest > largest[0]] - largest[0]
    if len(excess) < _FEWEST:
        return np.nan
    below = (np.arange(len(excess)) + 0.65) / len(excess)
    return float(2 - excess.mean() / (excess * (2 * below - 1)).mean())
