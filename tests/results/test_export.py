"""What an exported file keeps of its ledger."""

import pytest
from studies import train, write_clients

from fedcmi_flwr import analyze, export


def test_an_exported_pool_is_still_a_pool():
    ledger = train(write_clients("d.npz", [12] * 11 + [3]) | {"design.runs": 8}).path
    (kept,), (read,) = (analyze(own).points for own in (ledger, export(ledger, "x.npz")))
    assert read.pool_size == 11
    assert read.beyond_pool.clients == kept.beyond_pool.clients
    for name, gap in kept.beyond_pool.gap.items():
        assert vars(read.beyond_pool.gap[name]) == pytest.approx(vars(gap))
