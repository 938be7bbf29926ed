"""The two ways in which a faulty study may end."""

import re
import time
from pathlib import Path

import numpy as np
from processes import Command
from studies import losses

SABOTEUR = str(Path(__file__).with_name("saboteur"))


def finishes(command, ledger, unbroken):
    assert command.finish() == 0, command.output
    assert np.array_equal(losses(ledger), unbroken), "the losses differ from the unbroken study's"


def stops(command, cause, limit, code=1):
    """It ends within `limit` seconds from now and names the cause. Returns a row's text."""
    start = time.monotonic()
    assert command.finish(limit) == code, command.output
    found = re.search(cause, command.output)
    assert found, command.output
    assert "Traceback" not in command.output
    return f'Exit {code} in {time.monotonic() - start:.0f} s (limit {limit}): "{found[0]}"'


def resumes(arguments, ledger, unbroken, env=None):
    finishes(Command(*arguments, env=env), ledger, unbroken)
    return "; resumes to the same losses"
