"""What resuming does about the runs that format 1 got wrong, or threw away."""

import copy
import warnings
from dataclasses import replace

import numpy as np
import torch

from fedcmi_flwr.engines.plan import Plan
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.ledger import Facts, Ledger
from fedcmi_flwr.ledger.format_1 import DISCARDED
from fedcmi_flwr.models.loader import build_model, model_arguments
from fedcmi_flwr.models.objective import objective_of
from fedcmi_flwr.models.records import Records
from fedcmi_flwr.study.keys import is_reference

LEAKED = (
    "This model keeps values outside its weights, or its factory gives one object twice. An older "
    "fedcmi trained some of these runs, and let such values pass between clients and runs. Train "
    "them again, with a new --out."
)


def mended_facts(plan: Plan, ledger: Ledger, point: int, takes_runs: bool) -> Facts:
    """The plan's facts, with what is wrong with the ledger's runs. Wrong gradients end a ledger."""
    old, facts = ledger.manifest.points[point].facts, plan.manifest.points[point].facts
    is_old = ledger.manifest.format < 2
    if LEAKED in old.warnings or (is_old and plan.trials[point].keeps_values):
        facts = replace(facts, warnings=[*facts.warnings, LEAKED])
    if is_old and (other := _trained_otherwise(plan, point)):
        raise InputError(
            f"{ledger.path} cannot be resumed: an older fedcmi {other}. Train the study again, "
            "with a new --out."
        )
    if old.gradients == "sound" or (
        old.gradients == "unchecked" and _hooks_were_right(plan, point)
    ):
        return facts
    if takes_runs:
        raise InputError(
            f"{ledger.path} takes no more runs: an older fedcmi trained its private model on wrong "
            "gradients. Train the study again, with a new --out."
        )
    return replace(facts, gradients="wrong")


def to_train_again(ledger: Ledger, point: int) -> set[int]:
    """Runs whose finite losses were thrown away, and that a raised train.diverged_above admits."""
    entry, runs = ledger.manifest.points[point], set()
    # Such a run is a small file, which spares opening the others.
    for index in ledger.finished(point):
        if ledger.run_file(point, index).stat().st_size < 2500:
            reason = ledger.why_diverged(point, index)
            if reason.startswith(DISCARDED):
                start, final = (float(reason.split()[at]) for at in (-3, -1))
                runs |= (
                    {index}
                    if 1.02 * final < entry.study["train"]["diverged_above"] * start
                    else set()
                )
    return runs


def _trained_otherwise(plan: Plan, point: int) -> str | None:
    """How its runs differ from those that would join them."""
    own = plan.points[point]
    study, schema = own.study, own.pool.schema
    is_own = is_reference(study.model.name)
    if is_own and len(model_arguments(study, schema, plan.job.code).in_order) < 2:
        return "built its model with the data's sizes in place of its arguments' defaults"
    if study.strategy.name.lower() == "qfedavg" and own.description["label_scaling"][1] != 1:
        return "gave QFedAvg losses in other units than those of the training"
    return None


def _hooks_were_right(plan: Plan, point: int) -> bool:
    """Whether Opacus's hooks, which format 1 used, give this model's gradient for each record."""
    try:
        from opacus import GradSampleModule
    except ImportError:
        raise InputError('checking this ledger needs Opacus: pip install ".[privacy]"') from None
    study, schema = plan.points[point].study, plan.points[point].pool.schema
    model = copy.deepcopy(build_model(study, schema, plan.job.code)).train()
    with torch.no_grad():  # a layer that starts at zero would hide the gradients before it
        for parameter in model.parameters():
            parameter.add_(
                torch.rand(parameter.shape, generator=torch.Generator().manual_seed(0)), alpha=0.01
            )
    hooked = GradSampleModule(model, loss_reduction="sum")
    for count in 3, 4:  # another axis may happen to be as long as the batch
        hooked.zero_grad(set_to_none=True)
        batch = Records.made_up(schema, count).take(np.arange(count))
        with warnings.catch_warnings(action="ignore"):
            try:
                objective_of(study, schema, {}).trained(hooked, batch).sum().backward()
            except RuntimeError:
                return False
        for parameter in model.parameters():
            each, whole = getattr(parameter, "grad_sample", torch.zeros(0)), parameter.grad
            if whole is None:
                continue
            if len(each) != count or (each.sum(0) - whole).norm() > 1e-3 * whole.norm() + 1e-6:
                return False
    return True
