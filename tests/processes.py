"""Real fedcmi, Flower and Ray processes for tests, and the hosts that they run on."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import sysconfig
import time
import uuid
from pathlib import Path

import numpy as np
import psutil
import tomli_w
from studies import job

from fedcmi_flwr.engines.processes import ProcessGroup, flower_environment
from fedcmi_flwr.engines.superlink import is_listening

BIN = Path(sysconfig.get_path("scripts"))
ROOT = Path(__file__).parents[1]
OFFLINE = "FEDCMI_OFFLINE" in os.environ


def write_study(keys, file="study.toml"):
    (study,) = job(keys).studies
    keys = study.model_dump(exclude={"given"}, exclude_none=True, exclude_defaults=True)
    Path(file).write_text(tomli_w.dumps(keys))
    return file


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.05)
    return found


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def tree(pid):
    try:
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    except psutil.Error:
        return []


def named(processes, text):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found += [process] if text in " ".join(process.cmdline()[:4]) else []
    return found


class Command:
    """A `fedcmi` command in the background, which remembers every process that it starts."""

    def __init__(self, *arguments, env=None, program=(BIN / "fedcmi",)):
        self.file = Path(f"output-{uuid.uuid4().hex[:6]}.txt").absolute()
        with self.file.open("w") as output:
            self.process = subprocess.Popen(
                [*map(str, (*program, *arguments))],
                env={**os.environ, **(env or {})},
                stdout=output,
                stderr=output,
                # A shell's background job ignores Ctrl-C, and would pass that on.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self.seen = set()

    @property
    def output(self):
        return self.file.read_text()

    def processes(self):
        self.seen |= set(tree(self.process.pid))
        return [process for process in self.seen if is_alive(process)]

    def wait_for(self, text):
        wait_until(lambda: text in self.output or self.process.poll() is not None)
        assert text in self.output, self.output
        return self

    def finish(self, seconds=400):
        """The exit code, once it and everything that it started have ended."""
        deadline = time.monotonic() + seconds
        try:
            while self.process.poll() is None:
                assert time.monotonic() < deadline, f"it hangs:\n{self.output}"
                self.processes()
                time.sleep(0.5)
            wait_until(lambda: not self.processes(), 10)
        finally:
            kill(self.processes())
        return self.process.returncode


def stock_environment(scratch):
    """For a Ray that fedcmi does not start, which without this file asks which cloud it is on."""
    (scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    cluster = {"HOME": str(scratch), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "no_proxy": "*"}
    return flower_environment(scratch) | cluster


class Cluster:
    """A Ray head here, and a worker in a network namespace of its own, joined by a veth pair.

    The worker has an empty /tmp, so it sees neither the head's Flower app nor its ledger.
    """

    address = "10.77.0.1:6379"

    def __enter__(self):
        assert OFFLINE, "this changes the network, so it runs only inside a namespace"
        self.group = ProcessGroup().__enter__()
        self.log = Path("cluster.log").absolute()
        self.log.touch()
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _start(self):
        env = stock_environment(self.group.scratch)
        ray = "ray start --num-cpus=1 --object-store-memory=200000000 --disable-usage-stats --block"
        # The checkout and the environment may themselves lie under /tmp.
        places = ROOT.resolve(), Path(sys.prefix).resolve()
        kept = [str(own.relative_to("/tmp")) for own in places if own.is_relative_to("/tmp")]
        script = f"""
            mount --rbind /tmp /mnt && mount -t tmpfs none /tmp
            for own in {shlex.join(kept)}; do
                mkdir -p "/tmp/$own" && mount --rbind "/mnt/$own" "/tmp/$own"
            done
            cd /tmp && hostname worker && mkdir -p "$HOME"
            echo 'provider: {{type: local}}' > "$HOME/ray_bootstrap_config.yaml"
            until ip addr add 10.77.0.2/24 dev worker 2>/dev/null; do sleep 0.1; done
            ip link set lo up && ip link set worker up
            exec {ray} --address={self.address} --node-ip-address=10.77.0.2
        """
        isolated = ["unshare", "--net", "--mount", "--uts", "bash", "-c", script]
        self.worker = self.group.start(isolated, env, self.log)
        mine = os.readlink("/proc/self/ns/net")  # noqa: PTH115
        wait_until(lambda: os.readlink(f"/proc/{self.worker.pid}/ns/net") != mine)  # noqa: PTH115
        ip(f"link add head type veth peer name worker netns {self.worker.pid}")
        ip("addr add 10.77.0.1/24 dev head")
        ip("addr replace 10.77.0.1/32 dev lo")  # the head keeps its address when the link is gone
        ip("link set head up")
        head = f"{ray} --head --port=6379 --node-ip-address=10.77.0.1 --include-dashboard=false"
        self.head = self.group.start(head.split(), env, self.log)
        wait_until(lambda: is_listening("10.77.0.1", 6379))
        wait_until(lambda: self.log.read_text().count("Ray runtime started") == 2)

    def actors(self, host):
        return named(tree(host.pid), "ClientAppActor")

    def __exit__(self, *_):
        subprocess.run(["ip", "link", "del", "head"], check=False, capture_output=True)
        self.group.__exit__()


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


def write_node_files(count, folder="nodes", records=30):
    """Each node's own file, and the study keys that go with them."""
    Path(folder).mkdir()
    rng = np.random.default_rng(0)
    for node in range(count):
        x = rng.normal(size=(records + node, 5)) + rng.normal(size=5)
        np.savez(f"{folder}/clinic-{node}.npz", x=x, y=x[:, :3].argmax(axis=1))
    return {
        "data.source": folder,
        "data.classes": [0, 1, 2],
        "population.samples": 12,
        "population.partition": "natural",
        "population.clients": count // 2,
        "design.runs": 4,
        "train.rounds": 1,
    }


def overlay(folder):
    """A new environment that has this one's libraries, but not fedcmi."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = Path(folder).absolute().glob("lib/python*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    python = Path(folder, "bin", "python").absolute()
    for script in (*BIN.glob("flower-*"), *BIN.glob("flwr*")):
        copy = python.with_name(script.name)
        copy.write_text(f"#!{python}\n" + script.read_text().partition("\n")[2])
        copy.chmod(0o755)
    return python
