"""The preflight check: a little real training, so that what cannot work is refused early."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from fedcmi_flwr.clients.methods.function import UserFunction
from fedcmi_flwr.clients.model import FrozenChangedError, NodeModel
from fedcmi_flwr.clients.scoring import SeatRows
from fedcmi_flwr.clients.sizing import Cache
from fedcmi_flwr.clients.trainers.batched import BatchedTrainer
from fedcmi_flwr.clients.trainers.choice import Choice, choose
from fedcmi_flwr.clients.worker import Worker
from fedcmi_flwr.data.dataset import Schema
from fedcmi_flwr.errors import InputError, blaming
from fedcmi_flwr.helpers.nesting import prefixed, under
from fedcmi_flwr.models.check import BroadcastCheck, BroadcastError, check_fit, mixing_layer
from fedcmi_flwr.models.fingerprint import Fingerprint, agree, fingerprint, outcome_of
from fedcmi_flwr.models.layout import Layout, matching
from fedcmi_flwr.models.loader import build_model
from fedcmi_flwr.models.objective import objective_of
from fedcmi_flwr.models.records import Records, passes_labels
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.sampling.partitions import Rows
from fedcmi_flwr.study.code import Code
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.study.keys import Study, is_reference
from fedcmi_flwr.wire.requests import Arrays, Reduce, Reply, Request, Setup, Vector

CPU = torch.device("cpu")
UNREPEATABLE = (
    "Either your code keeps something outside the model and `state`, as in a global or a class "
    "attribute, or it draws from a generator that fedcmi cannot seed. Use the global ones of "
    "torch, numpy or `random`, or make a generator an attribute of the model."
)


@dataclass(frozen=True)
class Preflight:
    """What the preflight check learned of a point."""

    layout: Layout
    moving: list[str]  # see `Layout.of`
    fingerprint: Fingerprint  # empty for a built-in model
    losses: list[str]
    remarks: list[Remark]
    choice: Choice = field(default_factory=lambda: Choice({"sequential": None}))
    reduce: Reduce = "sum"
    asks: tuple[str, ...] | None = None  # the arguments that a user's function names
    reads: frozenset[str] | None = frozenset({"lr", "proximal-mu"})  # see `UserFunction.reads`
    outcome: Fingerprint = field(default_factory=dict)  # of what a task gave
    seat_bytes: int = 0  # that the server keeps for a client


@dataclass(frozen=True)
class _Round:
    """One client's round: what its training gave, and the scoring of its new weights."""

    trained: Reply
    scored: Reply
    scoring: Request  # which holds the new weights

    @property
    def kept(self) -> Arrays:
        """The client's state and personal tensors, and what it sent."""
        return next(iter(self.trained.by_seat.values()), {})

    @property
    def training_arrays(self) -> Arrays:
        return {"update": self.trained.arrays["update"], **self.kept}

    @property
    def arrays(self) -> Arrays:
        return {**self.training_arrays, **self.scored.arrays}

    @property
    def is_finite(self) -> bool:
        return self.trained.finite and self.scored.finite


@dataclass(frozen=True)
class _Federation:
    """Two clients that take turns. The first `split` records are client 0's."""

    study: Study
    code: Mapping[str, Code]
    model: NodeModel
    records: Records
    split: int
    config: Mapping[str, Any]  # what the strategy sends

    def worker(self) -> Worker:
        parts = np.split(np.arange(len(self.records)), [self.split])
        seats = [SeatRows(rows, rows) for rows in parts]
        return Worker(
            self.study,
            self.code,
            self.model,
            self.records,
            lambda request: [seats[request.seats[0]]],
            Cache(0),
            "sequential",
        )

    def play(self, worker: Worker, client: int, round_: int, after: _Round | None = None) -> _Round:
        """Train and score one client, from the start or from all that an earlier round left."""
        shared = {"weights": self.model.built["shared"].numpy()}
        kept = after.kept if after else {}
        if after:
            shared = {**after.scoring.shared, **prefixed("received.", under("send.", kept))}
        request = Request(
            0, 0, round_, [client], Setup(""), shared, by_seat={client: kept}, config=self.config
        )
        (trained,) = worker.train([request])
        size = len(self.records) - self.split if client else self.split
        weights = request.weights + trained.arrays["update"][0] / size
        scoring = replace(
            request,
            shared={**shared, "weights": weights},
            by_seat=trained.by_seat,
            config={"lr": self.study.train.lr},
        )
        return _Round(trained, worker.evaluate([scoring])[0], scoring)

    def first_and_last(self) -> Iterator[_Round]:
        """Yield the larger client's first round, and then its last. They end at any error."""
        try:
            worker = self.worker()
            yield (first := self.play(worker, 1, 1))
            yield self.play(worker, 1, max(2, self.study.train.rounds), first)
        except (Exception, SystemExit):  # as from a function that counts on every round
            return


