"""What a ledger says about its study."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

from fedcmi_flwr.errors import InputError

FORMAT = 1


@dataclass(frozen=True)
class Facts:
    """What was true of a point's data. It decides which claims the analysis may make."""

    data_hash: str
    # The stored losses with their [lowest, highest] values, the default first. None is unbounded.
    losses: dict[str, list[float | None]]
    # Clients are drawn independently, drawn with ties between them, or chosen from a fixed pool.
    sampling: Literal["independent", "dependent", "pool"]
    # A pool's clients by name. A run's `client` column indexes this; without a pool it is the seat.
    pool: list[str] | None = None
    left_out: list[str] = field(default_factory=list)
    scaling: Literal["none", "declared", "set-aside", "whole-file"] = "none"
    features: list[str] = field(default_factory=list)
    classes: list[str] | None = None
    embedding: str | None = None
    # Some clients of the first draw, as {"client": name, "labels": counts, "records": a few ids}.
    preview: list[dict[str, Any]] = field(default_factory=list)
    # The guarantees over the whole training, as `theory.privacy.limits` takes them.
    privacy: dict[str, Any] | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def training_loss(self) -> str:
        return [*self.losses][-1]


@dataclass(frozen=True)
class PointEntry:
    settings: dict[str, Any]  # the swept keys, dotted
    study: dict[str, Any]  # every key, nested as in the study file
    identity: dict[str, Any]  # the dotted keys and hashes that must match to resume
    runs: int  # how many were asked for
    facts: Facts


@dataclass(frozen=True)
class Manifest:
    name: str
    points: list[PointEntry]
    panels: list[dict[str, Any]]  # {"keys": swept keys, "points": positions}
    versions: dict[str, str]
    format: int = FORMAT

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1, ensure_ascii=False, allow_nan=False)

    @classmethod
    def from_json(cls, text: str) -> Self:
        keys = json.loads(text)
        if keys["format"] > FORMAT:
            raise InputError(
                f"the ledger has format {keys['format']}, and this fedcmi reads formats up to "
                f"{FORMAT}. Upgrade fedcmi to open it."
            )
        points = [PointEntry(**{**p, "facts": Facts(**p["facts"])}) for p in keys["points"]]
        return cls(**{**keys, "points": points})

    def difference(self, other: "Manifest") -> str | None:
        """The first way in which `other` is a different study, in words."""
        if len(self.points) != len(other.points):
            return f"it has {len(self.points)} points, not {len(other.points)}"
        for mine, theirs in zip(self.points, other.points, strict=True):
            keys = mine.identity.keys() | theirs.identity.keys()
            # A callable's own digest is better than the one in its name, but a ledger may lack it.
            for section in ("model", "strategy"):
                both = all(f"{section}.digest" in point.identity for point in (mine, theirs))
                keys.discard(f"{section}.name" if both else f"{section}.digest")
            for key in sorted(keys):
                old, new = (p.identity.get(key, "the default") for p in (mine, theirs))
                if old != new:
                    return f"its {key} is {old}, not {new}"
        return None
