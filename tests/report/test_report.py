import io
import json

import numpy as np
import pandas as pd
import pytest
from ledgers import (
    diverged,
    personalised,
    point,
    pool_point,
    split_run,
    with_keys,
    with_losses,
    write,
)
from matplotlib.figure import Figure
from rich.console import Console

from fedcmi_flwr import report
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.report import terminal
from fedcmi_flwr.report.answer import answer
from fedcmi_flwr.results import analyze

HOSTILE = ["=1+1", "<script>alert(1)</script>", "[red]x[/]", r"$\bad$", "007", "学校"]
POOL = [*HOSTILE, *"abcdef"]
PREVIEW = [{"client": name, "labels": [3, 1], "records": [0, 1]} for name in HOSTILE]


@pytest.fixture
def drafts(monkeypatch):
    """Draw each figure once, small and without layout. The rest is most of a report's time."""
    save = Figure.savefig

    def draft(figure, file, **options):
        figure.set_layout_engine(None)
        if options["format"] == "png":
            save(figure, file, dpi=30, **options)

    monkeypatch.setattr(Figure, "savefig", draft)


def printed(show, result, **options):
    console = Console(file=io.StringIO(), width=80)
    show(result, console, **options)
    return console.file.getvalue()


def shown(ledger, **options):
    return " ".join(printed(terminal.show, analyze(ledger), **options).split())


def page(ledger, **options):
    return report.write(ledger, **options).read_text("utf-8")


def figures(ledger):
    names = {
        kind: {f.stem for f in ledger.glob(f"figures/*.{kind}")} for kind in ("png", "pdf", "svg")
    }
    assert names["png"] == names["pdf"] == names["svg"]
    return names["png"]


def test_a_row_fits_on_one_line_and_the_default_is_short(tmp_path):
    sizes = [{"population.clients": K, "population.samples": n} for K, n in [(100, 5), (5, 100)]]
    analysis = analyze(write(tmp_path, *map(point, sizes)))
    text = printed(terminal.show, analysis)
    first = analysis.points[0]
    cells = [f"{risk.value:.3f}" for risk in first.risk.values()]
    for name in ("participation", "out_of_sample"):
        gap = first.gap[name]
        cells += f"{gap.value:.3f} ({gap.low:.3f} to {gap.high:.3f})".split()
    assert ["100", "5", *cells] in [line.split() for line in text.splitlines()]
    assert text.index(answer(analysis).headline[:40]) < text.index(
        " ".join(cells[3:7]), text.index("─")
    )
    assert "moment" not in text
    assert "moment" in printed(terminal.show, analysis, all_bounds=True)


def test_users_text_is_never_markup(tmp_path):
    names = ["[/bold]a rather long name.py:build", "[red]x\x1b[2J"]
    text = shown(
        write(tmp_path, *(point({"model.name": n}, warnings=[Remark("a", "[/]")]) for n in names))
    )
    assert r"1 [red]x\x1b[2J" in text
    assert "\x1b" not in text
    assert "Warning: [/]" in text


def test_a_comparison_of_strategies_with_hostile_client_names(tmp_path):
    facts = {"sampling": "pool", "pool": POOL, "preview": PREVIEW, "classes": ["$a", "b$"]}
    facts |= {"features": ["age", "a<b"], "left_out": ["tiny"]}
    points = [
        point({"strategy.name": name}, kind="mirror", rates=(0.05, 0.15, unseen), **facts)
        for name, unseen in (("fedavg", 0.4), ("FedProx", 0.2))
    ]
    write(tmp_path, *points)
    html = page(tmp_path)
    change = analyze(tmp_path).comparisons[0].gap["participation"]
    assert f"<td>{change.value:.3f} ({change.low:.3f} to {change.high:.3f})</td>" in html
    for words in ("age, a&lt;b", "<dd>tiny</dd>", "a pool of 12"):
        assert words in html
    assert "<script" not in html
    assert html.count("src=") == html.count('src="data:image/png') == 9
    assert figures(tmp_path) == {
        "differences",
        "sweep-0",
        "learning",
        "rounds",
        "clients",
        "clients-paired",
        "labels-0",
        "sites-0",
        "sites-1",
    }
    assert set(pd.read_csv(tmp_path / "clients.csv").client) == {"'=1+1", *POOL[1:]}
    results = pd.read_csv(tmp_path / "results.csv").set_index(["strategy.name", "quantity", "name"])
    expected = analyze(tmp_path).points[1].gap["total"].value
    assert results.value["FedProx", "gap", "total"] == pytest.approx(expected)


