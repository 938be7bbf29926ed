import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedcmi_flwr.analysis import bounds, gaps
from fedcmi_flwr.analysis.gaps import Risks
from fedcmi_flwr.analysis.intervals import Estimate, best_of, draws_needed
from fedcmi_flwr.analysis.paper import paper
from fedcmi_flwr.results import analyze

GOLDEN = Path(__file__).parents[1] / "golden"
CASES = json.loads((GOLDEN / "tensors.json").read_text())["cases"]
STEPS = json.loads((GOLDEN / "formulas.json").read_text())["steps"]
NAMES = {"part": "participation", "out": "out_of_sample", "total": "total"}
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])


def values(estimates, names):
    return {name: estimates[NAMES.get(name, name)].value for name in names}


def tensor(selected, rng, draw=None):
    """A supersample in which random bits select these train, val and unseen losses."""
    _, runs, clients, samples = selected.shape
    draw = np.arange(runs) if draw is None else draw
    V = rng.integers(2, size=(runs, clients))[draw]
    U = rng.integers(2, size=(runs, clients, 2, samples))
    r, i, j = np.indices(selected.shape[1:])
    v = V[r, i]
    loss = np.empty((runs, clients, 2, samples, 2))
    loss[r, i, v, j, U[r, i, v, j]] = selected[0]
    loss[r, i, v, j, 1 - U[r, i, v, j]] = selected[1]
    loss[r, i, 1 - v, j] = selected[2][..., None]
    return {"loss": loss, "V": V, "U": U, "draw": draw}


@pytest.mark.parametrize("step", STEPS, ids=lambda step: f"{step['a']}-{step['info']:.3f}")
def test_steps_and_constants(step):
    for name in ("fast", "js", "kl"):
        assert getattr(bounds, name)(step["a"], step["info"]) == pytest.approx(step[name], abs=1e-9)
    constants = bounds.fast_constants(step["a"], step["info"])
    assert constants == (step["constants"] and pytest.approx(step["constants"], abs=1e-6))


@each_case
def test_pooled_estimator(case):
    point, expected = analyze(case).points[0], case["expected"]
    for found, wanted in [
        (point.risk, expected["risk"]),
        (point.gap, expected["gap"]),
        (point.terms["participation"], expected["pooled"]["part"]),
        (point.terms["out_of_sample"], expected["pooled"]["out"]),
    ]:
        assert values(found, wanted) == pytest.approx(wanted, abs=1e-9)
    wanted = expected["pooled"]["gap_bound"]
    assert values(point.gap_bound, wanted) == pytest.approx(wanted, abs=1e-6)
    for name, se in expected["jackknife_se"].items():
        assert (point.gap | point.gap_bound)[NAMES.get(name, name)].se == pytest.approx(
            se, abs=1e-6
        )


def mean(sample):
    return Estimate.from_jackknife(sample.mean(), (sample.sum() - sample) / (len(sample) - 1))


@each_case
def test_paper_estimator(case):
    loss, V, U, draw = (np.array(case[name]) for name in ("loss", "V", "U", "draw"))
    train, val, unseen = selected = gaps.losses_by_role(loss, V, U)
    point, expected = paper(selected, V, U, draw, (0, 1)), case["expected"]["paper"]
    for level in ("part", "out"):
        found = values(point.terms[NAMES[level]], expected[level])
        assert found == pytest.approx(expected[level], abs=1e-9)
    found = values(point.gap_bound, expected["gap_bound"])
    assert found == pytest.approx(expected["gap_bound"], abs=1e-6)
    assert found["fast"] + train.mean() == pytest.approx(expected["fast_risk"])
    assert (unseen - val)[..., 0].mean() == pytest.approx(expected["part_gap_first_sample"])


def test_paper_jackknife_equals_leaving_each_draw_out():
    arrays = {name: np.array(CASES[4][name]) for name in ("loss", "V", "U", "draw")}

    def bound(keep):
        kept = {name: array[keep] for name, array in arrays.items()}
        return analyze(kept, estimator="paper").points[0].gap_bound["fast"]

    without = [bound(arrays["draw"] != draw).value for draw in range(3)]
    assert bound(slice(None)).se == pytest.approx(np.sqrt(2 * np.var(without)))


def test_constants_give_the_fast_bound():
    point = analyze(CASES[0]).points[0]
    risk = train = point.risk["train"].value
    for level in ("out_of_sample", "participation"):
        constants = point.constants[level]
        risk = (
            constants["multiplier"] * risk + point.information[level].value / constants["divisor"]
        )
    assert risk - train == pytest.approx(point.gap_bound["fast"].value)


