import argparse
import contextlib
import os
import re
import sys
import tempfile
import traceback
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # as in a Ray actor, so that losses agree to the bit

from processes import OFFLINE

from faults import real, simulated


def fixed(rows):
    return lambda folder: contextlib.nullcontext(rows)


GROUPS = {
    "ray": fixed(
        {
            "an actor killed": simulated.actor_killed,
            "a worker host killed": simulated.worker_host_killed,
            "the link between hosts cut": simulated.link_between_hosts_cut,
        }
    ),
    "nodes": real.rows,
    "server": fixed(
        {
            "SuperLink killed": simulated.superlink_killed,
            "ServerApp killed in a write": simulated.serverapp_killed_while_writing,
            "20 kills at random moments": simulated.twenty_kills,
            "disk full": simulated.disk_full,
        }
    ),
    "ledger": fixed(
        {"a truncated file": simulated.truncated_file, "a newer format": simulated.newer_format}
    ),
}


def attempt(row):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        try:
            return "pass", re.sub(r" \(\d{6,}\)", "", row())  # Flower's node ids are random
        except Exception as error:
            traceback.print_exc()
            return "FAIL", (str(error) or repr(error)).splitlines()[-1]


def main():
    parser = argparse.ArgumentParser(prog="make faults ARGS=")
    parser.add_argument("groups", nargs="*", default=list(GROUPS), help=", ".join(GROUPS))
    parser.add_argument("-k", default="", help="only rows whose name matches this pattern")
    arguments = parser.parse_args()
    if not OFFLINE:
        sys.exit("The faults need Linux namespaces: run them through .ci/offline.")
    print("| Where | Fault | Result | What happened |\n|---|---|---|---|")
    results = []
    for group in arguments.groups:
        with tempfile.TemporaryDirectory() as folder, GROUPS[group](Path(folder)) as rows:
            for name, row in rows.items():
                if re.search(arguments.k, name):
                    result, text = attempt(row)
                    results.append(result)
                    print(f"| {group} | {name} | {result} | {text} |", flush=True)
    sys.exit("FAIL" in results)


main()
