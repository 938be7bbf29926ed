"""Faults in a user's function, whose clients keep state and personal tensors."""

import signal

from faults.checks import stops
from faults.held import HeldStudy


def killed():
    study = HeldStudy()
    with study.running("--engine", "local", "--checkpoint-every", "0") as command:
        (launcher,) = study.held(command)
        launcher.kill()
        assert command.finish(30) == -signal.SIGKILL
    return "Killed in mid-round" + study.resumes()


def fails(order, cause, *flags):
    study = HeldStudy()
    with study.running(*flags, order=order) as command:
        return stops(command, rf"{cause} \(recipe\.py, line \d+\)", 150) + study.resumes()


def raises():
    return fails("raise", "ValueError: out of cheese")


def exits():
    return fails("exit", r"it called sys\.exit\(0\)", "--engine", "local")


def hangs():
    study = HeldStudy()
    with study.running("--timeout", "30") as command:
        study.held(command)
        return stops(command, "did not answer within 30 s", 45) + study.resumes()


def hangs_until_interrupted():
    study = HeldStudy()
    with study.running("--engine", "local", "--checkpoint-every", "0") as command:
        study.held(command)
        command.process.send_signal(signal.SIGINT)
        return stops(command, "The same command resumes", 30, code=130) + study.resumes()
