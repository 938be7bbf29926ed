"""Names, curves, overlays and tables for a paper, and the files that hold them."""

import io
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from ledgers import point, with_keys, with_losses, write
from matplotlib.figure import Figure
from rich.console import Console

import fedcmi_flwr
from fedcmi_flwr import InputError, analyze, export, report
from fedcmi_flwr.report import latex, terminal
from fedcmi_flwr.study.display_names import Names
from fedcmi_flwr.study.file import read_study, ready_studies

SPECIAL = r'=[a]_50% & #{b} $\c^2$ ~<|>"`--μ'
STRATEGIES = ["fedavg", "/a/strat.py:FedPer", "FedProx"]


def named(ledger, names):
    file = ledger / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"names": names}))
    return ledger


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


@pytest.fixture(scope="module")
def two_keys(tmp_path_factory):
    points = [
        point({"strategy.name": name, "population.clients": K}, rates=(0.05, 0.15, unseen / K))
        for name, unseen in zip(STRATEGIES, (1.6, 1.2, 0.8), strict=True)
        for K in (4, 2)
    ]
    ledger = named(write(tmp_path_factory.mktemp("two"), *points), {"FedProx": SPECIAL})
    report.write(ledger)
    return ledger


@pytest.fixture(scope="module")
def figures(two_keys):
    return report.figures(analyze(two_keys), width=3.25)


@pytest.fixture
def blank(monkeypatch):
    """For tests of the files around the figures."""
    monkeypatch.setattr(Figure, "savefig", lambda figure, file, **_: file.write(bytes(50_000)))


def test_methods_are_overlaid_against_the_key_of_numbers(two_keys, figures):
    analysis = analyze(two_keys)
    assert set(figures) == {file.stem for file in two_keys.glob("figures/*.svg")}
    overlay = figures["overlay-0"]
    assert legend(overlay) == ["fedavg", "FedPer", SPECIAL]
    for axes, name in zip(overlay.axes, ("unseen", "participation", "out_of_sample"), strict=True):
        drawn = np.array([bars[0].get_xydata() for bars in axes.containers], float)
        wanted = [(p.risk | p.gap)[name].value for p in analysis.points]
        assert drawn[..., 1] == pytest.approx(np.reshape(wanted, (3, 2))[:, ::-1])
        assert drawn[..., 0] == pytest.approx(np.array([[2, 4]] * 3), abs=0.05)
    lines = [bars[0] for bars in overlay.axes[0].containers]
    assert len({line.get_marker() for line in lines}) == 3  # for print in grey
    ElementTree.parse(two_keys / "figures" / "overlay-0.svg")


def test_the_curves_are_the_risks_of_each_round_in_every_form(two_keys, figures):
    table = pd.read_csv(two_keys / "curves.csv").query("point == 1 and quantity == 'risk'")
    found = analyze(two_keys).to_dict()["points"][1]["risk_by_round"]
    early = analyze(two_keys, round=5).points[1].risk
    assert list(found) == ["5", "10"]
    curves = figures["learning"].axes
    for axes, (name, risk) in zip(curves, early.items(), strict=True):
        assert risk.value == pytest.approx(0.5, abs=0.15)  # fair coins before the last round
        assert found["5"][name] == vars(risk)
        row = table.set_index(["round", "name"]).loc[5, name]
        assert (row.value, row.low, row.high) == pytest.approx((risk.value, risk.low, risk.high))
        assert list(axes.lines[1].get_ydata()) == [own[name]["value"] for own in found.values()]


def test_comparisons_are_a_csv_in_which_names_are_no_formulae(two_keys):
    table = pd.read_csv(two_keys / "comparisons.csv").set_index(["point", "quantity", "name"])
    row, points = table.loc[4, "risk", "unseen"], analyze(two_keys).points
    assert (row.baseline, row.label) == (0, f"'{SPECIAL}, K = 4")
    assert row.value == pytest.approx(
        points[4].risk["unseen"].value - points[0].risk["unseen"].value
    )
    assert row.low < row.value < row.high < 0
    assert json.loads(row.changes) == {"strategy.name": ["fedavg", "FedProx"]}


def test_latex_has_the_numbers_and_no_users_command(two_keys):
    text = (two_keys / "tables.tex").read_text()
    gap = analyze(two_keys).points[2].gap["participation"]
    assert re.search(rf"FedPer & 4 & .*{gap.value:.3f}\S+\({gap.low:.3f} to {gap.high:.3f}\)", text)
    assert latex.escape(SPECIAL) in text
    assert "Paired comparisons" in text
    assert re.sub("(?m)^%.*", "", text).isascii()
    assert latex.escape("\\input{x}\n%") == r"\textbackslash{}input\{x\}\textbackslash{}n\%"


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="no TeX")
def test_latex_compiles(two_keys):
    shutil.copy(two_keys / "tables.tex", ".")
    body = r"\usepackage{booktabs,graphicx}\begin{document}\input{tables}\end{document}"
    Path("paper.tex").write_text(r"\documentclass{article}" + body)
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], check=True, stdin=subprocess.DEVNULL)
    text = subprocess.check_output(["pdftotext", "-layout", "paper.pdf", "-"], text=True)
    assert "50% & #{b} $\\c" in text


