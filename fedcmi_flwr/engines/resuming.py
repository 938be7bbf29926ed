"""Whether a ledger holds a plan's study, and what it still lacks."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedcmi_flwr.engines import margins
from fedcmi_flwr.engines.plan import Plan
from fedcmi_flwr.errors import InputError, NodeLostError, RunError
from fedcmi_flwr.helpers.machine import lacks_memory
from fedcmi_flwr.ledger import FORMAT, Ledger, LedgerWriter, Manifest, PointEntry
from fedcmi_flwr.ledger.outputs import check_outside_ledgers
from fedcmi_flwr.ledger.rebuilding import run_files, why_not_rebuilt
from fedcmi_flwr.models.fingerprint import agree
from fedcmi_flwr.strategies.stack import RunId, less_memory
from fedcmi_flwr.study import identity
from fedcmi_flwr.wire.events import Event, Listener

KEPT = "What has finished is in"
REBUILT = (
    "The manifest of {} was lost, and is rebuilt: its runs are of these keys, data and code. They "
    "cannot show whether a library, or a file that your code reads, has changed since."
)


@contextmanager
def open_ledger(plan: Plan, listener: Listener) -> Iterator[LedgerWriter]:
    path = Path(plan.job.out)
    is_lost = bool(run_files(path)) and not Ledger.find(path)
    with LedgerWriter.open(path, plan.manifest, partial(merged, plan)) as ledger:
        for file in ledger.remove_damaged():
            listener(Event("note", f"{file} was damaged, so its work is done again"))
        if is_lost:
            listener(Event("note", REBUILT.format(path)))
        pending(plan, listener, ledger)  # a look may be due, which decides what is unfinished
        yield ledger


def with_ledger(plan: Plan) -> Plan:
    """Without --out, use ledgers/NAME, NAME-2 and so on: the first that is free or this study's."""
    if plan.job.out:
        check_outside_ledgers(Path(plan.job.out))
        return plan

    def fits(path: Path) -> bool:
        if not os.path.lexists(path):
            return True
        try:
            if (ledger := Ledger.find(path)) is None:
                return Ledger.is_free(path) or not why_not_rebuilt(path, plan.manifest)
        except (InputError, OSError):  # of a later format, or not ours to read
            return False
        return ledger.manifest.format == FORMAT and not _difference(ledger.manifest, plan.manifest)

    name = plan.manifest.name
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    out = next(filter(fits, (Path("ledgers", name).absolute() for name in names)))
    return replace(plan, job=plan.job.model_copy(update={"out": str(out)}))


def pending(plan: Plan, listener: Listener, ledger: LedgerWriter) -> list[RunId]:
    """The runs to train, after any look at a margin that is due."""
    waiting = unfinished(plan, ledger)
    while margins.look(ledger, {point for point, _ in waiting}, listener):
        waiting = unfinished(plan, ledger)
    return waiting


def unfinished(plan: Plan, ledger: Ledger | None) -> list[RunId]:
    """The runs to train. Under a margin, they are those that its looks have asked for so far."""
    entries = (ledger or plan).manifest.points
    return [(at, run) for at, own in enumerate(entries) for run in _lacking(plan, ledger, at, own)]


def _lacking(plan: Plan, ledger: Ledger | None, point: int, entry: PointEntry) -> list[int]:
    """A run whose weights are asked for only now is trained again, unless it diverged."""
    own, done = plan.points[point], set[int]()
    if ledger:
        done = set(ledger.finished(point))
        wanted = filter(own.study.evaluate.keeps_weights, done)
        bare = [run for run in wanted if not ledger.model_file(point, run).is_file()]
        done -= {run for run in bare if not ledger.why_diverged(point, run)}
    count = entry.runs if own.study.design.margin else own.runs
    return [run for run in range(count) if run not in done]