def sample_size(study: Study) -> int:
    """Return the most records that a client of the preflight check has."""
    return max(64, 0 if study.train.batch_size == "full" else 2 * study.train.batch_size)


def run_preflight(
    study: Study,
    job: Job,
    records: Records,
    first: int,
    sizes: Rows,
    request_for: Callable[[Layout, Vector], Request],
    moving: tuple[str, ...] = (),
) -> Preflight:
    """Check a point's model and functions on two clients, and choose its trainer.

    Args:
        records: Two clients' training records, of which the smaller has the `first`.
        sizes: How many records each of a run's tasks has.
        request_for: What the strategy sends with these weights.
        moving: Frozen parameters that training has been seen to change.
    """
    code, budget = job.code, job.options.memory * 2**30
    module, mark = _built_twice(study, records.schema, code, budget)
    model = NodeModel(module, study.model.personal, moving, CPU)
    try:
        losses, remarks = _check_model(study, code, model, records, first)
        request = request_for(model.layout, model.built["shared"].numpy())
        trial = Preflight(model.layout, list(moving), mark, losses, remarks, reduce=request.reduce)
        with blaming("a check before training failed"):
            # What the built-in models' trainer takes is all ours, and tested.
            if BatchedTrainer.declines(study, model, records) or study.scored != "shared":
                brief = _brief(study)
                federation = _Federation(brief, code, model, records, first, request.config)
                trial = _check_rounds(trial, federation)
            return replace(trial, choice=choose(study, code, model, records, sizes))
    except FrozenChangedError as error:
        moving = (*moving, *error.names)
        return run_preflight(study, job, records, first, sizes, request_for, moving)
    except InputError as error:
        _, dtype, values = records.schema.stored_label
        has_crashed = passes_labels(study) and not isinstance(
            error.__cause__, BroadcastError | None
        )
        if has_crashed and records.schema.task == "classes" and (dtype or values):
            raise InputError(
                f"{error}\nYour functions get the labels as they are stored. To get positions "
                "from 0 instead, list the classes in data.classes."
            ) from error.__cause__
        raise


def _brief(study: Study) -> Study:
    """Return the study for single clients. A user's function keeps the epochs that it expects."""
    has_function = is_reference(study.method.name) or is_reference(study.adapt)
    epochs = study.train.epochs if has_function else min(study.train.epochs, 2)
    return study.changed(train={"epochs": epochs, "centralized": False})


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


def _check_model(
    study: Study, code: Mapping[str, Code], model: NodeModel, records: Records, fewest: int
) -> tuple[list[str], list[Remark]]:
    """Run the untrained model, and return its losses' names and any remarks on it."""
    objective, module = objective_of(study, records.schema, code), model.module
    if study.privacy.level == "record":
        with model.borrowed(), blaming("privacy.level: the model fails on made-up records"):
            layer = mixing_layer(module, objective, Records.made_up(records.schema, 4))
        if layer:
            raise InputError(
                f"privacy.level: in training, what {layer} gives for a record depends on the rest "
                "of the batch, as under BatchNorm, and private training takes each record alone. "
                "Use GroupNorm or LayerNorm, or override the layer's train() to keep it in eval "
                "mode."
            )
    size = fewest if study.train.batch_size == "full" else min(fewest, study.train.batch_size)
    with model.borrowed():
        losses = check_fit(module, objective, study, records.take(np.arange(min(size, 3))))
    remarks = list(_remarks_on_personal(study, model))
    if (is_reference(study.model.name) or study.model.losses) and len(records) > 3:
        with model.borrowed(), blaming("the model fails in evaluation"):
            layer = mixing_layer(module, objective, records, training=False)
        if layer:
            text = (
                f"Even in eval mode, what {layer} gives for a record depends on the rest of its "
                "batch. The losses are those of batches that hold one client's trained and "
                "held-out records together."
            )
            remarks.append(Remark("batch-dependent-scoring", text))
    return losses, remarks


