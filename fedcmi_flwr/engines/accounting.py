"""What a private study guarantees, composed over all its rounds."""

import importlib.util
import math
import warnings
from typing import Any

from torch import nn

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study import Study


def account(study: Study, model: nn.Module) -> dict[str, Any] | None:
    """The ledger's privacy facts. Rounds that a client sits out are counted too, to be safe."""
    privacy, train = study.privacy, study.train
    if privacy.level == "none":
        return None
    facts: dict[str, Any] = {"level": privacy.level, "delta": privacy.delta}
    chance, steps = 1.0, 1
    if privacy.level == "record":
        _check_opacus(model)
        chance, steps = train.poisson_batches(study.population.samples)
    if chance == 1:
        # Replacing one contribution moves a clipped sum by at most twice the clipping norm, and
        # Gaussian mechanisms compose exactly (Dong, Roth and Su 2022).
        return {**facts, "mu": 2 * math.sqrt(steps * train.rounds) / privacy.noise}

    from opacus.accountants import RDPAccountant

    accountant = RDPAccountant()
    accountant.history = [(privacy.noise, chance, steps * train.rounds)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimal order")  # the bound is then looser, not wrong
        return {**facts, "epsilon": float(accountant.get_epsilon(privacy.delta))}


def _check_opacus(model: nn.Module) -> None:
    if importlib.util.find_spec("opacus") is None:
        raise InputError('privacy.level = "record" needs Opacus: pip install ".[privacy]"')
    from opacus.validators import ModuleValidator

    if problems := ModuleValidator.validate(model.train()):
        raise InputError(f"privacy.level: Opacus cannot train this model: {problems[0]}")
