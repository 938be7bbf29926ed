"""Faults of real nodes, on one federation of two: clinic-0 is sound, and clinic-1 is not.

An exchange takes seconds here. So all the faults strike one ledger, which the last row resumes.
"""

import contextlib
import functools
from pathlib import Path

import numpy as np
import psutil
from processes import Command, kill, wait_until, write_node_files, write_study
from studies import losses, train

from faults.checks import pause, sabotaged, stops
from faults.held import FAILS_IN, Orders
from fedcmi_flwr.engines.processes import ProcessGroup, kill_sessions
from fedcmi_flwr.engines.superlink import Federation


class Clinics:
    def __init__(self, group, folder):
        self.group, self.folder, self.orders = group, folder, Orders(FAILS_IN)
        with contextlib.chdir(folder):
            keys = write_node_files(2) | self.orders.keys
            # The preflight plays the last round too, and must not be the one that is held.
            keys |= {"train.rounds": FAILS_IN + 1, "evaluate.count": 1}
            self.study = folder / write_study(keys)
            self.simulated = losses(train(keys, "simulated"))
        self.files = sorted((folder / "nodes").iterdir())
        self.fault = folder / "fault"
        self.second = None

    @functools.cached_property
    def federation(self):
        federation = Federation(self.group, self.folder / "nodes.log")
        self.keys = federation.new_keys(2)
        federation.start_node(self.config(0), self.keys[0])
        return federation

    def config(self, node):
        """With this secret and each record's loss, a node can be compared with a simulation."""
        (folder := self.folder / f"site-{node}").mkdir(exist_ok=True)
        (folder / "secret").write_text("00")
        return {"data": str(self.files[node]), "share": "records", "folder": str(folder)}

    def run(self, *flags, fault="", out="ledger"):
        self.fault.write_text(fault)
        self.fault.with_suffix(".seen").unlink(missing_ok=True)
        federation = self.federation
        if fault != "absent" and not self.second:
            self.second = federation.start_node(
                self.config(1), self.keys[1], **sabotaged(self.fault)
            )
        arguments = [self.study, "--superlink", "fedcmi", "--out", self.folder / out, *flags]
        return Command("run", *arguments, env={"FLWR_HOME": federation.env["FLWR_HOME"]})

    def never_joins(self):
        return stops(self.run("--timeout", "10", fault="absent"), "only 1 of 2 nodes joined", 90)

    def with_file(self, cause, x):
        sound = self.files[1].read_bytes()
        np.savez(self.files[1], x=x, y=np.arange(len(x)) % 3)
        try:
            return stops(self.run(), cause, 120, code=2)
        finally:
            self.files[1].write_bytes(sound)

    def too_few_records(self):
        return self.with_file("clinic-1: it has too few records: 5", np.ones((5, 5)))

    def another_schema(self):
        return self.with_file("node clinic-1 does not match the others", np.ones((30, 4)))

    def replies(self, fault, cause):
        return stops(
            self.run(fault=fault), rf"node clinic-1 \(\d+\) sent a bad reply: {cause}", 180
        )

    def too_slow(self):
        command = self.run("--timeout", "40", fault="slow")
        try:
            wait_until(self.fault.with_suffix(".seen").exists)
            return stops(command, r"node clinic-1 \(\d+\) did not answer within 40 s", 60)
        finally:
            self.fault.write_text("")

    def ended(self, end):
        """In a late round, when the nodes hold their clients' state."""
        self.orders.give("hold")
        command = self.run()
        try:
            self.orders.held(command, 2)
            end(self.second)
            self.second = None
        finally:
            self.orders.give("")
        return stops(command, r"node clinic-1 \(\d+\) was lost", 150)

    def resumed(self):
        assert Path(self.folder, "ledger/checkpoint.npz").exists(), "no fault has struck the ledger"
        assert self.run().finish(300) == 0
        np.testing.assert_allclose(losses(self.folder / "ledger"), self.simulated, atol=1e-5)
        return "Finishes with the local engine's losses, to 1e-5"

    def disturbed(self, out, fault):
        """Strike a new study in a late round. It must finish by itself."""
        self.orders.give("hold")
        command = self.run(out=out)
        try:
            self.orders.held(command, 2)
            fault(command)
        finally:
            self.orders.give("")
        assert command.finish(400) == 0, command.output
        np.testing.assert_allclose(losses(self.folder / out), self.simulated, atol=1e-5)
        return "Finishes by itself, with the local engine's losses"

    def stream_dropped(self):
        def drop(command):
            kill([process for process in command.processes() if "--stream" in process.cmdline()])

        return self.disturbed("dropped", drop)

    def paused(self):
        return self.disturbed("paused", lambda _: pause(psutil.Process().children(recursive=True)))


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
            "one too slow": clinics.too_slow,
            "one killed, then restarted": lambda: clinics.ended(lambda n: kill_sessions([n.pid])),
            "one stopped by SIGTERM": lambda: clinics.ended(lambda node: node.terminate()),
            "a loss out of range": lambda: clinics.replies("range", "error out of range"),
            "resumed after all these": clinics.resumed,
            "the command's stream dropped": clinics.stream_dropped,
            "everything paused for over a minute": clinics.paused,
        }
