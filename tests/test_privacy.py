import numpy as np
import pytest
from studies import play, stack, train, weights

from fedcmi_flwr.messages import from_array

ONE_STEP = {"train.epochs": 1, "train.lr": 1.0, "model.name": "linear"}


def private(level, noise, clip, **more):
    return ONE_STEP | {"privacy": {"level": level, "noise": noise, "clip": clip}} | more


def change(keys):
    return weights(keys) - np.stack([from_array(array) for array in stack(keys)[1].values()])


@pytest.mark.parametrize("level", ["record", "client"])
def test_without_clipping_or_noise_it_is_plain_fedavg(level):
    np.testing.assert_allclose(change(private(level, 1e-12, 1e3)), change(ONE_STEP), atol=1e-6)


@pytest.mark.parametrize(("level", "sizes"), [("record", (1, 1)), ("client", (1, 6))])
def test_one_contribution_is_clipped_to_the_norm(level, sizes):
    keys = dict(zip(("population.clients", "population.samples"), sizes, strict=True))
    assert np.linalg.norm(change(private(level, 1e-9, 0.01) | keys), axis=1) == pytest.approx(
        0.01, 1e-3
    )


@pytest.mark.parametrize(("level", "deviation"), [("record", 50 / 6 / 2), ("client", 50 / 4)])
def test_the_noise_has_its_stated_size(level, deviation):
    assert change(private(level, 100.0, 0.5)).std() == pytest.approx(deviation, rel=0.06)


def test_the_ledger_holds_the_guarantee_composed_over_all_steps():
    def facts(out, keys):
        return train(keys | {"train.diverged_above": 1e9}, out).manifest.points[0].facts.privacy

    two_epochs = {"train.epochs": 2}
    assert facts("a", private("record", 4.0, 1.0) | two_epochs)["mu"] == pytest.approx(6**0.5 / 2)
    assert facts("b", private("client", 4.0, 1.0) | two_epochs)["mu"] == pytest.approx(3**0.5 / 2)
    # Batches of one in six, which are often empty, give far more privacy than 18 full steps.
    assert 0.5 < facts("c", private("record", 4.0, 1.0) | {"train.batch_size": 1})["epsilon"] < 1


def test_a_strategy_does_not_see_the_unnoised_loss():
    strategy, arrays, grid, _ = stack(private("record", 1.0, 1.0) | {"strategy.name": "FedAvg"})
    seen = []
    strategy.members[0].aggregator._strategy.train_metrics_aggr_fn = lambda got, _: seen.extend(got)
    play(strategy, arrays, grid)
    assert {reply["metrics"]["train_loss"] for reply in seen} == {1.0}
