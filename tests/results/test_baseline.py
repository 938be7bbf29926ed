"""`compare.baseline`: the comparisons, their margin, their figure and their table."""

import re

import pytest
from studies import train

import fedcmi_flwr
from fedcmi_flwr import InputError
from fedcmi_flwr.report import figures, latex
from fedcmi_flwr.study.file import read_study

RATES = {"sweep": [{"train.lr": 0.3}, {"train.lr": 0.1}, {"train.lr": 0.1, "train.epochs": 1}]}


def pairs(ledger):
    return [(each.point, each.baseline) for each in fedcmi_flwr.analyze(ledger.path).comparisons]


def test_the_baseline_may_be_named_after_training():
    assert pairs(train(RATES)) == [(1, 0), (2, 1)]
    assert pairs(train(RATES | {"compare.baseline": 0})) == [(1, 0), (2, 0)]
    assert pairs(train(RATES | {"compare.baseline": 2})) == [(0, 2), (1, 2)]


def test_each_seed_has_its_own_baseline():
    sweep = [{"seed": [0, 1], "train.lr": [0.1, 0.3]}]
    assert pairs(train({"sweep": sweep, "compare.baseline": 1})) == [(0, 1), (2, 3)]


def test_a_point_on_other_draws_is_compared_unpaired():
    train({"sweep": [{"population.clients": [3, 4]}], "compare.baseline": 0, "design.runs": 8})
    analysis = fedcmi_flwr.analyze("ledger")
    (comparison,), (old, new) = analysis.comparisons, analysis.points
    assert not comparison.paired
    assert comparison.risk["unseen"].low == new.risk["unseen"].low - old.risk["unseen"].high


@pytest.mark.parametrize(
    "keys", [RATES | {"compare.baseline": 3}, {"compare.baseline": 0}, {"compare.baseline": -1}]
)
def test_a_baseline_that_is_no_other_point_is_refused(keys):
    with pytest.raises(InputError, match=r"compare\.baseline"):
        read_study({}, keys)


def test_a_margin_is_for_the_differences():
    keys = {"sweep": [{"train.lr": [0.3, 0.301]}], "design.margin": 0.03, "design.max_runs": 32}
    train(keys | {"compare.baseline": 0})
    analysis = fedcmi_flwr.analyze("ledger")
    assert {(p.runs, p.stopping.reason, p.stopping.of) for p in analysis.points} == {
        (24, "margin", "differences")
    }
    train(keys)
    stopping = fedcmi_flwr.analyze("ledger").points[0].stopping
    assert (stopping.reason, stopping.of) == ("max_runs", "gaps")


def test_a_paper_gets_every_method_and_every_interval():
    train(RATES | {"compare.baseline": 0, "design.runs": 8})
    analysis, drawn = fedcmi_flwr.analyze("ledger"), figures("ledger")
    assert len(drawn["differences"].axes[0].get_yticks()) == 2
    assert len(drawn["points"].axes[0].get_yticks()) == 3
    main = latex.render([analysis], []).split("Risks and gaps")[1].split("bottomrule")[0]
    assert len(re.findall(r"\d to ", main)) == 3 * 5


def test_no_legend_lies_among_the_data():
    train({"sweep": [{"train.lr": [0.1, 0.3]}]})
    figure = figures("ledger")["sweep-0"]
    figure.draw_without_rendering()
    for axes in figure.axes:
        assert not axes.get_legend().get_window_extent().overlaps(axes.get_window_extent())
