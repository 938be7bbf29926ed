"""The two ways in which a faulty study may end."""

import contextlib
import re
import time
from pathlib import Path

import numpy as np
import psutil
from studies import losses


def sabotaged(file):
    """The environment of a process that misbehaves as `file` says."""
    places = f"{Path(__file__).with_name('saboteur')}:{Path(__file__).parents[2]}"
    return {"PYTHONPATH": places, "FAULT_FILE": str(Path(file).absolute())}


def finishes(command, ledger, unbroken):
    assert command.finish() == 0, command.output
    assert "Traceback" not in command.output, command.output
    assert np.array_equal(losses(ledger), unbroken), "the losses differ from the unbroken study's"
    assert Path(ledger, "report.html").is_file(), "there is no report"


def stops(command, cause, limit, code=1):
    """It ends within `limit` seconds from now and names the cause. Returns a row's text."""
    start = time.monotonic()
    assert command.finish(limit) == code, command.output
    found = re.search(cause, command.output)
    assert found, command.output
    assert "Traceback" not in command.output, command.output
    return f'Exit {code} in {time.monotonic() - start:.0f} s (limit {limit}): "{found[0]}"'


def pause(processes):
    """As a closed laptop does, for longer than Flower lets a task go without a heartbeat."""
    for act in psutil.Process.suspend, psutil.Process.resume:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                act(process)
        time.sleep(70 if act is psutil.Process.suspend else 0)
