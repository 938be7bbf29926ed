"""A study that waits in mid-training for its fault, so that no row races with it."""

import contextlib
import itertools
import tempfile
from pathlib import Path

import psutil
from processes import Command, kill, wait_until, write_study
from studies import losses, train

from faults.checks import finishes

RECIPE = Path(__file__).with_name("recipe.py")
FAILS_IN = 5  # after the rounds that the plan tries out


class Orders:
    """Tells recipe.py what to do, and what it has done."""

    def __init__(self, fails_in):
        # A cluster's worker has a /tmp of its own.
        self._temporary = tempfile.TemporaryDirectory(dir="/var/tmp")
        self.folder = Path(self._temporary.name)
        options = {"folder": str(self.folder), "fails_in": fails_in}
        self.keys = {"method.name": f"{RECIPE}:train", "method.options": options}
        self.keys |= {"train.epochs": 1, "train.lr": 0.3}
        self.give("")

    def give(self, order):
        for file in [*self.folder.glob("held-*"), *self.folder.glob("rounds")]:
            file.unlink()
        (self.folder / "next").write_text(order)
        (self.folder / "next").replace(self.folder / "order")

    def rounds(self):
        """Those that clients have trained since the last order, once for each time they came."""
        file = self.folder / "rounds"
        lines = file.read_text().split() if file.exists() else []
        return [int(round_) for round_, _ in itertools.groupby(lines)]

    def held(self, command, count=1):
        """The processes that wait inside the user's function, once there are so many."""

        def ids():
            return [int(file.name.removeprefix("held-")) for file in self.folder.glob("held-*")]

        wait_until(lambda: len(ids()) >= count or command.process.poll() is not None)
        assert len(ids()) >= count, f"it ended before the fault:\n{command.output}"
        command.processes()
        return list(map(psutil.Process, ids()))


class HeldStudy(Orders):
    def __init__(self, out="ledger"):
        super().__init__(FAILS_IN)
        self.keys |= {"design.runs": 4, "train.rounds": FAILS_IN + 3, "train.batch_size": 3}
        self.keys |= {"model.personal": ["dense.0.bias"]}
        self.out, self.unbroken = out, losses(train(self.keys, "unbroken"))
        self.arguments = ["run", write_study(self.keys), "--out", out]

    @contextlib.contextmanager
    def running(self, *flags, order="hold", **how):
        self.give(order)
        command = Command(*self.arguments, *flags, **how)
        try:
            yield command
        finally:
            kill(command.processes())

    def finishes(self, command):
        finishes(command, self.out, self.unbroken)

    def goes_on(self):
        """It has trained from the round of the fault, and not from the start."""
        assert FAILS_IN in self.rounds(), "the round of the fault was not trained again"
        assert FAILS_IN - 1 not in self.rounds(), "it did not go on from its checkpoint"

    def resumes(self, **options):
        """In this process and with no report, which saves each row some seconds."""
        self.give("")
        resumed = losses(train(self.keys, self.out, **options))
        assert resumed.tobytes() == self.unbroken.tobytes(), "it resumes to other losses"
        self.goes_on()
        return "; resumes from its checkpoint to the same losses"
