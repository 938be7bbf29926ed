"""The preflight check: a real round on two clients, so that what cannot work is refused early."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedcmi_flwr.clients.batches import batch_count, batch_size
from fedcmi_flwr.clients.checks import BroadcastCheck, BroadcastError, check_fit, mixing_layer
from fedcmi_flwr.clients.context import Context
from fedcmi_flwr.clients.devices import Gpus, exact_convolutions, usable_gpus
from fedcmi_flwr.clients.methods.function import UserFunction
from fedcmi_flwr.clients.model import FrozenChangedError, NodeModel
from fedcmi_flwr.clients.scoring import SeatRows
from fedcmi_flwr.clients.trainers.choice import Choice, batched_declines, choose
from fedcmi_flwr.clients.trainers.group import Cache
from fedcmi_flwr.clients.worker import Worker
from fedcmi_flwr.data.dataset import Schema
from fedcmi_flwr.errors import InputError, blaming
from fedcmi_flwr.helpers.digests import tensor_digest
from fedcmi_flwr.helpers.nesting import prefixed, under
from fedcmi_flwr.models.fingerprint import Fingerprint, agree, computed_here, fingerprint
from fedcmi_flwr.models.layout import Layout, matching
from fedcmi_flwr.models.loader import build_model
from fedcmi_flwr.models.records import Records, passes_labels
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.sampling.partitions import Rows
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.study.keys import Study, is_reference
from fedcmi_flwr.wire.requests import Arrays, Reduce, Request, Setup, Vector

CODE_KEYS = (
    "model.name",
    "model.losses",
    "method.name",
    "optimizer.name",
    "evaluate.adapt",
    "data.transform",
)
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
    fingerprint: Fingerprint  # of the untrained model, if it is a user's
    losses: list[str]
    remarks: list[Remark]
    choice: Choice
    reduce: Reduce
    reads: frozenset[str] | None  # see `UserFunction.reads`
    outcome: Fingerprint  # of what a task gave
    seat_bytes: int  # that the server keeps for a client


@dataclass(frozen=True)
class _Round:
    """One client's training, and the scoring of its new weights."""

    trained: Arrays  # "update", and all of `kept`
    kept: Arrays  # its state and personal tensors, and what it sent
    scoring: Request  # which holds the new weights
    scored: Arrays
    is_finite: bool


class PreflightFederation:
    """Two clients that take turns. The first `split` records are client 0's."""

    def __init__(self, context: Context, split: int, config: Mapping[str, Any]) -> None:
        self.context, self.split, self.config = context, split, config
        parts = np.split(np.arange(len(context.records)), [split])
        self._seats = seats = [SeatRows(rows, np.ones(len(rows), bool), rows) for rows in parts]
        self.worker = Worker(context, Setup(""), lambda sent: [seats[sent.seats[0]]], Cache(0))

    def play(self, client: int, round_: int, after: _Round | None = None) -> _Round:
        """Train and score one client, from the start or from all that an earlier round left."""
        shared, kept = {"weights": self.context.model.weights.cpu().numpy()}, {}
        if after:
            shared = {**after.scoring.shared, **prefixed("received.", under("send.", after.kept))}
            kept = {client: after.kept}
        request = Request(0, 0, round_, [client], Setup(""), shared, kept, self.config)
        (trained,) = self.worker.train([request])
        update, left = trained.arrays["update"][0], trained.by_seat.get(client, {})
        shared = shared | {"weights": request.weights + update / len(self._seats[client].trained)}
        config = {"lr": self.context.study.train.lr}
        scoring = replace(request, shared=shared, by_seat=trained.by_seat, config=config)
        (scored,) = self.worker.evaluate([scoring])
        is_finite = trained.finite and scored.finite
        return _Round({"update": update, **left}, left, scoring, scored.arrays, is_finite)

    def is_stable(self, steps: int) -> bool:
        """Tell whether client 0's training loss stays under twice its first for so many steps."""
        train, played = self.context.study.train, None
        start = {"weights": self.context.model.weights.cpu().numpy()}
        first = self.worker.training_loss(Request(0, 0, 1, [0], Setup(""), start))[0]
        for round_ in range(math.ceil(steps / (train.epochs * batch_count(train, self.split)))):
            played = self.play(0, 1 + round_, played)
            if not played.is_finite or not self.worker.training_loss(played.scoring)[
                0
            ] <= first + abs(first):
                return False
        return True

    def first_and_last(self) -> Iterator[_Round]:
        """Yield the larger client's first round, and then its last. They end at any failure."""
        played = None
        for round_ in 1, max(2, self.context.study.train.rounds):
            try:
                played = self.play(1, round_, played)
            except (Exception, SystemExit):  # as from a function that counts on every round
                return
            if not played.is_finite:
                return
            yield played


