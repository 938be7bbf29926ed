"""The three answers and the page of sites."""

import io

import numpy as np
import pandas as pd
import pytest
from ledgers import informed, scored_point, with_twins, write
from rich.console import Console

import fedcmi_flwr
from fedcmi_flwr import report
from fedcmi_flwr.analysis.calibration import curve
from fedcmi_flwr.ledger import Ledger
from fedcmi_flwr.report import terminal
from fedcmi_flwr.results import analyze
from fedcmi_flwr.results.selection import select
from fedcmi_flwr.results.site_sums import calibration_bins

QUESTIONS = [
    "How will it do at a new site?",
    "Do sites gain from federating?",
    "Which sites are worst?",
]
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
    sites = analyze(tmp_path).findings.sites
    assert (sites.verdicts, sites.too_small) == ({"alone": -1}, ["_tiny"])
    assert "_tiny" in first
    assert "<script>" not in html
    assert "&lt;i&gt;: 7 (&lt;script&gt;alert(1)&lt;/script&gt; 7)" in html
    assert set(pd.read_csv(tmp_path / "sites.csv").site) == {*NAMES, "'=1+1"} - {"=1+1"}
    drawn = {file.stem for file in tmp_path.glob("figures/sites*.png")}
    assert drawn == {"sites-0", "sites-federating-0", "sites-calibration-0"}
    text = printed(tmp_path)
    assert all(each in text for each in [*QUESTIONS, NAMES[2], "_tiny *"])


def test_many_sites_are_cut_on_the_page_and_whole_in_the_csv(tmp_path):
    planted = scored_point([20, 3] * 80, informed(2, 1, 1))
    html = report.write(write(tmp_path, planted), loss="auc").read_text()
    assert html.count('<td class="label">site ') == 20
    assert len(pd.read_csv(tmp_path / "sites.csv")) == 160


def test_the_calibration_plot_shows_chances_that_are_too_low(tmp_path):
    planted = scored_point([200, 200], lambda rng, client, role, label: 0.2 + 0.3 * client)
    write(tmp_path, planted)
    bins = calibration_bins(select(Ledger(tmp_path), 0, "auc", None))[:, 1]
    rates = planted[1][0].labels.reshape(2, -1).mean(axis=1)
    predicted, observed, low, high = curve(bins.sum(axis=0), 10)
    assert (predicted, observed) == (pytest.approx([0.2, 0.5]), pytest.approx(rates))
    assert (low < observed).all()
    assert high[0] - low[0] == pytest.approx(3.92 * (rates[0] * (1 - rates[0]) / 200) ** 0.5, 0.1)
    assert curve(bins[0], 5)[1] == pytest.approx(rates[:1])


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
