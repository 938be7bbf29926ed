"""Where an app's tasks run: on this machine's cores and GPUs, or on a Ray cluster."""

import functools
import logging
import os
import subprocess
import threading
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Protocol

from fedcmi_flwr.apps.host import Host, Reply, Task
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.machine import usable_cores
from fedcmi_flwr.study.job import Options

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


class Workers(Protocol):
    count: int  # how many threads may call at once

    def call(self, folder: Path, task: Task) -> Reply:
        """Perform a task of the app in this folder."""

    def close(self) -> None:
        """End every process, also those that are at work."""


def start_workers(options: Options) -> Workers:
    return ClusterWorkers(options) if options.ray_address else LocalWorkers(options)


class LocalWorkers:
    """One run for each core, or for each share of a GPU."""

    def __init__(self, options: Options) -> None:
        gpus = [] if options.device == "cpu" else _local_gpus()
        if not gpus and (options.gpus_per_client or options.device == "cuda"):
            flag = "--gpus-per-client" if options.gpus_per_client else "--device cuda"
            raise InputError(f"{flag}: this machine has no GPU. Leave it out to use the CPU.")
        shares = len(gpus) * int(1 / (options.gpus_per_client or 1))
        self.count = options.nodes or shares or usable_cores()
        self._threads = max(1, usable_cores() // self.count)
        self._interactive = options.nodes == 1
        self._hosts: dict[Path, Host] = {}
        self._lock = threading.Lock()
        self._free_gpus = SimpleQueue[str]()
        for worker in range(self.count):
            self._free_gpus.put(gpus[worker % len(gpus)] if gpus else "")

    def call(self, folder: Path, task: Task) -> Reply:
        with self._lock:
            if folder not in self._hosts:
                self._hosts[folder] = Host(self._threads)
        gpu = self._free_gpus.get()
        try:
            task = replace(task, environment={VISIBLE_GPUS: gpu}, interactive=self._interactive)
            return self._hosts[folder].call(task)
        finally:
            self._free_gpus.put(gpu)

    def close(self) -> None:
        for host in self._hosts.values():
            host.close()


def _local_gpus() -> list[str]:
    command = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    try:
        gpus = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return []
    return os.environ.get(VISIBLE_GPUS, gpus).replace(",", " ").split()


class ClusterWorkers:
    """One Ray task for each run. Every host of the cluster has the app at the same path."""

    def __init__(self, options: Options) -> None:
        import ray

        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            ray.init(options.ray_address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"--ray-address: {error}") from error
        share = options.gpus_per_client or float(options.device == "cuda")
        hosts = [host["Resources"] for host in ray.nodes() if host["Alive"]]
        places = sum(_places(resources, share) for resources in hosts)
        if not places:
            ray.shutdown()
            raise InputError("--ray-address: the cluster has no CPU, or no GPU, to give a run")
        self.count = min(places, options.nodes or places)
        # By default Ray ends a worker after a task with a GPU, and its host would go with it.
        self._remote: Any = ray.remote(num_cpus=1, num_gpus=share, max_calls=0)(_call_on_worker)

    def call(self, folder: Path, task: Task) -> Reply:
        import ray

        try:
            return ray.get(self._remote.remote(folder, task))
        except ray.exceptions.RayError as error:
            return Reply(failure=f"a host of the cluster failed, or lacks this fedcmi: {error}")

    def close(self) -> None:
        import ray

        ray.shutdown()


def _places(resources: dict[str, float], share: float) -> int:
    cores = int(resources.get("CPU", 0))
    return min(cores, int(resources.get("GPU", 0)) * int(1 / share)) if share else cores


def _call_on_worker(folder: Path, task: Task) -> Reply:
    gpus = {VISIBLE_GPUS: os.environ.get(VISIBLE_GPUS, "")}  # which Ray sets for each task
    return _worker_host(folder).call(replace(task, environment=gpus))


@functools.cache
def _worker_host(folder: Path) -> Host:
    return Host(threads=1)
