"""Whole commands on real Flower and Ray processes."""

import os
import re
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from processes import (
    BIN,
    OFFLINE,
    ROOT,
    Cluster,
    Command,
    kill,
    named,
    overlay,
    stock_environment,
    tree,
    wait_until,
    write_node_files,
    write_study,
)
from studies import SMALL, losses, own, train, write_clients

import fedcmi_flwr
from fedcmi_flwr import RunError
from fedcmi_flwr.clients import devices
from fedcmi_flwr.data.cache import cache_folder
from fedcmi_flwr.engines.processes import ProcessGroup
from fedcmi_flwr.engines.superlink import Federation, free_port, make_node_key
from fedcmi_flwr.ledger import Ledger

pytestmark = pytest.mark.processes
needs_namespace = pytest.mark.skipif(not OFFLINE, reason="not inside .ci/offline")


@pytest.fixture
def proxy(monkeypatch):
    """A user with an empty home, behind a proxy that no simulation has a reason to call."""
    Path("home").mkdir()
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://{address}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        yield address
        assert not select.select([server], [], [], 0)[0], "something called the proxy"


def copy_checkout():
    ignore = shutil.ignore_patterns(".*", "ledgers", "build", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, Path("checkout").absolute(), symlinks=True, ignore=ignore)


def install(kind):
    """fedcmi in an environment of its own, away from any checkout."""
    source, python = copy_checkout(), overlay("env")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if kind == "wheel":
        subprocess.run([*pip, "wheel", *offline, source], check=True)
        (target,) = Path().glob("*.whl")
    else:
        for step in ("init -q", "add .", "-c user.name=t -c user.email=t@example.org commit -qm t"):
            subprocess.run(["git", "-C", source, *step.split()], check=True)
        target = f"git+{source.as_uri()}"
    subprocess.run([python, "-m", "pip", "--quiet", "install", *offline, target], check=True)
    shutil.rmtree(source)
    return python.with_name("fedcmi")