def _remarks_on_personal(study: Study, model: NodeModel) -> Iterator[Remark]:
    if study.scored == "personal":
        yield Remark(
            "no-adaptation",
            "With evaluate.adapt = 0, participants are scored with their own personal tensors and "
            "unseen clients with the mean of those. The participation gap then mostly measures "
            "having one's own.",
        )
    norms = matching(model.module, ["class:BatchNorm"])
    shared = [name for name in model.layout.names("shared") if name in norms]
    if shared and norms.intersection(model.layout.names("personal")):
        yield Remark(
            "some-batchnorm-shared",
            f"model.personal leaves {len(shared)} of BatchNorm's {len(norms)} tensors shared, such "
            f'as {shared[0]}. For FedBN, which keeps them all personal, use "class:BatchNorm".',
        )


def _check_rounds(trial: Preflight, federation: _Federation) -> Preflight:
    """Play client 0, then client 1 in round 2, then client 0 again, which must give the same."""
    study, worker = federation.study, federation.worker()
    first = federation.play(worker, 0, 1)
    with BroadcastCheck(federation.records) if passes_labels(study) else nullcontext():
        federation.play(worker, 1, 2, first)
    again = federation.play(worker, 0, 1)
    if not _are_close(first.arrays, again.arrays):
        raise InputError(
            "The same task gave two results, so a run's losses would not depend on its study "
            f"alone. {UNREPEATABLE}"
        )
    remarks = [*trial.remarks, *_remarks_on_round(trial, study, worker, first)]
    if isinstance(method := worker.recipe.method, UserFunction):
        if "send" in method.asks and study.privacy.level != "none":
            raise InputError("privacy.level: what this method sends is neither clipped nor noised")
        remarks += _check_function(federation)
        trial = replace(trial, asks=method.asks, reads=method.reads)
    # Threads may add in another order, and then no hash can stand for the task.
    is_exact = _are_equal(first.arrays, again.arrays)
    computed = [*first.trained.arrays.values(), *first.scored.arrays.values()]
    return replace(
        trial,
        remarks=remarks,
        outcome=outcome_of(computed) if is_exact else {},
        seat_bytes=sum(array.nbytes for array in first.kept.values()),
    )


def _remarks_on_round(
    trial: Preflight, study: Study, worker: Worker, played: _Round
) -> Iterator[Remark]:
    if not played.is_finite:
        return
    losses = played.scored.arrays
    # In another run, the same weights and records meet other random numbers.
    (rescored,) = worker.evaluate([replace(played.scoring, run=1)])
    prefix = "loss." if study.scored == "shared" else "loss.shared."
    if not _are_close(under(prefix, losses), under(prefix, rescored.arrays)):
        yield Remark(
            "random-scoring",
            "The model or its losses draw random numbers even in eval mode, so each stored loss "
            "includes that noise. If it is meant only for training, test `model.training` first.",
        )
    adapted = {name: losses[f"loss.{name}"] for name in trial.losses}
    if is_reference(study.adapt) and _are_equal(adapted, under("loss.shared.", losses)):
        yield Remark(
            "adaptation-changed-nothing",
            "In the check before training, the function of evaluate.adapt changed no loss. It must "
            "change the model that it is given, or return the weights to score.",
        )
    buffers = played.trained.arrays["update"][0, trial.layout.optimized_size :]
    if study.privacy.level == "client" and buffers.any():
        yield Remark(
            "buffers-not-trained",
            "Under client-level privacy, buffers such as BatchNorm's statistics stay as they were "
            "built. That costs accuracy beyond what the noise does. Use GroupNorm or LayerNorm.",
        )


