"""A study's keys and users' code as the functions that a task runs."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedcmi_flwr.clients.methods import METHODS
from fedcmi_flwr.clients.methods.function import UserFunction
from fedcmi_flwr.clients.methods.local import Method
from fedcmi_flwr.clients.methods.optimizers import OptimizerFactory, optimizer_of
from fedcmi_flwr.clients.methods.private import private_method
from fedcmi_flwr.clients.model import NodeModel
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.models.objective import Objective, objective_of
from fedcmi_flwr.models.records import Records
from fedcmi_flwr.study.code import Code, load
from fedcmi_flwr.study.keys import Study, is_reference


@dataclass(frozen=True)
class Recipe:
    objective: Objective
    make_optimizer: OptimizerFactory | None
    method: Method
    adapt: Method | None  # what a client does before it is scored


def recipe_of(study: Study, code: Mapping[str, Code], model: NodeModel, records: Records) -> Recipe:
    objective = objective_of(study, records.schema, code)
    if study.privacy.level == "record":
        with model.borrowed():
            batch = records.take(np.arange(min(len(records), 4)))
            frozen = model.layout.tensors(model.module, "frozen")
            method = private_method(model.module, frozen, objective, batch)
    else:
        method = _method(study, code)
    adapt: Method | None = METHODS["sgd"] if study.adapt else None
    if isinstance(study.adapt, str):
        function = load(study.adapt, code, "evaluate.adapt")
        names = inspect.signature(function).parameters
        options = {name: value for name, value in study.method.options.items() if name in names}
        adapt = UserFunction(function, options, study, "evaluate.adapt")
    return Recipe(objective, optimizer_of(study, code), method, adapt)


def _method(study: Study, code: Mapping[str, Code]) -> Method:
    name, options = study.method.name, study.method.options
    if is_reference(name):
        return UserFunction(load(name, code, "method.name"), options, study, "method.name")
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
