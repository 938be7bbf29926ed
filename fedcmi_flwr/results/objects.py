"""What an analysis returns, and its JSON and tidy forms."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedcmi_flwr.analysis.attack import Attack
from fedcmi_flwr.analysis.beyond import Observed, Range
from fedcmi_flwr.analysis.gaps import RISKS, Risks
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import Estimate
from fedcmi_flwr.analysis.records import SiteRisks
from fedcmi_flwr.helpers.nesting import plain
from fedcmi_flwr.results.stopping import Stopping
from fedcmi_flwr.study.names import SHORT_NAMES as SHORT_NAMES
from fedcmi_flwr.study.names import Names
from fedcmi_flwr.study.names import spell as spell
from fedcmi_flwr.theory.privacy import Limits

Estimates = dict[str, Estimate]


def describe(settings: Mapping[str, Any]) -> str:
    """
    >>> describe({"population.clients": 5, "train.centralized": True})
    'K = 5, train.centralized = true'
    """
    return Names().describe(settings)


@dataclass(frozen=True)
class Note:
    """Why a number is null, or a true remark about one that is not."""

    code: str  # what programs read in place of the text
    text: str
    warning: bool = False  # whether it is shown beside the answer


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
class AuditResult:
    """An audit's findings. Both frames have the most exposed first."""

    loss: str
    false_discovery: float
    attack: dict[str, Attack]  # on "clients" and on "records"
    clients: pd.DataFrame = field(repr=False, compare=False)
    records: pd.DataFrame = field(repr=False, compare=False)
    _loss_name: str = field(repr=False)


@dataclass(frozen=True)
class BeyondPool:
    """For the wider population of which a pool is a random sample. Each client counts once."""

    clients: int  # those that were measured unseen
    risk: Estimates
    gap: Estimates
    new_client: Range
    observed: Observed | None  # the range of the clients' values when unseen
    # Every risk and gap, for a design whose own intervals say little.
    _risk: Estimates = field(repr=False)
    _gap: Estimates = field(repr=False)
    _gap_difference: Estimate = field(repr=False)


@dataclass(frozen=True)
class PointResult:
    """One point's results. Risks, gaps and bounds are in the loss's units, information in nats."""

    point: int
    settings: dict[str, Any]
    design: str | None
    clients: int | None
    samples: int | None
    runs: int  # those that count
    draws: int  # the independent units behind each interval
    diverged: int
    loss: str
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
    _loss_name: str = field(repr=False)  # in words
    _risks: Risks = field(repr=False, compare=False)
    _run_risks: pd.DataFrame = field(repr=False, compare=False)
    _clients: pd.DataFrame = field(repr=False, compare=False)
    _pool: list[str] | None = field(repr=False)  # the manifest's own list, which points share
    audit: AuditResult | None = None
    beyond_pool: BeyondPool | None = None
    trivial: float | None = None  # the risk of a predictor that ignores its input
    worst_tenth: WorstTenth | None = None
    tail_certificate: TailCertificate | None = None
    stopping: Stopping | None = None
    # In `crossval`: risk and gap, with intervals for new records at the pool's own sites.
    these_sites: dict[str, Estimates] | None = None
    _site_risks: SiteRisks | None = field(default=None, repr=False, compare=False)
    _trivial: Floats | None = field(default=None, repr=False, compare=False)  # by client
    _by_client: Floats | None = field(default=None, repr=False, compare=False)  # [client, 3]
    _way: str = field(default="federated", repr=False)  # or "pooled", or "alone"
    _best: str = field(default="lowest", repr=False)  # as `Metric.best`
    _in_blocks: bool = field(default=False, repr=False)
    _is_default: bool = field(default=True, repr=False)  # the loss and round that a margin judges
    _names: Names = field(default_factory=Names, repr=False, compare=False)  # the whole study's
    _name: str = field(default="", repr=False, compare=False)  # if the study gave it one

    @property
    def label(self) -> str:
        sizes = {"K": self.clients, "n": self.samples}
        return self._name or self._names.describe(self.settings or sizes)

    @property
    def codes(self) -> set[str]:
        """The codes of its notes."""
        return {note.code for note in self.notes}

    def to_dict(self) -> dict[str, Any]:
        return plain(self)

    def _repr_html_(self) -> str:
        return Analysis("paper" if self.bias else "pooled", [self])._repr_html_()

    def _rows(self) -> Iterator[tuple[str, str, Estimate]]:
        quantities = {
            "risk": self.risk,
            "gap": self.gap,
            "information": self.information,
            "gap_bound": self.gap_bound,
            **{f"unweighted_{name}": each for name, each in (self.unweighted or {}).items()},
            **{f"shared_{name}": each for name, each in (self.shared or {}).items()},
            **{f"these_sites_{name}": each for name, each in (self.these_sites or {}).items()},
            **{f"{role}_percentile": each for role, each in self.percentiles.items()},
        }
        for bound, gauges in self.bias.items():
            quantities[f"{bound}_bias"] = {name: Estimate(value) for name, value in gauges.items()}
        if wider := self.beyond_pool:
            ends = Estimate(low=wider.new_client.low, high=wider.new_client.high)
            quantities |= {"beyond_pool_risk": wider.risk, "beyond_pool_gap": wider.gap}
            quantities["beyond_pool"] = {"new_client": ends}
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
    beyond_pool: dict[str, Estimates] | None = None  # the same, paired client by client
    these_sites: dict[str, Estimates] | None = None  # in `crossval`, paired record by record


