"""The three answers and the page of sites."""

import io

import numpy as np
import pandas as pd
import pytest
from ledgers import informed, point, scored_point, with_twins, write
from rich.console import Console

import fedcmi_flwr
from fedcmi_flwr import report
from fedcmi_flwr.ledger import Ledger, Role
from fedcmi_flwr.report import terminal, words
from fedcmi_flwr.results import analyze
from fedcmi_flwr.results.reliability import reliability

QUESTIONS = ["How will it do at a new site?", "Is federating worth it?", "Which sites are worst?"]
NAMES = ["<script>alert(1)</script>", "=1+1", "$\\frac$ [bold]", "_tiny"]


def printed(ledger, **options):
    console = Console(file=io.StringIO(), width=80)
    terminal.show(analyze(ledger, **options), console)
    return " ".join(console.file.getvalue().split())


def test_the_page_opens_with_the_answers_and_names_stay_text(tmp_path):
    twins = with_twins(
        [120, 100, 150, 5],
        informed(2, 2, 1),
        informed(2, 0, 0),
        names=NAMES,
        missing=[["<i>", NAMES[0], 7]],
    )
    html = report.write(write(tmp_path, *twins)).read_text()
    first = html[html.index("<h1>") : html.index("<h2>")]
    assert all(question in first for question in QUESTIONS)
    assert "Yes, on average" in first
    assert "Too small to rank: _tiny" in first
    assert "<script>" not in html
    assert "&lt;i&gt;: 7 (&lt;script&gt;alert(1)&lt;/script&gt; 7)" in html
    assert set(pd.read_csv(tmp_path / "sites.csv").site) == {*NAMES, "'=1+1"} - {"=1+1"}
    drawn = {file.stem for file in tmp_path.glob("figures/sites*.png")}
    assert drawn == {"sites-0", "sites-federating-0", "sites-calibration-0"}
    text = printed(tmp_path)
    assert all(each in text for each in [*QUESTIONS, NAMES[2], "too small"])


@pytest.mark.parametrize("loss", ["error", "auc", "brier"])
def test_the_verdict_follows_the_metrics_direction(tmp_path, loss):
    write(tmp_path, *with_twins([200] * 6, informed(2, 0.2, 0), informed(2, 2, 0)))
    text = printed(tmp_path, loss=loss)
    assert "No, on average" in text
    assert "clearly harms" in text
    assert "no site clearly gains" in text


def test_a_signed_metric_gets_no_verdict_and_no_twin_gets_advice(tmp_path):
    twins = with_twins([50] * 3, informed(2, 1, 0), informed(2, 2, 0))
    assert "Judge it by another metric" in printed(
        write(tmp_path / "a", *twins), loss="observed_less_predicted"
    )
    assert "Add a point with train.alone = true" in printed(write(tmp_path / "b", twins[0]))
    assert "there is no model for a new one" in printed(write(tmp_path / "c", twins[1]))


def test_many_sites_are_cut_on_the_page_and_whole_in_the_csv(tmp_path):
    planted = scored_point([20, 3] * 80, informed(2, 1, 1))
    html = report.write(write(tmp_path, planted), loss="auc").read_text()
    assert "These are 20 of 160" in html
    assert len(pd.read_csv(tmp_path / "sites.csv")) == 160


def test_the_calibration_plot_shows_chances_that_are_too_low(tmp_path):
    planted = scored_point([200, 200], lambda rng, client, role, label: 0.2 + 0.3 * client)
    (result,) = analyze(write(tmp_path, planted)).points
    predicted, observed = reliability(Ledger(tmp_path), result, Role.UNSEEN, [0])
    rates = planted[1][0].labels.reshape(2, -1).mean(axis=1)
    assert predicted[0][~np.isnan(predicted[0])] == pytest.approx([0.2, 0.5])
    assert observed[0][~np.isnan(observed[0])] == pytest.approx(rates)
    assert observed[1][~np.isnan(observed[1])] == pytest.approx(rates[:1])


def test_a_comparison_names_only_what_tells_it_from_the_others(tmp_path):
    points = [
        point({"train.lr": lr, "train.epochs": epochs})
        for lr, epochs in ((1, 1), (2, 1), (1, 3), (1, 5), (3, 5))
    ]
    lines = list(words.comparisons(analyze(write(tmp_path, *points))))
    assert lines[0].startswith("Against train.lr = 1, train.lr = 2 ")
    assert lines[-1].startswith("Against train.lr = 1 (at train.epochs = 5), train.lr = 3 ")


def test_the_ready_study_runs_on_a_table_of_its_form(tmp_path):
    rng = np.random.default_rng(0)
    names = "age sex cp trestbps chol fbs restecg thalach exang oldpeak"
    table = pd.DataFrame(rng.integers(1, 200, (150, 10)), columns=names.split())
    table = table.assign(hospital=np.repeat(["a", "b"], [50, 100]), disease=(table.age > 100) * 1)
    table.loc[::7, "chol"] = 0
    table.to_csv("heart.csv", index=False)
    keys = {"data.source": "heart.csv", "train.rounds": 4}
    options = {"engine": "local", "quiet": True, "report": False}
    analysis = fedcmi_flwr.run("hospitals", set=keys, out=tmp_path / "l", **options)
    sites = fedcmi_flwr.results.site_table(analysis)
    assert (sites[["left_out", "federated", "alone", "pooled"]] < 0.25).all(axis=None)
    assert analyze(tmp_path / "l", loss="auc").points[0].beyond_pool.risk["unseen"].value > 0.9
