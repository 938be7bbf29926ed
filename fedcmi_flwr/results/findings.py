"""What an analysis finds, as data: every number and verdict that the report puts in a sentence.

A verdict is 1 or -1 where an interval lies clearly above or below zero, 0 where it does not, and
None where there is no interval, or too few draws to judge by.
"""

from dataclasses import dataclass, field
from typing import Any

from fedcmi_flwr.analysis.intervals import Estimate, Estimates

Verdict = int | None


@dataclass(frozen=True)
class Reported:
    """The risks and gaps to read first, which the answer and the figures show."""

    # Whom they are about: "new_clients", or the left-out clients of a fixed "pool". In a design of
    # blocks it is the population "beyond_pool" or, where they are few, "these_sites".
    scope: str
    risk: Estimates
    gap: Estimates
    gap_difference: Estimate = field(default_factory=Estimate)

    def __getitem__(self, name: str) -> Estimate:
        return (self.risk | self.gap)[name]

    @property
    def is_of_blocks(self) -> bool:
        """Whether the intervals are over sites or records, and not over draws."""
        return self.scope in ("beyond_pool", "these_sites")


@dataclass(frozen=True)
class Headline:
    """The setting that measured best, with the mean over its seeds."""

    points: list[int]  # one for each seed. The first has the certificates and the worst tenth
    label: str  # empty if nothing but the seed is swept
    picked_from: int  # settings. The interval of the risk in `role` allows for the pick
    role: str  # the risk that is ranked: "unseen", or "val" where each client trained alone
    reported: Reported
    verdicts: dict[str, Verdict]  # on each gap
    larger_gap: str | None
    trivial: float | None
    beats_trivial: bool | None
    clients_differ: bool | None  # whether the worst tenth is clearly worse than sampling noise
    certificate_confidence: float | None  # allowing for the pick. None if that leaves under a half
    runs_to_show: dict[str, int]  # for each unclear gap, were its measured size the true one


@dataclass(frozen=True)
class Rival:
    points: list[int]  # one for each seed
    label: str
    risk: float | None
    is_beaten: bool  # clearly by the first, allowing for the number of comparisons


@dataclass(frozen=True)
class Change:
    """A risk or gap at two settings, with the verdict on the second less the first."""

    first: float | None
    last: float | None
    verdict: Verdict


@dataclass(frozen=True)
class Trend:
    """What changes between the ends of a key of numbers, on the line through the best setting."""

    key: str
    first: float
    last: float
    where: dict[str, Any]  # the other keys that are swept
    changes: dict[str, Change]  # in the ranked risk, and in the gaps
    turns: list[dict[str, Any]]  # a "value" and "risk" that is "better" or "worse" than both ends
    elsewhere: dict[str, int]  # the other lines on which the risk "falls", "rises" or is "unclear"


@dataclass(frozen=True)
class Baseline:
    """The headline's setting less the same study trained alone, or on all the records pooled."""

    training: str
    role: str
    change: Change  # from the baseline to federating


@dataclass(frozen=True)
class SiteFindings:
    """What the table of sites shows, in a study of one federation."""

    changes: Estimates  # the mean of federated less each baseline, for `Headline.reported.scope`
    verdicts: dict[str, Verdict]  # on those
    judged: int  # how many sites are large enough to judge
    helped: list[dict[str, Any]]  # the "site", "federated" and "alone" of those that clearly gain
    harmed: list[dict[str, Any]]
    worst: Estimates  # the first few by their name, when left out
    overlapping: int  # the other sites whose interval overlaps the very worst's
    below_trivial: list[str]
    too_small: list[str]


@dataclass(frozen=True)
class Findings:
    headline: Headline
    ranking: list[Rival]  # the settings that agree with the best on every number, the best first
    ranked_at: dict[str, Any]  # those numbers
    trends: list[Trend]
    baselines: list[Baseline]
    sites: SiteFindings | None
    most_exposed: int | None  # the first point of the setting whose audits give most away
    privacy: list[dict[str, float]]  # the "epsilon" and gaps of the weakest and strongest promise
