"""The likelihood-ratio attack, and the lower limit on epsilon."""

import numpy as np
import pytest
from scipy import stats
from studies import train

import fedcmi_flwr
from fedcmi_flwr.analysis.epsilon import limit_from_guesses, lower_epsilon
from fedcmi_flwr.analysis.likelihood_ratio import Shadows, likelihood_ratio
from fedcmi_flwr.clients.methods import private
from fedcmi_flwr.clients.trainers import vectorized
from fedcmi_flwr.report import figures, latex


def scores(shift, runs=32, pairs=500):
    rng = np.random.default_rng(0)
    inside = (rng.integers(2, size=(runs, pairs, 1)) == [0, 1]).reshape(runs, -1)
    return 5 * rng.normal(size=2 * pairs) + rng.normal(size=inside.shape) + shift * inside, inside


@pytest.mark.parametrize("shift", [0, 1, 3])
def test_the_rates_come_near_those_of_the_best_attack(shift):
    score, inside = scores(shift)
    (roc,) = likelihood_ratio(score, inside, ~inside, [np.ones(1000, bool)])
    for rate, estimate in roc.rates.items():
        best = stats.norm.sf(stats.norm.isf(float(rate)) - shift)
        assert estimate.low <= best
        assert estimate.high >= 0.7 * best  # the best attack knows what 31 runs must estimate


def test_a_run_is_scored_without_its_own_coins():
    score, inside = scores(1, runs=8)
    flipped = inside ^ (np.arange(8) == 3)[:, None]
    one, other = (
        Shadows.of(score, each, ~each, leave_out=True).log_ratio(score)[3]
        for each in (inside, flipped)
    )
    assert np.allclose(one, other)


def test_subsets_are_told_apart_and_a_small_one_has_no_low_rate():
    exposed = np.arange(1000) < 20
    score, inside = scores(4 * exposed)
    few, rest = likelihood_ratio(score, inside, ~inside, [exposed, ~exposed])
    assert few.rates["0.01"].low > 0.5 > 0.05 > rest.rates["0.01"].high
    assert few.rates["0.001"].value is None


def test_constant_losses_reveal_nothing():
    _, inside = scores(0)
    flat = np.ones(inside.shape)
    (roc,) = likelihood_ratio(flat, inside, ~inside, [np.ones(1000, bool)])
    assert roc.rates["0.1"].low <= 0.1 <= roc.rates["0.1"].high
    assert lower_epsilon(flat, inside, ~inside, 1e-5) == 0


def test_without_delta_the_limit_is_clopper_and_pearsons():
    accuracy = stats.binomtest(90, 100, alternative="greater").proportion_ci(0.95).low
    limit = limit_from_guesses(90, 100, 1000, delta=0, level=0.05)
    assert limit == pytest.approx(np.log(accuracy / (1 - accuracy)), abs=1e-4)
    assert 0 < limit_from_guesses(90, 100, 1000, delta=1e-4, level=0.05) < limit


def test_an_audit_catches_dp_sgd_that_forgets_its_noise(monkeypatch):
    rng = np.random.default_rng(0)
    np.savez("noise.npz", x=rng.normal(size=(200, 100)), y=rng.integers(2, size=200))
    keys = {"data.source": "noise.npz", "population.partition": "iid", "model": {"name": "linear"}}
    keys |= {"design": {"kind": "audit", "runs": 32}, "train.rounds": 1, "train.epochs": 1}
    keys |= {"privacy": {"level": "record", "noise": 8}}
    (sound,) = fedcmi_flwr.analyze(train(keys, "sound").path).points
    for module in private, vectorized:
        monkeypatch.setattr(module, "draw_noise", lambda *a, real=module.draw_noise: 0 * real(*a))
    analysis = fedcmi_flwr.analyze(train(keys, "broken").path)
    (broken,) = analysis.points

    claim = sound.audit.claimed_epsilon["records"]
    assert sound.audit.epsilon["records"] < claim < broken.audit.epsilon["records"]
    assert broken.codes - sound.codes >= {"epsilon-exceeds-claim"}
    assert sound.audit.claimed_epsilon["clients"] is None

    audit = broken.to_dict()["audit"]
    assert audit["likelihood_ratio"]["records"]["0.01"]["low"] > 0.05
    assert [group["column"] for group in audit["groups"]] == ["class", "class"]
    assert sum(group["records"] for group in audit["groups"]) == 96
    assert figures("broken")["roc"].axes[0].get_xscale() == "log"
    assert "claimed epsilon" in latex.render([analysis], [])