def merged(plan: Plan, ledger: Ledger) -> Manifest:
    """The plan's manifest, with what the ledger must remember. It refuses another study."""
    stored, wanted = ledger.manifest, plan.manifest
    if stored.format != FORMAT:
        raise InputError(
            f"{ledger.path} has format {stored.format}, and only format {FORMAT} can be resumed. "
            "`fedcmi analyze`, `report` and `export` still read it. To train, choose a new --out."
        )
    if found := _difference(stored, wanted):
        raise InputError(f"{ledger.path} holds a different study: {found}. Choose a new --out.")
    points = []
    for at, new in enumerate(margins.carried_over(ledger, wanted.points)):
        old = stored.points[at]
        trainer = old.facts.trainer
        takes_runs = margins.is_open(new) or bool(_lacking(plan, ledger, at, new))
        why = plan.trials[at].choice.reasons.get(trainer, "this fedcmi has no such trainer")
        if why and takes_runs:
            raise InputError(
                f"{ledger.path} began with the {trainer} trainer, which now declines: {why}. "
                "Choose a new --out."
            )
        trial = old.facts.trial | new.facts.trial
        fingerprint = old.facts.fingerprint | new.facts.fingerprint
        facts = replace(new.facts, fingerprint=fingerprint, trial=trial, trainer=trainer)
        points.append(replace(new, facts=facts, digest=old.digest))
    versions = dict(stored.versions)
    for name, version in wanted.versions.items():
        earlier = versions[name].split(", ") if name in versions else []
        versions[name] = ", ".join(dict.fromkeys([*earlier, version]))
    return replace(wanted, points=points, versions=versions)


def as_begun(plan: Plan, ledger: Ledger) -> Plan:
    """The plan with the ledger's trainers, since another would round and drop out otherwise."""
    points, trials = [], []
    for at, (point, trial) in enumerate(zip(plan.points, plan.trials, strict=True)):
        choice = trial.choice.kept_to(ledger.manifest.points[at].facts.trainer)
        points.append(replace(point, setup=replace(point.setup, trainer=choice.trainer)))
        trials.append(replace(trial, choice=choice))
    return replace(plan, points=points, trials=trials)


def preview(plan: Plan) -> tuple[Plan, list[RunId], list[RunId]]:
    """Without writing: the plan as it would resume, its runs, and those that a margin may add."""
    path = Path(plan.job.out)
    ledger = Ledger.find(path) or (Ledger.rebuilt(path, plan.manifest) if run_files(path) else None)
    if ledger:
        ledger = Ledger(path, merged(plan, ledger))
        plan = as_begun(plan, ledger)
    further = [
        (at, run)
        for at, entry in enumerate((ledger or plan).manifest.points)
        if margins.is_open(entry)
        for run in range(entry.runs, plan.points[at].runs)
    ]
    return plan, unfinished(plan, ledger), further


def way_on(plan: Plan, ledger: Ledger, error: RunError) -> str:
    """What to do after training has failed."""
    kept = f"{KEPT} {ledger.path}"
    advice = less_memory(plan.points, ledger.checkpoint_runs(), plan.job.options.memory)
    if lacks_memory(error):
        return f"{kept}. To resume, free some memory, or {advice}."
    was_killed = isinstance(error, NodeLostError) or " died" in str(error)
    return f"{kept}; the same command resumes." + f" If memory ran out, {advice}." * was_killed


def _difference(stored: Manifest, wanted: Manifest) -> str | None:
    """The first way in which `wanted` is another study, in words."""
    if len(stored.points) != len(wanted.points):
        return f"it has {len(stored.points)} points, not {len(wanted.points)}"
    for old, new in zip(stored.points, wanted.points, strict=True):
        if found := identity.difference(old.identity, new.identity):
            return found
        if not agree(old.facts.fingerprint, new.facts.fingerprint):
            return "its untrained model is another, as after a change in a library or a checkpoint"
        if not agree(old.facts.trial, new.facts.trial):
            return "your functions trained otherwise, as after a change in a file that they read"
        if list(old.facts.losses) != list(new.facts.losses):
            return f"its losses are {', '.join(old.facts.losses)}"
    return None
