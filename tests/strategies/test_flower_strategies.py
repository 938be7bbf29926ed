"""What Flower's strategies do that would falsify a result, and how they resume."""

from pathlib import Path

import numpy as np
import pytest
from flwr.serverapp.strategy import DifferentialPrivacyServerSideAdaptiveClipping
from studies import MODELS, Stack, losses, own, train, weights, write_clients

from fedcmi_flwr import InputError, RunError, analyze
from fedcmi_flwr.strategies.exchange import exchange

STRATEGIES = """
from flwr.app import Array, ArrayRecord, RecordDict
from flwr.serverapp.strategy import *

class Configures(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        if server_round > 2:
            config["momentum"] = 0.9
        return super().configure_train(server_round, arrays, config, grid)

class Uneven(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        first, *others = super().configure_train(server_round, arrays, config, grid)
        halved = ArrayRecord({name: Array(part.numpy() / 2) for name, part in arrays.items()})
        first.content = RecordDict({"arrays": halved, "config": config})
        return [first, *others]

class Counts(FedAvg):
    rounds = []
    def configure_train(self, server_round, *given):
        self.rounds.append(server_round)
        return super().configure_train(server_round, *given)

class Opaque(FedAvgM):
    def __init__(self):
        super().__init__(server_momentum=0.9)
        self.numbers = iter(range(100))

def adaptive():
    return DifferentialPrivacyServerSideAdaptiveClipping(
        FedAvg(), 0.0, 4, 0.01, clipped_count_stddev=0.0
    )

ONE = FedAvgM(server_momentum=0.9)
def always_one(): return ONE

def train(net, loader, lr): net.dense[0].bias.data += lr
"""


def strategy(name):
    return {"strategy.name": f"{own(STRATEGIES)}:{name}"}


def remarks(keys, **options):
    (point,) = analyze(train(keys, **options).path).points
    return {note.code: note.text for note in point.notes}


@pytest.mark.parametrize(
    ("name", "code"),
    [("Uneven", "strategy-sends-different-weights"), ("adaptive", "adaptive-clipping-shrinks")],
)
def test_a_remark_shows_during_training_and_in_the_results(name, code):
    events = []
    text = remarks(strategy(name), listener=events.append)[code]
    assert sum(text in event.text for event in events) == 1


@pytest.mark.parametrize(
    ("name", "named"), [("Configures", "momentum"), ("Counts", "strategy.name")]
)
def test_what_would_falsify_a_result_is_refused_before_training(name, named):
    with pytest.raises(InputError, match=named):
        train(strategy(name))
    assert not Path("ledger").exists()


def test_config_that_no_client_reads_stops_the_study_however_late_it_is_sent():
    late = own(STRATEGIES.replace("server_round > 2", "server_round > 4"))
    with pytest.raises(RunError, match="momentum"):
        train({"strategy.name": f"{late}:Configures", "train.rounds": 6})


def test_fedprox_is_refused_where_no_client_reads_its_mu():
    prox = {"strategy": {"name": "FedProx", "options": {"proximal_mu": 0.1}}}
    with pytest.raises(InputError, match="proximal-mu"):
        train(prox | {"method.name": f"{own(STRATEGIES)}:train", "train": {"rounds": 2}})


@pytest.mark.parametrize("name", ["FedAdam", "FedYogi", "FedAdagrad"])
def test_a_clients_rate_that_flower_never_sends_is_refused(name):
    with pytest.raises(InputError, match=r"eta_l.*train\.lr"):
        train({"strategy": {"name": name, "options": {"eta_l": 0.1}}})
    made = own(f"from flwr.serverapp.strategy import *\nmake = lambda: {name}(eta_l=0.02)")
    with pytest.raises(InputError, match="eta_l"):
        train({"strategy.name": f"{made}:make"})
    assert len(train({"strategy": {"name": name, "options": {"eta_l": 0.3}}}).runs(0)) == 2


