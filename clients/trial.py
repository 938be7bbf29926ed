"""Trying a recipe on two clients before training, so that what cannot work is refused early."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from fedcmi_flwr.clients.methods.own import OwnFunction
from fedcmi_flwr.clients.model import FrozenChangedError, NodeModel
from fedcmi_flwr.clients.scoring import SeatRows
from fedcmi_flwr.clients.sizing import Cache
from fedcmi_flwr.clients.trainers.batched import BatchedTrainer
from fedcmi_flwr.clients.trainers.choice import Choice, choose
from fedcmi_flwr.clients.worker import Worker
from fedcmi_flwr.data.dataset import Schema
from fedcmi_flwr.errors import InputError, blaming
from fedcmi_flwr.helpers.nesting import prefixed, under
from fedcmi_flwr.models.check import check_fit, mixing_layer
from fedcmi_flwr.models.fingerprint import Fingerprint, agree, fingerprint, outcome_of
from fedcmi_flwr.models.layout import Layout
from fedcmi_flwr.models.loader import build_model, model_arguments
from fedcmi_flwr.models.objective import objective_of
from fedcmi_flwr.models.records import Records
from fedcmi_flwr.sampling.partitions import Rows
from fedcmi_flwr.study.code import Code
from fedcmi_flwr.study.keys import Study, is_reference
from fedcmi_flwr.wire.requests import Reduce, Reply, Request, Setup, Vector

CPU = torch.device("cpu")
IN_PLACE = "It must train the model that it is given, in place: what it returns is not used."
UNREPEATABLE = (
    "Either your code keeps something outside the model and `state`, as in a global or a class "
    "attribute, or it draws from a generator that fedcmi cannot seed. Use the global ones of "
    "torch, numpy or `random`, or make a generator an attribute of the model."
)


@dataclass(frozen=True)
class Trial:
    layout: Layout
    moving: list[str]  # see `Layout.of`
    fingerprint: Fingerprint  # empty for a built-in model
    losses: list[str]
    warnings: list[str]
    choice: Choice = field(default_factory=lambda: Choice({"sequential": None}))
    reduce: Reduce = "sum"
    asks: tuple[str, ...] | None = None  # the arguments that a user's function names
    reads: frozenset[str] | None = frozenset({"lr", "proximal-mu"})  # see `OwnFunction.reads`
    outcome: Fingerprint = field(default_factory=dict)  # of what a task gave
    seat_bytes: int = 0  # that the server keeps for a client


def trial_size(study: Study) -> int:
    """The most records that a client of the trial has."""
    return max(64, 0 if study.train.batch_size == "full" else 2 * study.train.batch_size)


def try_recipe(
    study: Study,
    code: Mapping[str, Code],
    records: Records,
    first: int,
    sizes: Rows,
    request_for: Callable[[Layout, Vector], Request],
    budget: float = math.inf,
    moving: tuple[str, ...] = (),
) -> Trial:
    """
    Args:
        records: Two clients' training records, of which the smaller has the `first`.
        sizes: How many records each of a run's tasks has.
        request_for: What the strategy sends with these weights.
        budget: The bytes that a run may take.
    """
    schema = records.schema
    module, mark = _built_twice(study, schema, code, budget)
    model = NodeModel(module, study.model.personal, moving, CPU)
    objective = objective_of(study, schema, code)
    batch = math.inf if study.train.batch_size == "full" else study.train.batch_size
    with model.borrowed():
        if study.privacy.level == "record":
            with blaming("privacy.level: the model fails on made-up records"):
                layer = mixing_layer(module, objective, Records.made_up(schema, 4))
            _refuse_mixing(layer)
            model.snapshot.restore()
        losses, warnings = check_fit(module, objective, study, records, int(min(batch, first)))
    if is_reference(study.model.name):
        warnings += model_arguments(study, schema, code).warnings
    request = request_for(model.layout, model.built["shared"].numpy())
    trial = Trial(
        model.layout,
        list(moving),
        mark,
        losses,
        warnings,
        reduce=request.reduce,
    )
    try:
        with blaming("a trial before training failed"):
            # What the built-in models' trainer takes is all ours, and tested.
            if BatchedTrainer.declines(study, model, records) or study.scored != "shared":
                trial = _try_tasks(trial, study, code, model, records, first, request.config)
            return replace(trial, choice=choose(study, code, model, records, sizes))
    except FrozenChangedError as error:
        return try_recipe(
            study, code, records, first, sizes, request_for, budget, (*moving, *error.names)
        )


def _built_twice(
    study: Study, schema: Schema, code: Mapping[str, Code], budget: float
) -> tuple[nn.Module, Fingerprint]:
    """Return the model and its fingerprint, which must be the same each time."""
    module = build_model(study, schema, code, budget=budget)
    if not is_reference(study.model.name):
        return module, {}
    mark = fingerprint(module, schema)
    del module  # it may be large
    module = build_model(study, schema, code)
    if not agree(fingerprint(module, schema), mark):
        raise InputError(
            f"model.name: {study.model.name} is another model each time. {UNREPEATABLE}"
        )
    return module, mark


def _try_tasks(
    trial: Trial,
    study: Study,
    code: Mapping[str, Code],
    model: NodeModel,
    records: Records,
    first: int,
    config: Mapping[str, Any],
) -> Trial:
    """Client 0, then client 1 in round 2, then client 0 again, which must give the same."""
    rows = [SeatRows(own, own) for own in np.split(np.arange(len(records)), [first])]
    brief = study.changed(train={"epochs": min(study.train.epochs, 2), "centralized": False})
    worker = Worker(
        brief, code, model, records, lambda own: [rows[own.seats[0]]], Cache(0), "sequential"
    )
    shared = {"weights": model.built["shared"].numpy()}
    one = Request(0, 0, 1, [0], Setup(""), shared, config=config)

    def moved(request: Request, trained: Reply) -> dict[str, np.ndarray]:
        return {**request.shared, "weights": request.weights + trained.arrays["update"][0] / first}

    def play(request: Request) -> list[Reply]:
        (trained,) = worker.train([request])
        scored = replace(
            request,
            shared=moved(request, trained),
            by_seat=trained.by_seat,
            config={"lr": study.train.lr},
        )
        return [trained, *worker.evaluate([scored])]

    before = play(one)
    kept = before[0].by_seat.get(0, {})
    received = prefixed("received.", under("send.", kept))
    play(
        replace(one, round=2, seats=[1], shared=moved(one, before[0]) | received, by_seat={1: kept})
    )
    after = play(one)
    for old, new in zip(before, after, strict=True):
        olds, news = ({**own.arrays, **own.by_seat.get(0, {})} for own in (old, new))
        if olds.keys() != news.keys() or not all(_same(olds[key], news[key]) for key in olds):
            raise InputError(
                "The same task gave two results, so a run's losses would not depend on its study "
                f"alone. {UNREPEATABLE}"
            )

    if isinstance(method := worker.recipe.method, OwnFunction):
        if "send" in method.asks and study.privacy.level != "none":
            raise InputError("privacy.level: what this method sends is neither clipped nor noised")
        trial = replace(trial, asks=method.asks, reads=method.reads)
    return replace(
        trial,
        warnings=[*trial.warnings, *_doubts(study, trial, *before)],
        outcome=_outcome(before, after),
        seat_bytes=sum(array.nbytes for array in kept.values()),
    )


def _doubts(study: Study, trial: Trial, trained: Reply, scored: Reply) -> Iterator[str]:
    if not (trained.finite and scored.finite and study.train.lr):
        return
    update = trained.arrays["update"][0]
    if trial.asks is not None and trial.layout.optimized and not update.any():
        name = study.method.name.rpartition("/")[2]
        yield f"{name} left the shared weights as they were. {IN_PLACE}"
    if isinstance(study.adapt, str) and all(
        np.array_equal(scored.arrays[f"loss.{name}"], scored.arrays[f"loss.shared.{name}"])
        for name in trial.losses
    ):
        yield f"evaluate.adapt: {study.adapt.rpartition('/')[2]} changed no loss. {IN_PLACE}"
    if study.privacy.level == "client" and update[trial.layout.optimized_size :].any():
        yield (
            "Under client-level privacy, buffers such as BatchNorm's statistics stay as they were "
            "built, which costs accuracy that is not the noise's doing. Use GroupNorm or LayerNorm."
        )


def _outcome(replies: list[Reply], repeated: list[Reply]) -> Fingerprint:
    """Hash what a task gave, unless its last bits differ from one time to the next."""
    first, second = (
        outcome_of(array for reply in task for array in reply.arrays.values())
        for task in (replies, repeated)
    )
    return first if first == second else {}


def _same(one: np.ndarray, other: np.ndarray) -> bool:
    """Threads may add in another order."""
    scale = float(np.abs(np.nan_to_num(one.astype(float), posinf=0, neginf=0)).max(initial=0))
    return one.shape == other.shape and np.allclose(one, other, 0, 1e-5 * scale, equal_nan=True)


def _refuse_mixing(layer: str | None) -> None:
    if layer:
        raise InputError(
            f"privacy.level: in training, what {layer} gives for a record depends on the rest of "
            "the batch, as under BatchNorm, and private training takes each record alone. Use "
            "GroupNorm or LayerNorm, or override the layer's train() to keep it in eval mode."
        )
