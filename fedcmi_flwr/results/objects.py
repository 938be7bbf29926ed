"""What an analysis returns, and its JSON and tidy forms."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from fedcmi_flwr.analysis.attack import Attack
from fedcmi_flwr.analysis.beyond import Observed, Range
from fedcmi_flwr.analysis.gaps import RISKS, Risks
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import Estimate, Estimates
from fedcmi_flwr.analysis.metrics import TARGETS
from fedcmi_flwr.analysis.random_effects import RandomEffects
from fedcmi_flwr.analysis.records import SiteRisks
from fedcmi_flwr.analysis.stopping import roughly
from fedcmi_flwr.helpers.nesting import plain, prefixed
from fedcmi_flwr.results.findings import Findings, Reported
from fedcmi_flwr.results.notes import Note
from fedcmi_flwr.study.display_names import Names
from fedcmi_flwr.theory.privacy import Limits


@dataclass(frozen=True)
class Certificate:
    """With probability `confidence`, run 0's last model has at most `limit` risk on new clients."""

    limit: float
    confidence: float
    unseen: float  # that model's mean loss on the unseen clients
    clients: int  # how many of them there are
    round: int


@dataclass(frozen=True)
class TailCertificate:
    """With probability `confidence`, at least `share` of new clients measure at most `limit` on
    run 0's last model."""

    limit: float
    share: float
    confidence: float
    clients: int  # the unseen ones that it rests on
    round: int


@dataclass(frozen=True)
class WorstTenth:
    """One client in ten measured `loss` or worse."""

    loss: Estimate
    by_chance: float | None  # the same, had the records been dealt to the clients at random
    clients: int  # how many different ones were measured


@dataclass(frozen=True)
class Exposure:
    """What an audit finds of the records of one class, or of one value of `data.groups`."""

    column: str
    value: str
    records: int
    flagged: int
    likelihood_ratio: Estimates  # with false positives counted within the group


@dataclass(frozen=True)
class AuditResult:
    """An audit's findings. Both frames have the most exposed first."""

    loss: str
    loss_name: str
    false_discovery: float
    flagged: dict[str, int]  # how many "clients" and "records"
    attack: dict[str, Attack]  # on "clients" and on "records"
    # Each of these is also for "clients" and for "records".
    likelihood_ratio: dict[str, Estimates]  # the true-positive rate, by the false-positive rate
    roc: dict[str, dict[str, list[float]]] = field(repr=False)
    epsilon: dict[str, float]  # a 95% lower limit at `delta`, for replacing one
    claimed_epsilon: dict[str, float | None]  # by the study's own privacy
    delta: float
    groups: list[Exposure]
    clients: pd.DataFrame = field(repr=False, compare=False)
    records: pd.DataFrame = field(repr=False, compare=False)


@dataclass(frozen=True)
class BeyondPool:
    """For the wider population of which a pool is a random sample. Each client counts once."""

    clients: int  # those that were measured unseen
    risk: Estimates
    gap: Estimates
    gap_difference: Estimate
    new_client: Range
    observed: Observed | None  # the range of the clients' values when unseen


@dataclass(frozen=True)
class Group:
    """The risks and gaps of the records that have one value in a column of `data.groups`."""

    column: str
    value: str
    records: int  # the different ones that were scored
    risk: Estimates
    gap: Estimates


@dataclass(frozen=True)
class Stopping:
    """How a point stands against its margin, for its default loss at the last round."""

    margin: float
    max_runs: int
    runs: int  # those that were trained, or so far asked for
    reason: str  # "margin", "max_runs" or "diverged"; "unfinished" if it has not stopped
    reach: float | None  # the longest side of those intervals, at the latest interim analysis
    of: str = "gaps"  # or the paired "differences" from the baseline

    @property
    def is_met(self) -> bool:
        return self.reason == "margin"

    @property
    def text(self) -> str:
        margin, after = f"design.margin = {self.margin:g}", f"Stopped after {self.runs:,} runs"
        if self.reason == "margin":
            return f"{after}: the {self.of} are known to within {margin}."
        if self.reason == "diverged":
            return f"{after}, short of {margin}: training diverged."
        if self.reason == "unfinished":
            return f"It has not yet reached {margin}. Repeat the `fedcmi run` command to go on."
        capped = f"{after}, at design.max_runs = {self.max_runs}"
        if self.reach is None or self.reach <= self.margin:
            return f"{capped}, with too few draws to judge {margin}. Raise it."
        needed = roughly(self.runs * min(self.reach / self.margin, 1e6) ** 2 + 1)
        return (
            f"{capped}, short of {margin}: an interval reaches {self.reach:.3g} from its "
            f"value, and that margin takes about {needed:,} runs. Raise design.max_runs "
            "or the margin, and repeat the command."
        )


