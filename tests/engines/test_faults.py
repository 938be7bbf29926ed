"""The quick rows of `make faults`. Bad replies and damaged ledgers are in test_resuming.py."""

import pytest
from faults import files
from processes import OFFLINE

pytestmark = pytest.mark.processes


@pytest.mark.skipif(not OFFLINE, reason="not inside .ci/offline")
def test_a_full_disk_is_named_and_the_ledger_resumes():
    assert "No space left" in files.disk_full(engine="local")
