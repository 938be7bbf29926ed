"""The Compose files' own commands, run as plain processes. No image is built here."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from processes import BIN, OFFLINE, ROOT, Command, ip, stock_environment, wait_until, write_study
from studies import losses, train

from fedcmi_flwr.engines.processes import ProcessGroup
from fedcmi_flwr.engines.superlink import is_listening
from fedcmi_flwr.ledger import Ledger

DOCKER = ROOT / "docker"
HERE = "10.78.0.1"  # stands for every container's name


def services(name):
    return yaml.safe_load((DOCKER / f"compose.{name}.yml").read_text())["services"]


@pytest.mark.parametrize("name", ["simulation", "ray", "nodes"])
def test_ports_stay_on_loopback_and_ledgers_on_a_volume(name):
    own = services(name).values()
    hosts = {port.partition(":")[0] for service in own for port in service.get("ports", [])}
    assert hosts == ({"127.0.0.1"} if name == "nodes" else set())
    assert any("ledgers:/ledgers" in service.get("volumes", []) for service in own)


@pytest.mark.parametrize("name", ["simulation", "ray"])
def test_rays_store_fits_the_shared_memory_and_each_study_gets_its_own_ledger(name):
    for service in services(name).values():
        store = int(service["environment"]["RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES"])
        assert 0.9 < store / (int(service["shm_size"].removesuffix("gb")) * 2**30) < 1
        assert "--out" not in " ".join(service["command"])


@pytest.fixture
def up():
    """Starts a service's command, with this machine's places for the container's."""
    if not OFFLINE:
        pytest.skip("not inside .ci/offline")
    ip(f"addr replace {HERE}/32 dev lo")
    variables = {
        "STUDY": str(Path(write_study({})).absolute()),
        "CPUS": "1",
        "RAY_AUTH_TOKEN": "a" * 64,
    }
    places = {"$$": "$", "head:": f"{HERE}:", "superlink:": f"{HERE}:", "proxy:": f"{HERE}:"}
    places |= {folder: f"{Path.cwd()}{folder}" for folder in ("/ledgers/", "/data/", "/keys/")}

    def local(word):
        word = re.sub(r"\$\{(\w+):[-?].*?\}", lambda found: variables[found[1]], word)
        return re.sub("|".join(map(re.escape, places)), lambda found: places[found[0]], word)

    with ProcessGroup() as group:
        env = stock_environment(group.scratch)

        def start(file, service, *more):
            log = Path(f"{service}.log").absolute()
            log.touch()
            described = services(file)[service]
            if service == "proxy":
                config = Path("nginx.conf").absolute()
                config.write_text(local((DOCKER / "nginx.conf").read_text()))
                settings = f"daemon off; master_process off; pid {config}.pid;"
                described["command"] = ["nginx", "-e", "stderr", "-c", str(config), "-g", settings]
            command = [*map(local, described["command"]), *more]
            own = {name: local(value) for name, value in described.get("environment", {}).items()}
            own["FLWR_HOME"] = f"{group.scratch}/{service}"
            # This folder stands for the image's WORKDIR, the root.
            return group.start(["env", "-C", str(Path.cwd()), *command], env | own, log)

        yield start


def check_study(process):
    assert process.wait(300) == 0, Path("study.log").read_text()
    np.testing.assert_allclose(losses("ledgers/study"), losses(train()), atol=1e-5)


@pytest.mark.processes
@pytest.mark.slow
def test_the_simulation_service(up):
    check_study(up("simulation", "study"))


@pytest.mark.processes
@pytest.mark.slow
def test_the_ray_services(up):
    for service in ("head", "worker"):
        up("ray", service, f"--node-ip-address={HERE}")
        log = Path(f"{service}.log")
        wait_until(lambda log=log: "Ray runtime started" in log.read_text())
    check_study(up("ray", "study"))


@pytest.mark.processes
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nginx"), reason="it needs nginx")
def test_the_node_services(up):
    subprocess.run([sys.executable, DOCKER / "split_digits.py", "data"], check=True)
    subprocess.run(["sh", DOCKER / "make_keys.sh", "keys", HERE], check=True)
    Path("ledgers").mkdir()
    for service, port in ("superlink", 8000), ("proxy", 8443):
        up("nodes", service)
        wait_until(lambda port=port: is_listening(HERE, port))
    trust = f'root-certificates="{Path("keys/server.pem").absolute()}"'
    connections = {"docker": "127.0.0.1:8000", "outside": f"{HERE}:8443"}
    lines = (f'[superlink.{name}]\naddress="{to}"\n{trust}\n' for name, to in connections.items())
    Path("config.toml").write_text("".join(lines))
    env = {"FLWR_HOME": str(Path.cwd()), "FLWR_DISABLE_UPDATE_CHECK": "1"}

    def register(node, connection):
        arguments = "supernode", "register", f"keys/node-{node}.pub", connection
        return Command(*arguments, env=env, program=(BIN / "flwr",)).finish()

    assert register(0, "outside") != 0
    for node in range(4):
        assert register(node, "docker") == 0
        up("nodes", f"node-{node}")
    flags = ["--superlink", "docker", "--out", Path("ledger").absolute(), "--set", "train.rounds=1"]
    command = Command("run", DOCKER / "nodes.toml", *flags, env=env)
    assert command.finish(600) == 0, command.output
    facts = Ledger("ledger").manifest.points[0].facts
    assert (facts.pool, facts.classes) == ([f"node-{n}" for n in range(4)], [*"0123456789"])
