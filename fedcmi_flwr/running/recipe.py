"""The seam between a study and what it measures."""

import platform
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from fedcmi_flwr import __version__
from fedcmi_flwr.ledger import Facts, Ledger, Manifest, PointEntry
from fedcmi_flwr.running.margins import first_runs
from fedcmi_flwr.study.identity import digest_of
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.wire.events import Listener

RunId = tuple[int, int]  # (point, run)


@dataclass(frozen=True)
class Plan:
    """What is known of a job before training. A recipe adds its fields in a subclass."""

    job: Job
    manifest: Manifest
    most_runs: Sequence[int]  # of each point. A margin may stop it sooner
    work: Sequence[float]  # of one run of each point, in any unit

    def at(self, ledger: Path) -> Self:
        """Return the plan with its ledger in this folder."""
        return replace(self, job=self.job.model_copy(update={"out": str(ledger)}))

    def records_digest(self, point: int) -> str:
        """Return what two points share if their clients have the same records."""
        return self.manifest.points[point].facts.data_hash

    def why_not_resumed(self, point: int, stored: PointEntry) -> str:
        """Return why runs cannot be added to a ledger's point of this same study, or ""."""
        return ""

    def less_memory(self, ledger: Ledger) -> str:
        """Return how to go on with less memory."""
        return "use fewer --nodes"


@dataclass(frozen=True)
class Cost:
    """A recipe's estimate for `--dry-run`."""

    seconds: float  # for the runs that are pending
    further_seconds: float  # for those that a margin may add
    memory: float  # bytes
    disk: float  # bytes
    where: str  # such as "local engine, cpu"
    details: Mapping[str, str]  # more lines to print, by their titles


P = TypeVar("P", bound=Plan)


class Recipe(Protocol[P]):
    """What is measured: our federation of a torch model, or a user's Flower app."""

    def plan(self, job: Job, listener: Listener) -> P:
        """Find each point's facts, and refuse what cannot work. Write nothing."""

    def train(self, plan: P, listener: Listener) -> None:
        """Start what training needs, and call `runner.complete` where the ledger is written."""

    def cost(self, plan: P, runs: list[RunId], further: list[RunId]) -> Cost:
        """Estimate what the pending `runs` take, and the `further` ones that a margin may add."""


def make_entry(
    job: Job, point: int, facts: Facts, identity: dict[str, Any], most_runs: int
) -> PointEntry:
    """Describe a point for the manifest. Only a plan with the same `identity` resumes it."""
    study, settings = job.studies[point], job.study_file.points[point].settings
    runs = first_runs(study, facts.design) if study.design.margin else most_runs
    return PointEntry(settings, study.model_dump(), identity, runs, facts, digest_of(identity))


def make_manifest(job: Job, entries: list[PointEntry], libraries: Iterable[str]) -> Manifest:
    """Describe a study, with the versions of the `libraries` that train it."""
    versions = {"fedcmi": __version__, "python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in libraries}
    file = job.study_file
    panels = [panel.model_dump() for panel in file.panels]
    return Manifest(file.name, entries, panels, versions, names=file.names)
