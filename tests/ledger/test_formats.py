"""Ledgers written by each release open, resume and grow, to the losses that it gave."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import stored_studies
import torch
from studies import losses, train, write_clients

import fedcmi_flwr
from fedcmi_flwr.ledger import Ledger

STORED = Path(stored_studies.__file__).with_name("1")
FOLDERS = {folder.name: folder for folder in sorted(STORED.parent.glob("[0-9]/*"))}


def stored(name, *, without=()):
    shutil.copytree(FOLDERS[name], "ledger")
    for run in without:
        Path(f"ledger/runs/point-0/run-{run:05d}.npz").unlink()
    return Path("ledger")


def same_losses(ledger, name):
    if name in ("own-file", "checkpoint") and torch.__version__ < "2.14":
        pytest.skip("stored under torch 2.14, and 2.6 draws other masks for dropout")
    # Another processor rounds differently, and a few rounds magnify that.
    np.testing.assert_allclose(losses(ledger), losses(FOLDERS[name]), atol=1e-4)


@pytest.mark.parametrize("folder", FOLDERS.values(), ids=lambda folder: folder.name)
def test_every_stored_ledger_opens_and_is_left_as_it_was(folder):
    manifest = stored(folder.name) / "manifest.json"
    before = manifest.read_bytes()
    points = fedcmi_flwr.analyze("ledger").points
    assert len(points) == len(json.loads(before)["points"])
    assert sum(p.runs + p.diverged for p in points) == len(list(folder.glob("runs/*/*.npz")))
    assert manifest.read_bytes() == before


@pytest.mark.parametrize("name", stored_studies.SOUND | stored_studies.SECOND)
def test_a_stored_ledger_resumes_to_its_releases_losses_and_grows(name):
    if name == "callable" and sys.version_info[:2] != (3, 11):
        pytest.skip("a callable is known by its bytecode, which is Python 3.11's")
    ledger = stored(name, without=(2, 3))
    kept = (ledger / "runs/point-0/run-00000.npz").read_bytes()
    stored_studies.run(name, ledger)
    same_losses(ledger, name)
    assert stored_studies.run(name, ledger, {"design.runs": 6}).points[0].runs == 6
    assert (ledger / "runs/point-0/run-00000.npz").read_bytes() == kept


def test_a_stored_checkpoint_goes_on_from_its_round(capsys):
    stored_studies.run("checkpoint", stored("checkpoint-stopped"), quiet=False)
    assert capsys.readouterr().err.count("Training, round") == 1
    same_losses("ledger", "checkpoint")


def warnings_of(ledger):
    return " ".join(n.text for n in fedcmi_flwr.analyze(ledger).points[0].notes if n.warning)


@pytest.mark.parametrize("name", ["private-cnn", "private-patches"])
def test_a_ledger_of_wrong_private_gradients_warns_and_takes_no_more_runs(name):
    assert "gradients" in warnings_of(stored(name))
    with pytest.raises(fedcmi_flwr.InputError, match="takes no more runs"):
        stored_studies.run(name, "ledger", {"design.runs": 6})
    with pytest.raises(fedcmi_flwr.InputError, match="takes no more runs"):
        stored_studies.run(name, "ledger", {"evaluate.weights": "first"})
    assert stored_studies.run(name, "ledger").points[0].privacy is None
    assert Ledger("ledger").manifest.points[0].facts.gradients == "wrong"
    same_losses("ledger", name)


def test_a_model_that_format_1_built_otherwise_is_not_mixed_with_the_right_one():
    with pytest.raises(fedcmi_flwr.InputError, match="in place of its arguments' defaults"):
        stored_studies.run("defaults", stored("defaults", without=(3,)))


def test_a_private_model_that_format_1_got_right_is_cleared_by_resuming():
    assert "gradients" in warnings_of(stored("own-record-privacy"))
    assert stored_studies.run("own-record-privacy", "ledger").points[0].privacy.epsilon > 0
    assert "gradients" not in warnings_of("ledger")


def test_runs_that_format_1_threw_away_are_trained_again_once_the_limit_admits_them():
    with pytest.raises(fedcmi_flwr.RunError, match="4 runs diverged"):
        stored_studies.run("discarded", stored("discarded"))
    assert not Ledger("ledger").run(0, 0).losses
    assert (
        stored_studies.run("discarded", "ledger", {"train.diverged_above": 1e4}).points[0].runs == 4
    )


def test_labels_that_format_1_got_wrong_are_mended_as_they_are_read():
    points = fedcmi_flwr.analyze(stored("mislabelled")).points
    assert [point.settings for point in points] == [
        {"privacy.noise": 0.25, "train.lr": lr} for lr in (0.1, 0.2)
    ]


def test_a_later_releases_facts_are_kept_and_a_pool_is_stored_once():
    keys = write_clients("d.npz", [15] * 10) | {"sweep": [{"train.lr": [0.1, 0.2, 0.3]}]}
    file = train(keys).path / "manifest.json"
    manifest = json.loads(file.read_text())
    assert json.dumps(manifest["lists"]).count('"c7"') == 1
    manifest["points"][0]["facts"]["weather"] = "fair"
    file.write_text(json.dumps(manifest))
    assert len(train(keys).manifest.points[2].facts.pool) == 10
    assert json.loads(file.read_text())["points"][0]["facts"]["weather"] == "fair"
