"""What a grid alone cannot see or do, by changes to Flower's classes in a run's own process.

A strategy shows each round's model, also if it has nobody evaluate it. Flower's loops tell how many
rounds they will run. No wait for nodes is endless, and legacy replies come in a fixed order.
"""

import copy
import functools
import inspect
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from flwr.app import Message, MessageType
from flwr.common import Code
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.compat.common.recorddict_compat import evaluateins_to_recorddict
from flwr.server import ServerConfig, SimpleClientManager
from flwr.server import server as legacy_server
from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp.strategy import Strategy, strategy_utils
from flwr.supercore.task_identity import TaskIdentity

from fedcmi_flwr.apps.nodes import RUN_ID
from fedcmi_flwr.apps.randomness import Stream

_EVALUATE_ON_ALL = {"fraction_evaluate": 1.0, "min_evaluate_nodes": 1, "min_evaluate_clients": 1}


class Observer(Protocol):
    def plan_rounds(self, count: int) -> None: ...
    def offer_model(self, messages: Sequence[Message], round_: int | None = None) -> None: ...
    def refuse_to_wait(self, wanted: int | None = None) -> None: ...
    def sleep(self, seconds: float) -> None: ...


def install(observer: Observer) -> None:
    """Change Flower for the rest of this process. Call it before the app is imported."""
    TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = RUN_ID, 1, SUPERLINK_NODE_ID

    def wait_for(manager: SimpleClientManager, num_clients: int, timeout: int = 0) -> bool:
        if len(manager.clients) < num_clients:
            observer.refuse_to_wait(num_clients)
        return True

    changes: dict[tuple[Any, str], Any] = {
        (time, "sleep"): observer.sleep,
        (strategy_utils, "sleep"): observer.sleep,
        (SimpleClientManager, "wait_for"): wait_for,
        (ServerConfig, "__init__"): _reporting_rounds(ServerConfig.__init__, observer),
        (legacy_server, "fit_clients"): functools.partial(_in_turn, legacy_server.fit_client),
        (legacy_server, "evaluate_clients"): functools.partial(
            _in_turn, legacy_server.evaluate_client
        ),
    }
    for (owner, name), replacement in changes.items():
        setattr(owner, name, replacement)
    watcher = _StrategyWatcher(observer)
    for base in (Strategy, LegacyStrategy):
        watcher.watch(base)
        setattr(base, "__init_subclass__", classmethod(watcher.watch))  # noqa: B010


def _reporting_rounds(function: Callable[..., Any], observer: Observer) -> Callable[..., Any]:
    @functools.wraps(function)
    def reporting(*args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(function).bind(*args, **kwargs)
        arguments.apply_defaults()
        if count := arguments.arguments.get("num_rounds"):
            observer.plan_rounds(int(count))
        return function(*args, **kwargs)

    return reporting


def _in_turn(
    call: Callable[..., Any],
    client_instructions: Iterable[tuple[Any, Any]],
    max_workers: int | None,
    timeout: float | None,
    group_id: int,
) -> tuple[list[Any], list[Any]]:
    """Call legacy clients one by one. Flower uses threads, and sums in the order of a set."""
    results, failures = list[Any](), list[Any]()
    for proxy, instruction in client_instructions:
        try:
            _, result = call(proxy, instruction, timeout, group_id)
        except ValueError as error:  # the client chose to reply with an error
            failures.append(error)
        else:
            (results if result.status.code == Code.OK else failures).append((proxy, result))
    return results, failures


class _StrategyWatcher:
    """Wraps `configure_evaluate`, which Flower's loops call with the model of every round."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._is_inside = False  # strategies call their parents, and those that they wrap
        self._evaluated_round: int | None = None

    def watch(self, kind: Any) -> None:
        if "start" in vars(kind):
            kind.start = _reporting_rounds(kind.start, self._observer)
        if "configure_evaluate" in vars(kind):
            kind.configure_evaluate = self._watched(kind.configure_evaluate)
        for subclass in kind.__subclasses__():
            self.watch(subclass)

    def _watched(self, configure: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(configure)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self._is_inside:
                return configure(*args, **kwargs)
            call = inspect.signature(configure).bind(*args, **kwargs)
            strategy, round_, *rest = call.args
            self._is_inside = True
            try:
                instructions = list(configure(*args, **kwargs) or ())
                if instructions:
                    self._evaluated_round = round_
                offered = instructions or self._ask_again(strategy, round_, rest)
            finally:
                self._is_inside = False
            self._observer.offer_model([_as_message(each, round_) for each in offered], round_)
            return instructions

        return watched

    def _ask_again(self, strategy: Any, round_: int, rest: list[Any]) -> list[Any]:
        """Ask a willing copy for this round's messages, or as in the last round that it liked."""
        model, *config, nodes = rest
        for pretended in filter(None, (round_, self._evaluated_round)):
            with Stream().drawing():
                instructions = _willing(strategy).configure_evaluate(
                    pretended, model, *copy.deepcopy(config), nodes
                )
                if instructions := list(instructions or ()):
                    return instructions
        return []


def _willing(strategy: Any) -> Any:
    willing = copy.copy(strategy)
    for name, value in vars(strategy).items():
        if name in _EVALUATE_ON_ALL:
            setattr(willing, name, _EVALUATE_ON_ALL[name])
        elif isinstance(value, Strategy | LegacyStrategy):
            setattr(willing, name, _willing(value))
    return willing


def _as_message(instruction: Any, round_: int) -> Message:
    if isinstance(instruction, Message):
        return instruction
    proxy, request = instruction
    content = evaluateins_to_recorddict(request, keep_input=True)
    return Message(content, proxy.node_id, MessageType.EVALUATE, group_id=str(round_))