@dataclass(frozen=True)
class Details:
    """What comparisons and tables are computed from. The JSON leaves it out, for its size."""

    risks: Risks
    site_risks: SiteRisks | None
    dof: int  # of the reported intervals
    units: dict[int, int]  # by run, the independent unit that it belongs to
    clients: pd.DataFrame  # each client's mean in each role, with numbers in place of names
    pool: list[str] | None
    by_client: Floats | None  # [client of the pool, 3]
    trivial_by_client: Floats | None
    has_predictions: bool  # whether its records' scores and labels were stored or summed


@dataclass(frozen=True)
class PointResult:
    """One point's results. Risks, gaps and bounds are in the loss's units, information in nats."""

    point: int
    settings: dict[str, Any]
    label: str
    design: str | None
    training: str  # "federated", "pooled" on all the records together, or each client "alone"
    pool_size: int | None
    too_small: int  # the further clients that were left out, for their few records
    clients: int | None
    samples: int | None
    runs: int  # those that count
    draws: int  # the independent units behind each interval
    diverged: int
    loss: str
    loss_name: str  # in words
    best: str  # the loss's best value: the "lowest", the "highest", "zero" or "one"
    round: int | None
    scored: str  # the model whose loss it is: "shared", "personal" or "adapted"
    risk: Estimates
    gap: Estimates
    gap_difference: Estimate  # participation less out-of-sample
    information: Estimates
    gap_bound: Estimates
    terms: dict[str, Estimates]
    constants: dict[str, dict[str, float] | None]  # of Theorem 5.1, at each level
    bias: dict[str, dict[str, float]]  # of the `paper` estimator's bounds
    unweighted: dict[str, Estimates] | None  # risk and gap with equal clients, if they differ
    shared: dict[str, Estimates] | None  # the shared model's risk and gap, if another was scored
    percentiles: dict[str, Estimates]
    by_round: dict[int, Estimates] = field(repr=False)
    risk_by_round: dict[int, Estimates] = field(repr=False)
    certificate: Certificate | None
    privacy: Limits | None
    notes: list[Note]
    reported: Reported
    beyond_pool: BeyondPool | None
    # In `crossval`: risk and gap, with intervals for new records at the pool's own sites.
    these_sites: dict[str, Estimates] | None
    random_effects: RandomEffects | None  # of the left-out values of at least ten sites
    groups: list[Group]
    trivial: float | None  # the risk of a predictor that ignores its input
    worst_tenth: WorstTenth | None
    tail_certificate: TailCertificate | None
    details: Details = field(repr=False, compare=False)
    name: str = ""  # if the study's `[names]` give it one
    audit: AuditResult | None = None
    stopping: Stopping | None = None
    tuned: dict[str, Any] = field(default_factory=dict)  # the values that pilot runs chose, by key
    at_edge: list[str] = field(default_factory=list)  # those keys whose value ends its grid
    pilot_clients: int = 0  # those set aside for the pilot runs, besides `pool_size`

    @property
    def sign(self) -> int:
        """1 if a higher loss is worse, and -1 if it is better."""
        return -1 if self.best == "highest" else 1

    @property
    def target(self) -> int | None:
        """The best value, for a metric that may err in either direction."""
        return TARGETS.get(self.best)

    @property
    def codes(self) -> set[str]:
        """The codes of its notes."""
        return {note.code for note in self.notes}

    def with_note(self, note: Note) -> Self:
        return replace(self, notes=[*self.notes, note])

    def to_dict(self) -> dict[str, Any]:
        return plain({name: value for name, value in vars(self).items() if name != "details"})

    def heading(self) -> dict[str, Any]:
        """Return the cells that say which point a table's row belongs to."""
        cells = {
            key: json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
            for key, value in self.settings.items()
        }
        return {"point": self.point, **cells}

    def client_table(self) -> pd.DataFrame:
        """Return a row for each client in each role that it had, with its mean loss there."""
        table, pool = self.details.clients, self.details.pool
        seats = zip(table.draw.tolist(), table.client.tolist(), strict=True)
        names = [pool[client] if pool else f"draw {draw} seat {client}" for draw, client in seats]
        named = table.drop(columns="draw").assign(client=names, role=np.array(RISKS)[table.role])
        whole = dict.fromkeys(("runs", "records"), int)
        return pd.DataFrame(self.heading(), index=table.index).join(named.astype(whole))

    def estimates(self) -> Iterator[tuple[str, str, Estimate]]:
        """Yield every estimate, after its quantity and name."""
        quantities = {
            "risk": self.risk,
            "gap": self.gap,
            "information": self.information,
            "gap_bound": self.gap_bound,
            **prefixed("unweighted_", self.unweighted or {}),
            **prefixed("shared_", self.shared or {}),
            **prefixed("these_sites_", self.these_sites or {}),
            **{f"{role}_percentile": ranks for role, ranks in self.percentiles.items()},
        }
        for bound, gauges in self.bias.items():
            quantities[f"{bound}_bias"] = {name: Estimate(value) for name, value in gauges.items()}
        if beyond := self.beyond_pool:
            ends = Estimate(low=beyond.new_client.low, high=beyond.new_client.high)
            quantities |= {"beyond_pool_risk": beyond.risk, "beyond_pool_gap": beyond.gap}
            quantities["beyond_pool"] = {"new_client": ends}
            if seen := beyond.observed:
                quantities["beyond_pool"]["observed"] = Estimate(low=seen.low, high=seen.high)
        for group in self.groups:
            name = f"{group.column} = {group.value}"
            quantities |= {f"risk, {name}": group.risk, f"gap, {name}": group.gap}
        if pooled := self.random_effects:
            new_site = Estimate(low=pooled.new_site.low, high=pooled.new_site.high)
            parts = {"mean": pooled.mean, "tau": Estimate(pooled.tau), "new_site": new_site}
            quantities["random_effects"] = parts
        if self.trivial is not None:
            quantities["trivial"] = {"risk": Estimate(self.trivial)}
        if self.certificate:
            quantities["certificate"] = {"limit": Estimate(self.certificate.limit)}
        if self.tail_certificate:
            quantities["tail_certificate"] = {"limit": Estimate(self.tail_certificate.limit)}
        if worst := self.worst_tenth:
            quantities["worst_tenth"] = {"loss": worst.loss, "by_chance": Estimate(worst.by_chance)}
        if self.privacy:
            names = "epsilon", "delta", *self.gap
            quantities["privacy"] = {name: Estimate(getattr(self.privacy, name)) for name in names}
        for quantity, estimates in quantities.items():
            for name, estimate in estimates.items():
                yield quantity, name, estimate


