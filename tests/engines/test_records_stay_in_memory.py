"""Data from Python reaches no file, so not even a kill of every process leaves a record."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from processes import Command, is_alive, kill, wait_until, write_study

from fedcmi_flwr.engines import processes

SCRIPT = """
import time
from pathlib import Path
import numpy as np
import fedcmi_flwr

started = Path("started").absolute()

def train(model, loader):
    if any(Path(started.parent, "ledger").glob("manifest*")):  # and so not in the preflight check
        started.touch()
        time.sleep(600)
    next(model.parameters()).data += 1

x = np.random.default_rng(0).random((600, 64), dtype=np.float32)
study = {"population": {"partition": "iid", "clients": 2, "samples": 4}, "design": {"runs": 2}}
data = (x, np.arange(600) % 2)
fedcmi_flwr.run(study, data=data, method=train, nodes=1, out="ledger")
"""


@pytest.mark.processes
def test_a_kill_of_every_process_leaves_no_record():
    record = np.random.default_rng(0).random((600, 64), dtype=np.float32)[300].tobytes()
    Path("script.py").write_text(SCRIPT)
    Path("temporary").mkdir()
    env = {"TMPDIR": str(Path("temporary").absolute())}
    command = Command("script.py", env=env, program=(sys.executable,))
    try:
        wait_until(lambda: Path("started").exists() or command.process.poll() is not None)
        assert Path("started").exists(), command.output
        lines = {process: process.cmdline() for process in command.processes()}
        watchers = [process for process, line in lines.items() if processes.__file__ in line]
        scratch = [Path(lines[watcher][-1]) for watcher in watchers]
        kill(watchers)  # first, or they would clear up
    finally:
        kill(command.processes())
    wait_until(lambda: not any(map(is_alive, lines)))
    files = [file for top in (Path(), *scratch) for file in top.rglob("*") if file.is_file()]
    holders = [file for file in files if record in file.read_bytes()]
    for folder in scratch:
        shutil.rmtree(folder)
    assert (len(scratch), holders) == (1, [])


@pytest.mark.processes
def test_a_killed_fit_leaves_no_ledger():
    Path("models").mkdir()
    study = write_study({"train.rounds": 10**4})
    command = Command("fit", study, "models/model.npz").wait_for("Training")
    assert list(Path("models").glob("*/manifest.json"))
    command.processes()
    command.process.kill()
    command.finish(60)
    assert not list(Path("models").iterdir())
