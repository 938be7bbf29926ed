"""fedcmi replaces only what it wrote, and nobody but its user can read what it writes."""

import os
from pathlib import Path

import numpy as np
import pytest
from studies import SMALL, train

import fedcmi_flwr
from fedcmi_flwr import InputError


@pytest.fixture(scope="module")
def ledger(tmp_path_factory):
    return train(out=tmp_path_factory.mktemp("files") / "ledger").path


def test_export_replaces_its_own_file_and_no_other(ledger):
    for _ in range(2):
        fedcmi_flwr.export(ledger, "out.npz")
    np.savez("data.npz", x=np.eye(3))
    np.savez("edited.npz", **np.load("out.npz"))
    Path("notes.txt").write_text("mine")
    Path("link.npz").symlink_to("data.npz")
    for name in "data.npz", "edited.npz", "notes.txt", "link.npz":
        before = Path(name).read_bytes()
        with pytest.raises(InputError, match=name):
            fedcmi_flwr.export(ledger, name)
        assert Path(name).read_bytes() == before


def test_a_report_replaces_its_own_files_and_no_other(ledger):
    file, table = fedcmi_flwr.export(ledger, "losses.npz"), Path("losses-report/results.csv")
    table.parent.mkdir()
    table.write_text('"point",mine')
    with pytest.raises(InputError, match=r"results\.csv"):
        fedcmi_flwr.report.write(file)
    assert [path.name for path in table.parent.rglob("*") if path.is_file()] == [table.name]
    assert table.read_text() == '"point",mine'

    table.unlink()
    for _ in range(2):
        fedcmi_flwr.report.write(file)
    table.write_text(edited := table.read_text() + "my own row")
    with pytest.raises(InputError, match=r"results\.csv"):
        fedcmi_flwr.report.write(file)
    assert table.read_text() == edited


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_only_the_owner_can_read_what_is_written():
    umask = os.umask(0o022)
    try:
        Path("ledger").mkdir()
        keys = {"evaluate.weights": "first"}
        fedcmi_flwr.run(SMALL, set=keys, out="ledger", engine="local", quiet=True)
        fedcmi_flwr.export("ledger", "losses.npz")
        fedcmi_flwr.fit(SMALL, "model.npz", quiet=True)
    finally:
        os.umask(umask)
    paths = list(Path().rglob("*"))
    assert Path("ledger/models/point-0/run-00000.npz") in paths
    assert not [path for path in paths if path.stat().st_mode & 0o077]
