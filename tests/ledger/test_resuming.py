"""A ledger survives whatever happens to the process that writes it."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Error, Message
from studies import SMALL, Stack, losses, train, weights, write_clients

import fedcmi_flwr
from fedcmi_flwr import InputError, RunError
from fedcmi_flwr.errors import NodeLostError
from fedcmi_flwr.ledger import Ledger, LedgerWriter
from fedcmi_flwr.wire.messages import pack, unpack_replies

KEYS = {"sweep": [{"train.rounds": [2, 6]}], "train.batch_size": 3}


def stop_at(stop, keys):
    def listener(event):
        if event.text == f"round {stop}":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(keys, listener=listener, checkpoint_every=0)


def resume(keys):
    events = []
    return train(keys, listener=events.append), events


@pytest.mark.parametrize("stop", [1, 3, 5])
def test_a_stopped_study_goes_on_to_the_same_losses(stop):
    stop_at(stop, KEYS)
    ledger, events = resume(KEYS)
    assert next(event.text for event in events if event.kind == "progress") == f"round {stop}"
    assert np.array_equal(losses(ledger), losses(train(KEYS, "unbroken")))
    assert not Path("ledger/checkpoint.npz").exists()


def test_a_moved_ledger_with_moved_data_takes_more_runs():
    keys = write_clients("d.npz", [15] * 10)
    written = train(keys, "first").run_file(0, 0).stat().st_mtime_ns
    shutil.move("first", "ledger")
    shutil.move("d.npz", "e.npz")
    keys |= {"data.source": "e.npz", "design.runs": 6}
    assert np.array_equal(losses(train(keys)), losses(train(keys, "unbroken")))
    assert Ledger("ledger").run_file(0, 0).stat().st_mtime_ns == written


def test_another_study_is_refused_and_nothing_is_lost():
    before = losses(train())
    with pytest.raises(InputError, match=r"train\.lr"):
        train({"train.lr": 0.2})
    assert np.array_equal(losses("ledger"), before)


def test_without_out_each_study_finds_its_own_ledger():
    names = [train({"seed": seed}, out=None).path.name for seed in (0, 1, 0)]
    assert names == ["study", "study-2", "study"]


def test_a_folder_of_other_files_is_not_taken_over():
    Path("ledger").mkdir()
    Path("ledger/report.html").write_text("mine")
    with pytest.raises(InputError, match="--out"):
        train()


def test_a_second_writer_is_refused():
    with LedgerWriter.locked(Path("ledger")), pytest.raises(InputError, match="ledger"):
        train()


@pytest.mark.parametrize("truncated", [True, False])
def test_a_damaged_run_is_named_and_redone(truncated):
    whole = losses(ledger := train())
    file = ledger.run_file(0, 1)
    sound = file.read_bytes()
    file.write_bytes(sound[:500] if truncated else sound[:60] + b"\xff" * 20 + sound[80:])
    with pytest.raises(InputError, match=r"run-00001\.npz"):
        fedcmi_flwr.analyze("ledger")
    ledger, events = resume({})
    assert any(file.name in event.text for event in events)
    assert np.array_equal(losses(ledger), whole)


def test_a_newer_format_is_refused():
    manifest = train().path / "manifest.json"
    manifest.write_text(json.dumps({"format": 4}))
    for use in (train, lambda: fedcmi_flwr.analyze("ledger")):
        with pytest.raises(InputError, match="format 4"):
            use()


@pytest.mark.parametrize("rate", [1e30, 0.9], ids=["overflows", "rises"])
def test_divergence_is_stored_as_such_and_other_points_go_on(rate):
    keys = write_clients("d.npz", [15] * 10, regression=True)
    keys |= {"model.name": "linear", "sweep": [{"train.lr": [0.01, rate]}]}
    with pytest.raises(RunError, match=r"train\.lr"):
        fedcmi_flwr.run(SMALL, set=keys, engine="local", out="ledger")
    assert [bool(run.losses) for run in Ledger("ledger").runs(1)] == [rate < 1] * 2
    good, bad = fedcmi_flwr.analyze("ledger").points
    assert (good.runs, bad.runs, bad.diverged) == (2, 0, 2)


@pytest.mark.parametrize(
    ("phase", "name", "spoil"),
    [
        ("train", "update", lambda a: a * np.nan),
        ("train", "update", lambda a: a[:, 1:]),
        ("evaluate", "loss.error", lambda a: a + 2),
        ("evaluate", "loss.cross_entropy", lambda a: -a),
        ("evaluate", "record", lambda a: a[1:]),
    ],
)
def test_a_bad_reply_names_its_node(phase, name, spoil):
    stack = Stack(nodes=2)
    deliver = stack.grid.send_and_receive

    def spoiled(messages, timeout):
        replies = deliver(messages)
        answers = unpack_replies(replies[1].content)
        answers[0].arrays[name] = spoil(answers[0].arrays[name])
        replies[1].content = pack(answers)
        return replies

    stack.grid.send_and_receive = spoiled
    with pytest.raises(RunError, match=f"node 3 .*{name.removeprefix('loss.')}"):
        getattr(stack.rounds, phase)(3)


def flaky_stack(codes):
    """Its last node answers with these error codes in turn, or for None not at all."""
    stack = Stack(nodes=2)
    deliver, codes = stack.grid.send_and_receive, list(codes)

    def flaky(messages, timeout):
        replies = deliver(messages)
        if codes:
            replies.pop()
            if (code := codes.pop(0)) is not None:
                replies.append(Message(Error(code, "gone"), reply_to=messages[-1]))
        return replies

    stack.grid.send_and_receive = flaky
    stack.rounds.connection = replace(stack.rounds.connection, timeout=1)
    return stack


def test_a_failed_delivery_is_tried_again():
    assert np.array_equal(flaky_stack([8, 0]).play(), weights(nodes=2))


@pytest.mark.parametrize(
    ("codes", "kind"),
    [([0, 0, 0], NodeLostError), ([5, 5, 5], NodeLostError), ([2], RunError), ([None], RunError)],
)
def test_a_missing_reply_stops_the_study_and_is_never_averaged_away(codes, kind):
    stack = flaky_stack(codes)
    before = stack.weights
    with pytest.raises(RunError, match="node 3") as raised:
        stack.play()
    assert raised.type is kind
    assert np.array_equal(stack.weights, before)
