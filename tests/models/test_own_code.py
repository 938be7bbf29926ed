"""A user's model and a user's, or Flower's, strategy."""

import copy
import functools
import random
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import own_models
import pytest
import torch
from studies import MODELS, SMALL, Stack, losses, train, weights

import fedcmi_flwr
from fedcmi_flwr import InputError, RunError
from fedcmi_flwr.models import loader
from fedcmi_flwr.strategies.interface import Task
from fedcmi_flwr.wire.messages import unpack_replies

STATEFUL = {"model.name": f"{MODELS}:Stateful"}


def named(name, **options):
    return {"strategy.name": name, "strategy.options": options}


def clients_weights():
    """Run 0's start, and where each of its clients takes it in round 1."""
    stack = Stack(named("FedMedian"))
    (reply,) = stack.grid.send_and_receive(stack.messages())
    start = stack.weights[0]
    return start, start + unpack_replies(reply.content)[0].arrays["update"]


def test_fedmedian_takes_the_median():
    np.testing.assert_allclose(weights(named("FedMedian"))[0], np.median(clients_weights()[1], 0))


def test_krum_takes_one_clients_weights():
    assert (weights(named("Krum"))[0] == clients_weights()[1]).all(axis=1).sum() == 1


def test_fedavgm_keeps_a_momentum_for_each_run():
    start, first, second = clients_weights()[0], weights()[0], weights(rounds=2)[0]
    with_momentum = weights(named("FedAvgM", server_momentum=0.5), rounds=2)[0]
    np.testing.assert_allclose(with_momentum, second + 0.5 * (first - start), atol=1e-5)


def test_fedprox_holds_clients_near_the_server():
    start = clients_weights()[0]
    np.testing.assert_allclose(weights(named("FedProx")), weights(), atol=1e-6)
    held, free = weights(named("FedProx", proximal_mu=2.0))[0], weights()[0]
    assert np.linalg.norm(held - start) < 0.8 * np.linalg.norm(free - start)


def state_after(keys):
    stack = Stack(keys)
    states = []
    for vector in (stack.weights[0], stack.play(3)[0]):
        with stack.worker.context.model.task(torch.tensor(vector)) as model:
            states.append(copy.deepcopy(model.state_dict()))
    return states


@pytest.mark.parametrize("strategy", [{}, named("FedAdam", eta=0.05)])
def test_buffers_are_averaged_and_frozen_layers_stay(strategy):
    before, after = state_after(STATEFUL | strategy)
    for name in ("frozen.weight", "order"):
        assert torch.equal(before[name], after[name])
    assert after["calls"] == after["norm.num_batches_tracked"] == 6
    assert not torch.equal(before["last.weight"], after["last.weight"])
    # The frozen layer feeds BatchNorm, so its statistics are the same under any strategy.
    assert 0 < after["norm.running_var"].min() < 0.9
    torch.testing.assert_close(
        after["norm.running_var"], state_after(STATEFUL)[1]["norm.running_var"]
    )


