"""One simulation's processes. They need no plan to start, so they start while it is being made."""

import contextlib
import math
import os
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fedcmi_flwr.engines.processes import Log, ProcessGroup
from fedcmi_flwr.engines.submit import Submission
from fedcmi_flwr.engines.superlink import private_environment, start_link
from fedcmi_flwr.helpers.machine import usable_cores
from fedcmi_flwr.study.job import Options
from fedcmi_flwr.wire.events import Listener

MOST_NODES = 32  # on one machine; with more cores, each actor gets several
PLAN = "FEDCMI_PLAN"  # names the pipe through which the launcher sends the ServerApp its plan


@dataclass(frozen=True)
class Resources:
    nodes: int
    cpus_each: int
    gpus_each: float
    gpus: int | None  # on this machine; None for a cluster, which has its own

    @classmethod
    def of_cores(cls, options: Options) -> Self:
        cores = usable_cores()
        nodes = options.nodes or cores // math.ceil(cores / MOST_NODES)
        return cls(nodes, max(1, cores // nodes), 0.0, 0)

    @property
    def flags(self) -> list[str]:
        keys = {
            "num-supernodes": self.nodes,
            "client-resources-num-cpus": self.cpus_each,
            "client-resources-num-gpus": self.gpus_each,
        }
        if self.gpus is not None:
            keys["init-args-num-cpus"] = self.nodes * self.cpus_each
            keys["init-args-num-gpus"] = self.gpus
        return ["--federation-config", " ".join(f"{key}={value}" for key, value in keys.items())]


class FlowerRun:
    """A SuperLink, Ray, and a ServerApp that waits for its plan."""

    def __init__(self, resources: Resources, environment: dict[str, str] | None = None) -> None:
        self.resources, self._environment = resources, environment or {}
        self._group, self._log = ProcessGroup(), Log()
        self._pipe, self._has_ended = self._group.scratch / "plan", threading.Event()
        os.mkfifo(self._pipe, 0o600)
        self._thread = ThreadPoolExecutor(1)
        self._started = self._thread.submit(self._start)

    def __enter__(self) -> Self:
        return self

    def _start(self) -> Submission:
        env = private_environment(self._group.scratch) | self._environment | {PLAN: str(self._pipe)}
        link, _ = start_link(self._group, env, self._log, ["--insecure", "--simulation"])
        return Submission(self._group, link, self._log).start(None, self.resources.flags)

    def send(self, plan: Any, log: Path) -> None:
        """Send the plan through a pipe. It may hold records, and a kill could leave a file behind.

        It cannot go inside the app either, since Flower allows that only 10 MiB.
        """
        self._log.write_to(log)
        partial = self._pipe.with_suffix(".partial")
        partial.write_text(str(plan.job.options.nodes * self.resources.cpus_each))
        partial.replace(self._pipe.with_suffix(".cores"))
        self._thread.submit(self._write, pickle.dumps(plan))

    def _write(self, message: bytes) -> None:
        """Wait for the ServerApp to open the pipe. If it fails instead, `follow` reports that."""
        while not self._has_ended.wait(0.02):
            with contextlib.suppress(OSError):  # there is no reader yet, or no longer
                descriptor = os.open(self._pipe, os.O_WRONLY | os.O_NONBLOCK)
                os.set_blocking(descriptor, True)
                with os.fdopen(descriptor, "wb") as pipe:
                    pipe.write(message)
                return

    def follow(self, listener: Listener) -> None:
        self._started.result().follow(listener)

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()
        self._group.__exit__()  # which also ends the thread's wait for the SuperLink
        self._thread.shutdown()
        shutil.rmtree(self._group.scratch, ignore_errors=True)  # the thread may have written since


def sent_cores() -> int | None:
    """Return how many cores the plan uses, if it has come. Ray does not wait for it."""
    file = Path(os.environ[PLAN]).with_suffix(".cores")
    return int(file.read_text()) if file.is_file() else None


def sent_plan() -> Any:
    """Wait in the ServerApp for the launcher's plan. Only the launcher's user can open the pipe."""
    if PLAN not in os.environ:
        return None
    with Path(os.environ[PLAN]).open("rb") as pipe:
        return pickle.load(pipe)
