"""The processes that an engine owns."""

import os

import psutil
from processes import is_alive, wait_until

from fedcmi_flwr.engines.processes import ProcessGroup


def test_orphans_end_with_their_leader_and_the_rest_with_the_group():
    with ProcessGroup() as group:
        stays = group.start(["sleep", "600"], os.environ, None)
        ends = group.start(["sh", "-c", "sleep 600 & echo $!; wait"], os.environ, None)
        orphan = psutil.Process(int(ends.stdout.readline()))
        ends.kill()
        wait_until(lambda: not is_alive(orphan), 30)
        assert stays.poll() is None
    assert stays.wait(30) < 0
    assert not group.scratch.exists()
    for child in stays, ends:
        child.stdout.close()
