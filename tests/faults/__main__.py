import argparse
import contextlib
import functools
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # as in a Ray actor, so that losses agree to the bit

from processes import OFFLINE

from faults import files, memory, own_code, real, simulated


def fixed(rows):
    return lambda folder: contextlib.nullcontext(rows)


# The longest first, since two run at a time.
GROUPS = {
    "nodes": real.rows,
    "ray": fixed(
        {
            "it cannot start": simulated.ray_cannot_start,
            "an actor killed": simulated.actor_killed,
            "everything paused for over a minute": simulated.paused,
            "a worker host killed": simulated.worker_host_killed,
            "the link between hosts cut": simulated.link_between_hosts_cut,
        }
    ),
    "server": fixed(
        {
            "ServerApp killed in a write": simulated.serverapp_killed_while_writing,
            "killed under a margin": simulated.killed_under_a_margin,
            f"{simulated.KILLS} kills at random moments": simulated.many_kills,
        }
    ),
    "function": fixed(
        {
            "killed with client state": own_code.killed,
            "it raises": own_code.raises,
            "it calls sys.exit": own_code.exits,
            "it hangs past --timeout": own_code.hangs,
            "it hangs until Ctrl-C": own_code.hangs_until_interrupted,
        }
    ),
    "ledger": fixed(
        {
            "disk full in training": files.disk_full,
            "disk full in the report": files.disk_full_in_the_report,
            "a truncated run": files.truncated_run,
            "a truncated manifest": files.truncated_manifest,
            "a deleted manifest": files.deleted_manifest,
            "another study's damaged ledger": files.damaged_neighbour,
            "a newer format": files.newer_format,
        }
    ),
    "memory": fixed(
        {"an allocation fails": memory.allocation_fails, "a fork killed": memory.fork_killed}
    ),
    "output": fixed(
        {
            "standard output closed": files.output_closed,
            "both streams closed": files.both_streams_closed,
            "standard output full": files.output_full,
        }
    ),
}


def attempt(row):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        try:
            return "pass", re.sub(r" \(\d{6,}\)", "", row())  # Flower's node ids are random
        except Exception as error:
            traceback.print_exc()
            return "FAIL", (str(error) or repr(error)).splitlines()[-1]


def run_group(group, pattern):
    results = []
    with tempfile.TemporaryDirectory() as folder, GROUPS[group](Path(folder)) as rows:
        for name, row in rows.items():
            if re.search(pattern, name):
                result, text = attempt(row)
                results.append(result)
                print(f"| {group} | {name} | {result} | {text} |", flush=True)
    return results


def main():
    parser = argparse.ArgumentParser(prog="make faults ARGS=")
    parser.add_argument("groups", nargs="*", default=list(GROUPS), help=", ".join(GROUPS))
    parser.add_argument("-k", default="", help="only rows whose name matches this pattern")
    parser.add_argument("--jobs", type=int, default=2, help="how many groups run at a time")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - GROUPS.keys():
        parser.error(f"there is no group {unknown.pop()}")
    if not OFFLINE:
        sys.exit("The faults need Linux namespaces: run them through .ci/offline.")
    print("| Where | Fault | Result | What happened |\n|---|---|---|---|", flush=True)
    # Much of a row is waiting for Flower. Processes, since each row changes the folder.
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("fork")) as pool:
        groups = pool.map(functools.partial(run_group, pattern=arguments.k), arguments.groups)
        results = [result for group in groups for result in group]
    print(f"\n{results.count('pass')} of {len(results)} rows pass")
    sys.exit("FAIL" in results or not results)


main()
