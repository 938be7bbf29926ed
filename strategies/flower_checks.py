"""Making a run's instance of a Flower strategy, and refusing one that cannot work."""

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

ADAPTIVE = built_in.DifferentialPrivacyServerSideAdaptiveClipping
SERVER_SIDE = (built_in.DifferentialPrivacyServerSideFixedClipping, ADAPTIVE)
CLIENT_SIDE = (
    built_in.DifferentialPrivacyClientSideFixedClipping,
    built_in.DifferentialPrivacyClientSideAdaptiveClipping,
)
EVALUATION_OPTIONS = ("fraction_evaluate", "min_evaluate_nodes", "evaluate_metrics_aggr_fn")
INSTEAD = 'Use DifferentialPrivacyServerSideFixedClipping, or privacy.level = "client".'
LEGACY = (
    "is of Flower's legacy API, flwr.server.strategy. Use the class of that name in "
    "flwr.serverapp.strategy, where there is one. In a class of your own, configure_fit becomes "
    "configure_train, and aggregate_fit becomes aggregate_train."
)


def make_strategy(study: Study, code: Mapping[str, Code], clients: int) -> Strategy:
    """Return a new instance of the study's strategy, for rounds of that many clients."""
    name, options = study.strategy.name, study.strategy.options
    build = load(name, code, "strategy.name") if is_reference(name) else _flowers_class(name)
    # Some classes cannot even be made, and their TypeError would not say why.
    if isinstance(build, type) and (reason := _why_unusable_class(build)):
        raise InputError(f"strategy.name: {name} {reason}")
    if any(build is wrapper for wrapper in SERVER_SIDE):
        raise InputError(
            f"strategy.name: {name} wraps another strategy, which strategy.options cannot give. "
            'Use privacy.level = "client", which also reports epsilon, or name a function that '
            f"returns it around FedAvg(), with num_sampled_clients={clients}."
        )
    with blaming(f"strategy.name: {name} could not be made"):
        strategy = build(**copy.deepcopy(options))
        if is_reference(name) and _share_parts(strategy, build(**copy.deepcopy(options))):
            strategy = copy.deepcopy(strategy)  # or runs would share a momentum, say
    for layer in layers(strategy):
        if reason := _why_unusable_class(type(layer)) or _why_unusable(layer, clients):
            raise InputError(f"strategy.name: {name} {reason}")
        _check_settings(layer, study)
    return strategy


def layers(strategy: Any) -> Iterator[Any]:
    """Yield a strategy, and those that it wraps."""
    while strategy is not None:
        yield strategy
        strategy = getattr(strategy, "strategy", None)


def remarks_on(strategy: Strategy, replies: int) -> Iterator[Remark]:
    """Yield what users should know of a privacy wrapper, after a round with that many replies."""
    for layer in layers(strategy):
        if isinstance(layer, SERVER_SIDE) and layer.num_sampled_clients != replies:
            yield Remark(
                "privacy-wrapper-count",
                f"The privacy wrapper has num_sampled_clients = {layer.num_sampled_clients}, but a "
                f"round has {replies}, so its noise is not what noise_multiplier says.",
            )
        # It takes the share of updates that were clipped where Andrew et al. (2021) take the rest.
        rule = "_geometric_update"  # which a subclass may have mended
        if getattr(type(layer), rule, None) is getattr(ADAPTIVE, rule):
            yield Remark(
                "adaptive-clipping-shrinks",
                "Flower's adaptive clipping moves its norm the wrong way: the more updates it "
                f"clips, the lower the norm goes, until the model stops learning. {INSTEAD}",
            )


def _flowers_class(name: str) -> Any:
    names = {key.lower(): key for key in built_in.__all__ if key not in ("Strategy", "Result")}
    if name.lower() in names:
        return getattr(built_in, names[name.lower()])
    if name.lower() in map(str.lower, legacy.__all__):
        raise InputError(f"strategy.name: {name} {LEGACY}")
    raise InputError(
        f"strategy.name: {name} is not file.py:function or one of {', '.join(names.values())}"
    )


def _share_parts(one: Any, other: Any) -> bool:
    """Return whether a factory gave one object twice, or two that hold the same container."""
    return one is other or any(
        part is getattr(other, name, None) and isinstance(part, Strategy | list | dict | set)
        for name, part in getattr(one, "__dict__", {}).items()
    )


def _why_unusable_class(kind: type) -> str | None:
    if issubclass(kind, legacy.Strategy):
        return LEGACY
    if issubclass(kind, CLIENT_SIDE):
        return f"trusts a client mod to clip, and there is none. {INSTEAD}"
    if issubclass(kind, built_in.FedXgbBagging | built_in.FedXgbCyclic):
        return "aggregates XGBoost trees, and the clients train PyTorch models"
    if issubclass(kind, Strategy) and kind.start is not Strategy.start:
        return "overrides start(), which is never called, as all runs share one loop of rounds"
    return None


def _why_unusable(strategy: object, clients: int) -> str | None:
    if not isinstance(strategy, Strategy):
        return f"gave a {type(strategy).__name__}, not a flwr.serverapp.strategy.Strategy"
    for key in ("min_available_nodes", "min_train_nodes"):
        if getattr(strategy, key, 0) > clients:
            return f"has {key} = {getattr(strategy, key)}, but a round has {clients} clients"
    share = getattr(strategy, "fraction_train", 1)
    if isinstance(share, int | float) and not share * clients < clients + 1:
        return f"has fraction_train = {share}, but that is a share of the clients: at most 1"
    return None


def _check_settings(strategy: Strategy, study: Study) -> None:
    """Refuse a setting that would have no effect, and weights that would only seem private."""
    options = study.strategy.options
    for key in EVALUATION_OPTIONS:
        if key in options and not is_reference(study.strategy.name):
            raise InputError(
                f"strategy.options.{key} has no effect: fedcmi scores every client. Remove it."
            )
    # Flower's FedOpt only logs eta_l. A user's subclass may well send it to the clients.
    if isinstance(strategy, FedOpt) and type(strategy).__module__.startswith("flwr."):
        default = inspect.signature(type(strategy)).parameters["eta_l"].default
        if ("eta_l" in options or strategy.eta_l != default) and strategy.eta_l != study.train.lr:
            raise InputError(
                f"strategy: eta_l = {strategy.eta_l:g} has no effect, since Flower never sends it "
                f"to the clients. Their rate is train.lr, which is {study.train.lr:g}. Set that."
            )
    if isinstance(strategy, SERVER_SIDE) and study.evaluate.weights != "none":
        raise InputError(
            "evaluate.weights or `fit`: the privacy wrapper's noise follows from the study's seed, "
            "so the model would not be private."
        )