@needs_namespace
@pytest.mark.skipif(not shutil.which("strace"), reason="no strace")
@pytest.mark.parametrize("kind", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_quickstart_matches_the_local_engine_and_stays_on_loopback(kind, proxy):
    keys = {"train.rounds": 2, "design.runs": 2}
    trace = "strace -f --seccomp-bpf -qq -e trace=connect,sendto,sendmsg -s0 -o calls.txt"
    clean = {"RAY_ADDRESS": proxy}  # a cluster is joined only if --ray-address names it
    clean |= dict.fromkeys(["FLWR_TELEMETRY_ENABLED", "RAY_USAGE_STATS_ENABLED"], "1")
    arguments = ["--nodes=2", *(f"--set={key}={value}" for key, value in keys.items())]
    command = Command("run", *arguments, env=clean, program=[*trace.split(), install(kind)])
    assert command.finish() == 0, command.output
    assert "INFO" not in command.output
    assert Path("ledgers/quickstart/report.html").is_file()

    local = fedcmi_flwr.run(set=keys, engine="local", out="local", report=False).ledger
    np.testing.assert_allclose(losses("ledgers/quickstart"), losses(local), atol=1e-5)
    calls = Path("calls.txt").read_text()
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', calls))
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in calls


def check_that_only_its_owner_gets_in(server, processes):
    token = server.environ()["RAY_AUTH_TOKEN"]
    lines = " ".join(word for process in processes for word in process.cmdline())
    assert token not in lines
    assert "superlink" not in lines
    address = re.search(r"--gcs-address=(\S+)", lines)[1]
    ask = f"import ray; ray._raylet.GcsClient(address={address!r}).internal_kv_get(b'x', timeout=9)"
    owner, stranger = (
        subprocess.run(
            [sys.executable, "-c", ask], env=os.environ | env, capture_output=True, check=False
        )
        for env in ({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}, {})
    )
    assert owner.returncode == 0, owner.stderr
    assert b"AuthenticationError" in stranger.stderr


@pytest.mark.parametrize(
    "victims",
    [["launcher"], pytest.param(["ServerApp", "everything", "Ctrl-C"], marks=pytest.mark.slow)],
)
def test_a_killed_study_resumes_to_the_same_losses_and_leaves_no_process(victims):
    keys = {"train.rounds": 600, "train.batch_size": 3}
    arguments = ["run", write_study(keys), "--out", "ledger", "--checkpoint-every", "0"]
    for victim in victims:
        command = Command(*arguments).wait_for("Training")
        processes = command.processes()
        if victim == "launcher":
            (server, *_) = named(processes, "engines.simulation")
            server.suspend()  # or it might finish first
            check_that_only_its_owner_gets_in(server, processes)
            with pytest.raises(fedcmi_flwr.InputError, match="another fedcmi"):
                train(keys)
            server.resume()
            command.process.kill()
        elif victim == "Ctrl-C":
            command.process.send_signal(signal.SIGINT)
        else:
            kill(processes if victim == "everything" else named(processes, "engines.simulation"))
        assert command.finish(60) == {"ServerApp": 1, "Ctrl-C": 130}.get(victim, -signal.SIGKILL)
        assert ("ServerApp died" in command.output) == (victim == "ServerApp")
        assert "Traceback" not in command.output
    assert not Ledger("ledger").finished(0)
    command = Command(*arguments)
    assert command.finish() == 0, command.output
    assert "round 1:" not in command.output
    assert np.array_equal(losses("ledger"), losses(train(keys, "unbroken")))


@pytest.mark.skipif(torch.cuda.is_available(), reason="its GPU works")
def test_an_actor_whose_gpu_does_not_work_stops_the_study_with_the_cause(monkeypatch):
    # Ray only counts GPUs, so it will hand out one that is not there.
    monkeypatch.setattr(devices, "usable_gpus", lambda: devices.Gpus(1))
    with pytest.raises(RunError, match=r"simulated node \d+ failed: .*a GPU was asked for"):
        train(engine="flower", gpus_per_client=0.5)


def test_python_objects_agree_on_both_engines_and_keep_the_users_home_and_proxy(proxy):
    write_clients("d.npz", [15] * 10)
    Path("home/proxy.txt").write_text(proxy)
    table = torch.rand(2**22)  # more than a Flower app may hold

    def build(input_shape, outputs):
        assert os.environ["http_proxy"].endswith(Path("~/proxy.txt").expanduser().read_text())
        last = torch.nn.Linear(5, 3)
        last.table = torch.nn.Parameter(table, requires_grad=False)
        return torch.nn.Sequential(torch.nn.BatchNorm1d(5), torch.nn.Dropout(), last)

    keys = {"strategy.name": "FedMedian", "population.partition": "natural"}
    for engine in ("flower", "local"):
        fedcmi_flwr.run(
            SMALL, set=keys, data=dict(np.load("d.npz")), model=build, engine=engine, out=engine
        )
    np.testing.assert_allclose(losses("flower"), losses("local"), atol=1e-5)


def test_plain_flwr_run_works_in_a_checkout():
    checkout, study = copy_checkout(), Path(write_study({})).absolute()
    config = f'study="{study}" out="{Path("ledger").absolute()}"'
    with ProcessGroup() as group:
        port = str(free_port())
        env = stock_environment(group.scratch) | {"FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": port}
        env |= {"RAY_ADDRESS": "local", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        env |= {"PATH": f"{BIN}{os.pathsep}{env['PATH']}", "PYTHONPATH": ""}
        command = Command(
            "run", checkout, "--stream", "-c", config, env=env, program=[BIN / "flwr"]
        )
        try:
            command.wait_for("Successfully started").processes()
            command.wait_for("Report:")
        finally:
            # The SuperLink that `flwr run` starts is meant to outlive it.
            kill([child for root in command.processes() for child in tree(root.pid)])
    assert "participation" in command.output
    assert Path("ledger/report.html").is_file()
    np.testing.assert_allclose(losses("ledger"), losses(train({}, "local")), atol=1e-5)


def stateful_recipe():
    """A user's function, with client state, whose model lies in the file beside it."""
    own("def build(shape, outputs): return nn.Linear(shape[0], outputs)", "layers.py")
    source = """
        from layers import build
        def train(net, loader, epochs, lr, state, send, received):
            state["rounds"] = state.get("rounds", 0) + 1
            for x, y in list(loader) * epochs:
                nn.functional.cross_entropy(net(x) + received.get("bias", 0), y).backward()
            for parameter in net.parameters():
                parameter.data -= lr / state["rounds"] * parameter.grad
            send["bias"] = net.bias
        """
    return {"model": {"name": f"{own(source)}:build"}, "method.name": f"{own(source)}:train"}


def test_real_nodes_agree_with_a_simulation_on_their_files(proxy):
    for name in "clinic-0", "clinic-1":  # with this secret, a node's folds are a simulation's
        (folder := cache_folder() / "nodes" / name).mkdir(parents=True)
        (folder / "secret").write_text("00")
    keys = write_node_files(2) | stateful_recipe() | {"train.rounds": 2, "evaluate.count": 1}
    command = Command("federate", write_study(keys), "--out", "ledger", "--share", "records")
    assert command.finish() == 0, command.output
    assert Ledger("ledger").manifest.points[0].facts.pool == ["clinic-0", "clinic-1"]
    np.testing.assert_allclose(losses("ledger"), losses(train(keys, "simulated")), atol=1e-5)


@pytest.mark.slow
def test_a_superlink_refuses_an_unknown_key_and_says_where_an_unseen_ledger_lies():
    keys = write_node_files(2)
    with ProcessGroup() as group:
        log = Path("nodes.log").absolute()
        federation, files = Federation(group, log), sorted(Path("nodes").absolute().iterdir())
        make_node_key(group.scratch / "stranger")
        assert (
            federation.start_node({"data": str(files[0])}, group.scratch / "stranger").wait(120)
            == 1
        )
        for file, key in zip(files, federation.new_keys(2), strict=True):
            federation.start_node({"data": str(file)}, key)
        # Through /proc, the launcher and the ServerApp mean different folders by one path.
        study = write_study(keys | {"data.source": "not-here.npz"})
        arguments = ["--superlink", "fedcmi", "--out", "/proc/self/cwd/far"]
        command = Command("run", study, *arguments, env={"FLWR_HOME": federation.env["FLWR_HOME"]})
        assert command.finish() == 0, command.output
        assert Ledger(group.scratch / "far").finished(0) == [0, 1, 2, 3]
    assert "participation" in command.output
    assert "scp -r" in command.output


@needs_namespace
def test_two_ray_hosts_share_the_work_and_are_checked_first():
    keys = stateful_recipe() | {"design.runs": 4}
    with Cluster() as cluster:
        flags = ["--ray-address", cluster.address]
        command = Command("run", write_study(keys), "--out", "ledger", *flags)
        working = set()

        def note_who_works():
            for host in (cluster.head, cluster.worker):
                # An actor loads torch only when it is given a task.
                if any("libtorch" in lib.path for a in cluster.actors(host) for lib in maps(a)):
                    working.add(host.pid)
            return len(working) == 2 or command.process.poll() is not None

        wait_until(note_who_works)
        assert command.finish() == 0, command.output
        assert len(working) == 2
        np.testing.assert_allclose(losses("ledger"), losses(train(keys, "one")), atol=1e-5)

        command = Command("run", write_study(write_clients("d.npz", [15] * 10)), *flags)
        assert command.finish() == 2
        assert re.search(r"host worker \(10\.77\.0\.2\) cannot read.*Copy .*d\.npz", command.output)


def maps(process):
    try:
        return process.memory_maps()
    except psutil.Error:
        return []


def test_the_simulation_feeds_more_actors_than_this_machine_has_cores(monkeypatch):
    from flwr.server.superlink.fleet.vce import vce_api

    for name in ("ThreadPoolExecutor", "add_messages_to_queue"):  # to restore them
        monkeypatch.setattr(vce_api, name, getattr(vce_api, name))
    runpy.run_module("fedcmi_flwr.client_app")
    actors, stop = os.cpu_count() + 40, threading.Event()
    everyone = threading.Barrier(actors, timeout=20)
    backend = mock.Mock(num_workers=actors)

    def worker(*_):
        try:
            everyone.wait()
        finally:
            stop.set()

    with mock.patch.object(vce_api, "worker", worker):
        vce_api.run_api(None, lambda: backend, {}, mock.Mock(), {}, stop, None)
    assert not everyone.broken


def test_a_ray_that_cannot_start_is_quoted_and_its_output_is_in_the_log(monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": "cheese"')
    with pytest.raises(RunError, match=r"Flower run failed: .*JSONDecodeError: Expecting"):
        train(engine="flower")
    log = Path("ledger/flower.log").read_text()
    assert "JSONDecodeError" in log
