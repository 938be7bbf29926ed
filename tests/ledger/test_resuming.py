"""A ledger survives whatever happens to the process that writes it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Error, Message
from studies import SMALL, Stack, losses, train, write_clients

import fedcmi_flwr
from fedcmi_flwr import InputError, RunError
from fedcmi_flwr.ledger import Ledger, LedgerWriter
from fedcmi_flwr.strategies.exchange import exchange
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
    with pytest.raises(InputError, match=r"its train\.lr is 0\.3, not 0\.2"):
        train({"train.lr": 0.2})
    assert np.array_equal(losses("ledger"), before)


def test_without_out_each_study_finds_its_own_ledger():
    names = [train({"seed": seed}, out=None).path.name for seed in (0, 1, 0)]
    assert names == ["study", "study-2", "study"]


def test_a_folder_of_other_files_is_not_taken_over():
    Path("ledger").mkdir()
    Path("ledger/report.html").write_text("mine")
    with pytest.raises(InputError, match="holds other files"):
        train()


def test_a_second_writer_is_refused():
    with LedgerWriter.locked(Path("ledger")), pytest.raises(InputError, match="another fedcmi"):
        train()


@pytest.mark.parametrize("truncated", [True, False])
def test_a_damaged_run_is_named_and_redone(truncated):
    whole = losses(ledger := train())
    file = ledger.run_file(0, 1)
    sound = file.read_bytes()
    file.write_bytes(sound[:500] if truncated else sound[:60] + b"\xff" * 20 + sound[80:])
    with pytest.raises(InputError, match=r"run-00001\.npz is damaged"):
        fedcmi_flwr.analyze("ledger")
    ledger, events = resume({})
    assert any(file.name in event.text for event in events)
    assert np.array_equal(losses(ledger), whole)


def test_a_newer_format_is_refused():
    manifest = train().path / "manifest.json"
    manifest.write_text(json.dumps({"format": 4}))
    for use in (train, lambda: fedcmi_flwr.analyze("ledger")):
        with pytest.raises(InputError, match=r"format 4.*Upgrade"):
            use()


@pytest.mark.parametrize(("rate", "reason"), [(1e30, "overflowed in round 1"), (0.9, "loss rose")])
def test_divergence_is_stored_as_such_and_other_points_go_on(rate, reason):
    keys = write_clients("d.npz", [15] * 10, regression=True)
    keys |= {"model.name": "linear", "sweep": [{"train.lr": [0.01, rate]}]}
    with pytest.raises(RunError, match=f"At train.lr = .*: 2 runs diverged .*{reason}"):
        fedcmi_flwr.run(SMALL, set=keys, engine="local", out="ledger")
    assert [bool(run.losses) for run in Ledger("ledger").runs(1)] == [rate < 1] * 2
    good, bad = fedcmi_flwr.analyze("ledger").points
    assert (good.runs, bad.runs, bad.diverged) == (2, 0, 2)


@pytest.mark.parametrize(
    ("phase", "name", "spoil", "message"),
    [
        ("train", "update", lambda a: a * np.nan, "NaN or infinity in update"),
        ("train", "update", lambda a: a[:, 1:], "update of shape"),
        ("evaluate", "loss.error", lambda a: a + 2, "error out of range"),
        ("evaluate", "loss.cross_entropy", lambda a: -a, "cross_entropy out of range"),
        ("evaluate", "record", lambda a: a[1:], "record of shape"),
    ],
)
def test_a_bad_reply_names_its_node(phase, name, spoil, message):
    stack = Stack(nodes=2)
    sent = stack.messages(phase, 3)
    replies = stack.grid.send_and_receive(sent)
    answers = unpack_replies(replies[1].content)
    answers[0].arrays[name] = spoil(answers[0].arrays[name])
    replies[1].content = pack(answers)
    with pytest.raises(RunError, match=f"node 3 sent a bad reply: {message}"):
        getattr(stack.strategy, f"aggregate_{phase}")(3, replies)


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        ([8, 0], None),
        ([0, 0, 0], "was lost"),
        ([5], "was lost"),
        ([2], "failed"),
        ([None], "answer"),
    ],
)
def test_a_missing_reply_is_retried_or_stops_the_study(codes, message):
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
    sent = stack.messages()
    if message is None:
        assert len(exchange(stack.grid, sent, stack.strategy.placement.name, 1)) == 2
    else:
        with pytest.raises(RunError, match=f"node 3 .*{message}"):
            exchange(stack.grid, sent, stack.strategy.placement.name, 1)


def test_the_strategy_itself_never_averages_without_a_node():
    stack = Stack(nodes=2)
    replies = stack.grid.send_and_receive(stack.messages())
    with pytest.raises(RunError, match="node 3 gave no answer"):
        stack.strategy.aggregate_train(1, replies[:1])
