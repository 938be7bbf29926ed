import numpy as np
import pytest

from fedcmi_flwr.analysis.forecast import forecast
from fedcmi_flwr.errors import InputError

GRID = [(K, n) for K in (5, 10, 20) for n in (10, 20, 40)]


def pilot(law, noise=0.0, sizes=GRID, draws=8, seed=0):
    rng = np.random.default_rng(seed)
    return [(K, n, law(K, n) + rng.normal(0, noise / K**0.5, draws)) for K, n in sizes]


def both(K, n):
    return 0.05 + 0.3 * K**-0.6 + 2 * (K * n) ** -0.6


def test_a_noiseless_law_is_recovered():
    found = forecast(pilot(both))
    frame = found.to_frame()
    assert found.power == 0.6
    assert frame.clients.tolist() == [20, 40, 20, 40, 80, 20]
    assert frame.samples.tolist() == [40, 40, 80, 80, 40, 160]
    assert frame.value.to_numpy() == pytest.approx(both(frame.clients, frame.samples))
    assert found.advantage.value == pytest.approx(both(20, 80) - both(40, 40))


def test_noise_ranges_hold_the_law_at_four_times_the_clients():
    found = [forecast(pilot(both, 0.05, seed=seed), sizes=[(80, 40)]) for seed in range(12)]
    errors = [each.predictions[0].unseen for each in found]
    assert sum(error.low < both(80, 40) < error.high for error in errors) >= 10
    assert max(error.high - error.low for error in errors) < 0.06


@pytest.mark.parametrize(
    ("law", "noise", "verdict"),
    [
        (lambda K, n: 0.1 + 1 / K, 0.02, "more clients"),
        (lambda K, n: 0.1 + 2 / n, 0.02, "more data"),
        (lambda K, n: 0.1 + (K * n) ** -0.5, 0.02, "cannot tell"),
        (lambda K, n: 0.1 + (K * n) ** -0.5, 0, "cannot tell"),
        (lambda K, n: 0, 0, "cannot tell"),
    ],
)
def test_verdicts(law, noise, verdict):
    assert forecast(pilot(law, noise)).verdict == verdict


def test_the_backtest_finds_a_largest_point_that_leaves_the_curve():
    assert forecast(pilot(both)).backtest.value == 0
    found = forecast(pilot(lambda K, n: both(K, n) + 0.03 * (K * n == 800), 0.01)).backtest
    assert 0.02 < found.low < 0.03 < found.high < 0.04


def test_one_sweep_of_each_size_is_enough():
    cross = [(5, 20), (10, 20), (20, 20), (20, 10), (20, 40)]
    found = forecast(pilot(both, sizes=cross), sizes=[(40, 40)])
    assert found.predictions[0].unseen.value == pytest.approx(both(40, 40))
    assert found.backtest.value is None


@pytest.mark.parametrize(
    ("points", "sizes", "message"),
    [
        ([], None, "This pilot has 0"),
        (pilot(both, sizes=GRID[:6]), None, r"clients \[5, 10\]"),
        (pilot(both, sizes=[(K, 2 * K) for K in range(2, 8)]), None, "in step"),
        (pilot(both) * 2, None, "one point for each size"),
        (pilot(both, draws=3), None, "design.runs"),
        (pilot(lambda K, n: np.nan), None, "finite"),
        (pilot(both), [(81, 40)], "K = 80 and n = 160"),
    ],
)
def test_a_pilot_that_cannot_support_a_forecast_is_refused(points, sizes, message):
    with pytest.raises(InputError, match=message):
        forecast(points, sizes=sizes)
