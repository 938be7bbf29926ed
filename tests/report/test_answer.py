"""The answer says what was planted, and no more than the runs support."""

import io
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from ledgers import (
    informed,
    personalised,
    point,
    pool_point,
    scored_point,
    with_facts,
    with_keys,
    with_losses,
    with_twins,
    write,
)
from rich.console import Console

from fedcmi_flwr.analysis.gaps import Risks
from fedcmi_flwr.report import sites, terminal
from fedcmi_flwr.report.answer import answer
from fedcmi_flwr.results import analyze
from fedcmi_flwr.results.differences import Difference

TRIVIAL = {"trivial": {"error": 0.9}}  # which the planted models have left far behind


def told(path, *points, **options):
    analysis = analyze(write(path, *points), **options)
    found = answer(analysis, sites.leading(analysis))
    text = " ".join([found.headline, *(f"{ask} {reply}" for ask, reply in found.parts)])
    return f"{text} {found.legend}"


def steady(settings=None, rates=(0.0, 0.1, 0.4), **options):
    """Each role's loss is its rate, give or take a little from run to run."""

    def make(run):
        noise = np.random.default_rng(run.index // 2).normal(0, 0.002, 4) * (-1) ** run.index
        return {"error": (np.array([*rates, rates[-1]]) + noise)[[run.table.role] * 2]}

    planted = with_keys(point(**TRIVIAL | options), settings or {}, swept=True)
    return with_losses(planted, {"error": [-1.0, 1.0]}, make)


def test_one_point(tmp_path):
    text = told(tmp_path, steady(rates=(0.05, 0.15, 0.4)))
    assert text.startswith("The error rate is 0.400 on new clients, against 0.050 on the training")
    for words in (
        "out-of-sample gap is 0.100 (",
        "participation gap is 0.250 (",
        "The participation gap is larger.",
        "The worst tenth of new clients measured 0.40",
        "ignores its input has 0.900",
        "Try more clients before",
    ):
        assert words in text
    assert "design.margin" not in text


def test_an_unclear_gap_gets_no_advice_but_a_margin_that_halves_the_intervals(tmp_path):
    text = told(tmp_path, point(rates=(0.0, 0.3, 0.3), **TRIVIAL))
    assert "are not clearly worse off" in text
    assert "Try more records from each client before more clients." in text
    gaps = [analyze(tmp_path).points[0].gap[name] for name in ("participation", "out_of_sample")]
    reach = max(max(gap.high - gap.value, gap.value - gap.low) for gap in gaps)
    margin, runs = re.search(r"design.margin = (\S+) .* about (\d+) in all", text).groups()
    assert reach / 4 <= float(margin) <= reach / 2
    assert int(runs) == pytest.approx(8 * (reach / float(margin)) ** 2, rel=0.1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"trivial": {"error": 0.1}}, "fits only its training"),
        ({"runs": 4}, "Nothing yet: the intervals need 8"),
        ({"kind": "paper"}, "Raise design.draws"),
        ({"kind": "audit", "runs": 16}, "of its one draw"),
    ],
)
def test_nothing_follows_from_runs_that_cannot_support_it(tmp_path, options, words):
    text = told(tmp_path, steady(**options))
    assert words in text
    assert not re.search("[Tt]ry more|too kind|design.margin", text)


def test_a_model_that_serves_only_its_own_clients_is_told_so(tmp_path):
    words = "On new clients the model is not clearly better than ignoring the input."
    assert words in told(tmp_path / "a", steady(trivial={"error": 0.35}))
    assert words not in told(tmp_path / "b", steady(trivial={"error": 0.45}))


def test_a_pools_clients_are_not_called_new(tmp_path):
    planted = pool_point([20, 40] * 6, lambda rng, client, role: client / 20 + role / 100)
    text = told(tmp_path, planted)
    assert " on left-out clients, against" in text
    assert re.search(r"The worst tenth of these 1\d clients, when left out", text)
    assert "Even clients that were all alike" in text
    assert "That is for this pool of 12." in text


def test_a_spread_that_is_luck_is_not_called_a_difference(tmp_path):
    assert "That need not mean that they differ" in told(tmp_path, point(**TRIVIAL))


def test_both_certificates_are_said(tmp_path):
    text = told(tmp_path, point({"population.clients": 30}, sampling="independent", runs=2))
    (result,) = analyze(tmp_path).points
    assert f"averages at most {result.certificate.limit:.3f}" in text
    assert f"in ten would measure at most {result.tail_certificate.limit:.3f}" in text


