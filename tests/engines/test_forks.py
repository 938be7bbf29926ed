"""The `local` engine on more than one core."""

import logging
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import Command, wait_until, write_study
from studies import Stack, losses, own, train

from fedcmi_flwr import RunError
from fedcmi_flwr.engines import local
from fedcmi_flwr.engines.forks import can_fork
from fedcmi_flwr.helpers.machine import usable_cores

pytestmark = pytest.mark.skipif(not can_fork() or usable_cores() < 2, reason="nothing is forked")

TRAIN = """
    import os, signal, time
    def train(net, loader, epochs, lr, state, round, in_fork=""):
        if os.environ["LAUNCHER"] != str(os.getpid()):
            print("in a fork")
            exec(in_fork if round == 2 else "")
        state["rounds"] = state.get("rounds", 0) + 1
        optimizer = torch.optim.SGD(net.parameters(), lr=lr / state["rounds"])
        for x, y in list(loader) * epochs:
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x + torch.randn_like(x)), y).backward()
            optimizer.step()
"""


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setenv("LAUNCHER", str(os.getpid()))
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.ones(2**20).sum()  # OpenMP now has a pool, which a fork does not inherit
    yield
    left = torch.get_num_threads(), multiprocessing.active_children()
    torch.set_num_threads(before)
    assert left == (2, [])


def keys(in_fork=""):
    return {"method.name": f"{own(TRAIN)}:train", "method.options": {"in_fork": in_fork}}


@pytest.mark.parametrize("nodes", [2, 3])
def test_forks_give_the_losses_of_one_process_and_their_prints_arrive(nodes, capsys):
    study = keys("torch.set_num_threads(2); torch.ones(2**20).sum(); torch.set_num_threads(1)")
    alone = train(study, "alone", nodes=1)
    assert not capsys.readouterr().out
    np.testing.assert_allclose(losses(train(study, nodes=nodes)), losses(alone), atol=1e-6)
    assert "in a fork" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("in_fork", "cause"),
    [
        ("raise KeyError('cheese')", r"KeyError: 'cheese'"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "a process that trains clients died"),
    ],
)
def test_a_failure_in_a_fork_gives_its_cause_and_the_study_resumes(in_fork, cause):
    with pytest.raises(RunError, match=f"(?s){cause}.*resumes"):
        train(keys(in_fork), nodes=2)
    resumed, unbroken = (train(keys(in_fork), out, nodes=1) for out in ("ledger", "unbroken"))
    np.testing.assert_allclose(losses(resumed), losses(unbroken), atol=1e-6)


def test_a_busy_fork_ends_with_a_killed_launcher():
    script = "import os, sys; from fedcmi_flwr.cli import main; "
    script += "os.environ['LAUNCHER'] = str(os.getpid()); main(sys.argv[1:])"
    study = write_study(keys("open('busy', 'w').close(); time.sleep(600)"))
    command = Command(
        *("run", study, "--engine=local", "--nodes=2"),
        env={"OMP_NUM_THREADS": "2"},
        program=(sys.executable, "-c", script),
    )
    wait_until(lambda: Path("busy").exists() or command.process.poll() is not None)
    assert len(command.processes()) == 2, command.output
    command.process.kill()
    assert command.finish(60) == -signal.SIGKILL


def test_the_number_of_processes_follows_the_work_the_memory_and_the_threads():
    large = {"design.runs": 16}
    assert local.count_processes(Stack().plan) == 1
    assert local.count_processes(Stack(large).plan) == 2
    assert local.count_processes(Stack(large, memory=0.4).plan) == 1
    torch.set_num_threads(1)
    assert local.count_processes(Stack(large).plan) == 1
    torch.set_num_threads(2)


@pytest.mark.parametrize("where", ["fork", "launcher"])
def test_when_memory_runs_out_no_fork_answers_the_round_that_was_given_up(where, monkeypatch):
    source = """
    import os
    def train(net, loader, lr, round):
        place = "launcher" if os.environ["LAUNCHER"] == str(os.getpid()) else "fork"
        if round == 2 and os.path.exists(place) and os.path.exists("ledger"):
            raise MemoryError
        for x, y in loader:
            net.dense[0].bias.data += lr * x.mean()
    """
    study, notes = {"method.name": f"{own(source)}:train", "design.runs": 6}, []
    whole = losses(train(study, "whole", nodes=1))

    def listener(event):
        if event.kind == "progress" and not notes:
            Path(where).touch()
        elif event.text.startswith("Memory ran out"):
            notes.append(event)
            Path(where).unlink()

    monkeypatch.setattr(local, "count_processes", lambda plan: 3)
    found = losses(train(study, listener=listener))
    assert len(notes) == 1
    np.testing.assert_allclose(found, whole, atol=1e-6)


def test_the_launcher_writes_what_a_fork_logs(capsys, monkeypatch):
    handler = logging.StreamHandler(sys.stderr)
    monkeypatch.setattr(logging.getLogger("mine"), "handlers", [handler])
    train(keys("import logging; logging.getLogger('mine').warning('cheese')"), nodes=2)
    assert "cheese" in capsys.readouterr().err


def test_a_system_that_refuses_to_fork_leaves_the_work_to_the_launcher(monkeypatch):
    def refuse():
        raise BlockingIOError("too many processes")

    monkeypatch.setattr(os, "fork", refuse)
    assert train(keys(), nodes=2).finished(0) == [0, 1]