@dataclass(frozen=True)
class Comparison:
    """A point less its baseline, run by run on the draws that they share."""

    point: int
    baseline: int
    changes: dict[str, list[Any]]  # each key that differs, as [the baseline's, the point's]
    runs: int
    risk: Estimates
    gap: Estimates
    reported: Reported  # the same, for the scope that the points report
    beyond_pool: dict[str, Estimates] | None = None  # the same, paired client by client
    these_sites: dict[str, Estimates] | None = None  # in `crossval`, paired record by record
    paired: bool = True  # if they share no draws, `runs` is 0 and the intervals are added


@dataclass(frozen=True)
class Sites:
    """One point's sites, with the baselines that train alone or pooled."""

    point: PointResult
    baselines: dict[str, PointResult]  # by their `training`
    ranked_by: str  # a column of the table
    table: pd.DataFrame  # the worst site first, and those without a rank last
    mean_change: Estimates  # federated less each baseline, beyond the pool
    change_here: Estimates  # the same as a mean over records, for these sites

    def estimates(self, column: str, most: int) -> list[Estimate]:
        """Return the first few sites' values in a column, with their intervals."""
        rows = (
            self.table[[column, f"{column}_low", f"{column}_high"]].head(most).to_numpy().tolist()
        )
        known = ([None if math.isnan(number) else number for number in row] for row in rows)
        return [Estimate(value, None, low, high) for value, low, high in known]


