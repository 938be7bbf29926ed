"""Making a run's own instance of a Flower strategy, and finding out whether it can work."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from flwr.serverapp import strategy as built_in
from flwr.serverapp.strategy import Strategy

from fedcmi_flwr.errors import InputError, blaming
from fedcmi_flwr.study.code import Code, load
from fedcmi_flwr.study.keys import Study, is_reference

_MINIMUMS = ("min_available_nodes", "min_train_nodes")
# It takes the share of updates that were clipped where Andrew et al. (2021) take the rest.
WRONG_SIGN = (
    "Flower's adaptive clipping moves its norm the wrong way: the more updates it clips, the lower "
    "the norm goes, until the model stops learning. Use "
    'DifferentialPrivacyServerSideFixedClipping, or privacy.level = "client".'
)


def make_strategy(study: Study, code: Mapping[str, Code], clients: int) -> Strategy:
    """A new instance of the study's strategy, for rounds of that many clients."""
    name = study.strategy.name
    own = [key for key in built_in.__all__ if key not in ("Strategy", "Result")]
    by_lower_case = {key.lower(): getattr(built_in, key) for key in own}
    if not is_reference(name) and name.lower() not in by_lower_case:
        raise InputError(
            f"strategy.name: {name} is not file.py:function or one of {', '.join(own)}"
        )
    build = load(name, code, "strategy.name") if is_reference(name) else by_lower_case[name.lower()]
    with blaming(f"strategy.name: {name} could not be made"):
        strategy = build(**copy.deepcopy(study.strategy.options))
        if is_reference(name) and _share_parts(
            strategy, build(**copy.deepcopy(study.strategy.options))
        ):
            strategy = copy.deepcopy(strategy)  # or runs would share a momentum, say
    for part in layers(strategy):
        if reason := _why_unusable(part, clients):
            raise InputError(f"strategy.name: {name} {reason}")
    return strategy


def layers(strategy: Any) -> Iterator[Any]:
    """A strategy, and those that it wraps."""
    while strategy is not None:
        yield strategy
        strategy = getattr(strategy, "strategy", None)


def warnings_about(strategy: Strategy) -> list[str]:
    adaptive = built_in.DifferentialPrivacyServerSideAdaptiveClipping
    return [
        WRONG_SIGN
        for part in layers(strategy)
        if getattr(type(part), "_geometric_update", None) is adaptive._geometric_update
    ]


def _share_parts(one: Any, other: Any) -> bool:
    """Whether a factory gave one object twice, or two that hold one list, dict or strategy."""
    mine, theirs = (getattr(own, "__dict__", {}) for own in (one, other))
    return one is other or any(
        part is theirs.get(name) and isinstance(part, Strategy | list | dict | set)
        for name, part in mine.items()
    )


def _why_unusable(strategy: object, clients: int) -> str | None:
    if not isinstance(strategy, Strategy):
        return f"gave a {type(strategy).__name__}, not a flwr.serverapp.strategy.Strategy"
    if type(strategy).start is not Strategy.start:
        return "overrides start(), which is never called, as all runs share one loop of rounds"
    if isinstance(strategy, built_in.FedXgbBagging | built_in.FedXgbCyclic):
        return "aggregates XGBoost trees, and the clients train PyTorch models"
    if isinstance(
        strategy,
        built_in.DifferentialPrivacyClientSideFixedClipping
        | built_in.DifferentialPrivacyClientSideAdaptiveClipping,
    ):
        return (
            "trusts a client mod to clip, and there is none. Use "
            'DifferentialPrivacyServerSideFixedClipping, or privacy.level = "client".'
        )
    for key in _MINIMUMS:
        if getattr(strategy, key, 0) > clients:
            return f"has {key} = {getattr(strategy, key)}, but a round has {clients} clients"
    return None
