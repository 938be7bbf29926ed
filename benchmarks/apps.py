"""Times a study of a Flower app against training that app as many times with `flwr run`.

    python -m benchmarks.apps [APP ...]

The study is the whole `fedcmi run APP`, with its start, scoring and report. `flwr run` gets a
SuperLink that is already up, as many nodes as take part in a run, and one actor for each core.
"""

import argparse
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedcmi_flwr.engines.processes import ProcessGroup, flower_environment
from fedcmi_flwr.engines.superlink import is_listening
from fedcmi_flwr.ledger import Ledger, Role

EXAMPLES = Path(__file__).parents[1] / "tests" / "apps" / "examples"
# A small app, and the PyTorch quickstart's network on a fifth as many images.
DEFAULT_APPS = {EXAMPLES / "logistic": {}, EXAMPLES / "convnet": {"records": 1000}}


@dataclass(frozen=True)
class StockFlower:
    environment: dict[str, str]

    def run(self, app: Path, nodes: int, config: dict[str, int]) -> str:
        """Call `flwr run`, wait for its end, and return its log."""
        federation = f"num-supernodes={nodes} client-resources-num-cpus=1"
        settings = [f"--run-config={key}={value}" for key, value in config.items()]
        log = self._flwr("run", str(app), "--stream", "--federation-config", federation, *settings)
        if "finished:failed" in self._flwr("list", "--format", "json") or "Traceback" in log:
            raise RuntimeError(f"`flwr run {app}` failed:\n{log}")
        return log

    def _flwr(self, *arguments: str) -> str:
        command = [sys.executable, "-c", "from flwr.cli.app import app; app()", *arguments]
        ended = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        if ended.returncode:
            raise RuntimeError(ended.stdout + ended.stderr)
        return ended.stdout + ended.stderr


@contextmanager
def stock_flower() -> Iterator[StockFlower]:
    """Start a SuperLink for simulations on loopback, and end it afterwards."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with ProcessGroup() as group:
        environment = flower_environment(group.scratch) | {"HOME": str(group.scratch)}
        # Without this file, Ray asks which cloud it is on.
        (group.scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        home = Path(environment["FLWR_HOME"])
        home.mkdir(exist_ok=True)
        (home / "config.toml").write_text(
            f'superlink.default = "sim"\n'
            f'superlink.sim = {{ address = "127.0.0.1:{port}", insecure = true }}\n'
        )
        flags = f"--insecure --simulation --host 127.0.0.1 --port {port}"
        command = ["flower-superlink", *flags.split(), "--disable-runtime-dependency-installation"]
        superlink = group.start(command, environment, log := group.scratch / "superlink.log")
        while not is_listening("127.0.0.1", port):
            if superlink.poll() is not None:
                raise RuntimeError(log.read_text())
            time.sleep(0.1)
        yield StockFlower(environment)


def time_study(app: Path, config: dict[str, int]) -> tuple[float, int, int]:
    """Return the seconds of `fedcmi run APP`, its runs, and the participants in a run."""
    settings = [f"--set=app.config.{key}={value}" for key, value in config.items()]
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "ledger")
        command = [sys.executable, "-m", "fedcmi_flwr", "run", app, "--out", out, *settings]
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        seconds = time.perf_counter() - start
        runs = Ledger(out).runs(0)
        left_out = (runs[0].clients.records[:, Role.UNSEEN] > 0).sum()
        return seconds, len(runs), len(runs[0].clients.id) - int(left_out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("apps", nargs="*", type=Path, metavar="APP", help="(two of the tests')")
    apps = {app.resolve(): {} for app in parser.parse_args().apps} or DEFAULT_APPS
    print(
        "| App | Runs | The study, s | One `flwr run`, s | Times as fast |\n|---|---|---|---|---|"
    )
    for app, config in apps.items():
        study, runs, nodes = time_study(app, config)
        with stock_flower() as flower:
            start = time.perf_counter()
            flower.run(app, nodes, config)
            one = time.perf_counter() - start
        print(f"| {app.name} | {runs} | {study:.1f} | {one:.1f} | {runs * one / study:.1f} |")


if __name__ == "__main__":
    main()
