"""A private SuperLink on loopback, and the environment that keeps Flower and Ray to themselves."""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import tomli_w

from fedcmi_flwr.data.cache import cache_folder
from fedcmi_flwr.engines.processes import Log, ProcessGroup
from fedcmi_flwr.errors import RunError

if TYPE_CHECKING:
    from flwr.serverapp import Grid

QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
# glibc hands large blocks back to the system, and training would fault them in again every step.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**28), "MALLOC_TRIM_THRESHOLD_": str(2**29)}
START_SECONDS = 120


@dataclass(frozen=True)
class Link:
    """How to reach a SuperLink, and its processes if they are ours."""

    connection: str
    env: dict[str, str]
    processes: "dict[str, subprocess.Popen[str]]"


def private_environment(scratch: Path) -> dict[str, str]:
    home = scratch / "home"
    home.mkdir(exist_ok=True)
    # Without this file Ray asks the cloud providers' metadata addresses which of them it runs on.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    return {
        "XDG_CACHE_HOME": str(Path.home() / ".cache"),  # torch's and Hugging Face's models
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.3",
        **KEEP_MEMORY,
        **inherited,
        **QUIET,
        "HOME": str(home),
        "FLWR_HOME": str(home / "flwr"),
        # Unless it is told "local", Ray joins any cluster that it finds on this machine.
        "RAY_ADDRESS": "local",
        "RAY_TMPDIR": str(scratch),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
        "FEDCMI_CACHE": str(cache_folder().absolute()),
        # A user's `module:build` must be found wherever the launcher found it.
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
    }


def start_link(
    group: ProcessGroup,
    env: dict[str, str],
    log: Log,
    link_flags: list[str],
    root_certificates: Path | None = None,
) -> tuple[Link, str]:
    """Start a SuperLink and its SuperExec, and give the link and its address."""
    places = os.pathsep.join([sysconfig.get_path("scripts"), env.get("PATH", "")])
    if not shutil.which("flower-superlink", path=places):
        raise RunError("Flower's commands are not on PATH. Add them, or use --engine local.")
    port = free_port()
    address = f"127.0.0.1:{port}"
    security = (
        {"root-certificates": str(root_certificates)} if root_certificates else {"insecure": True}
    )
    config = Path(env["FLWR_HOME"], "config.toml")
    config.parent.mkdir(exist_ok=True)
    connections = {"default": "fedcmi", "fedcmi": {"address": address, **security}}
    config.write_text(tomli_w.dumps({"superlink": connections}), encoding="utf-8")

    # Left to itself the SuperLink would detach its SuperExec, out of the watcher's sight.
    where = ["--host", "127.0.0.1", "--port", str(port), "--isolation", "process"]
    link = group.start(["flower-superlink", *where, *link_flags], env, log)
    deadline = time.monotonic() + START_SECONDS
    while not is_listening("127.0.0.1", port):
        if link.poll() is not None or time.monotonic() > deadline:
            raise RunError(f"Flower's SuperLink did not start. See {log.path}")
        time.sleep(0.05)
    trust = ["--root-certificates", str(root_certificates)] if root_certificates else ["--insecure"]
    executor = group.start(["flower-superexec", *trust, "--runtime-api-address", address], env, log)
    return Link("fedcmi", env, {"SuperLink": link, "SuperExec": executor}), address


def wait_for_nodes(grid: "Grid", count: int, timeout: float) -> list[int]:
    deadline = time.monotonic() + timeout
    while len(nodes := sorted(grid.get_node_ids())) < count:
        if time.monotonic() > deadline:
            raise RunError(f"only {len(nodes)} of {count} nodes joined within {timeout:g} s")
        time.sleep(0.2)
    return nodes


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=5).close()
    except OSError:
        return False
    return True