def _check_function(federation: _Federation) -> Iterator[Remark]:
    """Refuse a training function that trains nothing, or on which a given key has no effect.

    A key has no effect if another value for it gives the same rounds, to the bit.
    """
    study, personal = federation.study, federation.model.built["personal"].numpy()
    remaining = federation.first_and_last()
    rounds: list[_Round] = []

    def played(index: int) -> _Round | None:
        """Return the first round or the last, which is played only if the first settles nothing."""
        if index == len(rounds):
            rounds.extend(itertools.islice(remaining, 1))
        return rounds[index] if index < len(rounds) and rounds[index].is_finite else None

    def has_trained(round_: _Round | None) -> bool:
        if round_ is None or round_.trained.arrays["update"].any():
            return True
        return not np.array_equal(round_.kept.get("personal", personal), personal)

    if not (has_trained(played(0)) or has_trained(played(1))):
        if study.train.lr == 0 or rounds[-1].kept.keys() - {"personal"}:
            return  # with its state, it may be waiting for a later round
        raise InputError(
            "method.name: the function leaves the weights as they were. It must train the model "
            "that it is given, or return a module or a state dict."
        )
    idle = []
    for key, other in _with_other_values(federation):
        changes_scores, altered = False, other.first_and_last()
        for index in range(2):
            usual, changed = played(index), next(altered, None)
            if not (
                usual and changed and _are_equal(usual.training_arrays, changed.training_arrays)
            ):
                break
            changes_scores |= not _are_equal(usual.scored.arrays, changed.scored.arrays)
        else:
            if changes_scores:
                text = f"{key} has an effect on the adaptation, and none on method.name's training."
                yield Remark("key-only-adapts", text)
            else:
                idle.append(key)
    if idle:
        raise InputError(
            f"{', '.join(idle)}: no effect on the function of method.name, which trains the same "
            "with other values. Remove what it does not use, or let it take `epochs`, `lr` or "
            "`optimizer` and use the loader's batches. Loading an optimizer's state_dict also "
            "brings back its old rate, so set the rate afterwards."
        )


def _with_other_values(federation: _Federation) -> Iterator[tuple[str, _Federation]]:
    """Yield each training key that the study gives, with a federation in which it differs."""
    study, train = federation.study, federation.study.train
    size = len(federation.records) - federation.split
    batch_size = size if train.batch_size == "full" else min(size, train.batch_size)
    name = "Adam" if study.optimizer.name == "SGD" else "SGD"
    optimizer: dict[str, Any] = {"name": name, "options": {}}
    decay = 1.0 if train.lr_decay < 1 else 0.5
    others: dict[str, dict[str, dict[str, Any]]] = {
        "train.epochs": {"train": {"epochs": 0 if train.epochs > 1 else 2}},
        "train.batch_size": {"train": {"batch_size": batch_size // 2 or "full"}},
        "train.lr": {"train": {"lr": train.lr / 1024 or 0.1}},
        "train.lr_decay": {"train": {"lr_decay": decay, "lr_decay_every": 1}},
        "train.clip": {"train": {"clip": 1e-9}},
        "optimizer.name": {"optimizer": optimizer},
        "optimizer.options": {"optimizer": optimizer},
    }
    if size < 3:  # which are one batch at any size
        del others["train.batch_size"]
    for key, sections in others.items():
        if study.gives(key) and (train.lr or key == "train.lr"):  # nothing matters at a rate of 0
            other = study.changed(**sections)
            config = {"lr": other.train.lr} if key == "train.lr" else {}
            yield key, replace(federation, study=other, config={**federation.config, **config})


def _are_equal(one: Arrays, other: Arrays) -> bool:
    return one.keys() == other.keys() and all(
        one[name].tobytes() == other[name].tobytes() for name in one
    )


def _are_close(one: Arrays, other: Arrays) -> bool:
    """Compare up to rounding, since threads may add in another order."""

    def is_close(first: np.ndarray, second: np.ndarray) -> bool:
        if first.dtype.kind not in "fc":
            return np.array_equal(first, second)
        scale = float(np.abs(first[np.isfinite(first)]).max(initial=0))
        return first.shape == second.shape and np.allclose(first, second, 0, 1e-5 * scale, True)

    return one.keys() == other.keys() and all(is_close(one[name], other[name]) for name in one)
