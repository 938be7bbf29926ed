"""Trains an app for one round, checks its evaluation, and finds out how much can be measured.

Nothing is assumed of the app's data function. Each use of it is tried, and must show in the reply.
"""

import gc
import os
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from fedcmi_flwr.apps.federation import Federation
from fedcmi_flwr.apps.halves import Halves, Layout
from fedcmi_flwr.apps.host import Libraries, Stop
from fedcmi_flwr.apps.leaks import (
    NAME_THE_FUNCTION,
    Census,
    check_own_tests,
    find_layout,
    take_census,
)
from fedcmi_flwr.apps.project import App
from fedcmi_flwr.apps.scoring import Method, Seat, evaluate_singly, score_training_rows
from fedcmi_flwr.apps.trial import OutOfReach, Trial, agree, values
from fedcmi_flwr.helpers.digests import text_digest
from fedcmi_flwr.remarks import Remark

TRIED_RECORDS = 8  # scored singly and together. Few enough to be one batch


@dataclass(frozen=True)
class Findings:
    """What the preflight has learned of an app."""

    method: Method
    rounds: list[int]  # those whose model can be scored
    census: Census | None  # if the halves are within reach
    sizes: list[tuple[int, int]]  # each client's training records, or 0, and its test records
    data_digest: str  # of the records or, where they are out of reach, of their numbers
    losses_digest: str  # there, of the first round's losses, which show a change in the records
    files_read: list[Path]
    remarks: list[Remark]
    libraries: Libraries
    round_seconds: float
    evaluation_seconds: float  # of one client's test half or, if they are scored singly, record
    memory: float  # bytes


def run_preflight(app: App, participants: Sequence[int], by_record: bool) -> Findings:
    """Check an app, and refuse it if its numbers would be wrong.

    Args:
        app: The app.
        participants: The clients that its server sees.
        by_record: Whether the study needs the loss of each record.
    """
    opened = _watch_files()
    trial = Trial(Federation(app, 0, participants))
    method, census, remarks = Method(trial.metrics), None, []
    seconds = trial.evaluation_seconds
    try:
        layout = find_layout(trial)
        census = take_census(trial, layout)
        if by_record:
            method, seconds = _method_for_records(trial, layout, census)
        else:
            method = _method_for_halves(trial, layout, census)
    except OutOfReach as reason:
        if by_record:
            raise Stop(f"population.samples needs each record's loss, but {reason}") from None
        remarks.append(Remark("no-training-half", f"There is no out-of-sample gap, as {reason}"))
    remarks += _check_metrics(trial, method, census)
    if not by_record:
        check_own_tests(trial, census)
    remarks += _describe_clients(trial)

    replies, loaded = trial.replies.values(), trial.nodes.loaded
    sizes = census.sizes if census else [(0, max(1, round(r.count or 1))) for r in replies]
    return Findings(
        method=method,
        rounds=trial.rounds,
        census=census,
        sizes=sizes,
        data_digest=census.digest if census else text_digest(str(sizes)),
        losses_digest="" if census else text_digest(str(values(replies, trial.metrics[0]))),
        files_read=[p.relative_to(loaded.copy) for p in opened if p.is_relative_to(loaded.copy)],
        remarks=remarks,
        libraries=loaded.libraries(),
        round_seconds=trial.round_seconds,
        evaluation_seconds=seconds,
        memory=psutil.Process().memory_info().rss,
    )


def _watch_files() -> set[Path]:
    """Return a set that gains every file which Python opens from now on."""
    opened = set[Path]()

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            opened.add(Path(os.fsdecode(arguments[0])).absolute())

    sys.addaudithook(audit)
    return opened


def _method_for_halves(trial: Trial, layout: Layout, census: Census) -> Method:
    if census.is_augmented:
        raise OutOfReach(
            f"{trial.function} transforms training records at random, which makes their loss "
            "unlike that of test records. With population.samples, both come from one half."
        )

    def test_thrice(halves: Halves) -> tuple[Any, Any]:
        return halves.train, halves.testing(np.tile(np.arange(halves.test_size), 3))

    # A mean, or an AUC, is the same for a test half as for three copies of it.
    return Method(trial.metrics, layout, bool(trial.changed_by_halves(layout, test_thrice)))


