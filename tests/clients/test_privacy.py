import numpy as np
import pytest
from studies import Stack, job, train, weights

from fedcmi_flwr.planning.accounting import account
from fedcmi_flwr.theory.privacy import limits

ONE_STEP = {"train.epochs": 1, "train.lr": 1.0, "model.name": "linear"}


def private(level, noise, clip, **more):
    return ONE_STEP | {"privacy": {"level": level, "noise": noise, "clip": clip}} | more


def change(keys):
    return weights(keys) - Stack(keys).weights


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


def guarantee(keys):
    (study,) = job(keys).studies
    return limits(account(study), samples=study.population.samples)


@pytest.mark.parametrize(
    ("samples", "batch", "rounds", "noise", "epsilon", "limit"),
    [
        (40, 10, 20, 4.0, 4.96, 0.42),
        (1000, 32, 50, 1.0, 14.09, 0.81),
        (1000, 32, 50, 4.0, 2.56, 0.25),
    ],
)
def test_poisson_batches_are_accounted_tightly(samples, batch, rounds, noise, epsilon, limit):
    sizes = {"population.samples": samples, "train.batch_size": batch, "train.rounds": rounds}
    limits = guarantee(private("record", noise, 1.0) | sizes)
    assert (limits.epsilon, limits.delta) == (pytest.approx(epsilon, abs=0.02), 1e-5)
    assert limits.out_of_sample == pytest.approx(limit, abs=0.006)


@pytest.mark.parametrize(("noise", "delta"), [(0.01, 1e-5), (32.0, 1e-5), (1000.0, 0.05)])
def test_poisson_batches_are_never_worse_than_as_many_full_steps(noise, delta):
    keys = private("record", noise, 1.0) | {"privacy.delta": delta}
    sampled = guarantee(keys | {"train.batch_size": 2})
    full = guarantee(keys | {"train.epochs": 3})
    assert 0 <= sampled.epsilon <= full.epsilon
    assert sampled.out_of_sample <= full.out_of_sample
    assert sampled.delta == delta


def test_a_strategy_does_not_see_the_unnoised_loss():
    stack = Stack(private("record", 1.0, 1.0) | {"strategy.options.fraction_train": 1.0})
    seen = []
    stack.runs[0].aggregator.strategy.train_metrics_aggr_fn = lambda got, _: seen.extend(got)
    stack.play()
    assert {reply["metrics"]["train_loss"] for reply in seen} == {1.0}