def test_an_own_loss_is_no_error_and_an_adapted_model_is_named(tmp_path):
    own = with_keys(steady(), {"model.losses": "a.py:f"})
    text = told(tmp_path / "own", own)
    assert "error rate" not in text
    assert "A lower error counts as better" in text
    text = told(tmp_path / "adapted", personalised(steady()))
    assert "the shared model's is 0.400" in text
    assert "what taking part is worth" in text
    assert "Try more clients" not in text


def test_training_alone_says_nothing_of_new_clients(tmp_path):
    text = told(tmp_path, with_twins([30] * 10, informed(2, 1, 1), informed(2, 0.3, 0))[1])
    assert text.startswith("Trained alone, the error rate")
    assert not re.search("new clients|participation|left.out", text)


def test_auc_runs_the_other_way(tmp_path):
    points = [scored_point([40] * 10, informed(s, s, s), {"train.lr": s}) for s in (0.2, 1)]
    text = told(tmp_path, *points, loss="auc")
    assert "It is train.lr = 1." in text
    assert "the AUC on new clients rises from" in text
    assert re.search(r"worst tenth .* measured \S+ or less", text)
    assert "design.margin" not in text


def test_a_trend_with_a_turn(tmp_path):
    rates = {1: 0.5, 0.01: 0.3, 0.1: 0.2}
    text = told(tmp_path, *(steady({"train.lr": lr}, (0, 0.1, own)) for lr, own in rates.items()))
    assert text.startswith("At the best of 3 settings, the error rate is 0.200")
    assert (
        "From train.lr = 0.01 to 1, the error rate on new clients rises from 0.300 to 0.5" in text
    )
    assert "clearly better than at either end: 0.200 at 0.1." in text
    assert "the out-of-sample gap shows no clear change" in text


def test_two_keys_give_a_ranking_and_a_trend(tmp_path):
    rates = {(3, "a"): 0.5, (3, "b"): 0.6, (3, "c"): 0.7, (6, "a"): 0.4, (6, "b"): 0.2}
    points = [
        with_keys(
            steady(rates=(0, 0.1, own)), {"population.clients": K, "model.name": m}, swept=True
        )
        for (K, m), own in (rates | {(6, "c"): 0.2}).items()
    ]
    points = [(replace(entry, study=steady()[0].study), runs) for entry, runs in points]
    text = told(tmp_path, *points)
    for words in (
        "at K = 6, the best measured is model.name = b at 0.200.",
        "is clearly better than model.name = a at 0.400.",
        "cannot tell it from model.name = c at 0.200.",
        "it measures best in 0 of 1 case.",
        "Do more clients help? Yes. From K = 3 to 6, at model.name = b,",
        "At other settings, the error rate falls in 2 of 2 cases.",
    ):
        assert words in text


def test_points_of_unequal_runs_on_other_data_still_compare(tmp_path):
    other = with_facts(steady({"data.source": "b"}, (0, 0.1, 0.3), runs=12), data_hash="other")
    text = told(tmp_path, steady({"data.source": "a"}), other)
    assert "is clearly better than data.source = a at 0.400" in text


def test_a_twin_does_not_compete(tmp_path):
    pooled = steady({"train.centralized": True}, (0, 0.1, 0.2))
    text = told(tmp_path, steady({"train.centralized": False}), pooled)
    assert text.startswith("The error rate is 0.400")
    assert "clearly worse than pooling all the records: 0.400 against 0.200" in text


def test_among_equal_methods_the_luckiest_is_seldom_called_better():
    rng, trials, methods, draws = np.random.default_rng(0), 400, 6, 16
    claims = np.zeros(2)
    for risks in rng.normal(size=(trials, methods, draws)):
        best, worst = risks[risks.mean(axis=1).argsort()[[0, -1]]]
        change = Risks.of_runs(np.stack([worst - best] * 3, axis=1), range(draws))
        claims += [Difference(change.risk, draws - 1).direction("val", m) for m in (1, 15)]
    assert claims[0] / trials > 0.2
    assert claims[1] / trials < 0.05


