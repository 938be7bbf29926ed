"""Faults of real nodes, on one federation of two: clinic-0 is sound, and clinic-1 is not."""

import contextlib
from pathlib import Path

import numpy as np
from processes import Command, wait_until, write_node_files, write_study
from studies import losses

from faults.checks import SABOTEUR, resumes, stops
from fedcmi_flwr.engines.federation import Federation
from fedcmi_flwr.engines.processes import Log, ProcessGroup, kill_sessions


class Clinics:
    def __init__(self, group, folder):
        with contextlib.chdir(folder):
            self.study = Path(write_study(write_node_files(2))).absolute()
        self.files = sorted((folder / "nodes").iterdir())
        self.fault = folder / "fault"
        self.federation = Federation(group, Log(folder / "nodes.log"))
        self.env = {"FLWR_HOME": self.federation.link.env["FLWR_HOME"]}
        self.keys = self.federation.new_keys(2)
        self.federation.start_node(self.files[0], self.keys[0])
        self.node = self.unbroken = None

    def start_second(self):
        env = {"PYTHONPATH": SABOTEUR, "FAULT_FILE": str(self.fault)}
        self.node = self.federation.start_node(self.files[1], self.keys[1], env)

    def arguments(self, out="ledger"):
        return ["run", self.study, "--superlink", "fedcmi", "--out", Path(out).absolute()]

    def run(self, *more):
        return Command(*self.arguments(), *more, env=self.env)

    def resumes(self):
        self.fault.write_text("")
        if self.unbroken is None:
            assert Command(*self.arguments("unbroken"), env=self.env).finish() == 0
            self.unbroken = losses("unbroken")
        return resumes(self.arguments(), "ledger", self.unbroken, self.env)

    def stalls(self, *more):
        """Start a study, and return once clinic-1 is sitting on its training message."""
        self.fault.write_text("slow")
        self.fault.with_suffix(".seen").unlink(missing_ok=True)
        command = self.run(*more)
        wait_until(self.fault.with_suffix(".seen").exists)
        return command

    def never_joins(self):
        try:
            text = stops(self.run("--timeout", "15"), "only 1 of 2 nodes joined", 90)
        finally:
            self.start_second()
        return text + self.resumes()

    def too_slow(self):
        cause = r"node clinic-1 \(\d+\) did not answer within 45 s"
        return stops(self.stalls("--timeout", "45"), cause, 60) + self.resumes()

    def killed_then_restarted(self):
        command = self.stalls()
        kill_sessions([self.node.pid])
        try:
            text = stops(command, r"node clinic-1 \(\d+\) was lost", 120)
        finally:
            self.start_second()
        return text + self.resumes()

    def with_file(self, cause, x):
        sound = self.files[1].read_bytes()
        np.savez(self.files[1], x=x, y=np.arange(len(x)) % 3)
        try:
            text = stops(self.run(), cause, 90)
        finally:
            self.files[1].write_bytes(sound)
        return text + self.resumes()

    def too_few_records(self):
        return self.with_file("node clinic-1 has too few records: 5", np.ones((5, 5)))

    def another_schema(self):
        return self.with_file("node clinic-1 does not match the others", np.ones((30, 4)))

    def replies(self, fault, cause):
        self.fault.write_text(fault)
        cause = rf"node clinic-1 \(\d+\) sent a bad reply: {cause}"
        return stops(self.run(), cause, 150) + self.resumes()


@contextlib.contextmanager
def rows(folder):
    with ProcessGroup() as group:
        clinics = Clinics(group, folder)
        yield {
            "one never joins": clinics.never_joins,
            "one with too few records": clinics.too_few_records,
            "one with another schema": clinics.another_schema,
            "a reply with NaN": lambda: clinics.replies("nan", "NaN"),
            "a reply with a wrong shape": lambda: clinics.replies("shape", "update of shape"),
            "a loss out of range": lambda: clinics.replies("range", "error out of range"),
            "one too slow": clinics.too_slow,
            "one killed, then restarted": clinics.killed_then_restarted,
        }
