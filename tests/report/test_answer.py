"""The answer states the findings, in the terminal and in a notebook."""

import io
import re
import shutil

import pytest
from ledgers import (
    informed,
    personalised,
    point,
    pool_point,
    steady,
    with_losses,
    with_twins,
    write,
)
from rich.console import Console

from fedcmi_flwr import analyze
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.report import terminal
from fedcmi_flwr.report.answer import answer

PRIVATE = {"level": "record", "delta": 1e-5, "mu": 0.2}
STUDIES = {
    "certificates": lambda: [
        point({"population.clients": 30}, sampling="independent", privacy=PRIVATE)
    ],
    "adapted": lambda: [personalised(steady())],
    "audit": lambda: [point(kind="audit", runs=16)],
    "pool": lambda: [pool_point([20, 40] * 20, lambda rng, client, role: client / 50 + role / 99)],
    "sites": lambda: with_twins([60] * 4, informed(2, 2, 1), informed(2, 0, 0)),
    "many sites": lambda: with_twins([30] * 12, informed(2, 2, 1), informed(2, 0, 0)),
    "sweep": lambda: [
        point({"train.epochs": epochs, "model.name": name}, rates=(0, 0.1, risk + offset))
        for epochs, risk in ((1, 0.7), (2, 0.2), (3, 0.5))
        for name, offset in (("a", 0), ("b", 0.2))
    ],
}


def numbers_in(value):
    if isinstance(value, dict):
        return numbers_in(list(value.values()))
    if isinstance(value, list):
        return set().union(*map(numbers_in, value))
    return {f"{value:z.3f}"} if isinstance(value, float) else set()


@pytest.mark.parametrize("study", STUDIES)
def test_every_number_in_a_sentence_is_in_the_json(tmp_path, study):
    analysis = analyze(write(tmp_path, *STUDIES[study]()))
    opening, result = answer(analysis), analysis.to_dict()
    text = " ".join([opening.headline, *(reply for _, reply in opening.parts)])
    stated = set(re.findall(r"(?<!epsilon )(?<![\d-])-?\d\.\d{3}\b", text))
    headline = analysis.findings.headline
    assert numbers_in(vars(headline.reported["unseen"]) | {"se": None}) <= stated
    assert stated <= numbers_in([result["findings"], result["points"][headline.points[0]]])


@pytest.mark.parametrize(
    "options", [{"trivial": {"error": 0.1}}, {"runs": 4}, {"kind": "paper"}, {"kind": "audit"}]
)
def test_runs_that_cannot_support_the_advice_do_not_get_it(tmp_path, options):
    def advice(name, planted):
        return answer(analyze(write(tmp_path / name, planted))).parts[-1][1]

    usual = advice("usual", steady()).split(". ")
    doubted = advice("doubted", steady(**options))
    assert not any(sentence in doubted for sentence in usual)


def test_no_escape_code_reaches_the_terminal(tmp_path):
    bad = "\x1b]0;x\x07\x9b2J\u202e\r"
    names, remarks = [f"{bad}{number}" for number in range(3)], [Remark("bad", bad)]
    twins = with_twins(
        [60] * 3, informed(2, 0, 1), informed(2, 2, 0), names=names, warnings=remarks
    )
    audit = [point({"model.name": name}, kind="audit", runs=16, pool=names * 4) for name in names]
    renamed = with_losses(point(), {bad: [0, 1]}, lambda run: {bad: run.losses["error"]})
    for number, points in enumerate([twins, audit[:2], [renamed]]):
        console = Console(file=io.StringIO(), width=200)
        analysis = analyze(write(tmp_path / str(number), *points))
        terminal.show(analysis, console)
        for text in (console.file.getvalue(), analysis._repr_html_()):
            assert r"\x1b]0;x\x07\x9b2J\u202e\r" in text
            assert text.replace("\n", "").isprintable()


def test_a_notebook_shows_a_result_and_a_point_even_if_the_ledger_is_gone(tmp_path):
    names = ["<b>a</b>", "b", "c"]
    twins = with_twins([60] * 3, informed(2, 1, 1), informed(2, 0, 0), names=names)
    analysis = analyze(write(tmp_path / "ledger", *twins))
    shutil.rmtree(tmp_path / "ledger")
    html, alone = analysis._repr_html_(), analysis.points[1]
    assert "&lt;b&gt;a&lt;/b&gt;" in html
    rules = re.search("<style>(.*)</style>", html, re.DOTALL)[1]
    selectors = [part for rule in re.findall(r"([^{}]+){", rules) for part in rule.split(",")]
    assert all(selector.split()[0] == ".fedcmi" for selector in selectors)
    assert f"{alone.risk['val'].value:.3f}" in alone._repr_html_()
