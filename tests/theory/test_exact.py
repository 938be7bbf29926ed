import json
import math
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.theory import calculators, exact

GOLDEN = Path(__file__).parents[1] / "golden" / "exact.json"
TOYS = json.loads(GOLDEN.read_text())["toys"]
MAJORITY = TOYS[0]


def solve(toy):
    return exact({"toys": [toy]}).expected[0]


@pytest.mark.parametrize("toy", TOYS, ids=lambda toy: toy["name"])
def test_golden_values(toy):
    result = solve({**toy, "expected": None})
    for group, values in toy["expected"].items():
        assert result[group] == pytest.approx(values, abs=1e-6 if group == "gap_bound" else 1e-9)


def test_a_file_comes_back_filled_in_as_strict_json():
    result = exact(GOLDEN)
    filled = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert [{**toy, "expected": 0} for toy in filled["toys"]] == [
        {**toy, "expected": 0} for toy in TOYS
    ]
    assert exact(filled).to_dict() == filled
    assert result.to_frame().loc["gap.total", "majority"] == pytest.approx(0.230625)


def test_bounds_that_are_infinite_or_do_not_apply_are_null():
    learner = {"type": "gibbs", "beta": 1e308}
    toy = {**MAJORITY, "K": 1, "client_probs": [[1, 0], [0.5, 0.5]], "learner": learner}
    bounds = exact({"toys": [toy]}).to_dict()["toys"][0]["expected"]["other_bounds"]
    assert [name for name, pair in bounds.items() if pair["bound"] is not None] == ["thm_c_1"]


def brute_force(toy):
    """The further bounds, by a plain sum over every supersample and every bit, for uniform ERM."""
    K, n, d = toy["K"], toy["n"], toy["failure"]
    meta, kinds, loss = (np.array(toy[key]) for key in ("meta_probs", "client_probs", "loss_table"))
    population, records = meta @ kinds, range(loss.shape[1])
    risk = loss @ population

    def learn(training):
        total = loss[:, list(training)].sum(axis=1)
        best = total < total.min() + 1e-9
        return best / best.sum()

    def kl(p, q):
        return sum(a * math.log(a / b) for a, b in zip(p, q, strict=True) if a)

    def deviation(divergence, m, events):
        return (
            math.sqrt(2 * (divergence + math.log(events * math.sqrt(m) / d)) / (m - 1))
            if m > 1
            else 0
        )

    def information(joint):
        marginal = sum(joint.values())
        return sum(row.sum() * kl(row / row.sum(), marginal) for row in joint.values())

    def quantile(column):
        mass = 0
        for value, chance in sorted(column):
            mass += chance
            if mass >= 1 - d:
                return value
        raise AssertionError

    all_v, all_u = list(product((0, 1), repeat=K)), list(product((0, 1), repeat=K * n))
    by_training, by_record = defaultdict(int), defaultdict(int)
    sums, gaps, excesses = defaultdict(float), [], []
    for flat in product(records, repeat=4 * K * n):
        Z = np.reshape(flat, (K, 2, n, 2))
        chance = math.prod(meta @ kinds[:, c].prod(axis=1) for c in Z.reshape(2 * K, -1))
        chance /= len(all_v) * len(all_u)
        # A row's two clients share their bits of U here, which leaves the law unchanged.
        S = {
            (v, u): tuple(Z[i, v[i], j, u[i * n + j]] for i in range(K) for j in range(n))
            for v in all_v
            for u in all_u
        }
        W = {bits: learn(training) for bits, training in S.items()}
        for (v, u), w in W.items():
            kl_v = kl(w, sum(W[other, u] for other in all_v) / len(all_v))
            kl_u = kl(w, sum(W[v, other] for other in all_u) / len(all_u))
            sums["v"] += chance * kl_v
            sums["u"] += chance * kl_u
            for events in 3, 4:
                bound = deviation(kl_v, K, events) + deviation(kl_u, K * n, events)
                sums[events] += chance * (bound + math.sqrt(math.log(2 * events / d) / (2 * K)))
            gaps.append((abs(w @ (risk - loss[:, list(S[v, u])].mean(axis=1))), chance))
            excesses.append((w @ risk - risk.min(), chance))
            by_training[S[v, u]] += chance * w
            by_record[S[v, u][-1]] += chance * w

    heterogeneity = meta @ [math.sqrt(kl(population, kind) / 2) for kind in kinds]
    return {
        "thm_4_2.bound": sums[3],
        "thm_4_2.truth": quantile(gaps),
        "thm_4_3.bound": math.sqrt(2 * sums["v"] / K) + math.sqrt(2 * sums["u"] / (K * n)),
        "thm_4_3.truth": sum(value * chance for value, chance in excesses),
        "thm_4_3_tail.bound": sums[4] + math.sqrt(math.log(4 / d) / (2 * K)),
        "thm_4_3_tail.truth": quantile(excesses),
        "thm_c_1.bound": math.sqrt(information(by_training) / (2 * K * n)),
        "thm_c_2.bound": heterogeneity + math.sqrt(information(by_record) / 2),
    }