def test_no_escape_code_reaches_the_terminal(tmp_path):
    bad = "\x1b]0;x\x07\x9b2J\u202e\r"
    names = [f"{bad}{at}" for at in range(3)]
    twins = with_twins([60] * 3, informed(2, 0, 1), informed(2, 2, 0), names=names, warnings=[bad])
    audit = [point({"model.name": name}, kind="audit", runs=16, pool=names * 4) for name in names]
    own = with_losses(point(), {bad: [0, 1]}, lambda run: {bad: run.losses["error"]})
    for at, points in enumerate([twins, audit[:2], [own]]):
        console = Console(file=io.StringIO(), width=200)
        analysis = analyze(write(tmp_path / str(at), *points))
        terminal.show(analysis, console)
        for text in (console.file.getvalue(), analysis._repr_html_()):
            assert r"\x1b]0;x\x07\x9b2J\u202e\r" in text
            assert text.replace("\n", "").isprintable()


def test_a_notebook_shows_a_result_a_point_and_one_whose_ledger_is_gone(tmp_path):
    names = ["<b>a</b>", "b", "c"]
    twins = with_twins([60] * 3, informed(2, 1, 1), informed(2, 0, 0), names=names)
    analysis = analyze(write(tmp_path / "ledger", *twins))
    html = analysis._repr_html_()
    assert "Is federating worth it?" in html
    assert "&lt;b&gt;a&lt;/b&gt;" in html
    rules = re.search("<style>(.*)</style>", html, re.DOTALL)[1]
    selectors = [own for rule in re.findall(r"([^{}]+){", rules) for own in rule.split(",")]
    assert all(own.split()[0] == ".fedcmi" for own in selectors)
    assert "Trained alone" in analysis.points[1]._repr_html_()
    shutil.rmtree(tmp_path / "ledger")
    assert "on new clients, against" in analysis._repr_html_()


def test_a_margin_is_suggested_only_for_the_loss_and_round_that_it_would_judge(tmp_path):
    write(tmp_path, point(rates=(0.0, 0.3, 0.3), **TRIVIAL))
    for options in ({"loss": "cross_entropy"}, {"round": 5}):
        follows = answer(analyze(tmp_path, **options)).parts[-1][1]
        assert "design.margin" not in follows
        assert "Four times the runs" in follows
        assert ("the training went on" in follows) == ("round" in options)


def test_a_margin_beyond_the_cap_says_so(tmp_path):
    text = told(tmp_path, point(rates=(0.0, 0.3, 0.3), runs=130, **TRIVIAL))
    assert "in all, if you raise design.max_runs." in text


def test_the_best_settings_certificate_allows_for_its_pick(tmp_path):
    keys = [{"population.clients": 30, "train.lr": lr} for lr in (0.1, 0.2, 0.3)]
    points = [point(own, sampling="independent", runs=2) for own in keys]
    text = told(tmp_path / "a", *points)
    assert text.count("With probability 85%, allowing for the pick of the best,") == 2
    assert "With probability" not in told(tmp_path / "b", *points, failure=0.2)


def test_one_epsilon_is_given_its_weakest_promise(tmp_path):
    analysis = analyze(write(tmp_path, steady({"train.lr": 1}), steady({"train.lr": 2})))
    points = [
        replace(own, privacy=SimpleNamespace(epsilon=1, out_of_sample=0.1, participation=limit))
        for own, limit in zip(analysis.points, (0.9, 0.2), strict=True)
    ]
    promise = dict(answer(replace(analysis, points=points)).parts)["What does privacy promise?"]
    assert "the participation gap to 0.900." in promise


def test_a_pools_worst_tenth_is_not_called_new_beside_its_twin(tmp_path):
    design = {"kind": "mirror", "runs": 40}
    twins = with_twins([30] * 12, informed(2, 1, 1), informed(2, 0.3, 0), design=design)
    assert "The worst tenth of left-out sites" in told(tmp_path, *twins)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"kind": "audit", "runs": 16}, "another draw may"), ({"runs": 4}, "That is unreliable")],
)
def test_one_draw_or_few_give_a_sweep_no_verdict(tmp_path, options, words):
    rates = {4: (0, 0.1, 0.8), 8: (0, 0.1, 0.2)}
    points = [point({"population.clients": K}, rates=own, **options) for K, own in rates.items()]
    text = told(tmp_path / "trend", *points)
    assert "Do more clients help? From K = 4 to 8" in text
    assert words in text
    rivals = [point({"model.name": name}, **options) for name in "ab"]
    assert words in told(tmp_path / "ranking", *rivals)
