"""Ledgers written by each release open, resume and grow, to the losses that it gave."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import stored_studies
from studies import losses

import fedcmi_flwr

STORED = Path(stored_studies.__file__).with_name("1")


def stored(name, *, without=()):
    shutil.copytree(STORED / name, "ledger")
    for run in without:
        Path(f"ledger/runs/point-0/run-{run:05d}.npz").unlink()
    return Path("ledger")


def same_losses(ledger, name):
    # Another processor rounds differently, and a few rounds magnify that.
    np.testing.assert_allclose(losses(ledger), losses(STORED / name), atol=1e-4)


@pytest.mark.parametrize("folder", sorted(STORED.iterdir()), ids=lambda folder: folder.name)
def test_every_stored_ledger_opens_and_is_left_as_it_was(folder):
    manifest = stored(folder.name) / "manifest.json"
    before = manifest.read_bytes()
    points = fedcmi_flwr.analyze("ledger").points
    assert len(points) == len(json.loads(before)["points"])
    assert sum(p.runs + p.diverged for p in points) == len(list(folder.glob("runs/*/*.npz")))
    assert manifest.read_bytes() == before


@pytest.mark.parametrize("name", stored_studies.SOUND)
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