def test_figures_leave_matplotlib_alone_and_embed_their_fonts(two_keys, figures):
    with matplotlib.rc_context({"pdf.fonttype": 3, "font.size": 31, "text.usetex": False}):
        before = dict(dict.items(matplotlib.rcParams))
        assert "point-0" in report.figures(write(Path("L"), point()))
        figure = figures["overlay-0"]
        figure.savefig(pdf := io.BytesIO(), format="pdf")
        assert dict(dict.items(matplotlib.rcParams)) == before
    assert b"/FontFile2" in pdf.getvalue()
    assert b"/Type3" not in pdf.getvalue()
    assert figure.get_figwidth() == 3.25
    assert len({round(axes.get_position().x0, 3) for axes in figure.axes}) == 1  # stacked
    with pytest.raises(InputError, match="width is in inches"):
        report.figures(two_keys, width=600)


def test_every_class_is_in_the_legend_and_a_missing_glyph_is_said(tmp_path, caplog):
    classes = ["_neg", "\U0010fffd", "a\x1b"]  # no font has that private character
    preview = [{"client": "a", "labels": [3, 1, 1], "records": [0]}]
    figure = report.figures(write(tmp_path, point(classes=classes, preview=preview)))["labels-0"]
    assert legend(figure) == ["_neg", classes[1], r"a\x1b"]
    assert [record.code for record in caplog.records if record.name == "fedcmi"] == ["missing-font"]
    assert classes[1] in caplog.text


def test_another_font_gives_what_ours_lacks(tmp_path, caplog):
    name = "a\N{SCRIPT SMALL G}"  # which matplotlib's STIX has
    preview = [{"client": "a", "labels": [3, 1], "records": [0]}]
    figures = report.figures(write(tmp_path, point(classes=[name, "b"], preview=preview)))
    assert len(figures["labels-0"].legends[0].get_texts()[0].get_fontfamily()) == 2
    assert not [record for record in caplog.records if record.name == "fedcmi"]


def test_new_names_reach_everything_and_train_nothing(blank):
    study = {"design": {"runs": 2}, "population": {"clients": 2, "samples": 2}}
    study |= {"train": {"rounds": 1}, "sweep": [{"train.lr": [0.1, 0.2]}]}
    options = {"out": "L", "engine": "local", "quiet": True}
    fedcmi_flwr.run(study | {"names": {"train": {"lr": "rate"}}}, report=False, **options)
    assert [p.label for p in analyze("L").points] == ["rate = 0.1", "rate = 0.2"]
    trained = {file: file.stat().st_mtime_ns for file in Path("L/runs").rglob("*.npz")}
    names = {"train.lr = 0.1": "Slow", "train.lr=0.2": "Fast"}
    analysis = fedcmi_flwr.run(study, set={"names": names}, **options)
    assert {file: file.stat().st_mtime_ns for file in trained} == trained
    terminal.show(analysis, console := Console(file=io.StringIO(), width=200))
    files = "report.html", "tables.tex", "curves.csv", "comparisons.csv"
    for text in (console.file.getvalue(), *(Path("L", name).read_text() for name in files)):
        assert "Slow" in text
        assert "Fast" in text


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("ours", "should be a table"),
        ({"fedavg": 3}, "one line of text"),
        ({"fedavg": "a\nb"}, "one line of text"),
        ({"fedavg": "FedPer"}, "would both be called 'FedPer'"),
    ],
)
def test_names_that_cannot_be_used_are_refused(names, words):
    with pytest.raises(InputError, match=words):
        read_study({"sweep": [{"strategy.name": STRATEGIES}], "names": names}, {})


def test_the_ready_studies_use_all_their_names():
    labels = {}
    for name in ready_studies():
        file = read_study(name, {})
        settings, panels = [p.settings for p in file.points], [vars(p) for p in file.panels]
        names = Names.of(file.names, settings)
        assert not file.idle_names()
        labels[name] = names.of_points(settings, panels)
    assert labels["methods"] == ["SGD", "SCAFFOLD", "SAM", "Momentum", "Adam"]
    assert labels["hospitals"] == ["federated", "alone", "pooled"]


