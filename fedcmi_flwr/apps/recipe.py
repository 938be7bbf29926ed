"""Plans a study of an app, and has the workers train its runs."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, islice
from pathlib import Path
from typing import Any

from fedcmi_flwr.analysis.beyond import MIN_CLIENTS
from fedcmi_flwr.apps.host import Libraries, Reply, Task
from fedcmi_flwr.apps.loading import COPY, list_libraries
from fedcmi_flwr.apps.points import AppPoint, Partitions, app_design, draws_records
from fedcmi_flwr.apps.preflight import run_preflight
from fedcmi_flwr.apps.project import App, read_app
from fedcmi_flwr.apps.scoring import measure_run
from fedcmi_flwr.apps.workers import start_workers
from fedcmi_flwr.errors import InputError, RunError
from fedcmi_flwr.ledger import Facts, LedgerWriter, PointEntry
from fedcmi_flwr.ledger.store import LOG
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.running import runner
from fedcmi_flwr.running.recipe import Cost, Plan, RunId, make_entry, make_manifest
from fedcmi_flwr.sampling.pilot import describe_part, in_part
from fedcmi_flwr.study.directions import is_called_a_score
from fedcmi_flwr.study.identity import identity_of
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.wire.events import Event, Listener

_IDLE_OPTIONS = ("timeout", "checkpoint_every")


@dataclass(frozen=True)
class AppPlan(Plan):
    points: Sequence[AppPoint]

    def records_digest(self, point: int) -> str:
        findings = self.points[point].findings  # without a census, only the sizes are known
        return findings.data_digest if findings.census else repr(findings.sizes)


class AppRecipe:
    """A user's Flower app, run as it is. Close it to end its processes."""

    def __init__(self, job: Job) -> None:
        for option in job.options.model_fields_set.intersection(_IDLE_OPTIONS):
            raise InputError(f"--{option.replace('_', '-')} has no effect on a Flower app")
        if not all(study.app for study in job.studies):
            raise InputError("app.path: give it for every point, as a study cannot mix in models")
        if "design.holdout" in job.study_file.given:
            raise InputError("design.holdout has no effect: an app has its own split of records")
        self._workers = start_workers(job.options)
        self._threads = ThreadPoolExecutor(self._workers.count)
        self._libraries: dict[Path, Libraries] = {}

    def close(self) -> None:
        self._workers.close()
        self._threads.shutdown(cancel_futures=True)

    def plan(self, job: Job, listener: Listener) -> AppPlan:
        listener(Event("status", "Trying the app for one round"))
        apps = [_read_app(job, study) for study in job.studies]
        for app in apps:
            if app.folder not in self._libraries:
                self._libraries[app.folder] = self._check(app, partial(list_libraries, app))
        points = list(self._threads.map(self._plan_point, job.studies, apps))
        for point in points:  # with those that an app imports only as it trains
            self._libraries[point.app.folder] = point.findings.libraries

        job = job.with_studies(point.study for point in points)
        runs = [point.design.runs(point.pool) for point in points]
        entries = [_entry(job, index, point, runs[index]) for index, point in enumerate(points)]
        for note in dict.fromkeys(note for point in points for note in _notes(point)):
            listener(Event("note", note))
        manifest = make_manifest(job, entries, ("flwr", "numpy"))
        return AppPlan(job, manifest, runs, list(map(_run_seconds, points)), points)

    def _plan_point(self, study: Study, app: App) -> AppPoint:
        source_digest, by_record = app.source_digest(), draws_records(study)
        usable = _usable_clients(study, app)
        everyone = Partitions(usable, [2] * len(usable))
        first = app_design(_with_clients(study, everyone, app)).assign(everyone, 0)
        participants = [usable[position] for position in first.clients[first.takes_part]]
        findings = self._check(app, partial(run_preflight, app, participants, by_record))
        if findings.census:
            self._check(app, findings.census.split_check)

        least = 2 * study.population.samples if by_record else 0
        ids = [client for client in usable if findings.sizes[client][0] >= least]
        pool = Partitions(ids, [sum(findings.sizes[client]) for client in ids])
        study = _with_directions(_with_clients(study, pool, app), findings.method.metrics)
        return AppPoint(study, app, source_digest, findings, pool)

    def _call(self, app: App, function: Callable[[], Any]) -> Reply:
        task = Task(function, self._libraries.get(app.folder, Libraries()))
        reply = self._workers.call(app.folder, task)
        # A traceback should name the user's files, and not their copies.
        failure = reply.failure.replace(f"{reply.folder}/{COPY}", str(app.folder))
        return replace(reply, failure=failure)

    def _check(self, app: App, function: Callable[[], Any]) -> Any:
        reply = self._call(app, function)
        if reply.failure:
            raise InputError(reply.failure)
        return reply.value

    def train(self, plan: AppPlan, listener: Listener) -> None:
        runner.complete(plan, partial(self._train_runs, plan), listener)

    def _train_runs(
        self, plan: AppPlan, runs: list[RunId], ledger: LedgerWriter, progress: runner.Progress
    ) -> None:
        waiting, running = iter(runs), dict[Future[Reply], RunId]()
        parallel, done = self._parallel_runs(plan), 0
        while True:
            for point, run in islice(waiting, parallel - len(running)):
                spec = plan.points[point].spec(run)
                future = self._threads.submit(self._call, spec.app, partial(measure_run, spec))
                running[future] = point, run
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                (point, run), reply = running.pop(future), future.result()
                with (ledger.path / LOG).open("a", encoding="utf-8") as log:
                    log.write(f"--- point {point}, run {run}\n{reply.output}")
                if reply.failure:
                    raise RunError(f"in run {run}, {reply.failure}")
                ledger.save_run(point, plan.points[point].to_run(run, reply.value))
                done += 1
                progress({(point, run): 1.0}, f"run {done} of {len(runs)}")

    def _parallel_runs(self, plan: AppPlan) -> int:
        """Return how many runs go at once: one for each worker, within the memory budget."""
        options = plan.job.options
        if options.ray_address or options.nodes:
            return self._workers.count
        fitting = options.memory * 2**30 // max(point.findings.memory for point in plan.points)
        return max(1, min(self._workers.count, int(fitting)))

    def cost(self, plan: AppPlan, runs: list[RunId], further: list[RunId]) -> Cost:
        parallel = self._parallel_runs(plan)
        numbers = sum(
            count * len(point.rounds) * len(point.findings.method.metrics) * _scored_values(point)
            for count, point in zip(plan.most_runs, plan.points, strict=True)
        )
        return Cost(
            seconds=sum(plan.work[point] for point, _ in runs) / parallel,
            further_seconds=sum(plan.work[point] for point, _ in further) / parallel,
            memory=(1 + parallel) * max(point.findings.memory for point in plan.points),
            disk=8 * numbers + 4000 * sum(plan.most_runs),
            where=f"{parallel} run(s) at a time",
            details={"Level": "; ".join(dict.fromkeys(map(_level, plan.points)))},
        )


