"""The processes that an engine owns, and what their output says."""

import os
import sys
import traceback

import psutil
import pytest
from processes import is_alive, wait_until

from fedcmi_flwr.engines import processes
from fedcmi_flwr.engines.processes import ProcessGroup
from fedcmi_flwr.engines.submit import root_exception


@pytest.mark.parametrize("reap", ["poll", "wait"])
def test_a_reaped_child_takes_its_orphans_along_and_its_id_is_forgotten(reap, monkeypatch):
    killed, told, kill = [], [], processes.kill_sessions
    monkeypatch.setattr(processes, "kill_sessions", lambda ids: (killed.append([*ids]), kill(ids)))
    monkeypatch.setattr(processes, "print", lambda *ids, **_: told.append(ids), raising=False)
    with ProcessGroup() as group:
        stays = group.start(["sleep", "600"], os.environ, None)
        ends = group.start(["sh", "-c", "sleep 600 & echo $!"], os.environ, None)
        orphan = psutil.Process(int(ends.stdout.readline()))
        wait_until(lambda: getattr(ends, reap)() == 0)
        assert not is_alive(orphan)
        assert told[-1] == (stays.pid,)
    assert killed == [[ends.pid], [stays.pid]]
    for child in stays, ends:
        child.stdout.close()


def test_the_root_of_the_last_chain_of_exceptions_is_quoted():
    def chain(*errors):
        for cause, error in zip(errors, errors[1:], strict=False):  # noqa: RUF007
            error.__cause__ = cause
        for error in errors:
            try:
                raise error
            except Exception:
                text = "".join(traceback.format_exception(sys.exception()))
        return text

    log = chain(OSError("an earlier one")) + "INFO :      Going on\nERROR :     Failed\n"
    root = RuntimeError("Version mismatch:\n    Ray: 2.1\nThis has:\n    Ray: 2.2")
    assert root_exception(log + chain(root, ValueError("Crashed"), KeyError("An error"))) == (
        "RuntimeError: Version mismatch: Ray: 2.1 This has: Ray: 2.2"
    )
    assert root_exception(log) == "OSError: an earlier one"
    assert root_exception("INFO :      Nothing\n") == ""
