"""Faults of Ray and of the server."""

import random
import signal
import time
from pathlib import Path

from processes import Cluster, Command, ip, is_alive, kill, tree, wait_until, write_study
from studies import losses, train

from faults.checks import finishes, pause, sabotaged, stops
from faults.held import HeldStudy
from fedcmi_flwr.analysis.stopping import first_count
from fedcmi_flwr.ledger import Ledger

KILLS, RUNS_BETWEEN = 12, 4


def recovers(study, command):
    study.give("")
    start = time.monotonic()
    study.finishes(command)
    assert "new Flower run" in command.output, f"it never noticed the fault:\n{command.output}"
    study.goes_on()
    return f"A new Flower run finishes with the same losses, in {time.monotonic() - start:.0f} s"


def actor_killed():
    study = HeldStudy()
    with study.running("--nodes", "2") as command:
        actor, _ = study.held(command, 2)
        actor.kill()
        wait_until(lambda: not is_alive(actor))
        return recovers(study, command)


def paused():
    study = HeldStudy()
    with study.running("--nodes", "2") as command:
        study.held(command, 2)
        pause(command.processes())
        study.give("")
        study.finishes(command)
    return "Finishes by itself, with the same losses"


def on_a_cluster(fault):
    study = HeldStudy()
    with Cluster() as cluster, study.running("--ray-address", cluster.address) as command:
        assert set(study.held(command, 2)) & set(cluster.actors(cluster.worker))
        fault(cluster)
        return recovers(study, command)


def worker_host_killed():
    return on_a_cluster(lambda cluster: kill(tree(cluster.worker.pid)))


def link_between_hosts_cut():
    return on_a_cluster(lambda cluster: ip("link set head down"))


def ray_cannot_start():
    study, cause = HeldStudy(), "Attempting to cap object store memory usage at 1000 bytes"
    with study.running(env={"RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": "1000"}) as command:
        text = stops(command, cause, 100)
    assert cause in Path("ledger/flower.log").read_text(), "flower.log lacks the cause"
    return f"{text}, which is also in flower.log"


def serverapp_killed_while_writing():
    keys = {"design.runs": 4}
    Path("fault").write_text("die in run-00001")
    command = Command("run", write_study(keys), "--out", "ledger", env=sabotaged("fault"))
    text = stops(command, "the ServerApp died", 150)
    assert Path("fault.seen").exists()
    assert Ledger("ledger").finished(0) == [0]
    assert losses(train(keys)).tobytes() == losses(train(keys, "unbroken")).tobytes()
    return f"{text}; resumes to the same losses"


def killed_under_a_margin():
    keys = {"design.margin": 0.06}
    unbroken = train(keys, "unbroken")
    runs, first = len(unbroken.finished(0)), first_count(2, 10**6)
    assert runs > first + 1, "this margin asks for no more runs"
    Path("fault").write_text(f"die in run-{first + 1:05d}")
    arguments = ["run", write_study(keys), "--out", "ledger", "--engine", "local"]
    assert Command(*arguments, env=sabotaged("fault")).finish() == -signal.SIGKILL
    assert first <= len(Ledger("ledger").finished(0)) < runs
    finishes(Command(*arguments), "ledger", losses(unbroken))
    return f"Killed after the first look; stops at the same {runs} runs, with the same losses"


def many_kills():
    """Each start may write a few more runs, and is killed at some moment on its way to them."""
    runs = (KILLS + 1) * RUNS_BETWEEN
    keys = {"design.runs": runs, "train.rounds": 30, "train.batch_size": 3}
    arguments = ["run", write_study(keys), "--out", "ledger", "--memory", "0.0003"]
    arguments += ["--checkpoint-every", "0", "--engine"]
    rng, counts = random.Random(0), [0]

    def finished():
        return len(list(Path("ledger").glob("runs/point-0/run-*.npz")))

    for number in range(1, KILLS + 1):
        Path("fault").write_text(f"wait in run-{number * RUNS_BETWEEN:05d}")
        command = Command(*arguments, "local" if number % 5 else "flower", env=sabotaged("fault"))
        try:
            if number % 4 == 2:  # while it starts: the first of these is local, the last on Flower
                time.sleep(rng.uniform(0, 8))
            else:
                wait_until(
                    lambda c=command: finished() > counts[-1] or c.process.poll() is not None
                )
                time.sleep(rng.uniform(0, 0.1))
        finally:
            processes = command.processes()
            kill(processes if number % 2 else tree(command.process.pid)[:1])
        assert command.finish(30) < 0, f"it ended before it was killed:\n{command.output}"
        assert finished() >= counts[-1], "a finished run was lost"
        counts.append(finished())
    assert 0 < counts[-1] < runs
    finishes(Command(*arguments, "local"), "ledger", losses(train(keys, "unbroken")))
    return f"{counts[-1]} of {runs} runs done after them, none lost; resumes to the same losses"
