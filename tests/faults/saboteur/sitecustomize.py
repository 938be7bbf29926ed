"""Makes a Flower process misbehave as the file $FAULT_FILE says. Python imports it at start-up."""

import os
import signal
import sys
import time
from pathlib import Path

ORDERS = Path(os.environ.get("FAULT_FILE", "none"))
# For each fault: the array to spoil, and how.
SPOILERS = {
    "nan": ("update", lambda values: values * float("nan")),
    "shape": ("update", lambda values: values[:, 1:]),
    "range": ("loss.error", lambda values: values + 2),
}


def fault():
    return ORDERS.read_text() if ORDERS.exists() else ""


def spoil_replies():
    from flwr.clientapp import ClientApp

    honest = ClientApp.__call__

    def call(app, message, context):
        from fedcmi_flwr.wire.messages import pack, unpack_replies

        if message.metadata.message_type.startswith("query"):
            return honest(app, message, context)
        ORDERS.with_suffix(".seen").touch()
        while fault() == "slow":
            time.sleep(0.2)
        reply = honest(app, message, context)
        name, spoil = SPOILERS.get(fault(), (None, None))
        answers = unpack_replies(reply.content)
        if name in answers[0].arrays:
            answers[0].arrays[name] = spoil(answers[0].arrays[name])
            reply.content = pack(answers)
        return reply

    ClientApp.__call__ = call


def break_a_write(action, name):
    honest = os.fsync

    def fsync(descriptor):
        if name in str(Path(f"/proc/self/fd/{descriptor}").readlink()):
            ORDERS.with_suffix(".seen").touch()
            while action == "wait":
                time.sleep(1)
            os.ftruncate(descriptor, 100)
            os.kill(os.getpid(), signal.SIGKILL)
        honest(descriptor)

    os.fsync = fsync


if " in " in fault():
    break_a_write(*fault().split(" in "))
elif fault() and "flwr-clientapp" in " ".join(sys.orig_argv[:2]):
    spoil_replies()