def preflight_device(job: Job) -> torch.device:
    """Return the device that is most like the clients', which may be on other hosts."""
    return (Gpus(0) if job.options.device == "cpu" else usable_gpus()).device


def sample_size(study: Study) -> int:
    """Return the most records that a client of the preflight check has."""
    return max(64, 0 if study.train.batch_size == "full" else 2 * study.train.batch_size)


def run_preflight(
    study: Study,
    job: Job,
    records: Records,
    first: int,
    names: list[str],
    sizes: Rows,
    request_for: Callable[[Layout, Vector], Request],
) -> Preflight:
    """Check a point's model and functions on the training device, and choose its trainer.

    Args:
        records: Two clients' training records, of which the smaller has the `first`.
        names: Of those two clients.
        sizes: How many records each of a run's tasks has.
        request_for: What the strategy sends with these weights.
    """
    device = preflight_device(job)
    # A GPU's fast attention adds in any order, and Adam would magnify that in a repeated task.
    attention = sdpa_kernel(SDPBackend.MATH) if device.type == "cuda" else nullcontext()
    # A cluster's clients may have GPUs where this host has none.
    on_gpu = (
        device.type != "cpu" or job.options.device == "cuda" or bool(job.options.gpus_per_client)
    )
    moving: list[str] = []
    with exact_convolutions(), attention, _hinting_at_labels(study, records.schema):
        while True:
            module, model_hashes = _build_twice(study, records.schema, job)
            model = NodeModel(module, study.model.personal, moving, device)
            context = Context(
                study, job.code, model, records.to(device), lambda run, seat: names[seat]
            )
            try:
                with model.borrowed():
                    losses = check_fit(context, min(3, batch_size(study.train, first)))
                request = request_for(model.layout, model.weights.cpu().numpy())
                with blaming("a check before training failed"):
                    remarks = list(_check_model(context))
                    federation = PreflightFederation(_brief(context), first, request.config)
                    outcome, seat_bytes = _check_round(federation, remarks)
                    choice = choose(context, sizes, on_gpu=on_gpu)
                break
            except FrozenChangedError as error:  # they will travel, as a running average must
                moving += error.names
    method, reads = federation.context.method, frozenset({"lr", "proximal-mu"})
    return Preflight(
        layout=model.layout,
        moving=moving,
        fingerprint=model_hashes,
        losses=losses,
        remarks=remarks,
        choice=choice,
        reduce=request.reduce,
        reads=method.reads if isinstance(method, UserFunction) else reads,
        outcome=outcome,
        seat_bytes=seat_bytes,
    )


@contextmanager
def _hinting_at_labels(study: Study, schema: Schema) -> Iterator[None]:
    """Add a likely remedy when a user's function crashes on classes that are not positions."""
    try:
        yield
    except InputError as error:
        has_crashed = not isinstance(error.__cause__, BroadcastError | None)
        are_stored = schema.stored_label.dtype or schema.stored_label.values
        if has_crashed and passes_labels(study) and schema.task == "classes" and are_stored:
            raise InputError(
                f"{error}\nYour functions get the labels as they are stored. To get positions "
                "from 0 instead, list the classes in data.classes."
            ) from error.__cause__
        raise