@pytest.mark.parametrize(
    "keys",
    [
        named("FedAvg", fraction_train=0.5),
        named("QFedAvg", client_learning_rate=0.3),
        named(f"{MODELS}:clips_on_server"),
    ],
)
def test_a_strategy_repeats_and_leaves_the_global_generators_alone(keys):
    def seed_all():
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(1)

    def next_numbers():
        return random.random(), np.random.random(), torch.rand(1).item()  # noqa: NPY002

    first = weights(keys, rounds=2)
    seed_all()
    assert np.array_equal(weights(keys, rounds=2), first)
    after = next_numbers()
    seed_all()
    assert next_numbers() == after


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        (named("FedAverage"), "strategy.name.*FedProx"),
        (named("FedProx", mu=1), "unexpected keyword argument 'mu'"),
        (named(f"{MODELS}:OwnLoop"), "strategy.name.*start"),
        (named("FedXgbBagging"), "XGBoost"),
        (named(f"{MODELS}:clips_on_clients"), "strategy.name"),
        (named("FedAvg", min_available_nodes=5), "min_available_nodes"),
        (named("builtins:dict"), "strategy.name"),
        ({"model.name": "resnet"}, "model.name.*resnet"),
        ({"model.name": "mnist-cnn"}, "model.name"),
        ({"model.name": "missing.py:build"}, "model.name.*missing.py"),
        ({"model.name": "missing:build"}, "No module named 'missing'"),
        ({"model.name": f"{MODELS}:missing"}, "no attribute 'missing'"),
        ({"model.name": f"{MODELS}:not_a_model"}, "model.name.*str"),
        ({"model.name": f"{MODELS}:wrong_inputs"}, r"model.name.*\(3, 64\)"),
        ({"model.name": f"{MODELS}:wrong_outputs"}, "model.name"),
        ({"model.name": f"{MODELS}:masked"}, "model.name: mask"),
        ({"model.options": {"sizes": (1, 2)}}, "model.options"),
        (STATEFUL | {"train.batch_size": 1}, "more than 1 value per channel"),
        (STATEFUL | {"privacy.level": "record"}, "privacy.level.*`norm`"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(keys, named):
    with pytest.raises(InputError, match=named):
        train(keys)
    assert not Path("ledger").exists()


def test_a_file_a_module_and_a_callable_give_the_same_losses():
    options = {"model.options": {"width": 5}}
    from_file = losses(train({"model.name": f"{MODELS}:plain", **options}, "a"))
    assert np.array_equal(
        losses(train({"model.name": "own_models:plain", **options}, "b")), from_file
    )
    build = functools.partial(own_models.plain, width=5)
    fedcmi_flwr.run(SMALL, model=build, engine="local", out="c", report=False)
    assert np.array_equal(losses("c"), from_file)


def test_only_the_tensors_that_a_model_still_has_count_against_the_memory(monkeypatch):
    monkeypatch.setattr(loader, "_memory", lambda: 80_000)  # one layer fits, and two do not
    with loader.building("model.name"):
        for _ in range(3):
            torch.nn.Linear(100, 100)
        one, tied = torch.nn.Linear(100, 100), torch.nn.Module()
        tied.weight = one.weight
        with pytest.raises(InputError, match=r"^model\.name"):
            torch.nn.Linear(100, 100)
    torch.nn.Linear(1000, 1000)


def test_lazy_layers_work():
    assert weights({"model.name": f"{MODELS}:lazy"}).shape == (2, 650)


def test_a_moved_model_is_the_same_study_and_an_edited_one_is_not():
    train({"model.name": f"{MODELS}:plain"})
    moved = Path(shutil.copy(MODELS, "moved.py"))
    train({"model.name": "moved.py:plain"})
    moved.write_text(moved.read_text().replace("width=8", "width=9"))
    with pytest.raises(InputError, match=r"model\.name"):
        train({"model.name": "moved.py:plain"})


def test_a_model_that_fails_in_training_gives_its_cause():
    with pytest.raises(RunError, match="out of cheese"):
        train({"model.name": f"{MODELS}:FailsOnData"})


def test_points_that_differ_in_strategy_are_compared_on_the_same_draws():
    sweep = [{"strategy": [{}, {"name": "FedMedian"}]}]
    analysis = fedcmi_flwr.run(SMALL, set={"sweep": sweep}, engine="local", report=False)
    (comparison,), (plain, median) = analysis.comparisons, analysis.points
    difference = median.gap["participation"].value - plain.gap["participation"].value
    assert comparison.gap["participation"].value == pytest.approx(difference)


def test_a_module_class_serves_as_its_own_factory():
    fedcmi_flwr.run(SMALL, model=own_models.Noisy, engine="local", out="a", report=False)
    assert np.array_equal(losses("a"), losses(train({"model.name": f"{MODELS}:Noisy"}, "b")))
    with pytest.raises(InputError, match="model"):
        fedcmi_flwr.run(SMALL, model=torch.nn.Linear(64, 10))


def test_a_strategy_may_set_the_rate():
    halved = weights(named(f"{MODELS}:HalvesTheRate"), rounds=2)
    decayed = weights({"train.lr": 0.15, "train.lr_decay": 0.5}, rounds=2)
    np.testing.assert_allclose(halved, decayed, atol=1e-6)


def test_a_strategy_that_never_aggregates_is_no_success():
    with pytest.raises(InputError, match=r"strategy\.name"):
        train(named("Bulyan", num_malicious_nodes=2))


def test_noise_in_evaluation_belongs_to_its_seat():
    stack = Stack({"model.name": f"{MODELS}:Noisy"})
    request = stack.runs[0].request(Task([0, 1], stack.weights[0]), 1)
    replies = stack.node.reply([request, replace(request, seats=[1])], training=False)
    both, second = (reply.arrays["loss.cross_entropy"] for reply in replies)
    assert np.array_equal(both[12:], second)


def test_a_strategys_log_goes_to_the_ledger(caplog):
    ledger = train(named("FedMedian"))
    assert "aggregate_train" in (ledger.path / "flower.log").read_text()
    assert "aggregate_train" not in caplog.text
