"""Making a run's own instance of a Flower strategy, and finding out whether it can work."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from flwr.server import strategy as legacy
from flwr.serverapp import strategy as built_in
from flwr.serverapp.strategy import Strategy
from flwr.serverapp.strategy.fedopt import FedOpt

from fedcmi_flwr.errors import InputError, blaming
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.study.code import Code, load
from fedcmi_flwr.study.keys import Study, is_reference

_MINIMUMS = ("min_available_nodes", "min_train_nodes")
_SERVER_SIDE = (
    built_in.DifferentialPrivacyServerSideFixedClipping,
    built_in.DifferentialPrivacyServerSideAdaptiveClipping,
)
_CLIENT_SIDE = (
    built_in.DifferentialPrivacyClientSideFixedClipping,
    built_in.DifferentialPrivacyClientSideAdaptiveClipping,
)
# It takes the share of updates that were clipped where Andrew et al. (2021) take the rest.
WRONG_SIGN = Remark(
    "adaptive-clipping-shrinks",
    "Flower's adaptive clipping moves its norm the wrong way: the more updates it clips, the lower "
    "the norm goes, until the model stops learning. Use "
    'DifferentialPrivacyServerSideFixedClipping, or privacy.level = "client".',
)
# Flower's strategies use these only to evaluate, which fedcmi does itself.
EVALUATION_OPTIONS = ("fraction_evaluate", "min_evaluate_nodes", "evaluate_metrics_aggr_fn")
LEGACY = (
    "is of Flower's legacy API, flwr.server.strategy. Use the class of that name in "
    "flwr.serverapp.strategy, where there is one. In a class of your own, configure_fit becomes "
    "configure_train, and aggregate_fit becomes aggregate_train."
)
CLIENT_SIDE = (
    "trusts a client mod to clip, and there is none. Use "
    'DifferentialPrivacyServerSideFixedClipping, or privacy.level = "client".'
)
WRAPS = """wraps another strategy, which strategy.options cannot give. Use privacy.level = \
"client", which also reports epsilon. Or set strategy.name = "mine.py:make", with this in mine.py:
  from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg
  def make():
      return DifferentialPrivacyServerSideFixedClipping(
          FedAvg(), noise_multiplier=1.0, clipping_norm=1.0, num_sampled_clients={clients}
      )"""


def make_strategy(study: Study, code: Mapping[str, Code], clients: int) -> Strategy:
    """A new instance of the study's strategy, for rounds of that many clients."""
    name = study.strategy.name
    own = [key for key in built_in.__all__ if key not in ("Strategy", "Result")]
    by_lower_case = {key.lower(): getattr(built_in, key) for key in own}
    build: Any = by_lower_case.get(name.lower())
    if is_reference(name):
        build = load(name, code, "strategy.name")
    elif build is None:
        known = f"is not file.py:function or one of {', '.join(own)}"
        is_legacy = name.lower() in map(str.lower, legacy.__all__)
        raise InputError(f"strategy.name: {name} {known}" + f". It {LEGACY}" * is_legacy)
    # Some classes cannot even be made, and their TypeError would not say why.
    if isinstance(build, type) and (reason := _why_unusable_class(build)):
        raise InputError(f"strategy.name: {name} {reason}")
    if any(build is wrapper for wrapper in _SERVER_SIDE):
        raise InputError(f"strategy.name: {name} {WRAPS.format(clients=clients)}")
    with blaming(f"strategy.name: {name} could not be made"):
        strategy = build(**copy.deepcopy(study.strategy.options))
        if is_reference(name) and _share_parts(
            strategy, build(**copy.deepcopy(study.strategy.options))
        ):
            strategy = copy.deepcopy(strategy)  # or runs would share a momentum, say
    for part in layers(strategy):
        if reason := _why_unusable(part, clients):
            raise InputError(f"strategy.name: {name} {reason}")
        _check_settings(part, study)
    return strategy