@pytest.mark.usefixtures("drafts")
def test_the_paper_design_shows_both_estimators_and_privacy_its_limits(tmp_path):
    points = [
        point(
            {"privacy.noise": 1 / mu},
            kind="paper",
            privacy={"level": "record", "delta": 0.01, "mu": mu},
        )
        for mu in (0.5, 1.0)
    ]
    html = page(write(tmp_path, *points))
    for words in ("(pooled estimator)", "(paper estimator)", "sqrt over pooled", "0.383"):
        assert words in html
    assert "privacy-0" in figures(tmp_path)
    results = pd.read_csv(tmp_path / "results.csv").query("point == 0 and name == 'fast'")
    assert results.estimator.tolist() == ["pooled", "paper"]


@pytest.mark.usefixtures("drafts")
def test_an_audit_names_who_leaks_and_shows_their_records(tmp_path):
    facts = {"pool": POOL, "preview": PREVIEW, "classes": ["a", "b"]}
    entry, runs = point(kind="audit", runs=64, rates=(0.2, 0.2, 0.2), **facts)
    for run in runs:
        trained = (run.table.record == 17) & (run.table.role == 0)
        run.losses["cross_entropy"][:, run.table.record == 17] = 9
        run.losses["cross_entropy"][:, trained] = 0
    owner = POOL[runs[0].table.client[runs[0].table.record == 17][0]]
    analysis = analyze(write(tmp_path, (entry, runs)))
    audit = json.loads(json.dumps(analysis.to_dict(), allow_nan=False))["points"][0]["audit"]
    top = audit["records"][0]
    assert (top["record"], top["client"], top["flagged"], top["auc"]) == (17, owner, True, 1)
    assert "needs 400 runs" in shown(tmp_path)

    asked = []

    def images(at, records):
        asked.append(records[0])
        return np.zeros((len(records), 3, 4, 4), np.uint8)

    html = page(tmp_path, images=images)
    assert audit["flagged"]["records"] == 1
    assert "1 of 240" in html
    assert 'data-code="audit-is-no-proof"' in html
    assert 17 in asked
    assert {"records-0", "records-exposed-0"} <= figures(tmp_path)


@pytest.mark.usefixtures("drafts")
def test_a_report_may_be_of_another_loss(tmp_path):
    html = page(write(tmp_path, point(warnings=[Remark("a", "`<b>`")])), loss="cross_entropy")
    assert set(pd.read_csv(tmp_path / "results.csv").loss) == {"cross_entropy"}
    assert "<dt>train.rounds</dt> <dd>10</dd>" in " ".join(html.split())
    assert "<code>&lt;b&gt;</code>" in html


@pytest.mark.usefixtures("drafts")
def test_a_split_has_gaps_and_no_bounds(tmp_path):
    entry, _ = point(kind="split", runs=2)
    html = page(write(tmp_path, (entry, [split_run(0), split_run(1, (0.5, 0.5))])))
    assert "weighted by client size" in html
    assert 'data-code="no-supersample"' in html
    assert "Information and bounds" not in html


@pytest.mark.usefixtures("drafts")
def test_points_without_runs_are_said_first(tmp_path):
    calm, (entry, runs) = (point({"train.lr": lr}) for lr in (0.1, 100.0))
    wild = entry, [diverged(run) for run in runs]
    html = page(write(tmp_path / "some", calm, wild))
    assert html.index('data-code="diverged"') < html.index("<h2>")
    assert "<img" not in page(write(tmp_path / "none", wild, (calm[0], [])))
    assert pd.read_csv(tmp_path / "none" / "results.csv").value.isna().all()
    assert "diverged" in shown(tmp_path / "none")


