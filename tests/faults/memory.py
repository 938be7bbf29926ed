"""Running out of memory. The kernel ends a process that takes too much with SIGKILL."""

from studies import Stack

from faults.checks import stops
from faults.held import FAILS_IN, HeldStudy


def allocation_fails():
    study = HeldStudy()
    flags = "--engine", "local", "--checkpoint-every", "0"
    with study.running(*flags, order="exhaust") as command:
        study.finishes(command)
    assert "Memory ran out with 4 runs at once" in command.output, command.output
    assert study.rounds().count(FAILS_IN) == 2, f"not two stacks: {study.rounds()}"
    return "Says so, goes on with half as many runs at once, and finishes with the same losses"


def fork_killed():
    study = HeldStudy()
    flags = "--engine", "local", "--nodes", "2"
    with study.running(*flags, env={"OMP_NUM_THREADS": "2"}) as command:
        (fork,) = [own for own in study.held(command, 2) if own.pid != command.process.pid]
        fork.kill()
        study.give("")
        text = stops(command, "a process that trains clients died", 30)
    assert "--memory" in command.output, command.output
    # A stack gets half the budget, so this is room for two of the four runs.
    study.resumes(memory=5 * Stack(study.keys).plan.points[0].run_bytes / 2**30)
    assert study.rounds().count(FAILS_IN) == 2, f"not two stacks: {study.rounds()}"
    return f"{text}; with a lower --memory, it resumes in two stacks to the same losses"
