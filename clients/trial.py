"""Trying a recipe on two clients before training, so that what cannot work is refused early."""

import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from fedcmi_flwr.clients.methods.own import OwnFunction
from fedcmi_flwr.clients.model import FrozenChangedError, NodeModel
from fedcmi_flwr.clients.scoring import Rows, SeatRows
from fedcmi_flwr.clients.sizing import Cache
from fedcmi_flwr.clients.trainers.batched import BatchedTrainer
from fedcmi_flwr.clients.trainers.choice import Choice, choose
from fedcmi_flwr.clients.worker import Worker
from fedcmi_flwr.data.dataset import Schema
from fedcmi_flwr.errors import InputError, blaming
from fedcmi_flwr.helpers.nesting import prefixed, under
from fedcmi_flwr.models.check import check_fit, mixing_layer
from fedcmi_flwr.models.fingerprint import agree, fingerprint
from fedcmi_flwr.models.layout import Layout
from fedcmi_flwr.models.loader import build_model
from fedcmi_flwr.models.objective import objective_of
from fedcmi_flwr.models.records import Records
from fedcmi_flwr.study.code import Code
from fedcmi_flwr.study.keys import Study, is_reference
from fedcmi_flwr.wire.requests import Reduce, Reply, Request, Setup, Vector

CPU = torch.device("cpu")
UNREPEATABLE = (
    "Either your code keeps something outside the model and `state`, as in a global or a class "
    "attribute, or it draws from a generator that fedcmi cannot seed. Use the global ones of "
    "torch, numpy or `random`, or make a generator an attribute of the model."
)


@dataclass(frozen=True)
class Trial:
    layout: Layout
    moving: list[str]  # see `Layout.of`
    fingerprint: list[float]  # empty for a built-in model
    losses: list[str]
    warnings: list[str]
    choice: Choice = field(default_factory=lambda: Choice({"sequential": None}))
    reduce: Reduce = "sum"
    asks: tuple[str, ...] | None = None  # the arguments that a user's function names
    seat_bytes: int = 0  # that the server keeps for a client
    keeps_values: bool = False  # whether anything had to be put back after a task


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
    moving: tuple[str, ...] = (),
) -> Trial:
    """
    Args:
        records: Two clients' training records, of which the smaller has the `first`.
        sizes: How many records each of a run's tasks has.
        request_for: What the strategy sends with these weights.
    """
    schema = records.schema
    module, mark, is_reused = _built_twice(study, schema, code)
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
    request = request_for(model.layout, model.built["shared"].numpy())
    trial = Trial(
        model.layout,
        list(moving),
        mark,
        losses,
        warnings,
        reduce=request.reduce,
        keeps_values=is_reused,
    )
    try:
        with blaming("a trial before training failed"):
            # What the built-in models' trainer takes is all ours, and tested.
            if BatchedTrainer.declines(study, model, records) or study.scored != "shared":
                trial = _try_tasks(trial, study, code, model, records, first, request.config)
            return replace(trial, choice=choose(study, code, model, records, sizes))
    except FrozenChangedError as error:
        return try_recipe(study, code, records, first, sizes, request_for, (*moving, *error.names))


def _built_twice(
    study: Study, schema: Schema, code: Mapping[str, Code]
) -> tuple[nn.Module, list[float], bool]:
    """The model, its fingerprint, and whether its factory gave the same weights' objects again."""
    module = build_model(study, schema, code)
    if not is_reference(study.model.name):
        return module, [], False
    mark, earlier = fingerprint(module, schema), list(map(weakref.ref, module.parameters()))
    del module  # it may be large
    module = build_model(study, schema, code)
    if not agree(fingerprint(module, schema), mark):
        raise InputError(
            f"model.name: {study.model.name} is another model each time. {UNREPEATABLE}"
        )
    pairs = zip(earlier, module.parameters(), strict=True)
    return module, mark, any(old() is new and new.requires_grad for old, new in pairs)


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
    for old, new in zip(before, play(one), strict=True):
        olds, news = ({**own.arrays, **own.by_seat.get(0, {})} for own in (old, new))
        if olds.keys() != news.keys() or not all(_same(olds[key], news[key]) for key in olds):
            raise InputError(
                "The same task gave two results, so a run's losses would not depend on its study "
                f"alone. {UNREPEATABLE}"
            )
    with model.borrowed():
        with model.task(model.built["shared"], None, 0) as module, torch.no_grad():
            worker.recipe.objective.trained(module.train(), records.take(np.arange(len(records))))
        keeps_values = trial.keeps_values or model.snapshot.has_moved()

    method, warnings = worker.recipe.method, list(trial.warnings)
    asks = method.asks if isinstance(method, OwnFunction) else None
    if asks is not None and "send" in asks and study.privacy.level != "none":
        raise InputError("privacy.level: what this method sends is neither clipped nor noised")
    has_moved = before[0].arrays["update"].any() or not before[0].finite
    if asks is not None and study.train.lr and model.layout.optimized and not has_moved:
        warnings.append(
            f"{study.method.name.rpartition('/')[2]} left the shared weights as they were. It must "
            "train the model that it is given, in place: what it returns is not used."
        )
    seat_bytes = sum(array.nbytes for array in kept.values())
    return replace(
        trial, warnings=warnings, asks=asks, seat_bytes=seat_bytes, keeps_values=keeps_values
    )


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