def test_an_option_for_flowers_own_evaluation_is_refused():
    with pytest.raises(InputError, match="fraction_evaluate"):
        train({"strategy": {"name": "FedAvg", "options": {"fraction_evaluate": 0.5}}})


def test_flowers_adaptive_clipping_still_has_its_sign_wrong():
    stack = Stack(strategy("adaptive"))
    stack.play(3)
    wrapper = stack.runs[0].aggregator.strategy
    assert isinstance(wrapper, DifferentialPrivacyServerSideAdaptiveClipping)
    assert wrapper.clipping_norm < 0.01  # although every update was clipped


def test_a_factory_that_gives_one_strategy_twice_shares_no_momentum():
    apart = weights(
        {"strategy": {"name": "FedAvgM", "options": {"server_momentum": 0.9}}}, rounds=3
    )
    assert np.array_equal(weights(strategy("always_one"), rounds=3), apart)


@pytest.mark.parametrize(
    ("keys", "first"),
    [
        ({"strategy": {"name": "FedAvgM", "options": {"server_momentum": 0.9}}}, 3),
        ({"strategy.name": "FedAdam"}, 3),
        ({"strategy.name": "FedYogi"}, 3),
        ({"strategy": {"name": "QFedAvg", "options": {"client_learning_rate": 0.3}}}, 3),
        ({"strategy.name": f"{MODELS}:HalvesTheRate"}, 3),
        ({"strategy.name": f"{MODELS}:clips_on_server"}, 3),
        ({"strategy.name": "own.py:Opaque"}, 1),
        ({"method.name": "scaffold", "train.fraction": 0.5, "strategy.name": "FedAdam"}, 3),
        ({"model.personal": ["dense.1.*"], "evaluate.scores": True, "evaluate.count": 5}, 3),
        ({"train.alone": True}, 3),
    ],
)
def test_state_goes_through_a_checkpoint_or_else_the_stack_starts_over(keys, first):
    def stop(event):
        if event.text == "round 3":
            raise KeyboardInterrupt

    own(STRATEGIES)
    keys, events = keys | {"train.rounds": 5}, []
    with pytest.raises(KeyboardInterrupt):
        train(keys, listener=stop, checkpoint_every=0)
    resumed = train(keys, listener=events.append)
    assert next(event.text for event in events if event.kind == "progress") == f"round {first}"
    assert np.array_equal(losses(resumed), losses(train(keys, "unbroken")))


UNUSABLE = """
import flwr.server.strategy
from flwr.serverapp.strategy import *
from flwr.serverapp.strategy.strategy_utils import sample_nodes

class Waits(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        sample_nodes(grid, 100, 100)

class WantsAccuracy(FedAvg):
    def aggregate_train(self, server_round, replies):
        return [reply.content["metrics"]["accuracy"] for reply in replies]

class EveryThird(FedAvg):
    def aggregate_train(self, server_round, replies):
        return (None, None) if server_round % 3 else super().aggregate_train(server_round, replies)

class Legacy(flwr.server.strategy.FedAvg):
    def __init__(self, needed): ...

def wraps_legacy():
    return DifferentialPrivacyServerSideFixedClipping(flwr.server.strategy.FedAvg(), 1.0, 1.0, 4)

def miscounts():
    return DifferentialPrivacyServerSideFixedClipping(FedAvg(), 0.01, 1.0, 40)
"""


