"""Starts fedcmi or stock Flower on prepared tasks. Its arguments are a name and their folders."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import tomli_w

from fedcmi_flwr.engines.processes import ProcessGroup, flower_environment, ray_environment
from fedcmi_flwr.engines.superlink import free_port, is_listening
from fedcmi_flwr.ledger import Ledger
from fedcmi_flwr.wire.events import Event


def fedcmi(name: str, folder: Path) -> None:
    from fedcmi_flwr.api import launch
    from fedcmi_flwr.study.file import read_study
    from fedcmi_flwr.study.job import make_job, make_options

    study_file = read_study(
        folder / "study.toml", {"train.precision": "bfloat16"} if name == "bfloat16" else {}
    )
    memory = json.loads((folder / "task.json").read_text()).get("memory")
    options = make_options(
        engine="local" if name == "local" else "flower", device="cpu", memory=memory
    )
    shutil.rmtree(folder / name, ignore_errors=True)  # or a repeat would resume
    events: list[Event] = []
    launch(make_job(study_file, folder / name, options, {}), events.append)
    stamps = [event.at for event in events if event.kind == "progress"]
    losses = Ledger(folder / name).run(0, 0).losses["cross_entropy"][-1]
    np.savez(folder / f"{name}.npz", stamps=stamps, losses=losses)


def start_superlink(group: ProcessGroup, log: Path) -> dict[str, str]:
    """Start a SuperLink that simulates, and return the environment in which it is `stock`."""
    # Without this file in HOME, a stock Ray asks the clouds' metadata addresses where it runs.
    (group.scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    env = flower_environment(group.scratch) | ray_environment(None)
    env |= {"HOME": str(group.scratch), "FLWR_HOME": str(group.scratch), "no_proxy": "*"}
    env |= {"RAY_AUTH_MODE": "disabled", "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.3"}
    port = free_port()
    connections = {"stock": {"address": f"127.0.0.1:{port}", "insecure": True}}
    (group.scratch / "config.toml").write_text(tomli_w.dumps({"superlink": connections}))
    command = f"flower-superlink --insecure --simulation --isolation process --port {port}"
    link = group.start(command.split(), env, log)
    while link.poll() is None and not is_listening("127.0.0.1", port):
        time.sleep(0.05)
    command = f"flower-superexec --insecure --runtime-api-address 127.0.0.1:{port}"
    group.start(command.split(), env, log)
    return env


def stock_flower(folders: list[Path]) -> None:
    """Train tasks that have one number of clients, one after another, in one Flower run."""
    folder = folders[-1]
    clients = len(np.load(folder / "task.npz")["sizes"])
    log = folder / "stock.log"
    (folder / "stock.npz").unlink(missing_ok=True)
    with ProcessGroup() as group:
        app = group.scratch / "stock"
        shutil.copytree(Path(__file__).with_name("rivals"), app / "benchmarks" / "rivals")
        (app / "benchmarks" / "__init__.py").touch()
        module = "benchmarks.rivals.stock_flower"
        keys = {
            "publisher": "fedcmi",
            "components": {"serverapp": f"{module}:server", "clientapp": f"{module}:client"},
            "config": {"folders": json.dumps(list(map(str, folders)))},
        }
        project = {
            "project": {"name": "stock", "version": "1.0.0"},
            "tool": {"flwr": {"app": keys}},
        }
        (app / "pyproject.toml").write_text(tomli_w.dumps(project))
        env = start_superlink(group, log)
        cores = len(os.sched_getaffinity(0))
        sizes = f"num-supernodes={clients} client-resources-num-cpus=1 init-args-num-cpus={cores}"
        command = [
            "flwr",
            "run",
            str(app),
            "stock",
            "--stream",
            "--federation-config",
            sizes,
        ]
        run = group.start(command, env, log)
        while run.poll() is None and not (folder / "stock.npz").exists():
            time.sleep(0.05)
    if not (folder / "stock.npz").exists():
        raise SystemExit(log.read_text()[-3000:])


if __name__ == "__main__":
    name, folders = sys.argv[1], list(map(Path, sys.argv[2:]))
    if name == "stock":
        stock_flower(folders)
    else:
        for folder in folders:
            fedcmi(name, folder)