def _read_app(job: Job, study: Study) -> App:
    assert study.app
    keys, ledger = study.app, Path(job.out).resolve() if job.out else None
    return read_app(Path(keys.path).resolve(), keys.config, keys.partitions, keys.data, ledger)


def _usable_clients(study: Study, app: App) -> list[int]:
    """Return all the app's clients or, in a tuned study, those of its part."""
    return list(compress(range(app.partitions), in_part(study, app.partitions)))


def _with_clients(study: Study, pool: Partitions, app: App) -> Study:
    """Let half of the pool take part, unless the study says how many."""
    size = len(pool.ids)
    clients = study.population.clients if study.gives("population.clients") else max(1, size // 2)
    if size < (2 * clients if study.design.is_supersample else 3):
        if size < len(_usable_clients(study, app)):
            raise InputError(
                f"population.samples: only {size} of the app's {app.partitions} clients have the "
                f"{2 * study.population.samples} training records that it needs. Lower it, or "
                f"population.clients.{describe_part(study)}"
            )
        raise InputError(
            f"app.partitions: {size} clients are too few. A study needs at least 3, and twice "
            f"population.clients.{describe_part(study)}"
        )
    return study.changed(population={"clients": clients})


def _with_directions(study: Study, metrics: list[str]) -> Study:
    """Add the well-known scores to evaluate.higher_is_better, unless that is []."""
    declared = study.evaluate.higher_is_better
    named = {"higher_is_better": declared or (), "ranges": study.evaluate.ranges}
    for key, names in named.items():
        if unknown := set(names) - set(metrics):
            raise InputError(
                f"evaluate.{key}: the app has no metric `{min(unknown)}`, only {', '.join(metrics)}"
            )
    if declared == []:
        return study
    higher = [name for name in metrics if name in (declared or ()) or is_called_a_score(name)]
    if declared is None and not higher:
        return study
    return study.changed(evaluate={"higher_is_better": higher})


def _entry(job: Job, index: int, point: AppPoint, runs: int) -> PointEntry:
    study, findings, metrics = point.study, point.findings, point.findings.method.metrics
    left_out = sorted({*_usable_clients(study, point.app)} - {*point.pool.ids})
    facts = Facts(
        data_hash=findings.data_digest,
        losses={name: [*study.evaluate.ranges.get(name, (None, None))] for name in metrics},
        training_loss=metrics[0],
        sampling="pool",
        design=point.design.facts_for(point.pool),
        pool=point.pool.names,
        left_out=list(map(str, left_out)),
        warnings=[*findings.remarks, *_design_remarks(point)],
    )
    identity = identity_of(study, {}, findings.data_digest + findings.losses_digest)
    identity["app's code"] = point.source_digest
    identity["app's other files"] = point.app.digest(findings.files_read)
    identity["evaluated rounds"] = point.rounds
    return make_entry(job, index, facts, identity, runs)


def _design_remarks(point: AppPoint) -> Iterator[Remark]:
    """Say what the design leaves out, and which key would bring it."""
    if point.study.design.kind != "crossval" and not draws_records(point.study):
        yield Remark(
            "fixed-split",
            "Every run keeps the app's own split of records, so the intervals leave out the "
            "sampling noise of that split. With population.samples each run draws its records, "
            "which also gives I(L;U|V) and the bounds.",
        )
    if point.study.design.kind == "crossval" and len(point.pool.ids) < MIN_CLIENTS:
        yield Remark(
            "few-clients",
            f"Intervals for new clients need {MIN_CLIENTS} clients (app.partitions). For intervals "
            f'that describe these {len(point.pool.ids)}, set design.kind = "mirror".',
        )


def _notes(point: AppPoint) -> Iterator[str]:
    app, higher = point.app, point.study.evaluate.higher_is_better or ()
    metrics = [
        f"{name} ({'higher' if name in higher else 'lower'} is better)"
        for name in point.findings.method.metrics
    ]
    yield f"App: {app.folder.name}, with {app.partitions} clients. Metrics: {', '.join(metrics)}"
    if small := len(_usable_clients(point.study, app)) - len(point.pool.ids):
        yield f"Clients left out as too small for population.samples: {small}"
    yield from (f"Warning: {remark}" for remark in point.findings.remarks)


def _level(point: AppPoint) -> str:
    if draws_records(point.study):
        return "records, which gives both gaps and the bounds"
    if point.findings.method.layout:
        return "halves, which gives both gaps"
    return "clients, which gives the participation gap"


def _scored_values(point: AppPoint) -> int:
    """Return how many values of a metric a run stores for each round."""
    assignment = point.design.assign(point.pool, 0)
    return int(assignment.sizes.sum()) if draws_records(point.study) else 6 * len(assignment)


def _run_seconds(point: AppPoint) -> float:
    findings, seats = point.findings, point.spec(0).seats
    evaluations = float(_scored_values(point) if draws_records(point.study) else len(seats))
    if findings.method.layout and not draws_records(point.study):
        evaluations += sum(math.ceil(s.train_size / s.test_size) for s in seats if s.takes_part)
    scoring = len(point.rounds) * evaluations * findings.evaluation_seconds
    return findings.rounds[-1] * findings.round_seconds + scoring