def _brief(context: Context) -> Context:
    """Shorten a round. A user's function keeps the epochs that it expects."""
    study = context.study
    has_function = is_reference(study.method.name) or is_reference(study.adapt)
    epochs = study.train.epochs if has_function else min(study.train.epochs, 2)
    return replace(context, study=study.changed(train={"epochs": epochs}))


def _build_twice(study: Study, schema: Schema, job: Job) -> tuple[nn.Module, Fingerprint]:
    """Return the model and its fingerprint, which must be the same each time."""
    module = build_model(study, schema, job.code, budget=job.options.memory * 2**30)
    if not is_reference(study.model.name):
        return module, {}
    hashes = fingerprint(module, schema)
    del module  # it may be large
    module = build_model(study, schema, job.code)
    if not agree(fingerprint(module, schema), hashes):
        name = study.model.name
        raise InputError(f"model.name: {name} is another model each time. {UNREPEATABLE}")
    return module, hashes


def _check_model(context: Context) -> Iterator[Remark]:
    """Look for layers that mix a batch's records, and for personal tensors that may surprise."""
    study, model = context.study, context.model
    with model.borrowed():
        if study.privacy.level == "record" and (layer := mixing_layer(context, training=True)):
            raise InputError(
                f"privacy.level: in training, what {layer} gives for a record depends on the rest "
                "of the batch, as under BatchNorm, and private training takes each record alone. "
                "Use GroupNorm or LayerNorm, or override the layer's train() to keep it in eval "
                "mode."
            )
        is_users = is_reference(study.model.name) or study.model.losses
        if is_users and (layer := mixing_layer(context, training=False)):
            yield Remark(
                "batch-dependent-scoring",
                f"Even in eval mode, what {layer} gives for a record depends on the rest of its "
                "batch. The losses are those of batches that hold one client's trained and "
                "held-out records together.",
            )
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


def _check_round(federation: PreflightFederation, remarks: list[Remark]) -> tuple[Fingerprint, int]:
    """Play client 0, then client 1 in round 2, then client 0 again, which must give the same.

    Add to the remarks, and return a hash of the task's outcome and the bytes that it keeps.
    """
    context, study, method = federation.context, federation.context.study, federation.context.method
    if not batched_declines(context) and study.scored == "shared":  # all of it is ours, and tested
        return {}, 0
    sends = "send" in method.asks if isinstance(method, UserFunction) else False
    if study.train.alone and (sends or study.method.name == "scaffold"):
        raise InputError("method.name: under train.alone, a client has nobody to send to")
    if sends and study.privacy.level != "none":
        raise InputError("privacy.level: what this method sends is neither clipped nor noised")
    first = federation.play(0, 1)
    with BroadcastCheck(context.records) if passes_labels(study) else nullcontext():
        federation.play(1, 2, first)
    again = federation.play(0, 1)
    before, after = {**first.trained, **first.scored}, {**again.trained, **again.scored}
    if not _are_close(before, after):
        keys = [key for key in CODE_KEYS if is_reference(study.value(key))]
        raise InputError(
            f"{' or '.join(keys) or 'model.name'}: the same task gave two results, so a run's "
            f"losses would not depend on its study alone. {UNREPEATABLE}"
        )
    if first.is_finite:
        remarks += _remarks_on_round(federation, first)
    if isinstance(method, UserFunction):
        remarks += _check_function(federation)
    outcome = {}
    if _are_equal(before, after):  # threads may add in another order, and then no hash holds
        digest = tensor_digest(map(torch.tensor, [first.trained["update"], *first.scored.values()]))
        place = "CPU" if context.device.type == "cpu" else torch.cuda.get_device_name()
        outcome = computed_here(f"outcome by {place}", digest)
    return outcome, sum(array.nbytes for array in first.kept.values())