@pytest.mark.usefixtures("drafts")
def test_a_pools_split_has_its_clients_in_the_figures_and_the_csv(tmp_path):
    def loss(rng, client, role):
        return client / 10

    write(tmp_path, *(pool_point([5, 9, 40], loss, {"train.lr": lr}) for lr in (1, 2)))
    page(tmp_path)
    assert "clients-paired" in figures(tmp_path)
    table = pd.read_csv(tmp_path / "clients.csv")
    pd.testing.assert_frame_equal(table, analyze(tmp_path).clients(), check_dtype=False)
    assert len(table) == 2 * 3 * 3


@pytest.mark.usefixtures("drafts")
def test_the_shared_model_stands_beside_the_adapted_one(tmp_path):
    plain = with_keys(point(), {"evaluate.adapt": 0}, swept=True)
    keys = {"model.personal": ["head.*"], "train.clip": 1.5, "data.text": "review"}
    adapted = with_keys(with_keys(personalised(point()), keys), {"evaluate.adapt": 3}, swept=True)
    html, text = page(write(tmp_path / "mixed", plain, adapted)), shown(tmp_path / "mixed")
    unseen = analyze(tmp_path / "mixed").points[0].risk["unseen"].value
    _, _, rest = text.partition("The shared model, without")
    assert rest.partition("Paired")[0].count(f" {unseen:.3f} ") == 1
    for words in (
        "The shared model, without",
        "head.*",
        "<dd>0; 3</dd>",
        "<dd>1.5;",
        "<dd>review;",
    ):
        assert words in html
    alone = shown(write(tmp_path / "alone", adapted))
    assert "Results for 0-1 error of the model as each client adapts it" in alone
    assert f"and the shared model's is {unseen:.3f}" in alone
    assert "0-1 error of the shared model," in page(tmp_path / "mixed", loss="shared.error")
    assert "shared model" not in page(write(tmp_path / "plain", plain))


@pytest.mark.usefixtures("drafts")
@pytest.mark.parametrize("name", ["error", *HOSTILE[:4]])
def test_an_own_losss_name_stays_text(tmp_path, name):
    def make(run):
        return {name: -run.losses["cross_entropy"]}

    own = with_losses(point(kind="audit"), {name: [None, None]}, make)
    html, text = (
        page(write(tmp_path, with_keys(own, {"model.losses": "/a/b.py:f"}))),
        shown(tmp_path),
    )
    assert f"Results for {name}, K = 6" in text
    assert f"how well the {name} tells" in text
    assert "0-1" not in html + text
    assert "<script" not in html
    assert "<dd>b.py:f</dd>" in html
    assert set(pd.read_csv(tmp_path / "results.csv").loss) == {"'" * (name[0] == "=") + name}


@pytest.mark.usefixtures("drafts")
def test_sweeps_over_methods_and_optimizers_are_readable(tmp_path):
    tables = [{"name": "sgd", "options": {}}, {"name": "sam", "options": {"rho": 0.05}}]
    points = [with_keys(point(), {"method": table}, swept=True) for table in tables]
    usual = {"optimizer": {"name": "SGD", "options": {}}}
    html = page(write(tmp_path, *(with_keys(each, usual) for each in points)))
    assert '<td class="label">sam (rho = 0.05)</td><td class="label">sgd</td>' in html
    assert "<dd>sam; otherwise the default</dd>" in html
    assert "optimizer.name" not in html


def test_two_keys_of_one_name_are_two_columns(tmp_path):
    keys = [{"train.clip": clip, "privacy.clip": 10 * clip} for clip in (1, 2)]
    text = shown(write(tmp_path, *(with_keys(point(), own, swept=True) for own in keys)))
    assert "train.clip privacy.clip" in text
