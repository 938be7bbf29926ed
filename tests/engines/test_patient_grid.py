"""What Flower's grid does when a node has left, a message is too large, or a node is slow."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from flwr.app import Message, RecordDict
from studies import job

from fedcmi_flwr import InputError, RunError
from fedcmi_flwr.engines import patient_grid
from fedcmi_flwr.engines.submit import write_app
from fedcmi_flwr.errors import NodeLostError
from fedcmi_flwr.strategies.exchange import exchange
from fedcmi_flwr.study.code import load, pack_code
from fedcmi_flwr.wire.internals import stamp


def send(push, timeout=None, heard=None):
    """With a timeout ask node 2, which never answers, and otherwise node 3, which has left."""

    def push_messages(messages):
        for message in messages:
            stamp(message)
        return push(messages)

    flowers = SimpleNamespace(
        push_messages=push_messages, pull_messages=lambda ids: [], get_node_ids=lambda: [2]
    )
    grid = patient_grid.PatientGrid(
        flowers, "site {}".format, ([] if heard is None else heard).append
    )
    nodes = [2] if timeout else [3]
    return exchange(
        grid, [Message(RecordDict(), n, "train") for n in nodes], "site {}".format, timeout
    )


def test_a_node_that_has_unregistered_is_named(monkeypatch):
    monkeypatch.setattr(patient_grid, "GRACE_SECONDS", 0)
    with pytest.raises(NodeLostError, match="site 3"):
        send(lambda messages: [""])


def test_a_message_that_is_too_large_is_no_timeout():
    with pytest.raises(RunError, match="413"):
        send(lambda messages: [])


def test_a_slow_node_is_named_while_it_is_awaited(monkeypatch):
    monkeypatch.setattr(patient_grid, "NOTE_SECONDS", 0.1)
    heard = []
    with pytest.raises(RunError, match="site 2 did not answer"):
        send(lambda messages: [message.metadata.message_id for message in messages], 1, heard)
    assert "site 2" in heard[0].text


def test_code_that_flower_would_not_send_is_refused():
    zeros = bytes(7 * 2**20)  # which compress well, though Flower does not compress
    large = job().model_copy(update={"code": pack_code({"model": lambda: zeros})})
    with pytest.raises(InputError, match="MiB"):
        write_app(large, Path("app"))


def test_functions_from_another_python_are_refused_by_their_version():
    code = pack_code({"model": lambda: None})
    code["python"] = code["python"].model_copy(update={"python": "3.7"})
    with pytest.raises(InputError, match=rf"3\.7.*3\.{sys.version_info.minor}"):
        load("python:model", code, "model.name")
