"""Runs commands in turn under a cap on memory and processor time: `capped.py CASES.json`.

It prints a line of JSON for each: the exit status and the message. One process takes them all,
since to import torch costs more than they do together.
"""

import contextlib
import io
import json
import resource
import sys
import time
from pathlib import Path

import psutil

import fedcmi_flwr.engines.model_recipe
import fedcmi_flwr.results  # noqa: F401
from fedcmi_flwr.cli import main

BYTES, SECONDS = 2 * 2**30, 15  # for each command, beyond the imports


def cap(kind, value):
    resource.setrlimit(kind, (int(value), resource.getrlimit(kind)[1]))


if __name__ == "__main__":
    cap(resource.RLIMIT_CORE, 0)
    cap(resource.RLIMIT_DATA, psutil.Process().memory_info().data + BYTES)
    for arguments in json.loads(Path(sys.argv[1]).read_text()):
        cap(resource.RLIMIT_CPU, time.process_time() + SECONDS)
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            status = main(arguments)
        print(json.dumps([status, errors.getvalue()]), flush=True)