def test_named_points_of_several_sweeps_share_a_figure(tmp_path):
    settings = [(False, "sgd"), (True, "sgd"), (False, "sam")]
    points = [point({"train.centralized": a, "method.name": b}) for a, b in settings]
    keys = {"train.centralized": [0, 1], "method.name": [0, 2]}
    panels = [{"keys": [key], "points": members} for key, members in keys.items()]
    names = {"sgd": "A", "train.centralized = false": "A", "train.centralized = true": "B"}
    ledger = named(write(tmp_path, *points, panels=panels), names | {"sam": "C"})
    ticks = report.figures(ledger)["points"].axes[0].get_yticklabels()
    assert [tick.get_text() for tick in ticks] == ["A", "B", "C"]


def curve(early, late, *, untrained=0.0, **facts):
    """A point whose one loss is the same in every role, so that it has no gaps."""

    def make(run):
        noise = np.random.default_rng(run.index).normal(0, 0.002, (2, len(run.table.role)))
        return {"error": (np.array([[early], [late]]) + noise).astype(np.float32)}

    entry, runs = with_losses(point(**facts), {"error": [0.0, None]}, make)
    return entry, [replace(run, untrained=untrained) for run in runs]


@pytest.mark.parametrize(
    ("early", "late", "note", "warning"),
    [
        (0.84, 0.78, False, True),
        (0.4, 0.2, True, False),
        (0.11, 0.09, False, False),
        (0.6, 0.6, False, False),
    ],
)
def test_a_model_that_is_still_learning_is_revealed(tmp_path, early, late, note, warning):
    (result,) = analyze(write(tmp_path, curve(early, late, trivial={"error": 0.9}))).points
    assert ("still-learning" in result.codes, "undertrained" in result.codes) == (note, warning)


@pytest.mark.parametrize(("untrained", "warning"), [(2.02, True), (3.0, False)])
def test_an_own_loss_that_barely_fell_is_revealed(tmp_path, untrained, warning):
    own = with_keys(curve(2.0, 2.0, untrained=untrained), {"model.losses": "a.py:f"})
    (result,) = analyze(write(tmp_path, own)).points
    assert ("undertrained" in result.codes) == warning


@pytest.mark.parametrize("limit", [100, 30_000, 100_000])  # a table, a figure, the page
def test_a_full_disk_leaves_the_earlier_report_and_export_whole(tmp_path, blank, limit):
    resource = pytest.importorskip("resource")
    ledger = write(tmp_path / "L", point())
    report.write(ledger)
    export(ledger, "out.npz")
    before, usual = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
        with pytest.raises(InputError, match=r"cannot write .*\.(csv|png|html): File too large"):
            report.write(ledger, loss="cross_entropy")
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, usual[1]))
        with pytest.raises(InputError, match=r"cannot write .*out\.npz: File too large"):
            export(ledger, "out.npz", loss="cross_entropy")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert contents(tmp_path) == before


def test_no_output_takes_the_place_of_a_ledgers_file_or_an_input(tmp_path):
    for name in ("data.npz", "study.toml"):
        Path(name).write_text("precious")
    ledger = write(Path("L"), with_keys(point(), {"data.source": str(tmp_path / "data.npz")}))
    write(Path("other"), point())
    Path("L/runs").rename("moved")
    links = {"L/runs": "../moved", "alias": "L", "a.npz": "L/manifest.json", "b.npz": "a.npz"}
    for link, target in (links | {"c.npz": "L/checkpoint.npz", "d.npz": "data.npz"}).items():
        Path(link).symlink_to(target)
    os.link("L/manifest.json", "hard.npz")
    before = contents(tmp_path)
    for file in (
        *("L/manifest.json", "L/checkpoint.npz", "L/.lock", "L/report.html", "L/results.csv"),
        *("L/runs/point-0/run-00099.npz", "alias/runs/point-0/run-00099.npz", "other/../L/.lock"),
        *("moved/point-0/run-00000.npz", "other/manifest.json", "a.npz", "b.npz", "c.npz"),
        *("hard.npz", "data.npz", "d.npz", "study.toml"),
    ):
        with pytest.raises(InputError, match="Name another"):
            export(ledger, file)
    with pytest.raises(InputError, match="part of the ledger"):
        fedcmi_flwr.fit("quickstart", "L/checkpoint.npz")
    with pytest.raises(InputError, match="part of the ledger"):
        fedcmi_flwr.run({"train": {"rounds": 1}}, out="other/runs/point-1", engine="local")
    assert contents(tmp_path) == before
    Path("link.npz").symlink_to("L/mine.npz")
    for _ in range(2):
        export(ledger, "link.npz")
    assert analyze("L/mine.npz").points[0].risk == analyze(ledger).points[0].risk