@pytest.mark.parametrize(
    ("name", "options", "named"),
    [
        ("FedAvg", {"fraction_train": 1.5}, "fraction_train"),
        ("FedAvg", {"fraction_train": 0.0}, "strategy.options"),
        ("Bulyan", {"num_malicious_nodes": 1}, "population.clients"),
        ("own.py:Waits", {}, "population.clients"),
        ("own.py:WantsAccuracy", {}, "aggregate_train.*accuracy"),
        ("own.py:Legacy", {}, "flwr.serverapp.strategy.*configure_train"),
        ("own.py:wraps_legacy", {}, "flwr.serverapp.strategy.*configure_train"),
        ("FaultTolerantFedAvg", {}, "flwr.serverapp.strategy.*configure_train"),
        ("DifferentialPrivacyServerSideFixedClipping", {}, "num_sampled_clients=4"),
        ("DifferentialPrivacyClientSideFixedClipping", {}, "privacy.level"),
    ],
)
def test_a_strategy_that_cannot_work_is_refused_before_training(name, options, named):
    own(UNUSABLE)
    with pytest.raises(InputError, match=named):
        train({"strategy": {"name": name, "options": options}})
    assert not Path("ledger").exists()


def test_the_preflight_takes_the_run_with_the_fewest_clients():
    keys = write_clients("d.npz", [10] * 14) | {"design.kind": "crossval"}  # 11 or 12 take part
    with pytest.raises(InputError, match=r"min_train_nodes.*\b11\b"):
        train(keys | {"strategy": {"name": "FedAvg", "options": {"min_train_nodes": 12}}})


def test_a_strategy_may_give_weights_only_now_and_then_but_not_never():
    keys = {"strategy.name": f"{own(UNUSABLE)}:EveryThird"}
    assert len(train(keys).runs(0)) == 2
    with pytest.raises(RunError, match=r"strategy\.name"):
        train(keys | {"train.rounds": 2}, "short")


def test_a_strategy_that_turns_made_up_updates_down_still_trains():
    source = """
        from flwr.serverapp.strategy import FedAvg
        class Choosy(FedAvg):
            def aggregate_train(self, server_round, replies):
                arrays, metrics = super().aggregate_train(server_round, replies)
                return arrays if metrics["train_loss"] > 1 else None, metrics
    """
    assert len(train({"strategy.name": f"{own(source)}:Choosy"}).runs(0)) == 2


def test_a_privacy_wrapper_that_miscounts_its_clients_gets_a_remark_and_keeps_no_weights():
    keys = {"strategy.name": f"{own(UNUSABLE)}:miscounts"}
    assert "privacy-wrapper-count" in remarks(keys)
    with pytest.raises(InputError, match=r"evaluate\.weights"):
        train(keys | {"evaluate.weights": "first"}, "kept")


@pytest.mark.parametrize("timeout", [None, 10**6])
def test_a_message_outlives_the_wait_for_it(timeout):
    stack = Stack()
    (reply,) = exchange(stack.grid, stack.messages(), str, timeout)
    assert reply.metadata.ttl > 10**6


def test_what_a_strategy_keeps_outside_itself_from_its_first_round_is_refused():
    source = """
    from flwr.serverapp.strategy import FedAvg
    class Anchors(FedAvg):
        first = None
        def aggregate_train(self, server_round, replies):
            if Anchors.first is None:
                Anchors.first = len(replies)
            return super().aggregate_train(server_round, replies)
    """
    with pytest.raises(InputError, match=r"strategy\.name"):
        train({"strategy.name": f"{own(source)}:Anchors"})


def test_a_strategy_that_reads_the_loss_does_not_depend_on_the_labels_unit():
    rng = np.random.default_rng(0)
    x, ledgers = rng.normal(size=400), []
    for unit in 1, 1000:
        table = np.stack([x, unit * (x + np.sin(9 * x))], axis=1)
        np.savetxt(f"{unit}.csv", table, delimiter=",", header="x,y", comments="")
        keys = {
            "data": {"source": f"{unit}.csv", "label": "y", "task": "regression"},
            "population.partition": "iid",
            "strategy": {"name": "QFedAvg", "options": {"client_learning_rate": 0.3, "q": 1.0}},
        }
        ledgers.append(train(keys, out=f"in-{unit}"))
    small, large = ledgers
    np.testing.assert_allclose(losses(large) / 1e6, losses(small), atol=1e-4)
    assert large.run(0, 0).untrained / 1e6 == pytest.approx(small.run(0, 0).untrained, rel=1e-4)
