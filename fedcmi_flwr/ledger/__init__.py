"""The stored format. No other code knows it."""

from fedcmi_flwr.ledger.manifest import FORMAT, DesignFacts, Facts, Manifest, PointEntry
from fedcmi_flwr.ledger.runs import Clients, Role, Run, Scores, Supersample, Table, supersample
from fedcmi_flwr.ledger.store import Checkpoint, Ledger, LedgerWriter

__all__ = [
    "FORMAT",
    "Checkpoint",
    "Clients",
    "DesignFacts",
    "Facts",
    "Ledger",
    "LedgerWriter",
    "Manifest",
    "PointEntry",
    "Role",
    "Run",
    "Scores",
    "Supersample",
    "Table",
    "supersample",
]