@pytest.mark.parametrize(
    "change",
    [
        {"failure": 0.05},
        {"failure": 0.4, "meta_probs": [0.3, 0.7], "loss_table": [[0, 1], [0.3, 0.4], [0.9, 0.1]]},
    ],
)
def test_further_bounds_match_a_brute_force(change):
    toy = {**MAJORITY, "n": 1, **change}
    result = exact({"toys": [toy]}).to_frame()["majority"]
    for key, value in brute_force(toy).items():
        assert result[f"other_bounds.{key}"] == pytest.approx(value, abs=1e-9), key


def test_further_bounds_depend_on_n_as_a_brute_force_does(monkeypatch):
    # At K = 1 the term in V is infinite, and would hide the one in U. Both sides leave it out.
    deviation = calculators.level_deviation
    monkeypatch.setattr(
        calculators, "level_deviation", lambda kl, m, d: deviation(kl, m, d) if m > 1 else 0 * kl
    )
    toy = {**MAJORITY, "K": 1, "n": 2, "failure": 0.2}
    result = exact({"toys": [toy]}).to_frame()["majority"]
    for key, value in brute_force(toy).items():
        assert result[f"other_bounds.{key}"] == pytest.approx(value, abs=1e-9), key


@st.composite
def toys(draw):
    def rows(count, width, values):
        row = st.lists(values, min_size=width, max_size=width)
        return draw(st.lists(row.filter(any), min_size=count, max_size=count))

    def laws(count, width):
        return [[x / sum(row) for x in row] for row in rows(count, width, st.integers(0, 9))]

    K, n = draw(st.sampled_from([(2, 2), (2, 1), (3, 1), (4, 1), (1, 1), (1, 3)]))
    records, kinds, models = (draw(st.integers(low, 3)) for low in (2, 1, 2))
    ties = st.sampled_from(["first", "uniform"])
    learner = st.one_of(
        st.fixed_dictionaries({"type": st.sampled_from(["erm", "vote"]), "ties": ties}),
        st.fixed_dictionaries({"type": st.just("gibbs"), "beta": st.floats(0, 20)}),
    )
    return {
        "name": "random",
        "K": K,
        "n": n,
        "meta_probs": laws(1, kinds)[0],
        "client_probs": laws(kinds, records),
        "loss_table": rows(models, records, st.sampled_from([0, 1, 0.1, 0.25, 0.7])),
        "learner": draw(learner),
    }


@given(toys())
def test_no_bound_is_below_what_it_bounds(toy):
    result = solve(toy)
    assert len(result["gap_bound"]) == 9
    assert "thm_c_1" in result["other_bounds"]
    for name, bound in result["gap_bound"].items():
        assert bound >= result["gap"]["total"] - 1e-6, name
    for name, pair in result["other_bounds"].items():
        if toy["learner"]["type"] == "erm" or not name.startswith("thm_4_3"):
            assert pair["bound"] >= pair["truth"] - 1e-6, name
    for level in "part", "out":
        terms = result[level]
        assert terms["sqrt_hyp"] >= abs(result["gap"][level]) - 1e-6
        assert terms["mi_diff"] - 1e-9 <= terms["mi_diff_given_row"] <= terms["mi_hyp"] + 1e-9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"K": 10**400}, "K"),
        ({"K": 6}, "K"),
        ({"loss_table": [[i / 99, 1] for i in range(99)]}, "loss_table"),
        ({"K": 0}, "majority.*K"),
        ({"meta_probs": [0.5, 0.6]}, "meta_probs"),
        ({"meta_probs": [1]}, "meta_probs"),
        ({"loss_table": [[0, 1], [2, 0]]}, r"loss_table\[1\]\[0\]"),
        ({"loss_table": [[0, 1, 0]]}, "loss_table"),
        ({"learner": {"type": "gibbs"}}, "beta"),
        ({"learner": {"type": "sgd"}}, "learner.type"),
        ({"clients": 2}, "clients"),
    ],
)
def test_a_bad_toy_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        solve({**MAJORITY, **change})


@pytest.mark.parametrize("text", [None, "", "[]", '{"toys": []}', '{"toys": [3]}', '{"toy": []}'])
def test_a_bad_file_is_refused(tmp_path, text):
    if text is not None:
        (tmp_path / "toys.json").write_text(text)
    with pytest.raises(InputError):
        exact(tmp_path / "toys.json")
