"""Takes any recipe from a job to a complete ledger, or to an estimate of that."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from fedcmi_flwr.errors import NodeLostError, RunError
from fedcmi_flwr.helpers.machine import lacks_memory
from fedcmi_flwr.ledger import Ledger, LedgerWriter
from fedcmi_flwr.running import resuming, tuning
from fedcmi_flwr.running.recipe import P, Plan, Recipe, RunId
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.wire.events import Event, Listener


class Progress:
    """Reports the share of a study that is done.

    Until a point with a margin stops, it counts as going on to its cap. So the share only rises.
    """

    def __init__(self, plan: Plan, left: list[RunId], listener: Listener) -> None:
        self._work, self._listener = plan.work, listener
        self._total = sum(runs * work for runs, work in zip(plan.most_runs, plan.work, strict=True))
        self._left = sum(plan.work[point] for point, _ in left)
        self._done, self.share = dict.fromkeys(left, 0.0), 0.0

    def __call__(self, done: Mapping[RunId, float], text: str) -> None:
        """Take the share that is `done` of some runs, and a `text` such as "round 3"."""
        for run in filter(self._done.__contains__, done):
            self._left -= self._work[run[0]] * (done[run] - self._done[run])
            self._done[run] = done[run]
        self.share = max(0.0, round(1 - self._left / self._total, 9))
        self._listener(Event("progress", text, self.share))


def run_job(recipe: Recipe[P], job: Job, listener: Listener) -> Path:
    """Train what the job's ledger lacks, and return the ledger's folder."""
    if not tuning.is_tuned(job):
        return _run_plan(recipe, resuming.with_ledger(recipe.plan(job, listener)), listener)
    listener = _with_each_note_once(listener)
    first, pilot = tuning.plan_pilot(recipe, job, listener)
    with LedgerWriter.locked(Path(first.job.out)):  # makes the folder, or refuses it
        pass
    ledger = Ledger(_run_plan(recipe, pilot, _as_pilot(listener)))
    return _run_plan(recipe, tuning.plan_tuned(recipe, job, ledger, listener), listener)


def _with_each_note_once(listener: Listener) -> Listener:
    shown = set()

    def listen(event: Event) -> None:
        if event.kind != "note" or event.text not in shown:
            listener(event)
        if event.kind == "note":
            shown.add(event.text)

    return listen


def _as_pilot(listener: Listener) -> Listener:
    def listen(event: Event) -> None:
        is_progress = event.kind == "progress"
        listener(replace(event, text=f"pilot runs, {event.text}") if is_progress else event)

    return listen


def _run_plan(recipe: Recipe[P], plan: P, listener: Listener) -> Path:
    # Whoever trains takes the lock again. This is to refuse a ledger before any process starts.
    with resuming.open_ledger(plan, listener) as ledger:
        runs = resuming.pending(plan, ledger, listener)
    try:
        if runs:
            recipe.train(plan, listener)
    except RunError as error:
        advice = f"What has finished is in {ledger.path}; the same command resumes."
        if lacks_memory(error) or isinstance(error, NodeLostError):
            advice += f" If memory ran out, {plan.less_memory(ledger)}."
        raise RunError(f"{error}\n{advice}") from error
    return ledger.path


def complete(
    plan: Plan, train: Callable[[list[RunId], LedgerWriter, Progress], None], listener: Listener
) -> None:
    """Hold the ledger's lock, and have `train` save the pending runs until none is left."""
    progress = None
    with resuming.open_ledger(plan, listener) as ledger:
        while runs := resuming.pending(plan, ledger, listener):
            progress = Progress(plan, runs + resuming.further(plan, ledger), listener)
            train(runs, ledger, progress)
    if progress and progress.share < 1:  # a margin stopped it before its cap
        listener(Event("progress", "done", 1.0))


def estimate_job(recipe: Recipe[P], job: Job, listener: Listener) -> str:
    """Check the job, and describe what it would cost, without writing a ledger."""
    if not tuning.is_tuned(job):
        plan = resuming.with_ledger(recipe.plan(job, listener))
        return _estimate(recipe, plan, resuming.preview_ledger(plan), listener)
    listener = _with_each_note_once(listener)
    plan, pilot = tuning.plan_pilot(recipe, job, listener)
    ledger = resuming.preview_ledger(pilot)
    if not resuming.unfinished(pilot, ledger):
        plan = tuning.plan_tuned(recipe, job, ledger, listener)
        return _estimate(recipe, plan, resuming.preview_ledger(plan), listener)
    before = _estimate(recipe, pilot, ledger, listener)
    after = _estimate(recipe, plan, Ledger(plan.job.out, plan.manifest), listener)
    return f"The pilot runs\n{before}\n\nThe study, with the first values of [tune]\n{after}"


def _estimate(recipe: Recipe[P], plan: P, ledger: Ledger, listener: Listener) -> str:
    job = plan.job
    runs, further = resuming.unfinished(plan, ledger), resuming.further(plan, ledger)
    listener(Event("status", "Timing a sample"))
    cost = recipe.cost(replace(plan, manifest=ledger.manifest), runs, further)
    count = f"{sum(plan.most_runs):,} in {len(plan.most_runs)} point(s); {len(runs):,} to train"
    lines = {
        "Runs": f"up to {count}" if any(study.design.margin for study in job.studies) else count,
        **cost.details,
        "Memory": f"about {cost.memory / 2**30:.1f} GiB",
        "Disk": f"about {cost.disk / 2**20:,.1f} MiB",
        "Time": f"about {timedelta(seconds=round(cost.seconds))} on this machine ({cost.where})",
    }
    if further:
        longest = timedelta(seconds=round(cost.seconds + cost.further_seconds))
        lines["Margin"] = f"it may add up to {len(further):,} runs, for {longest} in all"
    return "\n".join(f"{title + ':':<9}{text}" for title, text in lines.items())