def test_at_zero_gap_the_paper_bound_is_all_chance():
    rng = np.random.default_rng(0)
    arrays = tensor(rng.random((3, 45, 50, 20)) < 0.1, rng, draw=np.arange(45) // 15)
    point = analyze(arrays, estimator="paper").points[0]
    assert point.gap_bound["sqrt"].value == pytest.approx(0.48, abs=0.05)
    assert set(point.bias) == {"sqrt", "fast"}
    for name, gauges in point.bias.items():
        assert list(gauges.values()) == pytest.approx([point.gap_bound[name].value] * 2, abs=0.06)
    assert analyze(arrays).points[0].gap_bound["sqrt"].value < 0.02


def test_a_memoriser_is_far_above_chance():
    selected = np.ones((3, 45, 10, 5))
    selected[0] = 0
    arrays = tensor(selected, np.random.default_rng(0), draw=np.arange(45) // 15)
    point = analyze(arrays, estimator="paper").points[0]
    assert point.gap_bound["sqrt"].value > 1.1
    assert point.bias["sqrt"]["by_chance"] < 0.4


@each_case
def test_the_papers_estimator_is_null_without_repeated_draws(case):
    point, is_fresh = analyze(case, estimator="paper").points[0], case["design"] == "fresh"
    assert ("paper-without-repeats" in point.codes) == is_fresh
    numbers = [e.value for e in (point.gap_bound["fast"], *point.information.values())]
    if is_fresh:
        assert numbers == [None] * 3
    else:
        assert numbers[0] == pytest.approx(case["expected"]["paper"]["gap_bound"]["fast"], abs=1e-6)


@given(st.integers(0, 1000), st.sampled_from([1e-3, 1.0, 50.0]))
def test_no_pooled_bound_is_below_the_measured_gap(seed, scale):
    rng = np.random.default_rng(seed)
    selected = scale * rng.random((3, 3, 4, 5)) ** rng.uniform(0.1, 8, size=(3, 1, 1, 1))
    point = analyze(tensor(selected, rng)).points[0]
    given = [bound.value for bound in point.gap_bound.values() if bound.value is not None]
    assert len(given) == (6 if selected.max() <= 1 else 2)
    assert min(given) >= point.gap["total"].value - 1e-9


def test_a_gap_narrower_than_the_grid_is_still_bounded():
    rng = np.random.default_rng(0)
    selected = (
        rng.uniform(0.01, 0.011, (3, 4, 10, 10)) + np.array([0, 0.02, 0.04])[:, None, None, None]
    )
    selected[:, 0, 0, 0] = 1
    point = analyze(tensor(selected, rng)).points[0]
    assert point.gap_bound["chi2"].value >= point.gap["total"].value > 0.039


def test_losses_that_differ_by_next_to_nothing_are_analyzed():
    rng = np.random.default_rng(0)
    selected = np.logaddexp(0, -rng.normal(720, 20, (3, 8, 10, 10)))
    selected[2, :, 0, 0] = 1
    assert analyze(tensor(selected, rng)).points[0].gap_bound["chi2"].value >= 0.01


def test_one_huge_loss_does_not_hide_a_memoriser():
    rng = np.random.default_rng(0)
    selected = rng.uniform(0.4, 0.6, (3, 16, 20, 20))
    selected[0] -= 0.4
    selected[1, 0, 0, 0] = 300
    terms = analyze(tensor(selected, rng)).points[0].terms["out_of_sample"]
    assert terms["mi_single"].value > 0.6
    assert terms["mi_diff"].value == pytest.approx(np.log(2))
    second_moment = ((selected[1] - selected[0]) ** 2).mean()
    assert terms["diff_sq"].value == pytest.approx(second_moment, rel=0.01)


def test_the_interval_of_a_few_draws_is_students():
    sample = np.random.default_rng(0).normal(size=7)
    estimate = mean(sample)
    expected = stats.ttest_1samp(sample, 0).confidence_interval()
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected))


def test_draws_needed_have_the_promised_power():
    rng = np.random.default_rng(0)
    pilot = rng.normal(0.3, size=8)
    draws = draws_needed(mean(pilot), 8)
    trials = rng.normal(pilot.mean(), pilot.std(ddof=1), size=(4000, draws))
    assert (stats.ttest_1samp(trials, 0, axis=1).pvalue < 0.05).mean() == pytest.approx(
        0.8, abs=0.04
    )


