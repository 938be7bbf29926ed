"""From stored losses to results. `docs/results.md` says how to read them."""

from fedcmi_flwr.results.objects import Analysis, PointResult
from fedcmi_flwr.results.sites import site_table
from fedcmi_flwr.results.verbs import analyze, export

__all__ = [
    "Analysis",
    "PointResult",
    "analyze",
    "export",
    "site_table",
]
