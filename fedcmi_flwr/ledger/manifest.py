"""What a ledger says about its study."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from pydantic import TypeAdapter

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.ledger.migration import upgrade_point
from fedcmi_flwr.remarks import Remark

FORMAT = 3
# Facts that can be long and that points share. The file holds each distinct list once.
_LISTS = ("pool", "left_out", "events", "features")


@dataclass(frozen=True)
class DesignFacts:
    """What analysis needs to know of a design, so that it never needs its name."""

    supersample: bool = True  # otherwise clients may differ in size, and there are no bounds
    unit: Literal["draw", "run"] = "draw"  # what is independent of the others
    paired: bool = False  # a draw's two runs count only together
    repeats: bool = False  # runs repeat a draw and V, as the paper's estimator needs
    audit: bool = False  # all runs have one draw
    block: int = 0  # if not 0, the runs of a draw. Together they give every record every role


@dataclass(frozen=True)
class Facts:
    """What was true of a point's data and training. It decides what the analysis may claim."""

    data_hash: str
    # The stored losses with their [lowest, highest] values, the default first. None is unbounded.
    losses: dict[str, list[float | None]]
    training_loss: str
    # Clients are drawn independently, drawn with ties between them, or chosen from a fixed pool.
    sampling: Literal["independent", "dependent", "pool"]
    design: DesignFacts = DesignFacts()
    # A pool's clients by name. A run's `client` column indexes this; without a pool it is the seat.
    pool: list[str] | None = None
    left_out: list[str] = field(default_factory=list)
    # Of two classes, each of the pool's clients' records of the second. None if a node withheld it.
    events: list[int | None] = field(default_factory=list)
    groups: dict[str, list[str]] = field(default_factory=dict)  # by column, its values
    label: str = ""  # its name in the data
    scaling: Literal["none", "declared", "set-aside", "whole-file"] = "none"
    features: list[str] = field(default_factory=list)
    classes: list[str] | None = None
    embedding: str | None = None
    # Some clients of the first draw, as {"client": name, "labels": counts, "records": a few ids}.
    preview: list[dict[str, Any]] = field(default_factory=list)
    # By loss, the risk of always giving the most common label, the labels' shares, or their mean.
    trivial: dict[str, float] = field(default_factory=dict)
    # The guarantees over the whole training, as `theory.privacy.limits` takes them.
    privacy: dict[str, Any] | None = None
    invalid: str = ""  # why its losses cannot be trusted, as only an older format's can be
    # Each client is scored on the shared model, with its personal tensors, or after adapting. In
    # the last two cases each loss NAME is also stored for the shared model, as `shared.NAME`.
    scored: Literal["shared", "personal", "adapted"] = "shared"
    alone: bool = False  # each participant trained by itself, and runs hold no other client
    scores: bool = False  # whether runs hold scores and labels
    missing: list[list[Any]] = field(default_factory=list)  # [column, client, values it lacks]
    not_means: list[str] = field(default_factory=list)  # a user's metrics that are no means, as AUC
    higher_is_better: list[str] = field(default_factory=list)  # besides those the study names
    trainer: str = ""
    # Hashes of a user's untrained model, and of what users' code did in the preflight check.
    fingerprint: dict[str, str] = field(default_factory=dict)
    trial: dict[str, str] = field(default_factory=dict)
    warnings: list[Remark] = field(default_factory=list)


@dataclass(frozen=True)
class PointEntry:
    settings: dict[str, Any]  # the swept keys, dotted
    study: dict[str, Any]  # every key, nested as in the study file
    identity: dict[str, Any]  # the dotted keys and hashes that must match to resume
    runs: int  # how many were asked for
    facts: Facts
    digest: str = ""  # of the identity. Each run's file holds it too
    # Under a margin, each interim analysis raises `runs` or ends the point, as "margin", "max_runs"
    # or "diverged". `reach` is the larger of the gaps' half-widths at the latest one.
    stopped: str = ""
    reach: float | None = None
    margin_of: str = "gaps"  # or the "differences" from a baseline, which `reach` is then of
    tuned: dict[str, Any] = field(default_factory=dict)  # the values that its pilot runs chose
    grid: dict[str, list[Any]] = field(default_factory=dict)  # those that they tried
    pilot_clients: int = 0  # of a pool, those set aside for pilot runs


@dataclass(frozen=True)
class Manifest:
    name: str
    points: list[PointEntry]
    panels: list[dict[str, Any]]  # {"keys": swept keys, "points": positions}
    versions: dict[str, str]  # for each library, all that have written here, between commas
    format: int = FORMAT  # that of the file. In memory, every manifest has the latest form
    names: dict[str, str] = field(default_factory=dict)  # the study's latest `[names]`

    def to_json(self) -> str:
        lists: dict[tuple[str, ...], int] = {}
        points = []
        for point in self.points:
            facts = vars(point.facts) | {"design": asdict(point.facts.design)}
            for name in _LISTS:
                if facts[name] is not None:
                    facts[name] = lists.setdefault(tuple(facts[name]), len(lists))
            points.append(vars(point) | {"facts": facts})
        keys = vars(self) | {"points": points, "lists": list(lists)}
        return json.dumps(keys, indent=1, ensure_ascii=False, allow_nan=False)

    @staticmethod
    def from_json(text: str) -> "Manifest":
        """Read a manifest of any format up to the current one.

        Raises:
            InputError: Its format is a later one.
            ValueError, LookupError, TypeError: It is damaged.
        """
        keys = json.loads(text)
        if keys["format"] > FORMAT:
            raise InputError(
                f"the ledger has format {keys['format']}, and this fedcmi reads formats up to "
                f"{FORMAT}. Upgrade fedcmi to open it."
            )
        if not keys["points"]:
            raise ValueError("it has no points")
        points = [upgrade_point(point, keys["format"]) for point in keys["points"]]
        # Shared lists go in after validation, which would copy them for every point.
        shared = [
            {
                name: keys["lists"][facts.pop(name)]
                for name in _LISTS
                if isinstance(facts.get(name), int)
            }
            for facts in (point["facts"] for point in points)
        ]
        manifest = _MANIFEST.validate_python(keys | {"points": points})
        entries = [
            replace(point, facts=replace(point.facts, **lists))
            for point, lists in zip(manifest.points, shared, strict=True)
        ]
        return replace(manifest, points=entries)


_MANIFEST = TypeAdapter(Manifest)
