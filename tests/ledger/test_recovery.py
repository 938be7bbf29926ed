"""The ways on after memory has run out, or a manifest is lost."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from studies import job, losses, train

import fedcmi_flwr
from fedcmi_flwr import InputError, RunError
from fedcmi_flwr.api import dry_run
from fedcmi_flwr.clients.node import Node
from fedcmi_flwr.errors import NodeLostError
from fedcmi_flwr.strategies.rounds import Rounds

KEYS = {"design.runs": 6, "train.rounds": 4, "strategy.name": "FedAdam"}
TORCH = RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes")
WINDOWS = RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes.")


def limit(monkeypatch, runs, error):
    """From round 3 on, a node fails on more than so many runs. It lists each exchange's size."""
    reply, seen = Node.reply, []

    def limited(self, requests, *, training):
        count = len({request.run for request in requests})
        if count > runs and requests[0].round >= 3:
            raise error
        seen.extend([(requests[0].round, count)] * training)
        return reply(self, requests, training=training)

    monkeypatch.setattr(Node, "reply", limited)
    return seen


@pytest.mark.parametrize(
    "error", [MemoryError(), TORCH, WINDOWS], ids=["Python", "torch", "Windows"]
)
def test_a_refused_allocation_halves_the_stack_and_no_round_is_trained_twice(monkeypatch, error):
    whole = losses(train(KEYS, "whole"))
    seen = limit(monkeypatch, 2, error)
    ledger = train(KEYS)
    np.testing.assert_allclose(losses(ledger), whole, atol=1e-5)
    assert sum(count for _, count in seen) == 6 * 4
    assert max(count for round_, count in seen if round_ >= 3) <= 2
    assert not list(ledger.path.glob("checkpoint*"))


def test_a_single_run_that_does_not_fit_says_so(monkeypatch):
    limit(monkeypatch, 0, MemoryError())
    with pytest.raises(RunError, match=r"--memory|--nodes"):
        train(KEYS)


def test_the_advised_memory_divides_the_checkpoint_and_survives_another_stop(monkeypatch):
    whole, play = losses(train(KEYS, "whole")), Rounds.play

    def killed(rounds, round_):
        if round_ == 3 and len(rounds.stack) > 4:
            raise NodeLostError("node 2 was lost")
        play(rounds, round_)

    def stop(event):
        if event.text == "round 3":
            raise KeyboardInterrupt

    monkeypatch.setattr(Rounds, "play", killed)
    with pytest.raises(RunError, match="--memory") as raised:
        train(KEYS, memory=0.0008)
    memory = float(re.search(r"--memory ([\d.e-]+)", str(raised.value))[1])
    with pytest.raises(KeyboardInterrupt):
        train(KEYS, listener=stop, memory=memory)
    seen = limit(monkeypatch, 6, None)
    np.testing.assert_allclose(losses(train(KEYS)), whole, atol=1e-5)
    assert sum(count for _, count in seen) == 6 * 2


@pytest.mark.parametrize("text", [None, "", '{"format": 2, "poi', "[]", '{"format":2,"points":[]}'])
def test_the_same_study_rebuilds_a_lost_manifest_and_another_may_not(text):
    keys = {"sweep": [{"train.lr": [0.1, 0.2]}]}
    file = (ledger := train(keys)).path / "manifest.json"
    before, written = file.read_bytes(), ledger.run_file(1, 1).stat().st_mtime_ns
    file.unlink() if text is None else file.write_text(text)
    with pytest.raises(InputError, match="manifest"):
        fedcmi_flwr.analyze("ledger")
    for other in ({"train.lr": 0.1}, keys | {"seed": 1}):
        with pytest.raises(InputError, match="--out"):
            train(other)
    train(keys)
    assert (file.read_bytes(), ledger.run_file(1, 1).stat().st_mtime_ns) == (before, written)


def test_runs_of_format_1_cannot_rebuild_it_and_a_strangers_manifest_is_kept():
    shutil.copytree(Path(__file__).parents[1] / "formats" / "1" / "sweep", "ledger")
    Path("ledger/manifest.json").unlink()
    with pytest.raises(InputError, match="--out"):
        train({"sweep": [{"train.rounds": [2, 6]}], "train.batch_size": 3})
    Path("site").mkdir()
    Path("site/manifest.json").write_text('{"name": "my site"}')
    with pytest.raises(InputError, match="--out"):
        train(out="site")
    assert "my site" in Path("site/manifest.json").read_text()


def test_without_out_a_damaged_ledger_waits_for_its_own_study_and_blocks_no_other():
    (train(out=None).path / "manifest.json").write_text("{")
    Path("ledgers/study-2").write_text("a file")
    Path("ledgers/study-3").mkdir()
    Path("ledgers/study-3/manifest.json").write_text('{"format": 99}')
    assert train({"seed": 1}, out=None).path.name == "study-4"
    assert "0 to train" in dry_run(job(), lambda event: None)
    assert train(out=None).path.name == "study"


def test_fit_replaces_its_own_file_and_no_other_with_a_description():
    np.savez("notes.npz", description="my measurements")
    with pytest.raises(InputError, match=r"notes\.npz"):
        fedcmi_flwr.fit("quickstart", "notes.npz")


def test_a_fit_that_fails_promises_no_resuming(monkeypatch):
    limit(monkeypatch, 0, RunError("cheese"))
    with pytest.raises(RunError, match=r"cheese$"):
        fedcmi_flwr.fit("quickstart", "model.npz", point=0, quiet=True)