def _check_settings(strategy: Strategy, study: Study) -> None:
    """Refuse a setting that would have no effect, and weights that would only seem private."""
    options = study.strategy.options
    idle = [key for key in EVALUATION_OPTIONS if key in options]
    if idle and not is_reference(study.strategy.name):
        raise InputError(
            f"strategy.options.{idle[0]} has no effect: fedcmi scores every client. Remove it."
        )
    # Flower's FedOpt only logs it. A subclass of the user's may well send it to the clients.
    if isinstance(strategy, FedOpt) and type(strategy).__module__.startswith("flwr."):
        is_given = "eta_l" in options or strategy.eta_l != _default_eta_l(type(strategy))
        if is_given and strategy.eta_l != study.train.lr:
            raise InputError(
                f"strategy: eta_l = {strategy.eta_l:g} has no effect, since Flower never sends it "
                f"to the clients. Their rate is train.lr, which is {study.train.lr:g}. Set that."
            )
    if isinstance(strategy, _SERVER_SIDE) and study.evaluate.weights != "none":
        raise InputError(
            "evaluate.weights or `fit`: the privacy wrapper's noise follows from the study's seed, "
            "so the model would not be private."
        )


def _default_eta_l(kind: type) -> float:
    return inspect.signature(kind).parameters["eta_l"].default


def layers(strategy: Any) -> Iterator[Any]:
    """A strategy, and those that it wraps."""
    while strategy is not None:
        yield strategy
        strategy = getattr(strategy, "strategy", None)


def warnings_about(strategy: Strategy) -> list[Remark]:
    adaptive = built_in.DifferentialPrivacyServerSideAdaptiveClipping
    return [
        WRONG_SIGN
        for part in layers(strategy)
        if getattr(type(part), "_geometric_update", None) is adaptive._geometric_update
    ]


def miscounts(strategy: Strategy, replies: int) -> list[Remark]:
    """Flower only logs this, though the wrapper's noise goes by its own count."""
    return [
        Remark(
            "privacy-wrapper-count",
            f"The privacy wrapper has num_sampled_clients = {part.num_sampled_clients}, but a "
            f"round has {replies}, so its noise is not what noise_multiplier says.",
        )
        for part in layers(strategy)
        if isinstance(part, _SERVER_SIDE) and part.num_sampled_clients != replies
    ]


def _share_parts(one: Any, other: Any) -> bool:
    """Whether a factory gave one object twice, or two that hold one list, dict or strategy."""
    mine, theirs = (getattr(own, "__dict__", {}) for own in (one, other))
    return one is other or any(
        part is theirs.get(name) and isinstance(part, Strategy | list | dict | set)
        for name, part in mine.items()
    )


def _why_unusable_class(kind: type) -> str | None:
    if issubclass(kind, legacy.Strategy):
        return LEGACY
    if issubclass(kind, _CLIENT_SIDE):
        return CLIENT_SIDE
    if issubclass(kind, built_in.FedXgbBagging | built_in.FedXgbCyclic):
        return "aggregates XGBoost trees, and the clients train PyTorch models"
    if issubclass(kind, Strategy) and kind.start is not Strategy.start:
        return "overrides start(), which is never called, as all runs share one loop of rounds"
    return None


def _why_unusable(strategy: object, clients: int) -> str | None:
    if reason := _why_unusable_class(type(strategy)):
        return reason
    if not isinstance(strategy, Strategy):
        return f"gave a {type(strategy).__name__}, not a flwr.serverapp.strategy.Strategy"
    for key in _MINIMUMS:
        if getattr(strategy, key, 0) > clients:
            return f"has {key} = {getattr(strategy, key)}, but a round has {clients} clients"
    share = getattr(strategy, "fraction_train", 1)
    if isinstance(share, int | float) and not share * clients < clients + 1:
        return f"has fraction_train = {share}, but that is a share of the clients: at most 1"
    return None