def _method_for_records(trial: Trial, layout: Layout, census: Census) -> tuple[Method, float]:
    """Keep the metrics whose single records add up to the app's figure, and time one record."""
    singly, together, seconds = [], [], 0.0
    for client in trial.tried:
        train_size, test_size = census.sizes[client]
        if (trial.replies[client].count or 0) > train_size + test_size:
            raise OutOfReach(f"{trial.function} returns batches, and not records.")
        rows = np.linspace(0, train_size - 1, TRIED_RECORDS).astype(np.int64)
        together.append(trial.evaluate_with(client, layout, partial(score_training_rows, rows)))
        seat = Seat(client, True, train_size, test_size, rows, np.arange(train_size))
        start = time.perf_counter()
        try:
            singly.append(evaluate_singly(trial.nodes, trial.model, seat, 0, layout))
        except Stop as failure:
            raise OutOfReach(f"the app cannot evaluate a single record: {failure}") from None
        seconds = (time.perf_counter() - start) / TRIED_RECORDS

    def adds_up(name: str) -> bool:
        means = [np.mean(values(replies, name)) for replies in singly]
        return bool(np.isfinite(means).all()) and agree(means, values(together, name))

    if not (kept := list(filter(adds_up, trial.metrics))):
        raise OutOfReach(
            f"the records' values of {_listed(trial.metrics)} do not add up to the app's own "
            "figure. Leave that key out, or have the app report a mean over records."
        )
    return Method(kept, layout), seconds


def _check_metrics(trial: Trial, method: Method, census: Census | None) -> Iterator[Remark]:
    moving = trial.changed_by_repeating(seed=1)
    if trial.metrics[0] in moving and not census:
        raise Stop(
            f"the app's `{trial.metrics[0]}` moves between identical calls. If it splits its data "
            "anew each time, it tests on records that it has trained on: seed that split. If it "
            f"only evaluates at random, let fedcmi check the split. {NAME_THE_FUNCTION}"
        )
    if moving:
        yield Remark(
            "moving-metric",
            "These move between identical calls, as dropout or a random transform in evaluation "
            f"would make them: {_listed(moving)}.",
        )
    if dropped := [name for name in trial.metrics if name not in method.metrics]:
        yield Remark(
            "not-a-mean",
            "These are left out, as their values for single records do not add up to the app's "
            f"figure: {_listed(dropped)}. A study without population.samples measures them.",
        )
    if census:
        counts = [(n, census.sizes[client][0]) for client, n in trial.federation.trained.items()]
        counts += [(r.count, census.sizes[client][1]) for client, r in trial.replies.items()]
        if wrong := [(count, size) for count, size in counts if count not in (None, size)]:
            yield Remark(
                "num-examples",
                f"The app's `num-examples` is not the length of its data: a client reports "
                f"{wrong[0][0]:g}, and its data has {wrong[0][1]:,} items (records, or batches). "
                "The results here weigh clients by their items, whatever the app's server does.",
            )


def _is_partitioner(kind: type) -> bool:
    return kind.__name__.endswith("Partitioner") and hasattr(kind, "load_partition")


def _describe_clients(trial: Trial) -> Iterator[Remark]:
    kinds = {type(item) for item in gc.get_objects()}
    partitioners = {kind.__name__ for kind in kinds if _is_partitioner(kind)}
    if partitioners == {"IidPartitioner"}:
        yield Remark(
            "iid-partition",
            "The app deals records to clients at random (IidPartitioner), so its clients are "
            "alike, and there is no participation gap to find.",
        )
    if any(context.state.array_records for context in trial.nodes.contexts.values()):
        yield Remark(
            "client-state",
            "Clients keep arrays in `context.state`. One that took no part has none, so what that "
            "state is worth counts in the participation gap.",
        )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
