"""Faults of Ray, the server and the ledger."""

import contextlib
import json
import random
import subprocess
import time
from pathlib import Path

from processes import Cluster, Command, ip, kill, named, tree, wait_until, write_study
from studies import losses, train

from faults.checks import SABOTEUR, finishes, resumes, stops
from fedcmi_flwr.ledger import Ledger

KEYS = {"design.runs": 4, "train.rounds": 100, "train.batch_size": 3}


def study(keys=KEYS, out="ledger"):
    arguments = ["run", write_study(keys), "--out", out, "--checkpoint-every", "0.5"]
    return arguments, losses(train(keys, "unbroken"))


def recovers(command, unbroken):
    start = time.monotonic()
    finishes(command, "ledger", unbroken)
    how = "after a new Flower run" if "new Flower run" in command.output else "by sending again"
    return f"Finishes with the same losses {how}, in {time.monotonic() - start:.0f} s"


def actor_killed():
    arguments, unbroken = study()
    command = Command(*arguments, "--nodes", "2").wait_for("s left")
    kill(named(command.processes(), "ClientAppActor")[:1])
    return recovers(command, unbroken)


def on_a_cluster(fault):
    arguments, unbroken = study()
    with Cluster() as cluster:
        command = Command(*arguments, "--ray-address", cluster.address).wait_for("s left")
        fault(cluster)
        return recovers(command, unbroken)


def worker_host_killed():
    return on_a_cluster(lambda cluster: kill(tree(cluster.worker.pid)))


def link_between_hosts_cut():
    return on_a_cluster(lambda cluster: ip("link set head down"))


def superlink_killed():
    arguments, unbroken = study()
    command = Command(*arguments).wait_for("s left")
    kill(named(command.processes(), "flower-superlink"))
    text = stops(command, "Flower's SuperLink died", 30)
    return text + resumes([*arguments, "--engine", "local"], "ledger", unbroken)


def serverapp_killed_while_writing():
    arguments, unbroken = study(KEYS | {"train.rounds": 5})
    Path("fault").write_text("write")
    env = {"PYTHONPATH": SABOTEUR, "FAULT_FILE": str(Path("fault").absolute())}
    command = Command(*arguments, env=env).wait_for("Training")
    text = stops(command, "the ServerApp died", 60)
    assert Ledger("ledger").finished(0) == [0]
    return text + resumes([*arguments, "--engine", "local"], "ledger", unbroken)


def twenty_kills():
    """Every fifth is on Flower. The rest start sooner, so more of them land in writes."""
    arguments, unbroken = study(KEYS | {"design.runs": 96, "train.rounds": 60})
    arguments += ["--memory", "0.0003", "--checkpoint-every", "0"]
    rng, finished = random.Random(0), set()
    for number in range(20):
        engine = "local" if number % 5 else "flower"
        command = Command(*arguments, "--engine", engine)
        if number % 4:  # the others are killed while they start
            command.wait_for("Training")
        time.sleep(rng.uniform(0, 0.6 if number % 4 else 8))
        kill(command.processes() if number % 2 else [*tree(command.process.pid)][:1])
        assert command.finish(30) < 0, "it ended before it was killed"
        with contextlib.suppress(FileNotFoundError):
            now = {
                file.name for file in Path("ledger/runs/point-0").iterdir() if file.suffix == ".npz"
            }
            assert finished <= now, "a finished run was lost"
            finished = now
    text = f"{len(finished)} of 96 runs done after them, none lost"
    return text + resumes([*arguments, "--engine", "local"], "ledger", unbroken)


def disk_full(engine="flower"):
    Path("disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "none", "disk"], check=True)
    try:
        arguments, unbroken = study(KEYS | {"train.rounds": 300}, "disk/ledger")
        command = Command(*arguments, "--engine", engine, "--checkpoint-every", "0")
        command.wait_for("Training")
        # Replacing a checkpoint frees the old one, so the disk is kept full.
        with Path("disk/filler").open("wb", buffering=0) as filler:

            def fill():
                with contextlib.suppress(OSError):
                    filler.write(bytes(2**23))
                return "fedcmi:" in command.output

            wait_until(fill, 30)
        text = stops(command, "No space left on device", 30)
        Path("disk/filler").unlink()
        return text + resumes([*arguments, "--engine", "local"], "disk/ledger", unbroken)
    finally:
        subprocess.run(["umount", "--lazy", "disk"], check=True)


def truncated_file():
    arguments, unbroken = study()
    file = train(KEYS).run_file(0, 2)
    file.write_bytes(file.read_bytes()[:1000])
    command = Command(*arguments, "--engine", "local")
    finishes(command, "ledger", unbroken)
    assert f"{file} was damaged" in command.output
    return "Names the file, redoes that run, and finishes with the same losses"


def newer_format():
    arguments, _ = study()
    manifest = train(KEYS).path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 3}))
    before = manifest.read_bytes()
    text = stops(Command(*arguments), "the ledger has format 3", 60, code=2)
    assert manifest.read_bytes() == before
    return f"{text}; the ledger is untouched"
