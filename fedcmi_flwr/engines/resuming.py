"""Whether a ledger holds a plan's study, and what it still lacks."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedcmi_flwr.engines import format_1
from fedcmi_flwr.engines.plan import Plan
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.ledger import Ledger, LedgerWriter, Manifest
from fedcmi_flwr.models.fingerprint import LOOSE, agree
from fedcmi_flwr.strategies.stack import RunId
from fedcmi_flwr.study import identity
from fedcmi_flwr.study.keys import is_reference
from fedcmi_flwr.wire.events import Event, Listener


@contextmanager
def open_ledger(plan: Plan, listener: Listener) -> Iterator[LedgerWriter]:
    with LedgerWriter.open(Path(plan.job.out), plan.manifest, partial(merged, plan)) as ledger:
        for file in ledger.remove_damaged():
            listener(Event("note", f"{file} was damaged, so its work is done again"))
        yield ledger


def with_ledger(plan: Plan) -> Plan:
    """Without --out, use ledgers/NAME, NAME-2 and so on: the first that is free or this study's."""
    if plan.job.out:
        return plan

    def fits(path: Path) -> bool:
        ledger = Ledger.find(path)
        if ledger is None or _difference(ledger.manifest, plan.manifest):
            return ledger is None
        return all(point.facts.gradients != "wrong" for point in ledger.manifest.points)

    name = plan.manifest.name
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    out = next(filter(fits, (Path("ledgers", name).absolute() for name in names)))
    return replace(plan, job=plan.job.model_copy(update={"out": str(out)}))


def unfinished(plan: Plan, ledger: Ledger | None) -> list[RunId]:
    """The runs to train. One whose weights are asked for only now is trained again."""
    waiting = []
    for point, own in enumerate(plan.points):
        done = set()
        if ledger:
            done = set(ledger.finished(point)) - format_1.to_train_again(ledger, point)
            wanted = filter(own.study.evaluate.keeps_weights, done)
            lacking = [run for run in wanted if not ledger.model_file(point, run).is_file()]
            done -= {run for run in lacking if not ledger.run(point, run).diverged}
        waiting += [(point, run) for run in range(own.runs) if run not in done]
    return waiting


def merged(plan: Plan, ledger: Ledger) -> Manifest:
    """The plan's manifest, with what the ledger must remember. It refuses another study."""
    stored, wanted = ledger.manifest, plan.manifest
    if found := _difference(stored, wanted):
        raise InputError(f"{ledger.path} holds a different study: {found}. Choose a new --out.")
    points = []
    for at, (old, new) in enumerate(zip(stored.points, wanted.points, strict=True)):
        facts = replace(
            format_1.mended_facts(plan, ledger, at, _takes_runs(plan, ledger, at)),
            trial=old.facts.trial | new.facts.trial,
            later=old.facts.later,
            trainer=_trainer(plan, ledger, at),
        )
        digest = old.digest or new.digest
        points.append(replace(new, runs=max(old.runs, new.runs), facts=facts, digest=digest))
    versions = dict(stored.versions)
    for name, version in wanted.versions.items():
        earlier = versions[name].split(", ") if name in versions else []
        versions[name] = ", ".join(dict.fromkeys([*earlier, version]))
    return replace(wanted, points=points, versions=versions)


def as_begun(plan: Plan, ledger: Ledger) -> Plan:
    """The plan with the ledger's trainers, since another would round and drop out otherwise."""
    points, trials = [], []
    for at, (point, trial) in enumerate(zip(plan.points, plan.trials, strict=True)):
        choice = trial.choice.kept_to(_trainer(plan, ledger, at))
        points.append(replace(point, setup=replace(point.setup, trainer=choice.trainer)))
        trials.append(replace(trial, choice=choice))
    return replace(plan, points=points, trials=trials)


def _trainer(plan: Plan, ledger: Ledger, point: int) -> str:
    """The one that a point began with. If that now declines, the point can take no more runs."""
    study = plan.points[point].study
    is_plain = not is_reference(study.model.name) and study.privacy.level != "record"
    in_format_1 = "batched" if is_plain else "sequential"
    name = ledger.manifest.points[point].facts.trainer or in_format_1
    why = plan.trials[point].choice.reasons.get(name, "this fedcmi has no such trainer")
    if why and _takes_runs(plan, ledger, point):
        raise InputError(
            f"{ledger.path} began with the {name} trainer, which now declines: {why}. "
            "Choose a new --out."
        )
    return name


def _takes_runs(plan: Plan, ledger: Ledger, point: int) -> bool:
    """Like `unfinished`, but it opens no run: damaged ones have not yet been removed."""
    own, finished = plan.points[point], ledger.finished(point)
    wanted = filter(own.study.evaluate.keeps_weights, finished)
    return len(finished) < own.runs or not all(
        ledger.model_file(point, r).is_file() for r in wanted
    )


def _difference(stored: Manifest, wanted: Manifest) -> str | None:
    """The first way in which `wanted` is another study, in words."""
    if len(stored.points) != len(wanted.points):
        return f"it has {len(stored.points)} points, not {len(wanted.points)}"
    for old, new in zip(stored.points, wanted.points, strict=True):
        if found := identity.difference(old.identity, new.identity):
            return found
        if not agree(old.facts.fingerprint, new.facts.fingerprint):
            return "its untrained model is another, as after a change in a library or a checkpoint"
        trials = ((old.facts.trial.get(where, []), own) for where, own in new.facts.trial.items())
        if not all(agree(then, now, LOOSE) for then, now in trials):
            return "your functions trained otherwise, as after a change in a file that they read"
        if list(old.facts.losses) != list(new.facts.losses):
            return f"its losses are {', '.join(old.facts.losses)}"
    return None
