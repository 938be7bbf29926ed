import json
import math
from pathlib import Path

import numpy as np
import pytest

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.theory import calculators as calc

TOYS = json.loads((Path(__file__).parents[1] / "golden" / "exact.json").read_text())["toys"]


def test_gaussian_closed_forms_match_a_simulation():
    rng = np.random.default_rng(0)
    means = rng.normal(0, 1.5, (40_000, 2, 4, 1, 2))
    train, val, unseen = (
        means[:, side] + rng.normal(0, 2, (40_000, 4, 3, 2)) for side in (0, 0, 1)
    )
    model = train.mean(axis=(1, 2), keepdims=True)
    risks = [((records - model) ** 2).sum(axis=-1).mean() for records in (train, val, unseen)]
    result = calc.gaussian_averaging(clients=4, samples=3, dimensions=2, between=1.5, within=2)
    assert [result.train, result.val, result.unseen] == pytest.approx(risks, rel=0.01)
    assert (result.participation, result.out_of_sample) == pytest.approx((2.25, 4 / 3))


@pytest.mark.parametrize("toy", TOYS, ids=lambda toy: toy["name"])
def test_a_toys_terms_give_its_golden_bounds(toy):
    part, out, risk, bounds = (toy["expected"][key] for key in ("part", "out", "risk", "gap_bound"))
    terms = {"info_v": part["mi_hyp_all"], "info_u": out["mi_hyp_all"]}
    terms |= {"clients": toy["K"], "samples": toy["n"]}
    assert calc.cor_4_1(**terms).value == pytest.approx(bounds["cor_4_1"], abs=1e-6)
    fast = calc.cor_5_1(train=risk["train"], **terms)
    assert fast.value == pytest.approx(bounds["cor_5_1"], abs=1e-6)
    at_the_means = calc.thm_4_1(client_info=part["mi_hyp"], sample_info=out["mi_hyp"])
    assert at_the_means.value >= bounds["thm_4_1"]


def test_high_probability_bounds():
    terms = {"kl_v": 1, "kl_u": 2, "clients": 9, "samples": 4, "failure": 0.1}
    log, sqrt = math.log, math.sqrt
    gap = sqrt((1 + log(90)) / 4) + sqrt(2 * (2 + log(180)) / 35) + sqrt(log(60) / 18)
    excess = sqrt((1 + log(120)) / 4) + sqrt(2 * (2 + log(240)) / 35) + sqrt(log(80) / 18)
    assert calc.thm_4_2(**terms).value == pytest.approx(gap)
    assert calc.thm_4_3(**terms).value == pytest.approx(excess + sqrt(log(40) / 18))
    assert calc.thm_4_2(**{**terms, "clients": 1}).value == math.inf


def test_more_bits_than_samples_say_no_more():
    result = calc.communication_limit(bits=1e6, samples=10)
    assert result.value == pytest.approx(math.sqrt(2 * math.log(2)))
    assert result.label == "formula on declared constants"


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: calc.thm_4_1(client_info=[0.1, -1], sample_info=0), "client_info"),
        (lambda: calc.thm_c_1(info=math.nan, clients=1, samples=1), "info"),
        (lambda: calc.communication_limit(bits=1, samples=0), "samples"),
        (lambda: calc.thm_4_2(kl_v=0, kl_u=0, clients=2, samples=2, failure=1), "failure"),
        (
            lambda: calc.thm_6_2(sample_info=0, train=0, smoothness=1, convexity=2, clients=2),
            "conv",
        ),
    ],
)
def test_impossible_constants_are_refused(call, name):
    with pytest.raises(InputError, match=name):
        call()


def test_a_term_that_varies_may_be_a_list():
    sizes = {"clients": 10, "samples": 20}
    assert calc.cor_4_1(info_v=[0, 0.8], info_u=[1, 1], **sizes).value == pytest.approx(0.3)
    assert calc.thm_c_1(info=[0, 16], **sizes).value == pytest.approx(0.1)
    limit = calc.communication_limit(bits=[0, 1e6], samples=10)
    assert limit.value == pytest.approx(math.sqrt(2 * math.log(2)) / 2)
    with pytest.raises(InputError, match="info_v"):
        calc.cor_5_1(train=0.1, info_v=[0, 0.8], info_u=1, **sizes)
    with pytest.raises(InputError, match="kl_u"):
        calc.thm_4_2(kl_v=0, kl_u=np.ones(2), **sizes)
