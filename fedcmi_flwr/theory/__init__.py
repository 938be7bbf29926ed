"""Results that need no training: exact small problems, privacy limits and calculators."""

from fedcmi_flwr.theory.solutions import Exact, exact

__all__ = ["Exact", "exact"]