@dataclass(frozen=True)
class Analysis:
    estimator: str
    points: list[PointResult]
    comparisons: list[Comparison] = field(default_factory=list)
    ledger: Path | None = None

    @property
    def loss(self) -> str:
        return self.points[0].loss

    def to_dict(self) -> dict[str, Any]:
        """What `fedcmi analyze --json` prints."""
        return {
            "estimator": self.estimator,
            "loss": self.loss,
            "points": [point.to_dict() for point in self.points],
            "comparisons": plain(self.comparisons),
        }

    def _repr_html_(self) -> str:
        """What a notebook shows. The report stands on this layer, so it is loaded by name."""
        return str(import_module("fedcmi_flwr.report.notebook").to_html(self))

    def to_frame(self) -> pd.DataFrame:
        """One row for each estimate of each point."""
        sizes = "clients", "samples", "runs", "round", "loss"
        rows = [
            {
                **heading(point),
                **{name: getattr(point, name) for name in sizes},
                "estimator": self.estimator,
                "quantity": quantity,
                "name": name,
                **asdict(estimate),
                "scored": point.scored,
            }
            for point in self.points
            for quantity, name, estimate in point._rows()
        ]
        whole = dict.fromkeys(("clients", "samples", "round"), "Int64")  # which may be missing
        return pd.DataFrame(rows).astype({**whole, **dict.fromkeys(asdict(Estimate()), float)})

    def clients(self) -> pd.DataFrame:
        """One row for each client in each role that it had, with its mean loss there."""
        tables = list(map(named_clients, self.points))
        return pd.concat([table for table in tables if len(table)] or tables, ignore_index=True)


def named_clients(point: PointResult) -> pd.DataFrame:
    """A point's rows of `Analysis.clients`."""
    table, pool = point._clients, point._pool
    seats = zip(table.draw.tolist(), table.client.tolist(), strict=True)
    names = [pool[client] if pool else f"draw {draw} seat {client}" for draw, client in seats]
    named = table.drop(columns="draw").assign(client=names, role=np.array(RISKS)[table.role])
    whole = dict.fromkeys(("runs", "records"), int)
    return pd.DataFrame(heading(point), index=table.index).join(named.astype(whole))


def heading(point: PointResult) -> dict[str, Any]:
    """The columns that say which point a row belongs to."""
    cells = {
        key: json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
        for key, value in point.settings.items()
    }
    return {"point": point.point, **cells}