def _remarks_on_round(federation: PreflightFederation, played: _Round) -> Iterator[Remark]:
    study, layout = federation.context.study, federation.context.model.layout
    # In another run, the same weights and records meet other random numbers.
    (rescored,) = federation.worker.evaluate([replace(played.scoring, run=1)])
    prefix = "loss." if study.scored == "shared" else "loss.shared."
    shared = under(prefix, played.scored)
    if not _are_close(shared, under(prefix, rescored.arrays)):
        yield Remark(
            "random-scoring",
            "The model or its losses draw random numbers even in eval mode, so each stored loss "
            "includes that noise. If it is meant only for training, test `model.training` first.",
        )
    adapted = {name: played.scored[f"loss.{name}"] for name in shared}
    if is_reference(study.adapt) and _are_equal(adapted, shared):
        yield Remark(
            "adaptation-changed-nothing",
            "In the check before training, the function of evaluate.adapt changed no loss. It must "
            "change the model that it is given, or return the weights to score.",
        )
    if study.privacy.level == "client" and played.trained["update"][layout.optimized_size :].any():
        yield Remark(
            "buffers-not-trained",
            "Under client-level privacy, buffers such as BatchNorm's statistics stay as they were "
            "built. That costs accuracy beyond what the noise does. Use GroupNorm or LayerNorm.",
        )


def _check_function(federation: PreflightFederation) -> Iterator[Remark]:
    """Refuse a training function that trains nothing, or on which a given key has no effect.

    A key has no effect if another value for it gives the same first and last round, to the bit.
    """
    context, split = federation.context, federation.split
    usual = list(federation.first_and_last())
    if len(usual) < 2:
        return
    built = context.model.personal.cpu().numpy()
    changes = [played.trained["update"] for played in usual]
    changes += [played.kept.get("personal", built) - built for played in usual]
    if not any(change.any() for change in changes):
        if context.study.train.lr == 0 or usual[-1].kept.keys() - {"personal"}:
            return  # with its state, it may be waiting for a later round
        raise InputError(
            "method.name: the function leaves the weights as they were. It must train the model "
            "that it is given, or return a module or a state dict."
        )
    idle = []
    for key, study in _with_other_values(context.study, len(context.records) - split):
        config = {**federation.config, "lr": study.train.lr} if key == "train.lr" else None
        other = PreflightFederation(
            replace(context, study=study), split, config or federation.config
        )
        pairs = zip(usual, other.first_and_last(), strict=False)
        same = list(takewhile(lambda pair: _are_equal(pair[0].trained, pair[1].trained), pairs))
        if len(same) < 2:
            continue
        if all(_are_equal(played.scored, altered.scored) for played, altered in same):
            idle.append(key)
        else:
            text = f"{key} has an effect on the adaptation, and none on method.name's training."
            yield Remark("key-only-adapts", text)
    if idle:
        raise InputError(
            f"{', '.join(idle)}: no effect on the function of method.name, which trains the same "
            "with other values. Remove what it does not use, or let it take `epochs`, `lr` or "
            "`optimizer` and use the loader's batches. Loading an optimizer's state_dict also "
            "brings back its old rate, so set the rate afterwards."
        )


def _with_other_values(study: Study, size: int) -> Iterator[tuple[str, Study]]:
    """Yield each training key that the study gives, with a study in which it differs."""
    train = study.train
    name = "Adam" if study.optimizer.name == "SGD" else "SGD"
    optimizer: dict[str, Any] = {"name": name, "options": {}}
    decay = 1.0 if train.lr_decay < 1 else 0.5
    others: dict[str, dict[str, dict[str, Any]]] = {
        "train.epochs": {"train": {"epochs": 0 if train.epochs > 1 else 2}},
        "train.batch_size": {"train": {"batch_size": batch_size(train, size) // 2 or "full"}},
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
            yield key, study.changed(**sections)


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
