"""A point's study, model and records in one process, and the functions that its tasks run."""

import copy
import hashlib
import hmac
import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedcmi_flwr.clients.methods import METHODS
from fedcmi_flwr.clients.methods.descent import optimizer_of
from fedcmi_flwr.clients.methods.function import UserFunction
from fedcmi_flwr.clients.methods.local import Local, Method
from fedcmi_flwr.clients.methods.private import private_method
from fedcmi_flwr.clients.model import NodeModel
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.nesting import under
from fedcmi_flwr.models import trees
from fedcmi_flwr.models.objective import objective_of
from fedcmi_flwr.models.records import Records
from fedcmi_flwr.models.transfers import upload
from fedcmi_flwr.sampling.partitions import Rows
from fedcmi_flwr.study.code import Code, load
from fedcmi_flwr.study.keys import Study, is_reference
from fedcmi_flwr.wire.requests import Request


@dataclass
class Context:
    """All that is the same for every task of a point."""

    study: Study
    code: Mapping[str, Code]
    model: NodeModel
    records: Records
    name_of: Callable[[int, int], str]  # the client in a run's seat
    noise_key: bytes = b""  # a real node's secret for its privacy noise

    def __post_init__(self) -> None:
        self.device = self.records.device
        self.objective = objective_of(self.study, self.records.schema, self.code)
        self.make_optimizer = optimizer_of(self.study, self.code)
        self.adapt = self._adaptation()
        reference = self.study.data.transform
        self.transform = load(reference, self.code, "data.transform") if reference else None

    @cached_property
    def method(self) -> Method:
        """What a client does in a round. Ask for it outside a task, as it may try the model."""
        study, name, options = self.study, self.study.method.name, self.study.method.options
        if study.privacy.level == "record":
            with self.model.borrowed(), self.model.task() as module:
                frozen = self.model.layout.tensors(module, "frozen")
                return private_method(module, frozen, self.objective, self.records.head(4))
        if is_reference(name):
            return UserFunction(load(name, self.code, "method.name"), options, study, "method.name")
        if name.lower() == "fedprox":
            raise InputError('method.name: FedProx is a strategy, so set strategy.name = "FedProx"')
        if name not in METHODS:
            raise InputError(f"method.name: {name} is not {', '.join(METHODS)} or file.py:function")
        known = list(inspect.signature(METHODS[name]).parameters)[1:]
        if unknown := options.keys() - known:
            raise InputError(
                f"method.options: {name} has no option {min(unknown)}. "
                f"It has {', '.join(known) or 'none'}."
            )
        return partial(METHODS[name], **options)

    def _adaptation(self) -> Method:
        """Return what a client does before it is scored, if the study has it adapt."""
        if not isinstance(self.study.adapt, str):
            return METHODS["sgd"]
        function = load(self.study.adapt, self.code, "evaluate.adapt")
        names = inspect.signature(function).parameters
        options = {key: value for key, value in self.study.method.options.items() if key in names}
        return UserFunction(function, options, self.study, "evaluate.adapt")

    def measure_record_bytes(self) -> int:
        """Return the memory that training takes for each record, from a forward pass on two."""
        batch = self.records.take(np.zeros(2, np.int64))
        values = [batch["x"].numel()]

        def count(_module: nn.Module, _inputs: Any, output: Any) -> None:
            output = output[0] if isinstance(output, tuple) and output else output
            values.append(output.numel() if isinstance(output, Tensor) else 0)

        with self.model.borrowed(), self.model.task() as module, torch.no_grad():
            for layer in module.modules():
                if not isinstance(layer, torch.jit.ScriptModule):
                    layer.register_forward_hook(count)  # until the model is put back
            self.objective.training_loss(module.eval(), batch)
        # Each activation has a gradient, and about one more copy between the two.
        return 3 * 4 * sum(values) // 2

    def local(self, request: Request, seat: int, rows: Rows, rng: np.random.Generator) -> Local:
        """Gather what one client may see, within a task of the model."""
        state = under("state.", request.by_seat.get(seat, {}))
        received = under("received.", request.shared)
        if noise_key := self.noise_key and self._key_of_task(request):
            rng = np.random.default_rng(int.from_bytes(hashlib.sha256(noise_key).digest()))
        return Local(
            study=self.study,
            model=self.model.module,
            objective=self.objective,
            make_optimizer=self.make_optimizer,
            records=self.records.subset(rows),
            rng=rng,
            round=request.round,
            epochs=self.study.train.epochs,
            lr=self.rate(request),
            config=request.config,
            state=trees.from_arrays(state, self.device) if state else {},
            received={json.loads(key): self.tensor(mean) for key, mean in received.items()},
            client=None if request.pooled else self.name_of(request.run, seat),
            transform=self.transform,
            noise_key=noise_key,
        )

    def _key_of_task(self, request: Request) -> bytes:
        """Key the noise on all that a task is given. One draw at two levels would cancel."""
        code = [entry.digest for entry in self.code.values()]
        where = request.run, request.round, request.seats, request.setup.data, dict(request.config)
        key = hmac.new(self.noise_key, f"{self.study!r} {code} {where}".encode(), "sha256")
        for arrays in (request.shared, *request.by_seat.values()):
            for name in sorted(arrays):
                key.update(name.encode() + arrays[name].tobytes())
        return key.digest()

    def rate(self, request: Request) -> float:
        """Return the learning rate of a request's round."""
        return self.study.train.rate(request.round, request.config.get("lr"))

    def personal(self, request: Request, seat: int | None) -> Tensor | None:
        """Return a client's personal weights, or else the participants' mean, if there is one."""
        arrays = request.shared if seat is None else request.by_seat.get(seat, {})
        weights = arrays.get("personal", request.shared.get("personal"))
        return None if weights is None else self.tensor(weights)

    def tensor(self, values: np.ndarray | Tensor) -> Tensor:
        """Copy an array to the training device."""
        return upload(copy.deepcopy(values), self.device)


def seed_of(rng: np.random.Generator) -> int:
    """Draw a seed for the model's noise. Spawning leaves `rng` as it was, for the batches."""
    return int(rng.spawn(1)[0].integers(2**32))
