"""Ledgers that each release wrote still open whole, and are never resumed or changed.

`formats/risks.json` has the risks that the last release of format 2 gave for them. In the two
`split` ledgers that never left some client out, the unseen risk is the mean of those that were.
"""

import json
import shutil
from pathlib import Path

import pytest
from studies import train, write_clients

import fedcmi_flwr
from fedcmi_flwr import InputError

STORED = Path(__file__).parents[1] / "formats"
RISKS = json.loads((STORED / "risks.json").read_text())
# Format 1 took per-record gradients in a way that was wrong for many models.
INVALID = ["1/own-record-privacy", "1/private-cnn", "1/private-patches"]


def stored(name, folder="ledger"):
    return Path(shutil.copytree(STORED / name, folder))


def contents(folder):
    return {
        file: file.read_bytes() for file in folder.rglob("*") if file.suffix in (".json", ".npz")
    }


@pytest.mark.parametrize("name", sorted(RISKS.keys() - INVALID))
def test_a_stored_ledger_gives_its_releases_risks_and_is_left_as_it_was(name):
    before = contents(ledger := stored(name))
    points = fedcmi_flwr.analyze(ledger).points
    for point, expected in zip(points, RISKS[name], strict=True):
        risks = {role: risk.value for role, risk in point.risk.items()}
        assert risks == pytest.approx(dict.fromkeys(risks) if point.diverged else expected)
    assert contents(ledger) == before


@pytest.mark.parametrize("name", INVALID)
def test_a_ledger_that_was_trained_wrongly_has_no_number(name):
    analysis = fedcmi_flwr.analyze(STORED / name)
    assert all("invalid" in point.codes for point in analysis.points)
    assert analysis.to_frame().value.isna().all()
    assert analysis.findings is None


@pytest.mark.parametrize("name", ["1/private-cnn", "2/crossval", "2/compared", "2/audit"])
def test_a_stored_ledger_gives_a_report(name):
    assert fedcmi_flwr.report.write(stored(name)).stat().st_size > 1000


@pytest.mark.parametrize("name", ["1/built-in", "2/adapted"])
def test_a_stored_ledger_exports_its_losses(name):
    (point,) = fedcmi_flwr.analyze(fedcmi_flwr.export(stored(name), "out.npz")).points
    assert {role: risk.value for role, risk in point.risk.items()} == pytest.approx(RISKS[name][0])


def test_a_new_report_replaces_an_earlier_releases_and_nothing_else():
    ledger = stored("2/compared")
    (ledger / "figures").mkdir()
    earlier = {"report.html": "fedcmi", "results.csv": '"point",', "figures/records-0.png": "raw"}
    users = {"notes.csv": '"point",', "figures/mine.png": "mine"}
    for name, text in (earlier | users).items():
        (ledger / name).write_text(text)
    fedcmi_flwr.report.write(ledger)
    assert len((ledger / "results.csv").read_text()) > 100
    assert not (ledger / "figures/records-0.png").exists()
    assert {name: (ledger / name).read_text() for name in users} == users


@pytest.mark.parametrize("name", ["1/sweep", "2/vectorized"])
def test_an_older_format_is_not_resumed(name):
    before = contents(ledger := stored(name, "ledgers/study"))
    with pytest.raises(InputError, match=f"format {name[0]}.*--out"):
        train(out=ledger)
    assert train(out=None).path.name == "study-2"
    assert contents(ledger) == before


def test_labels_that_format_1_got_wrong_are_mended_as_they_are_read():
    points = fedcmi_flwr.analyze(stored("1/mislabelled")).points
    assert [point.settings for point in points] == [
        {"privacy.noise": 0.25, "train.lr": lr} for lr in (0.1, 0.2)
    ]


def test_a_pool_is_stored_once():
    keys = write_clients("d.npz", [15] * 10) | {"sweep": [{"train.lr": [0.1, 0.2, 0.3]}]}
    ledger = train(keys)
    assert (
        json.dumps(json.loads((ledger.path / "manifest.json").read_text())["lists"]).count('"c7"')
        == 1
    )
    assert len(ledger.manifest.points[2].facts.pool) == 10
