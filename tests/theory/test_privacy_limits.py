import json
import math
from pathlib import Path

import pytest
from scipy import stats

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.theory.privacy import ApproximateDP, ConcentratedDP, GaussianDP, limits

GOLDEN = json.loads((Path(__file__).parents[1] / "golden" / "formulas.json").read_text())


@pytest.mark.parametrize("case", GOLDEN["dp"])
def test_approximate_dp_matches_the_golden_values(case):
    guarantee = ApproximateDP(case["eps"], case["delta"])
    assert guarantee.information == pytest.approx(case["info"], abs=1e-9)
    assert guarantee.total_variation == pytest.approx(case["tv"], abs=1e-9)


@pytest.mark.parametrize("case", GOLDEN["gdp"])
def test_gaussian_dp_matches_the_golden_values(case):
    guarantee = GaussianDP(case["mu"])
    assert guarantee.information == pytest.approx(case["info"], abs=1e-9)
    assert guarantee.total_variation == pytest.approx(case["tv"], abs=1e-9)


@pytest.mark.parametrize("mu", [0.05, 0.5, 2, 6])
def test_weaker_descriptions_of_a_gaussian_mechanism_give_weaker_limits(mu):
    exact = GaussianDP(mu)
    for weaker in ConcentratedDP(mu**2 / 2), ApproximateDP(exact.epsilon(1e-5), 1e-5):
        assert exact.information <= weaker.information <= math.log(2)
        assert exact.total_variation <= weaker.total_variation <= 1


@pytest.mark.parametrize("mu", [0.05, 1, 8])
def test_epsilon_solves_the_gaussian_privacy_profile(mu):
    epsilon, phi = GaussianDP(mu).epsilon(1e-5), stats.norm.cdf
    delta = phi(mu / 2 - epsilon / mu) - math.exp(epsilon) * phi(-mu / 2 - epsilon / mu)
    assert delta == pytest.approx(1e-5)


def test_groups():
    three = ApproximateDP(0.5, 1e-3).group(3)
    assert (three.epsilon, three.delta) == pytest.approx((1.5, 1e-3 * (1 + math.e**0.5 + math.e)))
    assert ApproximateDP(0, 0.1).group(2) == ApproximateDP(0, 0.2)
    assert GaussianDP(0.5).group(3) == GaussianDP(1.5)
    assert ConcentratedDP(0.5).group(3) == ConcentratedDP(4.5)


def test_record_level_privacy_limits_the_outer_gaps_through_a_group_of_n():
    result = limits({"level": "record", "delta": 1e-5, "mu": 0.2}, samples=5)
    assert result.out_of_sample == pytest.approx(GOLDEN["gdp"][0]["tv"])
    assert result.participation == result.total == pytest.approx(GOLDEN["gdp"][1]["tv"])


def test_client_level_privacy_limits_every_gap_alike():
    result = limits({"level": "client", "delta": 1e-5, "mu": 1.0}, samples=500)
    assert result.out_of_sample == result.total == pytest.approx(GOLDEN["gdp"][1]["tv"])


def test_an_accountants_epsilon_is_doubled_for_a_replacement():
    result = limits(
        {"level": "record", "delta": 1e-5 / (1 + math.e**0.5), "epsilon": 0.5}, samples=3
    )
    assert (result.epsilon, result.delta) == pytest.approx((1, 1e-5))
    assert result.out_of_sample == pytest.approx(GOLDEN["dp"][2]["tv"])


@pytest.mark.parametrize("guarantee", [{"epsilon": 5000.0}, {"mu": 1e9}])
def test_almost_no_noise_limits_nothing_and_does_not_overflow(guarantee):
    result = limits({"level": "record", "delta": 1e-5, **guarantee}, samples=1000)
    assert (result.out_of_sample, result.total) == (1, 1)
    assert 1000 < result.epsilon < math.inf
    assert result.delta <= 1


def test_perfect_privacy_leaves_no_gap():
    result = limits({"level": "record", "delta": 1e-5, "mu": 0.0}, samples=10)
    assert (result.epsilon, result.total) == (0, 0)


@pytest.mark.parametrize(
    "privacy",
    [
        {"level": "none", "delta": 1e-5, "mu": 1},
        {"level": "record", "delta": 1e-5},
        {"level": "record", "delta": 0, "mu": 1},
        {"level": "record", "delta": 2, "epsilon": 1},
        {"level": "record", "delta": 1e-5, "mu": math.nan},
    ],
)
def test_a_meaningless_guarantee_is_refused(privacy):
    with pytest.raises(InputError):
        limits(privacy, samples=10)