@pytest.mark.parametrize(("draws", "hidden"), [(4, 1), (8, 1), (32, 0.25)])
@pytest.mark.parametrize("sign", [1, -1])
def test_what_rests_on_unseen_clients_allows_for_a_hidden_skew(draws, hidden, sign):
    swing = np.resize([-1.0, 1.0], draws)  # which shows no skew
    risks = replace(Risks.of_runs(np.outer(swing, [0, 1, 2]), np.arange(draws)), sign=sign)
    t = stats.t.ppf(0.975, draws - 1)
    extra = hidden * (2 * t**2 + 1) / (6 * draws**0.5)

    def sides(found):
        return -found.low / found.se, found.high / found.se

    assert sides(risks.gap["out_of_sample"]) == pytest.approx((t, t))
    assert sides(risks.gap["participation"]) == pytest.approx((t, t + extra))
    assert sides(risks.risk["unseen"])[::sign] == pytest.approx((t, t + extra))
    change = risks - Risks.of_runs(np.zeros((draws, 3)), np.arange(draws))
    assert sides(change.gap["total"]) == pytest.approx((t + extra / 2,) * 2)


def test_a_continuous_loss_leaves_the_second_moment_without_an_interval():
    rng = np.random.default_rng(0)
    point = analyze(tensor(rng.lognormal(0, 1, (3, 16, 10, 20)), rng)).points[0]
    for estimate in (point.gap_bound["chi2"], point.terms["participation"]["diff_sq"]):
        assert estimate.value > 0
        assert estimate.low is estimate.high is None
    assert point.terms["participation"]["mi_diff"].high > 0


def test_the_papers_estimator_has_no_intervals():
    point = analyze(CASES[4], estimator="paper").points[0]
    assert point.gap_bound["fast"].se > 0
    assert {bound.low for bound in point.gap_bound.values()} == {None}


def test_records_that_all_agree_do_not_give_an_interval_of_no_width():
    point = analyze(tensor(np.zeros((3, 16, 10, 20)), np.random.default_rng(0))).points[0]
    side = 3.69 / (16 * 10 * 20)
    risk, gap = point.risk["unseen"], point.gap["out_of_sample"]
    assert (risk.low, risk.high, gap.low, gap.high) == pytest.approx((0, side, -side, side), 1e-3)


def test_the_upper_end_leaves_room_for_two_more_of_the_largest_loss():
    selected = np.zeros((3, 16, 10, 20))
    selected[1:, :, 0, 0] = 800
    gap = analyze(tensor(selected, np.random.default_rng(0))).points[0].gap["out_of_sample"]
    assert (gap.low, gap.value, gap.high) == pytest.approx((4, 4, 4 + 2 * 800 / 3200))


@pytest.mark.parametrize("rate", [0.02, 0.5, 0.98])
def test_every_interval_is_within_its_quantitys_range(rate):
    rng = np.random.default_rng(1)
    point = analyze(tensor(rng.random((3, 2, 3, 4)) < rate, rng)).points[0]
    ranges = [
        (point.risk, 0, 1),
        (point.gap, -1, 1),
        (point.information, 0, np.log(2)),
        (point.gap_bound, 0, np.inf),
        ({name: role["50"] for name, role in point.percentiles.items()}, 0, 1),
    ]
    for estimates, least, most in ranges:
        assert all(least <= e.low <= e.value <= e.high <= most for e in estimates.values())


@pytest.mark.parametrize("sign", [1, -1])
def test_the_best_of_several_settings_has_a_longer_worse_side(sign):
    best = best_of(Estimate(0.0, 0.5, -1.0, 1.0), settings=20, dof=15, sign=sign)
    factor = stats.t.ppf(1 - 0.025 / 20, 7.5) / stats.t.ppf(0.975, 7.5)
    assert (-best.low, best.high)[::sign] == pytest.approx((1, factor))


@pytest.mark.parametrize("sign", [1, -1])
def test_an_interval_is_students_lengthened_towards_the_longer_tail(sign):
    sample = sign * np.random.default_rng(0).exponential(size=16)
    found, student = mean(sample), stats.ttest_1samp(sample, 0).confidence_interval()
    extra = stats.sem(sample) * stats.skew(sample, bias=False) * (2 * 2.13145**2 + 1) / 24
    assert found.se == pytest.approx(stats.sem(sample))
    assert sign * extra > 0
    expected = student.low + min(extra, 0), student.high + max(extra, 0)
    assert (found.low, found.high) == pytest.approx(expected, abs=1e-5)


def test_allowing_for_skew_covers_a_skewed_mean_more_often():
    samples = np.random.default_rng(0).exponential(size=(2000, 16))
    student = stats.ttest_1samp(samples, 1, axis=1).pvalue > 0.05
    ours = [found.low < 1 < found.high for found in map(mean, samples)]
    assert student.mean() < 0.92
    assert np.mean(ours) > student.mean() + 0.015
