"""What the server and real nodes settle before the rounds. It goes with every later message."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from flwr.app import ConfigRecord, RecordDict
from pydantic import TypeAdapter

from fedcmi_flwr.data.pool_info import PoolInfo
from fedcmi_flwr.data.survey import Agreement, Survey
from fedcmi_flwr.ledger import Facts
from fedcmi_flwr.study.job import Job

T = TypeVar("T")


@dataclass(frozen=True)
class PointTerms:
    agreement: Agreement = field(default_factory=Agreement)
    lr: float | None = None  # the default rate, once it is found
    digest: str = ""  # of the point, under which a node keeps its files
    grids: dict[str, list[float]] = field(default_factory=dict)  # of the losses that have tables


@dataclass(frozen=True)
class Terms:
    points: list[PointTerms]
    wants_records: bool = False  # as it does if every node allows them

    def applied_to(self, job: Job) -> Job:
        """Return the job with what its study left open filled in."""
        return job.with_studies(
            study.changed(
                data=dict(terms.agreement.completing(study.data)),
                train={"lr": study.train.lr if terms.lr is None else terms.lr},
            )
            for study, terms in zip(job.studies, self.points, strict=True)
        )


@dataclass(frozen=True)
class Introduction:
    """A node's first reply."""

    name: str
    surveys: list[Survey]  # of each point


@dataclass(frozen=True)
class Description:
    """A node's second reply, for one point."""

    pool: PoolInfo  # of this one client
    lr: float | None = None  # the largest that is safe for it, if the study gives none


@dataclass(frozen=True)
class RunsToTally:
    """One point's finished runs in which a node was scored."""

    point: int
    facts: Facts
    runs: list[tuple[int, int, bool]]  # each one's number and draw, and whether the node took part


def scores_file(study: str, run: int, round_: int) -> str:
    """Return where in its folder a node keeps its records' losses of one evaluation."""
    return f"{study}/scores-{run}-{round_}.npz"


def to_json(value: T, kind: type[T]) -> str:
    return TypeAdapter(kind).dump_json(value).decode()


def from_json(text: Any, kind: type[T]) -> T:
    """Read a value from the other side, which must be of this kind."""
    return TypeAdapter(kind).validate_json(text)


def as_content(**texts: str) -> RecordDict:
    """Return a message's content that holds only these texts."""
    return RecordDict({"config": ConfigRecord({**texts})})