@dataclass(frozen=True)
class Validation:
    """An internal-external cross-validation of one model, in the measures of its outcome."""

    outcome: str  # the label's name
    event: str | None  # the class that is predicted, if there are two
    model: str
    sites: int
    records: int
    events: int | None  # None also if a real node withheld its count
    # AUC, O:E and the slope, or RMSE and R². Each analysis has `leading_sites`.
    measures: dict[str, "Analysis"] = field(repr=False)
    # For O:E and the slope, the sites whose interval lies "above" or "below" 1, the furthest first.
    miscalibrated: dict[str, dict[str, Estimates]]
    # What judges whether sites gain from federating: the Brier score, or RMSE. AUC would not see
    # that a site alone learns its own rate of events.
    federating: "Analysis" = field(repr=False)

    @property
    def tables(self) -> dict[str, Sites]:
        """The sites, for each measure."""
        return {
            name: each.leading_sites for name, each in self.measures.items() if each.leading_sites
        }

    def to_dict(self) -> dict[str, Any]:
        measures = {
            name: {
                "findings": self.measures[name].findings,
                "random_effects": sites.point.random_effects,
                "beyond_pool": sites.point.beyond_pool,
                "groups": sites.point.groups,
                "sites": sites.table,
            }
            for name, sites in self.tables.items()
        }
        federating = {"loss": self.federating.loss, "findings": self.federating.findings}
        return plain(vars(self) | {"measures": measures, "federating": federating})


@dataclass(frozen=True)
class Analysis:
    """The results of a ledger, or of arrays."""

    estimator: str
    points: list[PointResult]
    comparisons: list[Comparison] = field(default_factory=list)
    ledger: Path | None = None
    names: Names = field(default_factory=Names, repr=False)
    baseline: int | None = None  # the point that `compare.baseline` names
    findings: Findings | None = None  # None if no setting has results
    # In a study of one federation's sites.
    leading_sites: Sites | None = field(default=None, repr=False, compare=False)
    validation: Validation | None = None  # in a cross-validation of those, unless a loss was chosen

    @property
    def loss(self) -> str:
        return self.points[0].loss

    def to_dict(self) -> dict[str, Any]:
        """Return what `fedcmi analyze --json` prints."""
        return {
            "estimator": self.estimator,
            "loss": self.loss,
            "findings": plain(self.findings),
            "validation": self.validation.to_dict() if self.validation else None,
            "points": [point.to_dict() for point in self.points],
            "baseline": self.baseline,
            "comparisons": plain(self.comparisons),
        }

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each estimate of each point."""
        sizes = "clients", "samples", "runs", "round", "loss"
        rows = [
            {
                **point.heading(),
                **{name: getattr(point, name) for name in sizes},
                "estimator": self.estimator,
                "quantity": quantity,
                "name": name,
                **asdict(estimate),
                "scored": point.scored,
            }
            for point in self.points
            for quantity, name, estimate in point.estimates()
        ]
        whole = dict.fromkeys(("clients", "samples", "round"), "Int64")  # which may be missing
        return pd.DataFrame(rows).astype({**whole, **dict.fromkeys(asdict(Estimate()), float)})

    def clients(self) -> pd.DataFrame:
        """Return a row for each client in each role that it had, with its mean loss there."""
        tables = [point.client_table() for point in self.points]
        return pd.concat([table for table in tables if len(table)] or tables, ignore_index=True)
